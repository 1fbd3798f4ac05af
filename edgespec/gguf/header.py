"""Reads and checks the header of a GGUF file, which may have come from anywhere.

The gguf package's reader trusts every count, and takes seconds over a large vocabulary.
"""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from edgespec.errors import EdgespecError
from edgespec.gguf import keys
from edgespec.integrity import check_seal, sealed_size

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 << 20
_MAX_ENTRIES = 1 << 22  # of all lists together
_MAX_NAMES = 1 << 16  # keys, or tensors
_MAX_DIMENSIONS = 4
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9

Value = TypeVar("Value", int, float, str, bool, list[Any])


@dataclass(frozen=True)
class GgufTensor:
    kind: str  # such as Q4_0
    shape: tuple[int, ...]  # outputs first, as numpy has it
    offset: int  # in the file
    nbytes: int  # 0 if the kind is newer than the gguf package


@dataclass(frozen=True)
class GgufHeader:
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """A key with no default must be there."""
        value = self.metadata.get(key, default)
        if value is None:
            raise self.damage(f"it lacks {key}")
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.damage(f"{key} is {value!r:.60}, which is no usable {kind.__name__}")
        return value

    def token_ids(self, key: str) -> list[int]:
        ids, size = self.get(key, list, []), len(self.get("tokenizer.ggml.tokens", list))
        if not all(type(id) is int and 0 <= id < size for id in ids):
            raise self.damage(f"{key} is no list of token ids")
        return ids

    @property
    def files(self) -> dict[str, str]:
        """The hashes of the tables and licences that were exported with it, by name."""
        entries = (str(entry).partition(" ") for entry in self.get(keys.FILES, list, []))
        return {name: sha256 for sha256, _, name in entries}

    @property
    def is_as_exported(self) -> bool:
        """llama.cpp's quantiser keeps our keys in the files that it makes of ours."""
        seal = self.get(keys.SEAL, str, "")
        resized = bool(seal) and sealed_size(seal) != self.path.stat().st_size
        return keys.FORMAT in self.metadata and not resized

    def check_ours(self) -> None:
        """Refuse a file of edgespec's that is damaged, or too new."""
        if (version := self.get(keys.FORMAT, int, 0)) > keys.VERSION:
            raise EdgespecError(f"{self.path} has edgespec's version {version}; upgrade edgespec")
        if version > 1 or keys.SEAL in self.metadata:
            check_seal(self.path, self.get(keys.SEAL, str))

    def damage(self, what: str) -> EdgespecError:
        return EdgespecError(f"{self.path} is damaged: {what}")


def read_header(path: Path) -> GgufHeader:
    try:
        if not path.is_file():
            raise EdgespecError(f"{path} is missing")
        with path.open("rb") as file:
            return _Reader(path, file).header()
    except OSError as error:
        raise EdgespecError(f"cannot read {path}: {error.strerror}") from error


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._size = path, file, path.stat().st_size
        self._place, self._reading, self._entries = 0, "its header", 0

    def header(self) -> GgufHeader:
        if (start := self._file.read(8))[:4] != MAGIC:
            if start == b"version ":
                raise EdgespecError(f"{self._path} is a Git LFS pointer; run `git lfs pull`")
            raise EdgespecError(f"{self._path} is not a GGUF file: it does not begin with GGUF")
        self._place = self._file.seek(len(MAGIC))
        if (version := self._number("I")) not in (2, 3):
            raise EdgespecError(
                f"{self._path} has GGUF version {version}; edgespec reads 2 and 3, little-endian"
            )
        tensor_count, key_count = self._count(_MAX_NAMES), self._count(_MAX_NAMES)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name(metadata, "the key")
            metadata[key] = self._value(self._number("I"))
        entries: dict[str, tuple[tuple[int, ...], int, int]] = {}
        for _ in range(tensor_count):
            name = self._name(entries, "the tensor")
            if not 0 < (dimensions := self._number("I")) <= _MAX_DIMENSIONS:
                raise self._damage(f"has {dimensions} dimensions")
            shape = tuple(self._numbers("Q", dimensions)[::-1])
            entries[name] = shape, self._number("I"), self._number("Q")
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise EdgespecError(f"{self._path} is damaged: its alignment is no power of two")
        data = self._place + -self._place % alignment
        tensors = {name: self._tensor(name, data, *entry) for name, entry in entries.items()}
        return GgufHeader(self._path, metadata, tensors)

    def _tensor(
        self, name: str, data: int, shape: tuple[int, ...], kind: int, offset: int
    ) -> GgufTensor:
        from gguf import GGML_QUANT_SIZES

        self._reading = f"the tensor {name!a:.80}"
        known = next((each for each in GGML_QUANT_SIZES if each == kind), None)
        block, block_bytes = (1, 0) if known is None else GGML_QUANT_SIZES[known]
        if shape[-1] % block:
            raise self._damage("is no whole number of blocks wide")
        nbytes = math.prod(shape) // block * block_bytes
        if (end := data + offset + nbytes) > self._size:
            raise EdgespecError(
                f"{self._path} is truncated: it has {self._size:,} bytes, "
                f"and {self._reading} ends at {end:,}"
            )
        return GgufTensor(
            f"type {kind}" if known is None else known.name, shape, data + offset, nbytes
        )

    def _name(self, taken: Mapping[str, object], what: str) -> str:
        name = self._text()
        self._reading = f"{what} {name!a:.80}"
        if name in taken:
            raise self._damage("appears twice")
        return name

    def _value(self, kind: int, count: int | None = None) -> Any:
        if kind == _ARRAY and count is None:
            kind, count = self._number("I"), self._count(_MAX_ENTRIES - self._entries)
            self._entries += count
            return self._value(kind, count)
        if kind == _STRING:
            return self._text() if count is None else [self._text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self._damage("is a list of lists" if kind == _ARRAY else "has an unknown type")
        code = _NUMBERS[kind]
        return self._number(code) if count is None else list(self._numbers(code, count))

    def _count(self, most: int) -> int:
        if (count := self._number("Q")) > most:
            raise self._damage(f"has {count:,} entries, and there is room for {most:,}")
        return int(count)

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack(self._take(layout.size))

    def _take(self, count: int) -> bytes:
        self._place += count
        if self._place > self._size:
            raise EdgespecError(f"{self._path} is truncated or damaged: it ends in {self._reading}")
        if self._place > MAX_HEADER_BYTES:
            raise self._damage(f"takes the header past {MAX_HEADER_BYTES >> 20} MB")
        return self._file.read(count)

    def _damage(self, what: str) -> EdgespecError:
        return EdgespecError(f"{self._path} is damaged: {self._reading} {what}")
