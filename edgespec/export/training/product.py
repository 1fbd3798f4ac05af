"""A product with a rounded matrix, through which gradients reach its input and its scales."""

from collections.abc import Iterator
from typing import Any

import torch

_TILE_WEIGHTS = 1 << 20  # as floats they stay in a CPU's cache


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Without its own instructions, bfloat16 is far slower than float32."""
    is_fast = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if is_fast else torch.float32


class Product(torch.autograd.Function):  # type: ignore[misc]
    """Keeps no float copy of the matrix for the backward pass: all would not fit a laptop.

    `levels` are [rows, units, weights], and `scales` [rows, units]. It multiplies in `dtype`.
    """

    @staticmethod
    def forward(context: Any, x: Any, scales: Any, levels: Any, dtype: torch.dtype) -> Any:
        context.save_for_backward(x := x.to(dtype), scales, levels)
        parts = [x @ _matrix(scales[rows], levels[rows]).to(dtype).T for rows in _tiles(levels)]
        return torch.cat(parts, dim=1).float()

    @staticmethod
    def backward(context: Any, slope: Any) -> tuple[Any, Any, None, None]:
        x, scales, levels = context.saved_tensors
        of_x = torch.zeros_like(x, dtype=torch.float32) if context.needs_input_grad[0] else None
        of_scales = torch.empty_like(scales) if context.needs_input_grad[1] else None
        for rows in _tiles(levels):
            part, tile = slope[:, rows].to(x.dtype), levels[rows]
            if of_x is not None:
                of_x += part @ _matrix(scales[rows], tile).to(x.dtype)
            if of_scales is not None:
                of_scales[rows] = (part.T @ x).float().view(tile.shape).mul_(tile).sum(dim=2)
        return of_x, of_scales, None, None


def _tiles(levels: torch.Tensor) -> Iterator[slice]:
    count = max(_TILE_WEIGHTS // levels[0].numel(), 1) if levels.is_cpu else len(levels)
    return (slice(start, start + count) for start in range(0, len(levels), count))


def _matrix(scales: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    return levels.float().mul_(scales[..., None]).flatten(1)
