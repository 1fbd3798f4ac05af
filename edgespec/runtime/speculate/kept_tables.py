"""The opt-in file that keeps what the `suffix` and `recycle` drafters learnt, from run to run."""

import contextlib
import hashlib
import logging
import os
import struct
import zlib
from pathlib import Path

import numpy as np

from edgespec.bundle.tables import KEY_TOKENS, Tables, format_tables, parse_tables
from edgespec.errors import EdgespecError, UsageError
from edgespec.files import write_whole
from edgespec.runtime.speculate.drafters.contract import CANDIDATES
from edgespec.runtime.speculate.drafters.recycling import RecyclingDrafter
from edgespec.runtime.speculate.drafters.suffix import SuffixDrafter
from edgespec.runtime.speculate.tree import Context
from edgespec.sources import Source

_MAGIC, _VERSION = b"EDGEKEPT", 1
# Magic, version, the tokenizer's mark, the CRC-32 of all that follows, and the tokens of text.
_HEADER = struct.Struct("<8sI16sII")
_MAX_BYTES = 16 << 20
_MARKED_EVERY = 7  # tokens

_log = logging.getLogger("edgespec")


class KeptTables:
    def __init__(self, path: "str | os.PathLike[str]", source: Source) -> None:
        """Refuses a file that saving would destroy, or a place where it would fail."""
        self._vocabulary, tokenizer = source.facts.vocabulary, source.codec.tokenizer
        marked = map(tokenizer.token_bytes, range(0, self._vocabulary, _MARKED_EVERY))
        self._mark = hashlib.sha256(b"\0".join(marked)).digest()[:16]
        self._text: list[int] = []
        self._recycled: dict[Context, tuple[list[int], list[float]]] = {}
        try:
            self._path = Path(path).expanduser().resolve()
            if not self._path.parent.is_dir() or not os.access(self._path.parent, os.W_OK):
                raise UsageError(
                    f"cannot keep tables in {path}: its folder is missing or read-only"
                )
            if self._path.exists() and not self._path.is_file():
                raise UsageError(f"cannot keep tables in {path}, which is not a file")
            with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
                if content := file.read(_MAX_BYTES):
                    self._read(content)
        except (OSError, RuntimeError, ValueError) as error:
            raise EdgespecError(f"cannot keep tables in {path!s:.200}: {error}") from error

    def teach(self, suffix: SuffixDrafter, recycling: RecyclingDrafter) -> None:
        suffix.begin([0, *self._text], 0)
        recycling.live.update(self._recycled)

    def save(self, suffix: SuffixDrafter, recycling: RecyclingDrafter) -> None:
        text, live = np.array(suffix.text.copy(), "<i4"), recycling.live.copy()
        keys = np.full((len(live), KEY_TOKENS), -1, np.int32)
        successors = np.zeros((len(live), CANDIDATES), np.int32)
        logprobs = np.full((len(live), CANDIDATES), -np.inf, np.float32)
        for row, (key, (tokens, values)) in enumerate(live.items()):
            keys[row, -len(key) :] = key
            successors[row, : len(tokens)], logprobs[row, : len(values)] = tokens, values
        tables = Tables(np.empty(0, np.int32), keys, successors, np.fmin(logprobs, 0))
        body = text.tobytes() + format_tables(tables)
        header = _HEADER.pack(_MAGIC, _VERSION, self._mark, zlib.crc32(body), len(text))
        try:
            write_whole(self._path, header + body, mode=0o600)
        except OSError as error:
            _log.warning("cannot write %s: %s", self._path, error.strerror)

    def _read(self, content: bytes) -> None:
        magic, version, mark, crc, count = _HEADER.unpack_from(content.ljust(_HEADER.size, b"\0"))
        if magic != _MAGIC:
            raise UsageError(f"{self._path} holds something other than tables: name a new file")
        if version > _VERSION:
            raise EdgespecError(f"{self._path} has version {version}; upgrade edgespec to read it")
        body = content[_HEADER.size :]
        if is_whole := len(body) > 4 * count and zlib.crc32(body) == crc:
            if mark != self._mark:
                raise UsageError(f"{self._path} is for a model with other tokens: name a new file")
            text = np.frombuffer(body, "<u4", count)
            is_whole = bool((text < self._vocabulary).all())
        if not is_whole:
            _log.warning("%s is damaged, so its tables start afresh", self._path)
            return
        tables = parse_tables(body[4 * count :], self._path, self._vocabulary)
        rows = zip(tables.successors.tolist(), tables.logprobs.tolist(), strict=True)
        keys = (tuple(token for token in key if token >= 0) for key in tables.keys.tolist())
        self._text, self._recycled = text.tolist(), dict(zip(keys, rows, strict=True))
