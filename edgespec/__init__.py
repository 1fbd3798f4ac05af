"""Fast, lossless speculative decoding of language models on laptops and phones."""

import pkgutil

# Run from a checkout, these sources hide the installed package, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from edgespec.errors import EdgespecError
from edgespec.loading import load
from edgespec.runtime.model import Model
from edgespec.runtime.results import Chunk, Result, Stats

__all__ = ["Chunk", "EdgespecError", "Model", "Result", "Stats", "load"]
