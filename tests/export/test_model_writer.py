import numpy as np
import pytest
import tiny_models
from safetensors.numpy import load_file, save_file

from edgespec.bundle.manifest import Manifest
from edgespec.bundle.reading import read_tensor
from edgespec.bundle.writing import write_manifest
from edgespec.errors import EdgespecError, UsageError
from edgespec.export import weight_file
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.model_writer import (
    copy_licences,
    copy_text,
    round_model,
    write_model,
)
from edgespec.quant import grid


def tiny(folder, **settings):
    return open_checkpoint(str(tiny_models.write_tiny_checkpoint(folder, **settings)))


@pytest.mark.parametrize("precision", ["int4", "int8", "f16"])
def test_the_size_of_a_slab_changes_no_byte(precision, tmp_path, monkeypatch):
    folder = tiny(tmp_path / "in", family="phi3", vocab_size=333).folder
    whole = tiny_models.write_bundle(folder, tmp_path / "whole", precision)
    monkeypatch.setattr(weight_file, "SLAB_WEIGHTS", 500)
    assert (
        tiny_models.write_bundle(folder, tmp_path / "slabs", precision).manifest == whole.manifest
    )


def test_the_hook_decides_integer_values_and_progress_adds_up(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_file, "SLAB_WEIGHTS", 3000)
    checkpoint, folder = tiny(tmp_path / "in", family="smollm2"), tmp_path / "out"
    folder.mkdir()
    reports = []

    def negated(name, rows, weights, precision):
        np.testing.assert_array_equal(weights, checkpoint.read(name, rows))
        assert weights.size <= 3000
        return grid.quantize(-weights, precision)

    overrides = {"layers.0.v": "int8", "layers.1.o": "f16"}
    model = write_model(
        round_model(checkpoint, "target", "int4", negated, overrides),
        folder,
        lambda *r: reports.append(r),
    )
    copy_licences(checkpoint, folder, "target")
    bundle = write_manifest(folder, Manifest(model, copy_text(checkpoint, folder)))

    for name, precision in (("embedding", "int4"), ("layers.0.v", "int8")):
        expected = grid.quantize(-checkpoint.read(name), precision)
        codes, scales = read_tensor(bundle, model, name)
        np.testing.assert_array_equal(codes, expected.codes)
        np.testing.assert_array_equal(scales, expected.scales)
    np.testing.assert_array_equal(
        read_tensor(bundle, model, "layers.1.o")[0], checkpoint.read("layers.1.o")
    )
    assert "head" not in model.tensors
    assert "licences/target/LICENSE" in bundle.manifest.files
    assert reports == sorted(reports)
    assert reports[-1] == (sum(tensor.nbytes for tensor in model.tensors.values()),) * 2


@pytest.mark.parametrize(
    "options",
    [
        {"trimmed_ids": []},
        {"trimmed_ids": [320]},
        {"trimmed_ids": [-1]},
        {"precisions": {"norm": "int8"}},
        {"precisions": {"head": "int3"}},
    ],
)
def test_bad_options_are_refused_before_writing(options, tmp_path):
    with pytest.raises(UsageError):
        write_model(round_model(tiny(tmp_path), "draft", "int4", **options), tmp_path)
    assert not (tmp_path / "draft.data").exists()


@pytest.mark.parametrize("precision", ["int4", "f16"])
def test_a_weight_too_large_to_store_is_named(precision, tmp_path):
    path = tiny(tmp_path).folder / "model.safetensors"
    weights = {name: value.copy() for name, value in load_file(path).items()}
    weights["lm_head.weight"][7, 7] = -1e9
    save_file(weights, path)
    with pytest.raises(EdgespecError, match=r"head: a weight of 1e\+09"):
        write_model(round_model(open_checkpoint(str(tmp_path)), "target", precision), tmp_path)
