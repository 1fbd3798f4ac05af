"""Measures how fast this machine multiplies int8 values, which is what bounds prefill."""

from edgespec.backends.native.extension import chosen_kernels, why_not_native

_REPEATS = 10


def int8_peak(threads: int) -> float | None:
    """Multiply-adds a second, in bare dot-product instructions. None without vector kernels."""
    if why_not_native() or (kernels := chosen_kernels()) == "scalar":
        return None
    from edgespec import _native

    return max(_native.time_dots(_native.Pool(threads), kernels, _REPEATS))
