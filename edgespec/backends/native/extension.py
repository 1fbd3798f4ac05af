"""Finds the compiled extension, and the kernels to use in it."""

import importlib
import os
import sys

from edgespec.errors import EdgespecError

_TOOLS = {
    "win32": "LLVM's Clang with Visual Studio's C++ build tools, or MinGW-w64",
    "darwin": "Apple's compiler with `xcode-select --install`",
}
MISSING = (
    "edgespec was installed without its C++ extension; install "
    + _TOOLS.get(sys.platform, "GCC or Clang and Python's headers")
    + ", then install edgespec again"
)


def kernel_sets() -> list[str]:
    """The sets that this CPU can run, slowest first. Empty without the extension."""
    try:
        names: list[str] = importlib.import_module("edgespec._native").kernel_sets()
    except ImportError:
        return []
    return names


def chosen_kernels() -> str:
    available = kernel_sets()
    if not available:
        raise EdgespecError(f"the native backend is missing: {MISSING}")
    forced = os.environ.get("EDGESPEC_ISA")
    if forced and forced not in available:
        raise EdgespecError(f"EDGESPEC_ISA is {forced!r}, but this CPU runs {', '.join(available)}")
    return forced or available[-1]


def why_not_native() -> str | None:
    """What keeps `native` from being the default, if anything."""
    available = kernel_sets()
    if not available:
        return MISSING
    if available == ["scalar"] and not os.environ.get("EDGESPEC_ISA"):
        return "edgespec has no vector kernels for this CPU"
    return None
