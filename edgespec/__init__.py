"""Fast, lossless speculative decoding of language models on laptops and phones."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from edgespec.errors import EdgespecError

# Run from a checkout, these sources hide the installed package, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)
__all__ = [
    "Chunk",
    "EdgespecError",
    "LoRADrop",
    "Model",
    "Result",
    "SkipDecode",
    "Stats",
    "export_model",
    "load",
]

if TYPE_CHECKING:
    from edgespec.export.api import export_model
    from edgespec.loading import load
    from edgespec.runtime.early_exit import LoRADrop, SkipDecode
    from edgespec.runtime.model import Model
    from edgespec.runtime.results import Chunk, Result, Stats
else:
    # Imported on first use, since numpy alone would take most of an application's start-up.
    _HOMES = {"load": "loading", "export_model": "export.api", "Model": "runtime.model"}
    _HOMES |= dict.fromkeys(("LoRADrop", "SkipDecode"), "runtime.early_exit")

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'edgespec' has no attribute {name!r}")
        home = _HOMES.get(name, "runtime.results")
        return getattr(importlib.import_module(f"edgespec.{home}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
