"""A checkpoint's first run, and `--effort none`, wait for nothing that they do not use."""

import logging
import os

import numpy as np
import pytest
from backend_checks import TOKENS
from commands import command
from gguf_files import rewrite
from tiny_models import FEW_PROMPTS, write_tiny_checkpoint

import edgespec
from edgespec.bundle.layout import with_cache
from edgespec.errors import UsageError
from edgespec.export.calibrate.conversion import float_logits
from edgespec.export.early_exit import on_demand
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.model_writer import round_model
from edgespec.export.pipeline import export_bundle, export_gguf, open_source
from edgespec.export.recipe import Recipe
from edgespec.gguf.convert.model import write_gguf
from edgespec.gguf.header import named_parts
from edgespec.loading import Loading
from edgespec.runtime.speculate.common import common_tables


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path / "cache"))
    return write_tiny_checkpoint(tmp_path / "tiny", num_hidden_layers=4)


def test_a_first_run_only_rounds_and_says_how_to_calibrate(source, caplog):
    stages = set()
    with Loading(source).open(lambda stage, _: stages.add(stage)) as model:
        files, found = (
            {path.name for path in model.source.location.iterdir()},
            model.logits(TOKENS[:30]),
        )
    assert stages == {"Rounding the target"}
    assert "target.data" in files and not any(name.endswith((".onnx", ".bin")) for name in files)
    expected = float_logits(open_source(source), [TOKENS[:30]])
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.9
    edgespec.load(source).close()
    (notice,) = caplog.messages
    assert notice.endswith(f"edgespec pull {source} --effort quick")


@pytest.mark.slow
def test_a_calibrated_export_is_used_once_it_is_pulled(source):
    def effort(**options):
        with edgespec.load(source, **options) as model:
            return model.source.bundle.manifest.settings["effort"]

    assert effort() == "none"
    code, _, said = command("pull", source, "--effort", "quick")
    assert code == 0 and "ready to run" in said
    assert (effort(), effort(effort="none")) == ("quick", "none")


def test_layers_to_skip_are_searched_for_once_and_only_on_demand(source, monkeypatch, caplog):
    asked = {"raw": True, "max_tokens": 12}
    with caplog.at_level(logging.WARNING), edgespec.load(source) as model:
        plain = model.generate(TOKENS[:9], **asked)
        assert model.depths.found is None
        skipping = model.generate(TOKENS[:9], early_exit="skipdecode:speedup=1.3", **asked)
        assert "with a KL of" in caplog.messages[-1]
        assert model.generate(TOKENS[:9], speculate="self", **asked).tokens == plain.tokens
        found = model.depths.found
    assert skipping.tokens != plain.tokens
    monkeypatch.delattr(on_demand, "search_loaded_model")
    with edgespec.load(source) as model:
        assert model.generate(TOKENS[:9], speculate="self", **asked).tokens == plain.tokens
        assert model.depths.found == found


def test_a_split_file_is_searched_again_when_a_later_part_changes(source, tmp_path, caplog):
    write_gguf(open_checkpoint(str(source)), tmp_path / "whole.gguf")
    first = rewrite(tmp_path / "whole.gguf", tmp_path / "split.gguf", part_tensors=20)

    def searches():
        caplog.clear()
        with caplog.at_level(logging.WARNING), edgespec.load(first) as model:
            model.generate(TOKENS[:9], raw=True, max_tokens=2, speculate="self")
        return "searching" in caplog.text

    assert (searches(), searches()) == (True, False)
    os.utime(named_parts(first)[-1], (1, 1))
    assert searches()


def test_an_export_with_no_calibration_runs_on_every_backend(source, tmp_path):
    recipe = Recipe(source, source, effort="none")
    bundle = export_bundle(recipe, tmp_path / "bundle")
    export_gguf(recipe, tmp_path / "gguf")
    assert bundle.manifest.speculation is bundle.manifest.early_exit is None
    with (
        edgespec.load(bundle.folder) as native,
        edgespec.load(tmp_path / "gguf") as file,
        edgespec.load(bundle.folder, backend="onnx") as onnx,
    ):
        expected = native.logits(TOKENS[:20])
        assert (file.logits(TOKENS[:20]) - expected).std() < 0.03 * expected.std()
        assert (onnx.logits(TOKENS[:20]) - expected).std() < 0.1 * expected.std()
        assert native.speculation.draft.head_rows == file.speculation.draft.head_rows == 128


@pytest.mark.parametrize(
    "flags", [{"calibration": FEW_PROMPTS}, {"lora_drop": True}, {"trim_vocab": 9}]
)
def test_what_needs_calibration_is_refused_without_it(flags):
    with pytest.raises(UsageError, match="cannot go with --effort none"):
        Recipe("target", "draft", effort="none", **flags)


def test_the_common_tables_speak_in_the_models_own_tokens(source):
    with edgespec.load(source) as model:
        tables, tokenizer = common_tables(model.source), model.codec.tokenizer
    (of,), (the,) = (tokenizer.encode(word, False) for word in (" of", " the"))
    assert tables.successors[tables.rows_by_key()[hash((of,))], 0] == the
    assert sorted(tables.ranking) == list(range(320))
    assert set(tables.ranking[:3]) == {0, 1, 2} and the in tables.ranking[:9]
    assert (tables.logprobs[:, :-1] >= tables.logprobs[:, 1:]).all()


def test_an_unmeasured_auto_cache_keeps_the_first_keys_precise(tmp_path):
    checkpoint = open_source(write_tiny_checkpoint(tmp_path, num_hidden_layers=15))
    model = round_model(checkpoint, "target", "int4").description
    assert with_cache(model, "auto").kv_bits == ((8, 4),) * 2 + ((4, 4),) * 13
