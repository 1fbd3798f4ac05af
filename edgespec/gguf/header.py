"""Reads and checks the header of a GGUF file, which may have come from anywhere.

The gguf package's reader trusts every count, and takes seconds over a large vocabulary.
"""

import json
import math
import re
import struct
from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from edgespec.cache import file_states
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
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.ASCII | re.DOTALL | re.IGNORECASE)
_MERGES = "tokenizer.ggml.merges"
_SHARED_BY_PARTS = ("split.count", "split.tensors.count")
# The types that the native backend runs, by number: a name, and a block's weights and bytes.
# The gguf package knows the rest, but is slow to import.
_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    20: ("IQ4_NL", 32, 18),
    23: ("IQ4_XS", 256, 136),
    30: ("BF16", 1, 2),
    39: ("MXFP4", 32, 17),
}
NATIVE_TYPES = tuple(name for name, _, _ in _TYPES.values())

Value = TypeVar("Value", int, float, str, bool, list[Any])


@dataclass(frozen=True)
class GgufTensor:
    kind: str  # such as Q4_0
    shape: tuple[int, ...]  # outputs first, as numpy has it
    path: Path  # of the part that holds it
    offset: int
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

    @property
    def parts(self) -> list[Path]:
        return list(dict.fromkeys([self.path, *(each.path for each in self.tensors.values())]))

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
    """Of a whole file, or of a first part, with the tensors of all parts."""
    first = _read_part(path)
    if (count := first.get("split.count", int, 1)) <= 1:
        return first
    if len(paths := named_parts(path)) != count:
        raise EdgespecError(
            f"{path} is one of {count} parts, which are found by names such as "
            f"model-00001-of-{count:05}.gguf"
        )
    if path != paths[0]:
        raise EdgespecError(f"{path} is not the first of its parts: name {paths[0].name}")
    tensors: dict[str, GgufTensor] = {}
    for number, place in enumerate(paths):
        if not place.exists():
            raise EdgespecError(f"{place} is missing: it is part {number + 1} of {count}")
        part = _read_part(place) if number else first
        same = all(part.metadata.get(k) == first.metadata.get(k) for k in _SHARED_BY_PARTS)
        if not same or part.get("split.no", int) != number or tensors.keys() & part.tensors.keys():
            raise EdgespecError(f"{place} is not part {number + 1} of {path.name}")
        tensors |= part.tensors
        if len(tensors) > _MAX_NAMES:
            raise first.damage(f"its parts have more than {_MAX_NAMES:,} tensors")
    if len(tensors) != first.get("split.tensors.count", int, len(tensors)):
        raise first.damage(f"its parts have {len(tensors)} tensors, which is not what it lists")
    return GgufHeader(path, first.metadata, tensors)


def named_parts(path: Path) -> list[Path]:
    """By its name alone."""
    if not (named := _PART.fullmatch(path.name)):
        return [path]
    stem, _, count, suffix = named.groups()
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}{suffix}") for n in range(int(count))]


def states_of_parts(path: Path) -> list[list[tuple[str, int, int]]]:
    """Changes with any part of a split file, or with any file of a folder."""
    return [file_states(part) for part in named_parts(path) if part.exists()]


def _read_part(path: Path) -> GgufHeader:
    try:
        if not path.is_file():
            raise EdgespecError(f"{path} is missing")
        with path.open("rb") as file:
            return _Reader(path, file).header()
    except OSError as error:
        raise EdgespecError(f"cannot read {path}: {error.strerror}") from error


def _rare_type(kind: int) -> tuple[str, int, int]:
    unknown = f"type {kind}", 1, 0
    try:
        from gguf import GGML_QUANT_SIZES
    except ImportError:  # on Android, or in a frozen program
        return unknown
    known = ((each.name, *sizes) for each, sizes in GGML_QUANT_SIZES.items() if each == kind)
    return next(known, unknown)


class _Metadata(UserDict[str, Any]):
    """Holds the merges as JSON: as a list, Gemma 4's take 50 MB."""

    def __getitem__(self, key: str) -> Any:
        return json.loads(self.data[key]) if key == _MERGES else self.data[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.data[key] = json.dumps(value, ensure_ascii=False).encode() if key == _MERGES else value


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
        metadata = _Metadata()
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
        in_order = sorted(tensors, key=lambda name: tensors[name].offset)
        for name, following in pairwise(name for name in in_order if tensors[name].nbytes):
            if tensors[name].offset + tensors[name].nbytes > tensors[following].offset:
                self._reading = f"the tensor {name!a:.80}"
                raise self._damage(f"overlaps {following!a:.80}")
        return GgufHeader(self._path, metadata, tensors)

    def _tensor(
        self, name: str, data: int, shape: tuple[int, ...], kind: int, offset: int
    ) -> GgufTensor:
        self._reading = f"the tensor {name!a:.80}"
        called, block, block_bytes = _TYPES.get(kind) or _rare_type(kind)
        if shape[-1] % block:
            raise self._damage("is no whole number of blocks wide")
        nbytes = math.prod(shape) // block * block_bytes
        if (end := data + offset + nbytes) > self._size:
            raise EdgespecError(
                f"{self._path} is truncated: it has {self._size:,} bytes, "
                f"and {self._reading} ends at {end:,}"
            )
        return GgufTensor(called, shape, self._path, data + offset, nbytes)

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
