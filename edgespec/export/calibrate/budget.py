"""Which matrices of the target get more bits: by default, with `best`, and under a budget."""

import math
from collections.abc import Mapping

import numpy as np

from edgespec.backends.native.extension import why_not_native
from edgespec.bundle.layout import ALIGNMENT, MTP, Shape, head_name, is_delicate, tables
from edgespec.bundle.manifest import Precision
from edgespec.errors import UsageError
from edgespec.export.calibrate.conversion import kept_precisions
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.recipe import Recipe
from edgespec.export.weight_file import place_tensors
from edgespec.quant.allocation import FINEST, ON_ONNX, allocate, ladder, matrix_bytes
from edgespec.quant.grid import dequantize, quantize

# Bits a weight, scales included. `best` may spend what llama.cpp's Q4_K_M does.
_LAYER_BITS, _HEAD_BITS = 4.82, 6.56
# Harm a weight, against the layers' mean. The first two are from SmolLM2-1.7B's Fisher information.
_HEAD_HARM, _TABLE_HARM, _DRAFTING_HARM = 2.2, 0.5, 0.05
# Squared error over a typical column's mean square. SmolLM2's have 0.008 to 0.013, SmolLM3's 0.031.
_MOST_TABLE_ERROR = 0.02
_TABLE_ROWS = 4096
_FRAGILITY = 4  # such a table's harm, against a usual one's


class Budget:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        """Refuses one that no rounding fits."""
        self._names, kept = checkpoint.tensor_names, kept_precisions(checkpoint, None)
        self.kept: dict[str, Precision] = {n: p for n, p in kept.items() if p == "mxfp4"}
        shapes = {name: checkpoint.shape(name) for name in self._names}
        self._shapes = {
            name: shape
            for name, shape in shapes.items()
            if len(shape) == 2 and not is_delicate(name) and name not in self.kept
        }
        needs_graphs = recipe.weights or recipe.fixed_rows or why_not_native()
        self._grids = ON_ONNX if needs_graphs else FINEST
        lowest = {name: ladder(shape, self._grids)[0] for name, shape in self._shapes.items()}
        placed = place_tensors(checkpoint, "int4", lowest | self.kept, None)
        sizes = {name: tensor.nbytes for name, tensor in placed.items()}
        padding = 2 * ALIGNMENT * len(placed)
        weights, least = sum(map(math.prod, shapes.values())), sum(sizes.values()) + padding
        allowed = recipe.size * 1e6 if recipe.size else (recipe.bits or 0) * weights / 8
        if allowed < least:
            bits, size = math.ceil(800 * least / weights) / 100, math.ceil(least / 1e4) / 100
            raise UsageError(f"{checkpoint.name} needs at least --bits {bits}, or --size {size}")
        self._bytes = allowed - least + sum(sizes[name] for name in lowest)
        self._fragility = _FRAGILITY if has_fragile_table(checkpoint) else 1

    def spend(self, harms: Mapping[str, float]) -> dict[str, Precision]:
        """`harms` hold those of the layers' matrices that were measured."""
        sizes = {name: math.prod(shape) for name, shape in self._shapes.items()}
        measured = {name: harms[name] for name in sizes if name in harms}
        mean = sum(measured.values()) / max(sum(map(sizes.__getitem__, measured)), 1) or 1

        def presumed(name: str) -> float:
            share = _HEAD_HARM * (name == head_name(self._names))
            share += _TABLE_HARM * (name in tables(self._names))
            share *= self._fragility
            return mean * sizes[name] * (_DRAFTING_HARM if name.startswith(MTP) else share or 1)

        every = {name: presumed(name) for name in sizes} | measured
        return allocate(every, self._shapes, self._grids, self._bytes)


def has_fragile_table(checkpoint: Checkpoint) -> bool:
    """Whether a tied table has columns so large that 4 bits would drown their neighbours.

    Channel scaling cures that in other matrices, but lookups would see it.
    """
    if head_name(checkpoint.tensor_names) != "embedding":
        return False
    rows = checkpoint.read("embedding", slice(0, _TABLE_ROWS))
    error = np.square(dequantize(quantize(rows, "int4")) - rows).mean()
    return bool(error > _MOST_TABLE_ERROR * np.median(np.square(rows).mean(axis=0)))


def most_repaying(harms: Mapping[str, float], shapes: Mapping[str, Shape]) -> dict[str, Precision]:
    """The layers' matrices that get 8 bits with `best`, whose head has them already."""
    harms = {name: harm for name, harm in harms.items() if name in shapes}
    bits = _LAYER_BITS * sum(math.prod(shapes[name]) for name in harms)
    bits += _HEAD_BITS * math.prod(shapes["embedding"])
    chosen = allocate(harms, shapes, ON_ONNX, bits / 8 - matrix_bytes(shapes["embedding"], "int8"))
    return {name: precision for name, precision in chosen.items() if precision == "int8"}
