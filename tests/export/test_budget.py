"""Which matrices get more bits."""

import math
import re

import numpy as np
import pytest
import tiny_hybrids
from tiny_models import edit_weights, quick_recipe, write_tiny_checkpoint

import edgespec
from edgespec.bundle.reading import open_bundle
from edgespec.errors import UsageError
from edgespec.export.calibrate.budget import Budget
from edgespec.export.calibrate.conversion import float_logits
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.pipeline import export_bundle, export_gguf
from edgespec.export.recipe import Recipe
from edgespec.quant.allocation import matrix_bytes

TOKENS = list(range(5, 45))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Some rows fill units of 256, and some do not."""
    folder = tmp_path_factory.mktemp("source")
    return write_tiny_checkpoint(folder, hidden_size=256, intermediate_size=96)


@pytest.fixture(scope="module")
def bundles(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("budgets")
    return {
        bits: export_bundle(quick_recipe(source, bits=bits), folder / str(bits))
        for bits in (4.5, 5.2, 6.4)
    }


def file_bytes(bundle):
    return (bundle.folder / bundle.manifest.target.weights).stat().st_size


def precisions(bundle):
    return {tensor.precision for tensor in bundle.manifest.target.tensors.values()}


def logits(folder):
    with edgespec.load(folder, backend="native", kv="f16") as model:
        return model.logits(TOKENS)


def test_the_weights_nearly_fill_their_budget(bundles):
    for bits, bundle in bundles.items():
        count = sum(math.prod(each.shape) for each in bundle.manifest.target.tensors.values())
        assert bits - 0.25 < 8 * file_bytes(bundle) / count <= bits
    assert set().union(*map(precisions, bundles.values())) >= {"iq4_xs", "iq4_nl", "q5_0", "q6_k"}


def test_more_bits_lose_less(bundles, source):
    exact = float_logits(open_checkpoint(source), [TOKENS])
    errors = [np.std(logits(each.folder) - exact) / exact.std() for each in bundles.values()]
    assert errors[2] < 0.8 * errors[1] < 0.8**2 * errors[0]


def test_a_gguf_export_has_the_same_numbers(bundles, source, tmp_path):
    export_gguf(quick_recipe(source, bits=5.2), tmp_path / "gguf")
    assert np.allclose(logits(tmp_path / "gguf"), logits(bundles[5.2].folder), atol=1e-4)


def test_onnx_is_refused_with_the_reason(bundles):
    assert not list(bundles[4.5].folder.glob("*.onnx"))
    with pytest.raises(UsageError, match="cannot read its iq4_nl weights"):
        edgespec.load(bundles[4.5].folder, backend="onnx")


def test_with_int4_a_size_is_met_on_the_grids_of_onnx(bundles, source, tmp_path):
    size = file_bytes(bundles[6.4]) / 1e6
    recipe = quick_recipe(source, size=size, weights="int4", effort="best")
    bundle = export_bundle(recipe, tmp_path / "mixed")
    assert precisions(bundle) == {"int4", "int8", "f32"}
    assert 0.9 * size < file_bytes(bundle) / 1e6 <= size
    with edgespec.load(bundle.folder, backend="onnx", kv="f16") as model:
        assert (
            np.std(model.logits(TOKENS) - logits(bundle.folder))
            < 0.05 * logits(bundle.folder).std()
        )


def test_too_small_a_budget_names_one_that_works(source, tmp_path):
    with pytest.raises(UsageError, match="needs at least --bits") as refusal:
        export_bundle(quick_recipe(source, bits=3), tmp_path / "none")
    least = float(re.search(r"--bits ([\d.]+\d)", str(refusal.value))[1])
    edgespec.export_model(
        source,
        tmp_path / "least",
        bits=least,
        calibration=quick_recipe(source).calibration,
        tables_from_calibration=True,
    )
    assert "iq4_xs" in precisions(open_bundle(tmp_path / "least"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"bits": 5, "size": 9}, "not both"),
        ({"bits": 5, "weights": "int8"}, "cannot go with int8"),
        ({"size": 5, "effort": "none"}, "--size needs calibration"),
        ({"bits": math.nan}, "--bits"),
        ({"fit_scales": 1, "weights": "f16"}, "needs --weights int4"),
        ({"fit_adapters": 1}, "needs --lora-drop"),
    ],
)
def test_flags_that_conflict_are_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        Recipe("model", **flags)


@pytest.mark.parametrize("family", tiny_hybrids.NAMES)
def test_a_budget_suits_hybrids_and_experts(family, tmp_path):
    source = tiny_hybrids.write(tmp_path / "source", family)
    bundle = export_bundle(quick_recipe(source, bits=8.2), tmp_path / "bundle")
    default = export_bundle(quick_recipe(source), tmp_path / "default")
    exact = float_logits(open_checkpoint(source), [TOKENS])
    errors = [np.median(np.abs(logits(each.folder) - exact)) for each in (bundle, default)]
    assert errors[0] < 0.8 * errors[1]


def tied_checkpoint(folder, outliers, **config):
    """One column in each block of its table is so many times larger."""
    source = write_tiny_checkpoint(folder, family="smollm2", **config)

    def enlarge(weights):
        weights["model.embed_tokens.weight"][:, ::32] *= outliers

    edit_weights(source, enlarge)
    return source


@pytest.mark.parametrize(("outliers", "precision"), [(1, "int4"), (12, "int8")])
def test_a_tied_table_with_outlying_columns_keeps_eight_bits(tmp_path, outliers, precision):
    source = tied_checkpoint(tmp_path / "source", outliers)
    tensors = export_bundle(quick_recipe(source), tmp_path / "out").manifest.target.tensors
    assert tensors["embedding"].precision == precision
    assert tensors["layers.0.up"].precision == "int4"
    assert "head" not in tensors


def test_a_budget_spends_more_on_such_a_table(tmp_path):
    def table_bytes(outliers):
        source = tied_checkpoint(tmp_path / str(outliers), outliers, hidden_size=256)
        checkpoint = open_checkpoint(source)
        layers = (name for name in checkpoint.tensor_names if name.startswith("layers."))
        harms = {name: math.prod(checkpoint.shape(name)) for name in layers}
        chosen = Budget(checkpoint, Recipe(str(source), bits=6)).spend(harms)
        return matrix_bytes(checkpoint.shape("embedding"), chosen["embedding"])

    assert table_bytes(12) > table_bytes(1)
