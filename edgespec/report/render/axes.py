"""Chooses an axis's range and ticks, and places values on it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

_MOST_TICKS = 7


def compact(value: float) -> str:
    for suffix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= scale:
            return f"{value / scale:.3g}{suffix}"
    return f"{value:.3g}"


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]  # the first and the last are its ends
    write: Callable[[float], str] = compact
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """0 at the first tick and 1 at the last."""
        scale = math.log if self.logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return (scale(value) - low) / (high - low)


def linear_axis(
    title: str,
    values: Iterable[float],
    write: Callable[[float], str] = compact,
    *,
    from_zero: bool = True,
    least_step: float = 0.0,
) -> Axis:
    known = list(values)
    high = max(known, default=0) or 1
    low = 0 if from_zero else min(*known, 0.95 * high)
    rough = max((high - low) / (_MOST_TICKS - 1), least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    steps = range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)
    return Axis(title, [index * step for index in steps], write)


def log_axis(title: str, values: Iterable[float]) -> Axis:
    """For positive values."""
    known = list(values)
    low, high = min(known), max(known)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    for factors in ((1, 2, 5), (1, 3), (1,)):
        rounds = [factor * 10.0**power for power in powers for factor in factors]
        first = max(tick for tick in rounds if tick <= low)
        last = min(tick for tick in rounds if tick >= high and tick > first)
        ticks = [tick for tick in rounds if first <= tick <= last]
        if len(ticks) <= _MOST_TICKS + 1:
            break
    return Axis(title, ticks, logarithmic=True)
