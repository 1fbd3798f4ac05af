import contextlib
import dataclasses
import json

import pytest
import typer
from tiny_models import write_tiny_checkpoint
from typer.testing import CliRunner

from edgespec.backends.choice import Hardware
from edgespec.bundle.manifest import Manifest, Speculation
from edgespec.bundle.writing import write_manifest
from edgespec.cli.inspect import inspect
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.model_writer import copy_licences, copy_text, round_model, write_model
from edgespec.runtime.sequence import CachedSequence
from edgespec.sources import Bundled

LAYER_WEIGHTS = 64 * (64 + 32 + 32 + 64 + 3 * 96)
NORM_BYTES = 5 * 64 * 4


def run(bundle, *flags):
    app = typer.Typer()
    app.command()(inspect)
    return CliRunner().invoke(app, [str(bundle.folder), *flags], env={"COLUMNS": "200"})


@pytest.fixture
def bundle(tmp_path):
    checkpoint = open_checkpoint(str(write_tiny_checkpoint(tmp_path / "tiny")))
    folder = tmp_path / "bundle"
    folder.mkdir()
    target = write_model(
        round_model(checkpoint, "target", "int4", precisions={"head": "int8"}), folder
    )
    copy_licences(checkpoint, folder, "target")
    (folder / "tables.bin").touch()
    manifest = Manifest(
        dataclasses.replace(target, source="[/b]tiny\x1b", kv_bits=((16, 8), (8, 4))),
        copy_text(checkpoint, folder),
        write_model(round_model(checkpoint, "draft", "f16", trimmed_ids=range(100)), folder),
        Speculation("tables.bin", 0.625),
        settings={"effort": "quick"},
    )
    return write_manifest(folder, manifest)


def test_json_counts_the_bytes_that_a_token_reads(bundle):
    found = json.loads(run(bundle, "--json").stdout)
    target, draft = found["target"], found["draft"]
    body, head = 2 * LAYER_WEIGHTS // 32 * 18, 320 * 64 // 32 * 34
    assert target["bytes_a_token"] == body + head + NORM_BYTES
    assert draft["bytes_a_token"] == 2 * (2 * LAYER_WEIGHTS + 100 * 64) + NORM_BYTES
    assert draft["parameters"] == target["parameters"]
    assert (target["licences"], draft["licences"]) == (["licences/target/LICENSE"], [])
    assert found["intact"]


@pytest.mark.parametrize("name", ["native", "onnx"])
def test_kv_bytes_are_what_the_backend_uses(bundle, name):
    stated = json.loads(run(bundle, "--json").stdout)["target"]["kv_bytes_a_token"][name]
    opened, used = Hardware(name, threads=1).open(Bundled(bundle)), []
    with contextlib.closing(opened) as backend:
        sequence = CachedSequence(backend)
        for _ in range(7):  # well past the tokens that a 4-bit cache keeps precise
            sequence.append(range(64), 1)
            used.append(sequence.cache.kv_bytes)
    assert used[-1] - used[-2] == 64 * stated


def test_the_text_tells_what_is_in_the_bundle(bundle):
    result = run(bundle)
    assert result.exit_code == 0
    for fact in (
        "Source [/b]tiny?",
        "Weights int4; int8 in head",
        "16-bit keys and 8-bit values (layers 0); 8-bit keys and 4-bit values (layers 1)",
        "trimmed to 100 rows",
        "Agreement 62%",
        "effort quick",
        "every hash matches",
    ):
        assert fact in " ".join(result.stdout.split())


def test_damaged_files_are_named_and_fail_the_command(bundle):
    for name in ("draft.data", "tokenizer.json"):
        path = bundle.folder / name
        path.write_bytes(path.read_bytes()[::-1])
    as_text, as_json = run(bundle), run(bundle, "--json")
    assert "DAMAGED: draft.data, tokenizer.json" in as_text.stdout
    assert json.loads(as_json.stdout)["damaged"] == ["draft.data", "tokenizer.json"]
    for result in (as_text, as_json):
        assert type(result.exception) is EdgespecError
        assert str(result.exception).endswith("draft.data, tokenizer.json")
