"""Bundles as released versions wrote them, with what those versions answered."""

import json
import shutil
from pathlib import Path

import pytest
from scripted import make_guessing_cheap

import edgespec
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
    with make_guessing_cheap(edgespec.load(released / "bundle", backend=backend)) as model:
        result = model.generate(expected["prompt"], max_tokens=len(expected["tokens"]))
    assert result.tokens == expected["tokens"]
    assert result.stats.draft_passes
