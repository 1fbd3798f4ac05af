"""Bundles and GGUF files as released versions wrote them, with what those versions answered."""

import json
import shutil
from pathlib import Path

import pytest
from scripted import make_speculation_cheap

import edgespec
from edgespec.bundle.ownership import foreign_files
from edgespec.bundle.reading import open_bundle, verify_hashes

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("bundle-v*.zip")), ids=lambda path: path.stem)
def released(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_it_opens_whole_and_gives_the_same_answer(released, backend):
    expected = json.loads((released / "answers.json").read_text())
    assert verify_hashes(open_bundle(released / "bundle")) == []
    assert not list(foreign_files(released / "bundle"))
    with make_speculation_cheap(edgespec.load(released / "bundle", backend=backend)) as model:
        result = model.generate(
            expected["prompt"], max_tokens=len(expected["tokens"]), speculate="draft"
        )
    assert result.tokens == expected["tokens"]
    assert result.stats.draft_passes


@pytest.mark.parametrize("backend", ["native", "gguf"])
def test_a_gguf_export_opens_whole_and_gives_the_same_answer(tmp_path, backend):
    if backend == "gguf":
        pytest.importorskip("llama_cpp")
    shutil.unpack_archive(HERE / "gguf-v1.zip", tmp_path)
    expected = json.loads((tmp_path / "answers.json").read_text())
    assert not list(foreign_files(tmp_path / "gguf"))
    with make_speculation_cheap(edgespec.load(tmp_path / "gguf", backend=backend)) as model:
        result = model.generate(
            expected["prompt"], max_tokens=len(expected["tokens"]), speculate="draft"
        )
    assert result.tokens == expected["tokens"]
    assert result.stats.draft_passes


def test_an_old_graph_that_rounds_keys_with_their_bias_is_not_used(tmp_path):
    shutil.unpack_archive(HERE / "bundle-v2.zip", tmp_path)
    with edgespec.load(tmp_path / "bundle", backend="onnx") as model:
        assert model.target.graph == "fused"
        assert model.generate("Hi", max_tokens=4, early_exit="lora-drop").tokens
