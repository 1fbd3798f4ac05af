"""The file of what export learnt from the target's answers: token ranking and successors."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.errors import EdgespecError
from edgespec.integrity import OpenFile

KEY_TOKENS = 3
_MAGIC, _VERSION = b"EDGESPEC", 1
_HEADER = struct.Struct("<8s4I")  # magic, version, ranked tokens, keys, successors a key
_MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class Tables:
    ranking: NDArray[np.int32]  # [ranked], the most used token first
    keys: NDArray[np.int32]  # [keys, KEY_TOKENS], shorter ones padded in front with -1
    successors: NDArray[np.int32]  # [keys, width], likeliest first
    logprobs: NDArray[np.float32]  # [keys, width]

    def rows_by_key(self) -> dict[int, int]:
        """By the hash of a key's tuple, which takes a third of the tuple's memory."""
        rows: dict[int, int] = {}
        lengths = (self.keys >= 0).sum(axis=1)
        for length in range(1, KEY_TOKENS + 1):
            chosen = np.flatnonzero(lengths == length)
            keys = zip(*self.keys[chosen, -length:].T.tolist(), strict=True)
            rows.update(zip(map(hash, keys), chosen.tolist(), strict=True))
        return rows


def write_tables(path: Path, tables: Tables) -> None:
    path.write_bytes(format_tables(tables))


def format_tables(tables: Tables) -> bytes:
    header = _HEADER.pack(_MAGIC, _VERSION, len(tables.ranking), *tables.successors.shape)
    integers = (each.astype("<i4") for each in (tables.ranking, tables.keys, tables.successors))
    return b"".join(
        [header, *(each.tobytes() for each in integers), tables.logprobs.astype("<f4").tobytes()]
    )


def read_tables(bundle: Bundle, model: StoredModel | None = None) -> Tables | None:
    """A draft has its own only if it has its own tokenizer."""
    model, learnt = model or bundle.manifest.target, bundle.manifest.speculation
    if learnt and (
        name := learnt.tables if bundle.manifest.is_target(model) else learnt.draft_tables
    ):
        return read_tables_file(bundle.file(name), model.architecture.vocabulary)
    return None


def read_tables_file(file: OpenFile, vocabulary: int) -> Tables:
    if file.size > _MAX_BYTES:
        raise EdgespecError(f"{file.path} is larger than {_MAX_BYTES >> 20} MB")
    return parse_tables(file.read(), file.path, vocabulary)


def parse_tables(content: bytes, path: Path, vocabulary: int) -> Tables:
    damaged = EdgespecError(f"{path} is damaged; export the bundle again")
    magic, version, ranked, keys, width = _HEADER.unpack_from(content.ljust(_HEADER.size))
    if magic == _MAGIC and version > _VERSION:
        raise EdgespecError(f"{path} has format version {version}; upgrade edgespec to read it")
    sizes = np.cumsum([ranked, keys * KEY_TOKENS, keys * width, keys * width], dtype=np.float64)
    if magic != _MAGIC or len(content) != _HEADER.size + 4 * sizes[-1]:
        raise damaged
    parts = np.split(np.frombuffer(content, "<i4", offset=_HEADER.size), sizes[:-1].astype(int))
    tables = Tables(
        parts[0],
        parts[1].reshape(keys, KEY_TOKENS),
        parts[2].reshape(keys, width),
        parts[3].view("<f4").reshape(keys, width),
    )
    in_range = all(((t >= 0) & (t < vocabulary)).all() for t in (tables.ranking, tables.successors))
    if not in_range or len(np.unique(tables.ranking)) != ranked or not (tables.logprobs <= 0).all():
        raise damaged
    return tables
