"""Checks of single arguments, with errors that name them."""

import math
import numbers
from collections.abc import Collection

from edgespec.errors import UsageError


def check_integer(name: str, value: object, least: int, most: float = math.inf) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= int(value) <= most:  # type: ignore[call-overload]
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise UsageError(f"{name} must be a whole number {span}, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_number(name: str, value: object, least: float, most: float) -> None:
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise UsageError(f"{name} must be a number from {least} to {most}, not {value!r}")
