import numpy as np
import pytest

from edgespec.bundle.manifest import GGUF_UNITS, Tensor
from edgespec.quant import grid
from edgespec.quant.allocation import FINEST, ON_ONNX, allocate, matrix_bytes
from edgespec.quant.compensation import feedback_of, quantize_compensated
from edgespec.quant.search import quantize_weighted

TYPES = [precision for precision in grid.GRIDS if precision in GGUF_UNITS]
ONES = np.ones(512, np.float32)


def weights(size=0.05):
    return np.random.default_rng(0).normal(0, size, (48, 512)).astype(np.float32)


@pytest.mark.parametrize("precision", TYPES)
def test_the_gguf_package_reads_back_every_level_and_factor(precision):
    random, own = np.random.default_rng(1), grid.GRIDS[precision]
    levels = random.choice(own.levels, (5, 512)).astype(np.int8)
    scales = random.normal(size=(5, 512 // GGUF_UNITS[precision][0])).astype(np.float16)
    steps, factors = scales.astype(np.float32), None
    if most := own.most_factor:
        factors = random.integers(-most - 1, most + 1, (5, 16)).astype(np.int8)
        steps = np.repeat(steps, 8, axis=1) * factors
    stored = grid.pack(levels, scales, precision, factors).stored
    assert stored[0].nbytes == Tensor(precision, (5, 512), 0).nbytes
    assert np.array_equal(grid.as_floats(precision, stored), levels * np.repeat(steps, 32, axis=1))
    again = grid.Quantized.of(precision, stored)
    assert np.array_equal(again.scales, scales) and np.array_equal(again.stored[0], stored[0])


@pytest.mark.parametrize("precision", grid.GRIDS)
def test_a_value_snaps_to_its_nearest_level(precision):
    levels = np.array(grid.GRIDS[precision].levels)
    values = np.random.default_rng(2).uniform(-1.3, 1.3, 4000).astype(np.float32) * levels[0]
    nearest = levels[np.abs(values[:, None] - levels).argmin(axis=1)]
    assert np.array_equal(grid.GRIDS[precision].snap(values.astype(np.float32)), nearest)


@pytest.mark.parametrize("size", [0.002, 0.05, 30])
@pytest.mark.parametrize("precision", TYPES)
def test_a_grid_errs_as_the_allocation_expects(precision, size):
    def error(precision):
        rounded = quantize_weighted(weights(size), ONES, 2, precision)
        return np.square(grid.dequantize(rounded) - weights(size)).sum()

    assert error(precision) / error("int4") == pytest.approx(grid.GRIDS[precision].error, rel=0.1)


@pytest.mark.parametrize("precision", TYPES)
def test_zeros_stay_zeros(precision):
    assert not grid.dequantize(quantize_weighted(0 * weights(), ONES, 1, precision)).any()


@pytest.mark.parametrize("precision", TYPES)
def test_compensation_helps_where_inputs_are_correlated(precision):
    random = np.random.default_rng(3)
    inputs = random.normal(size=(2000, 40)) @ random.normal(size=(40, 512))
    moments = (inputs.T @ inputs).astype(np.float32)
    plain = quantize_weighted(weights(), moments.diagonal(), 1, precision)
    compensated = quantize_compensated(weights(), feedback_of(moments), ONES, precision)
    errors = [
        np.square(inputs @ (grid.dequantize(q) - weights()).T).sum() for q in (plain, compensated)
    ]
    assert errors[1] < errors[0] / 2


def test_bits_go_where_the_harm_is_and_never_pass_the_budget():
    shapes = {"frail": (8, 256), "sturdy": (8, 256), "narrow": (8, 96)}
    harms = {"frail": 100, "sturdy": 1, "narrow": 0.01}

    def spent(budget, precisions=FINEST):
        chosen = allocate(harms, shapes, precisions, budget)
        assert sum(matrix_bytes(shapes[name], each) for name, each in chosen.items()) <= budget
        return tuple(chosen.values())

    least = 2 * 8 * 136 + 8 * 54
    assert spent(least) == ("iq4_xs", "iq4_xs", "iq4_nl")
    assert spent(least + 8 * 74) == ("q6_k", "iq4_xs", "iq4_nl")
    assert spent(10**6) == ("int8",) * 3
    assert spent(least + 8 * 144, ON_ONNX) == ("int8", "int4", "int4")
    for budget in range(least, 2 * least, 37):
        spent(budget)
