import gguf
import numpy as np
import pytest

from edgespec.errors import EdgespecError
from edgespec.quant.grid import dequantize, quantize, unpack

WEIGHTS = np.random.default_rng(0).standard_normal((9, 96), np.float32)


def test_int4_is_the_grid_of_q4_0():
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(WEIGHTS, kind)
    ours = quantize(WEIGHTS, "int4")
    np.testing.assert_array_equal(ours.scales, blocks.reshape(9, 3, 18).view("<f2")[..., 0])
    # Q4_0 rounds by the scale before it became float16, so it can only be further off.
    theirs = gguf.dequantize(blocks, kind)
    assert (abs(dequantize(ours) - WEIGHTS) <= abs(theirs - WEIGHTS) + 1e-6).all()


def test_int4_is_stored_low_nibble_first_around_eight():
    block = np.zeros((1, 32), np.float32)
    block[0, :4] = [4.0, -3.5, 0.5, -4.0]
    quantized = quantize(block, "int4")
    assert quantized.scales.tolist() == [[-0.5]]
    assert quantized.codes[0, :3].tolist() == [0xF0, 0xF7, 0x88]


def test_int8_is_within_half_a_step():
    quantized = quantize(WEIGHTS, "int8")
    steps = quantized.scales.astype(np.float32).repeat(32, axis=1)
    assert (abs(dequantize(quantized) - WEIGHTS) <= steps * 0.5001).all()
    assert (abs(unpack(quantized).reshape(-1, 32)).max(axis=1) == 127).all()
    np.testing.assert_array_equal(quantized.codes.astype(int) - 128, unpack(quantized))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_blocks_at_the_ends_of_the_float16_range(precision):
    for size in (0, 1e-30):
        assert not dequantize(quantize(WEIGHTS * np.float32(size), precision)).any()
    with pytest.raises(EdgespecError, match="does not fit"):
        quantize(WEIGHTS * np.float32(1e8), precision)
