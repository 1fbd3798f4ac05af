import numpy as np
import pytest

from edgespec.export.calibrate.float_model.operators import normalized
from edgespec.export.calibrate.weights import CalibratedWeights
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.quant.grid import dequantize
from edgespec.quant.search import quantize_weighted
from edgespec.quant.sink import fit_to_sink


@pytest.mark.parametrize("seed", range(3))
def test_the_sink_loses_little_and_the_other_tokens_barely_more(seed):
    random, ones = np.random.default_rng(seed), np.ones(2048, np.float32)
    weights, (sink,) = (random.normal(size=(n, 2048)).astype(np.float32) for n in (200, 1))
    rounded = quantize_weighted(weights, ones)
    fitted = fit_to_sink(rounded, weights, sink, ones)
    before, after = (dequantize(each) - weights for each in (rounded, fitted))
    assert np.square(after @ sink).sum() < 0.01 * np.square(before @ sink).sum()
    assert np.square(after).sum() < 1.03 * np.square(before).sum()
    assert np.array_equal(fitted.codes, rounded.codes)


def test_short_rows_are_left_alone_since_the_other_tokens_would_pay_much():
    weights = np.random.default_rng(0).normal(size=(8, 128)).astype(np.float32)
    rounded = quantize_weighted(weights, ones := np.ones(128, np.float32))
    assert np.array_equal(fit_to_sink(rounded, weights, ones, ones).scales, rounded.scales)


def test_zero_weights_and_dead_inputs_stay_finite():
    weights = np.random.default_rng(0).normal(size=(8, 960)).astype(np.float32)
    weights[3], weights[:, :32] = 0, 0
    importance = np.repeat(np.float32([1, 0, 1]), 320)
    rounded = quantize_weighted(weights, importance)
    found = dequantize(fit_to_sink(rounded, weights, np.sqrt(importance), importance))
    assert np.isfinite(found).all() and not found[3].any()
    assert np.array_equal(
        fit_to_sink(rounded, weights, 0 * importance, importance).scales, rounded.scales
    )


def test_calibration_fits_the_first_tokens_keys_and_values(tiny_source, tmp_path, monkeypatch):
    monkeypatch.setattr("edgespec.quant.sink._FEWEST_BLOCKS", 1)
    source = open_checkpoint(tiny_source)
    sequences = [[3, *row] for row in np.random.default_rng(0).integers(4, 99, (4, 30)).tolist()]
    first = normalized(source.architecture, source.read("embedding")[3])

    def error(weigh):
        """Weights that are only weighed are not fitted."""
        (tmp_path / str(weigh)).mkdir()
        weights = CalibratedWeights(source, tmp_path / str(weigh))
        weights.calibrate(sequences, lambda _: None, compensate=False, measure=False, weigh=weigh)
        x, total = first * weights.read("layers.0.attention_norm"), 0
        for name in ("layers.0.k", "layers.0.v"):
            exact = weights.read(name)
            rounded = weights.quantize(name, slice(0, len(exact)), exact, "int4")
            total += np.square((dequantize(rounded) - exact) @ x).sum()
        return total

    assert error(False) < 0.3 * error(True)
