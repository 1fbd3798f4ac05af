"""What opening a model needs to know of it, whatever its format."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from edgespec.bundle.tables import Tables
from edgespec.runtime.backends.contract import Backend
from edgespec.runtime.backends.opening import Hardware
from edgespec.runtime.depth import Depths
from edgespec.runtime.grammar import GrammarFactory
from edgespec.runtime.text.codec import TextCodec


@dataclass(frozen=True)
class Facts:
    source: str  # a hub id, or a file's or folder's name
    vocabulary: int
    hidden: int
    context: int
    precision: str  # of most matrices
    file_bytes: int
    body_bytes: int  # the weights that a pass reads before the head
    head_row_bytes: int
    body_weights: int
    trimmed_rows: int = 0  # of a draft whose stored head is trimmed
    agreement: float | None = None  # of a draft with its own target
    fingerprint: str | None = None  # of the checkpoint that edgespec made it from

    def pass_bytes(self, head_rows: int = 0) -> int:
        """With this many of the head's rows, or all for 0."""
        return self.body_bytes + self.head_row_bytes * (head_rows or self.vocabulary)


class Source(Protocol):
    @property
    def location(self) -> Path: ...

    @property
    def facts(self) -> Facts: ...

    @property
    def codec(self) -> TextCodec: ...

    @property
    def tables(self) -> Tables | None: ...

    @property
    def depths(self) -> Depths | None:
        """None for a format whose layers cannot be skipped."""

    @property
    def draft(self) -> Source | None:
        """The one that was exported with it."""

    def grammar_factory(self) -> GrammarFactory: ...

    def open(self, hardware: Hardware, context: int, kv: str | None = None) -> Backend: ...
