"""A reader of tokenizer.json in pure Python, for devices without the `tokenizers` package."""

from edgespec.text.fallback.pipeline import read_tokenizer

__all__ = ["read_tokenizer"]
