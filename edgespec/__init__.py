"""Fast, lossless speculative decoding of language models on laptops and phones."""

from edgespec.errors import EdgespecError
from edgespec.loading import load
from edgespec.runtime.model import Model
from edgespec.runtime.results import Chunk, Result, Stats

__all__ = ["Chunk", "EdgespecError", "Model", "Result", "Stats", "load"]
