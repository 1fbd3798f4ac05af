"""Spends a budget of bytes on the matrices that repay more bits best."""

import heapq
from collections.abc import Mapping, Sequence

from edgespec.bundle.layout import Shape
from edgespec.bundle.manifest import BLOCK, GGUF_UNITS, Precision, Tensor
from edgespec.quant.grid import GRIDS

ON_ONNX: tuple[Precision, ...] = ("int4", "int8")
FINEST: tuple[Precision, ...] = ("iq4_xs", "iq4_nl", "q5_0", "q6_k", "int8")


def matrix_bytes(shape: Shape, precision: Precision) -> int:
    return Tensor(precision, shape, 0, None if precision in GGUF_UNITS else 0).nbytes


def ladder(shape: Shape, precisions: Sequence[Precision]) -> list[Precision]:
    """Those whose units divide its rows, the smallest first."""
    fitting = [p for p in precisions if shape[1] % GGUF_UNITS.get(p, (BLOCK,))[0] == 0]
    return [p for p in fitting if p != "iq4_nl" or "iq4_xs" not in fitting]  # nearly no better


def allocate(
    harms: Mapping[str, float],
    shapes: Mapping[str, Shape],
    precisions: Sequence[Precision],
    budget: float,
) -> dict[str, Precision]:
    """`harms` are those of int4. Each step goes to the matrix that gains most for its bytes."""
    ladders = {name: ladder(shapes[name], precisions) for name in harms}
    budget -= sum(matrix_bytes(shapes[name], each[0]) for name, each in ladders.items())
    steps: list[tuple[float, str, int]] = []

    def offer(name: str) -> None:
        if len(ladders[name]) > 1:
            now, then = ladders[name][:2]
            price = matrix_bytes(shapes[name], then) - matrix_bytes(shapes[name], now)
            gain = harms[name] * (GRIDS[now].error - GRIDS[then].error)
            heapq.heappush(steps, (-gain / price, name, price))

    for name in harms:
        offer(name)
    while steps:
        _, name, price = heapq.heappop(steps)
        if price <= budget:
            budget -= price
            del ladders[name][0]
            offer(name)
    return {name: each[0] for name, each in ladders.items()}
