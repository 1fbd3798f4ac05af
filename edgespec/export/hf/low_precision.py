"""Weights that their makers publish in FP8 or MXFP4, each with a tensor of scales beside it."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import BLOCK
from edgespec.errors import EdgespecError
from edgespec.export.hf.settings import Settings
from edgespec.export.hf.shards import ShardTensor
from edgespec.export.hf.views import FloatRows
from edgespec.quant.search import Floats

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_FP8_SCALES = ("_scale_inv", "_scale")
# For rounding activations to 8 bits, which edgespec does in its own way.
_ACTIVATION_SCALES = ("activation_scale", "input_scale")


def _fp8_levels() -> Floats:
    """E4M3: a sign, four bits of exponent, and three of fraction."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent, 8 + fraction, 2 * fraction) * 2.0 ** (exponent - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


@dataclass(frozen=True)
class Fp8(FloatRows):
    values: ShardTensor
    scales: ShardTensor  # one for all, or for each row, or for each block
    block: tuple[int, ...] | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def rows_of(self, shape: tuple[int, ...], width: int | None) -> "Fp8":
        self.values.check(shape, "F8_E4M3")
        self.scales.check(self.scales.shape)
        grid = self._grid
        sizes = zip(shape[-2:], self._steps, strict=False)
        if width != shape[-1] or grid[1:] != tuple(-(-size // step) for size, step in sizes):
            raise EdgespecError(f"{self.scales.path}: {self.scales.name} does not fit its weights")
        if grid[0] not in (1, math.prod(shape[:-2])):
            raise EdgespecError(f"{self.scales.path}: {self.scales.name} does not fit its experts")
        return self

    @property
    def _grid(self) -> tuple[int, ...]:
        """The scales, as [experts, rows, columns]."""
        shape = (*self.scales.shape, 1, 1, 1)[: len(self.shape)]
        return (
            (1, 1, *shape)[-3:] if math.prod(shape) == math.prod(self.scales.shape) else (0, 0, 0)
        )

    @property
    def _steps(self) -> tuple[int, ...]:
        even = zip(self.shape[-2:], self._grid[1:], strict=False)
        return self.block or tuple(max(size // max(count, 1), 1) for size, count in even)

    def read(self, first_row: int, rows: int) -> Floats:
        height, width = self.shape[-2:]
        codes = replace(self.values, shape=(math.prod(self.shape[:-1]), width))
        count, (down, across) = math.prod(self._grid), self._steps
        scales = replace(self.scales, shape=(count,)).read(0, count).reshape(self._grid)
        expert, row = np.divmod(np.arange(first_row, first_row + rows), height)
        by_column = scales[expert % len(scales), row // down].repeat(across, axis=1)[:, :width]
        return codes.finite(_fp8_levels()[codes.read_stored(first_row, rows, "u1")] * by_column)


@dataclass(frozen=True)
class Mxfp4(FloatRows):
    values: ShardTensor  # [..., blocks, 16], the low nibble first
    scales: ShardTensor  # [..., blocks]: powers of two, from 2^-127

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scales.shape[:-1], BLOCK * self.scales.shape[-1]

    @property
    def quantized_as(self) -> tuple[str, float]:
        return "MXFP4", 4.25

    def rows_of(self, shape: tuple[int, ...], width: int | None) -> "Mxfp4":
        blocks = *shape[:-1], shape[-1] // BLOCK
        self.values.check((*blocks, BLOCK // 2), "U8")
        self.scales.check(blocks, "U8")
        return self

    def read(self, first_row: int, rows: int) -> Floats:
        codes, exponents = self._read(first_row, rows)
        with np.errstate(over="ignore"):
            values = np.ldexp(_FP4[codes], exponents.astype(np.int32) - 127)
        return self.values.finite(values.reshape(rows, self.shape[-1]))

    def read_blocks(self, first_row: int, rows: int) -> NDArray[np.uint8]:
        codes, exponents = self._read(first_row, rows)
        halves = codes[..., : BLOCK // 2] | codes[..., BLOCK // 2 :] << 4
        return np.concatenate([exponents, halves], axis=2, dtype=np.uint8).reshape(rows, -1)

    def _read(self, first_row: int, rows: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        flat = math.prod(self.shape[:-1]), self.scales.shape[-1]
        pairs = replace(self.values, shape=(*flat, BLOCK // 2)).read_stored(first_row, rows, "u1")
        wide = pairs.astype("<u2")
        codes = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
        return codes, replace(self.scales, shape=(*flat, 1)).read_stored(first_row, rows, "u1")


Stored = ShardTensor | Fp8 | Mxfp4


def check_quantization(config: Settings) -> None:
    settings = config.section("quantization_config")
    if settings.values and settings.values.get("quant_method") not in ("fp8", "mxfp4"):
        raise config.refusal(
            "quantization_config",
            "edgespec reads FP8 and MXFP4. Export from the original bfloat16, float16 or float32 "
            "weights",
        )


def with_scales(tensors: dict[str, ShardTensor], config: Settings) -> dict[str, Stored]:
    """Each low-precision tensor, joined with its scales."""
    settings, block = config.section("quantization_config"), None
    if settings.has("weight_block_size"):
        block = tuple(max(int(size), 1) for size in settings.numbers("weight_block_size", 2))
    joined = dict[str, Stored](
        {n: t for n, t in tensors.items() if not n.endswith(_ACTIVATION_SCALES)}
    )
    for name, tensor in tensors.items():
        stem = name.removesuffix("_blocks")
        if stem != name and (scales := tensors.get(f"{stem}_scales")) and scales.shape:
            del joined[name], joined[f"{stem}_scales"]
            joined[stem] = Mxfp4(tensor, scales)
        found = next((name + end for end in _FP8_SCALES if name + end in tensors), None)
        if tensor.dtype == "F8_E4M3" and found and len(tensor.shape) in (2, 3):
            del joined[found]
            joined[name] = Fp8(tensor, tensors[found], block)
    return joined
