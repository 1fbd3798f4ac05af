"""What the reference wrote and predicted, kept between runs.

A case's file is float16 logits [rows, vocabulary], a JSON record, that record's length, and a seal.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from edgespec.backends.contract import Logits
from edgespec.bundle.manifest import Bundle
from edgespec.bundle.writing import workspace
from edgespec.errors import EdgespecError
from edgespec.integrity import BLANK_SEAL, check_seal, seal_file
from edgespec.report.quality.cases import Case

VERSION = 2  # raise it when the files, or the reference's arithmetic, change
MAX_BYTES = 8 << 30

_SUFFIX = ".logits"
_LENGTH_BYTES = 8
_HALF = np.dtype("<f2")
_FLOOR = -60_000.0  # within float16


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    text: str
    cut_short: bool


@dataclass(frozen=True)
class Record:
    reply: Reply
    kv_bytes_per_token: float


class Store:
    def __init__(self, folder: Path, reference: Bundle, backend: str) -> None:
        manifest = reference.manifest
        hashes = sorted((name, file.sha256) for name, file in manifest.files.items())
        architecture = manifest.target.architecture
        self._identity = repr((VERSION, hashes, architecture, manifest.text, backend))
        self._folder, self._vocabulary = folder, architecture.vocabulary
        self._row_bytes = self._vocabulary * _HALF.itemsize

    def find(self, case: Case) -> Record | None:
        """None if the file is absent or damaged."""
        path = self._path(case)
        try:
            with path.open("rb") as file:
                end = file.seek(-_LENGTH_BYTES - len(BLANK_SEAL), os.SEEK_END)
                length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
                check_seal(path, file.read().decode())
                logit_bytes = file.seek(end - length)
                fields = json.loads(file.read(length))
            record = Record(Reply(**fields["reply"]), fields["kv_bytes_per_token"])
            rows = len(case.scored) + len(record.reply.tokens)
        except (EdgespecError, OSError, ValueError, KeyError, TypeError, OverflowError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # pruning goes by last use
        return record if logit_bytes == rows * self._row_bytes else None

    def check_room(self, cases: Sequence[Case]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        needed = self._row_bytes * sum(len(case.scored) + case.max_tokens for case in cases)
        if needed > (free := shutil.disk_usage(self._folder).free):
            raise EdgespecError(
                f"the reference's logits need up to {needed / 1e9:.1f} GB in {self._folder}, "
                f"which has {free / 1e9:.1f} GB free: lower --limit, or set EDGESPEC_CACHE"
            )

    @contextlib.contextmanager
    def writing(self, case: Case) -> Iterator[BinaryIO]:
        """For `write_logits`, then `write_record`. The file appears whole or not at all."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with workspace(self._folder) as work:
            with (work / "case").open("wb") as file:
                yield file
                file.write(BLANK_SEAL.encode())
            seal_file(work / "case")
            (work / "case").replace(self._path(case))

    def reading(self, case: Case) -> BinaryIO:
        return self._path(case).open("rb")

    def read_logits(self, file: BinaryIO, rows: int) -> Logits:
        halves = np.frombuffer(file.read(rows * self._row_bytes), _HALF)
        return halves.reshape(rows, self._vocabulary).astype(np.float32)

    def prune(self, max_bytes: int = MAX_BYTES) -> None:
        """Remove the files that were used longest ago, whichever reference wrote them."""
        with contextlib.suppress(OSError):  # another run may be pruning too
            files = [(path.stat(), path) for path in self._folder.glob(f"*{_SUFFIX}")]
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
                max_bytes -= status.st_size
                if max_bytes < 0:
                    path.unlink()

    def _path(self, case: Case) -> Path:
        key = repr((self._identity, case.prompt, case.scored, case.max_tokens))
        return self._folder / (hashlib.sha256(key.encode()).hexdigest()[:32] + _SUFFIX)


def write_logits(file: BinaryIO, logits: Logits) -> None:
    """Float16 is finest near 0, so the likeliest token is put there."""
    shifted = np.maximum(logits - logits.max(axis=1, keepdims=True), _FLOOR)
    file.write(shifted.astype(_HALF).tobytes())


def write_record(file: BinaryIO, record: Record) -> None:
    text = json.dumps(dataclasses.asdict(record)).encode()
    file.write(text + len(text).to_bytes(_LENGTH_BYTES, "little"))
