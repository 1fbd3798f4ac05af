"""A calibrated export of a model whose head is its embedding, with itself as a trimmed draft."""

import gguf
import numpy as np
import pytest
from tiny_hybrids import TOKENS, divergence
from tiny_models import quick_recipe, write_bundle, write_tiny_checkpoint

import edgespec
from edgespec.bundle.reading import read_tensor
from edgespec.bundle.tables import read_tables
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.pipeline import export_bundle
from edgespec.gguf.convert.model import write_gguf_folder
from edgespec.progress import silent
from edgespec.quant.grid import Quantized, dequantize


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("tied") / "source", family="smollm2")


@pytest.fixture(scope="module")
def bundle(source):
    return export_bundle(quick_recipe(source, source, trim_vocab=200), source.with_name("bundle"))


def logits(folder, **loading):
    with edgespec.load(folder, kv="f16", threads=1, **loading) as model:
        return model.logits(TOKENS)


def test_the_table_is_stored_once_in_4_bits(bundle, source):
    exact = open_checkpoint(source).read("embedding")
    for model in (bundle.manifest.target, bundle.manifest.draft):
        assert "head" not in model.tensors and model.tensors["embedding"].precision == "int4"
        table = dequantize(Quantized(*read_tensor(bundle, model, "embedding")))
        assert (table - exact).std() < 0.12 * exact.std()  # no column was rescaled


def test_the_trimmed_head_holds_rows_of_that_table(bundle):
    kept, draft = read_tables(bundle).ranking[:200], bundle.manifest.draft
    trimmed, whole = (read_tensor(bundle, draft, name) for name in ("trimmed_head", "embedding"))
    for some, every in zip(trimmed, whole, strict=True):
        np.testing.assert_array_equal(some, every[kept])


def test_it_loses_less_than_plain_rounding_and_as_little_on_onnx(bundle, source, tmp_path):
    exact, plain = (logits(write_bundle(source, tmp_path / p, p).folder) for p in ("f16", "int4"))
    native = logits(bundle.folder)
    assert divergence(exact, native) < divergence(exact, plain)
    assert divergence(native, logits(bundle.folder, backend="onnx")) < 0.01


def test_gguf_files_hold_it_once_too(bundle, source, tmp_path):
    checkpoint = open_checkpoint(source)
    write_gguf_folder(bundle, checkpoint, checkpoint, None, tmp_path, silent)
    for name in ("target.gguf", "draft.gguf"):
        assert "output.weight" not in {t.name for t in gguf.GGUFReader(tmp_path / name).tensors}
    np.testing.assert_array_equal(logits(tmp_path), logits(bundle.folder))
