"""The opt-in folder that keeps prompts' caches from run to run. `docs/prompt-cache.md` has more.

A prompt is stored in blocks, each in a file that is named for all the tokens up to its end. So
common openings are stored once, and a further turn writes only what it adds. A recurrent
model's state lies in the prompt's last block, which is marked, and serves only prompts that part
from it in its last tokens.
"""

import contextlib
import hashlib
import logging
import os
import re
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from edgespec.backends.contract import SavedCache
from edgespec.backends.pending import shared_length
from edgespec.errors import EdgespecError, UsageError
from edgespec.files import replacing
from edgespec.runtime.sequence import OPEN_TOKENS, CachedSequence

BLOCK_TOKENS = 256  # whole pages
_MAGIC, _VERSION = b"EDGEKVCH", 1
_HEADER = struct.Struct("<8sI16sII")  # magic, version, the block's key, its tokens, the pages' CRC
_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.kv")
_ABANDONED, _ABANDONED_SECONDS = re.compile(r"\.[0-9a-f]{16}\.partial"), 3600
_MOST_SIBLINGS = 256  # whose tokens are compared with a prompt's

_log = logging.getLogger("edgespec")


class _Block(NamedTuple):
    start: int
    tokens: list[int]
    parent: bytes  # the key of the block before it
    has_state: bool = False

    @property
    def key(self) -> bytes:
        return hashlib.sha256(self.parent + _packed(self.tokens) + bytes(self.has_state)).digest()[
            :16
        ]

    @property
    def name(self) -> str:
        return f"{self.parent.hex()}-{self.key.hex()}.kv"


class PromptFolder:
    def __init__(self, path: "str | os.PathLike[str]", identity: str, budget: int) -> None:
        """`identity` is all that decides a cache's bits, beside the tokens."""
        self._root = hashlib.sha256(f"{_VERSION} {identity}".encode()).digest()[:16]
        self._budget, self._has_warned = budget, False
        try:
            self._path = Path(path).expanduser().resolve()
            self._path.mkdir(0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError, ValueError) as error:
            raise EdgespecError(f"cannot keep a prompt cache in {path!s:.200}: {error}") from error
        if not os.access(self._path, os.W_OK):
            raise UsageError(f"cannot keep a prompt cache in {path}, which is read-only")

    def find(self, empty: CachedSequence, tokens: Sequence[int], least: int) -> list[_Block]:
        """The longest opening that is stored, if it reaches `least`."""
        found = (self._up_to_a_state if empty.backend.is_recurrent else self._longest)(tokens)
        return found if shared_length([t for b in found for t in b.tokens], tokens) >= least else []

    def restore(self, empty: CachedSequence, tokens: Sequence[int], found: list[_Block]) -> int:
        """Fill the sequence with what was found, and return the length that it reaches."""
        cache, stored = cast(SavedCache, empty.cache), list[int]()
        for block in found:
            if not self._load(block, cache):
                break
            stored += block.tokens
        empty.resume(stored[: shared_length(stored, tokens)])
        return len(empty.tokens)

    def save(self, sequence: CachedSequence, known: int) -> None:
        """At a prompt's end. What lies past `known` had to be run, so its files were of no use."""
        written, used = 0, list[Path]()
        try:
            for block, cache in self._to_store(sequence):
                path, end = self._path / block.name, block.start + len(block.tokens)
                if not path.exists() or min(end, len(sequence.tokens) - 1) > known:
                    pages = cache.save_pages(block.start, end)
                    if (written := written + len(pages)) > self._budget:
                        break
                    self._write(block, pages)
                    if not sequence.backend.checkpoint_bytes:
                        self._remove_shorter(block)
                used.append(path)
            now = time.time_ns()
            for depth, path in enumerate(used):  # an opening must outlast what follows it
                os.utime(path, ns=(now, now - 1000 * depth))
            if written:
                self._trim()
        except OSError as error:
            if not self._has_warned:
                _log.warning("cannot write the prompt cache in %s: %s", self._path, error.strerror)
            self._has_warned = True

    def _to_store(self, sequence: CachedSequence) -> Iterator[tuple[_Block, SavedCache]]:
        cache = cast(SavedCache, sequence.cache)
        if not sequence.backend.is_recurrent:
            yield from ((block, cache) for block in self._blocks(sequence.tokens))
            return
        for each in filter(None, (cache, cast(SavedCache | None, sequence.longest_part))):
            blocks = list(self._blocks(sequence.tokens[: max(each.length - OPEN_TOKENS, 0) + 1]))
            last = blocks.pop()
            yield from ((block, cache) for block in blocks if each is cache)
            yield (
                last._replace(tokens=sequence.tokens[last.start : each.length], has_state=True),
                each,
            )

    def _longest(self, tokens: Sequence[int]) -> list[_Block]:
        found: list[_Block] = []
        for wanted in self._blocks(tokens):
            if not (block := self._nearest(wanted)):
                break
            found.append(block)
            if block.tokens != wanted.tokens:
                break
        return found

    def _up_to_a_state(self, tokens: Sequence[int]) -> list[_Block]:
        found, before, reached = list[_Block](), list[_Block](), 0
        for wanted in self._blocks(tokens):
            rest = list(tokens[wanted.start : wanted.start + BLOCK_TOKENS + OPEN_TOKENS])
            for block in self._siblings(wanted._replace(has_state=True)):
                shared = shared_length(block.tokens, rest)
                if len(block.tokens) - shared <= OPEN_TOKENS and block.start + shared > reached:
                    found, reached = [*before, block], block.start + shared
            if not (self._path / wanted.name).exists():
                break
            before.append(wanted)
        return found

    def _blocks(self, tokens: Sequence[int]) -> Iterator[_Block]:
        parent = self._root
        for start in range(0, len(tokens), BLOCK_TOKENS):
            yield (block := _Block(start, list(tokens[start : start + BLOCK_TOKENS]), parent))
            parent = block.key

    def _nearest(self, wanted: _Block) -> _Block | None:
        if len(wanted.tokens) == BLOCK_TOKENS and (self._path / wanted.name).exists():
            return wanted
        # Of equals the shortest, since a longer one may have given back pages that are needed.
        siblings = sorted(self._siblings(wanted), key=lambda block: len(block.tokens))
        return max(siblings, key=lambda b: shared_length(b.tokens, wanted.tokens), default=None)

    def _siblings(self, block: _Block) -> Iterator[_Block]:
        for _, _, path in self._files(block.parent.hex())[:_MOST_SIBLINGS]:
            try:
                with path.open("rb") as file:  # closed before the caller may remove it
                    count = _HEADER.unpack(file.read(_HEADER.size))[3]
                    packed = file.read(4 * min(count, BLOCK_TOKENS + OPEN_TOKENS))
                sibling = block._replace(tokens=np.frombuffer(packed, "<u4").tolist())
            except (OSError, struct.error, ValueError):
                continue
            if sibling.name == path.name:
                yield sibling

    def _load(self, block: _Block, cache: SavedCache) -> bool:
        """A file that is damaged, foreign or another user's is passed over, and later replaced."""
        with contextlib.suppress(OSError, ValueError), (self._path / block.name).open("rb") as file:
            state = os.fstat(file.fileno())
            if state.st_size > self._budget or state.st_uid != getattr(os, "geteuid", int)():
                return False
            opening, pages = file.read(_HEADER.size + 4 * len(block.tokens)), file.read()
            if opening == _opening(block, pages):
                cache.load_pages(block.start, block.start + len(block.tokens), pages)
                return True
        return False

    def _write(self, block: _Block, pages: bytes) -> None:
        """Not flushed: a file that a power cut spoils fails its check."""
        with replacing(self._path / block.name) as partial:
            partial.touch(0o600, exist_ok=False)
            with partial.open("wb") as file:
                file.writelines([_opening(block, pages), pages])

    def _remove_shorter(self, block: _Block) -> None:
        for other in self._siblings(block):
            if len(other.tokens) == shared_length(other.tokens, block.tokens) < len(block.tokens):
                (self._path / other.name).unlink(missing_ok=True)

    def _trim(self) -> None:
        total = 0
        for _, size, path in self._files():
            if (total := total + size) > self._budget:
                path.unlink(missing_ok=True)

    def _files(self, prefix: str = "") -> list[tuple[int, int, Path]]:
        """Ours alone, each with its time and size, the latest first."""
        files = []
        with contextlib.suppress(OSError), os.scandir(self._path) as entries:
            for entry in (each for each in entries if each.name.startswith(prefix)):
                with contextlib.suppress(OSError):  # another process has just removed it
                    state, path = entry.stat(), Path(entry)
                    is_old = time.time() - state.st_mtime > _ABANDONED_SECONDS
                    if _OURS.fullmatch(entry.name) and entry.is_file():
                        files.append((state.st_mtime_ns, state.st_size, path))
                    elif is_old and _ABANDONED.fullmatch(entry.name):
                        path.unlink()
        return sorted(files, reverse=True)


def _opening(block: _Block, pages: bytes) -> bytes:
    header = _HEADER.pack(_MAGIC, _VERSION, block.key, len(block.tokens), zlib.crc32(pages))
    return header + _packed(block.tokens)


def _packed(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, "<u4").tobytes()
