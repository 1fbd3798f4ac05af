"""Readings kept in the cache as they are taken, so that a later run need not take them again."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from edgespec.cache import shelf, short_hash
from edgespec.names.records import read_record, write_record
from edgespec.report.peers.contract import Timing


@dataclass(frozen=True)
class Reading:
    prefill: float  # tokens a second
    decoding: float  # 0 if the answer had one token

    @staticmethod
    def of(prompt_tokens: int, timing: Timing) -> "Reading":
        prefill, decoding = timing.prefill_seconds, timing.decode_seconds
        return Reading(
            prompt_tokens / prefill if prefill else 0.0,
            (len(timing.tokens) - 1) / decoding if decoding else 0.0,
        )


@dataclass(frozen=True)
class _Record:
    readings: dict[str, tuple[float, float, float]]  # prefill, decoding, and when it was taken


class Notebook:
    def __init__(self, kind: str, subject: object, kept_seconds: float = float("inf")) -> None:
        """`subject` holds all that the readings depend on."""
        self._path = shelf("peers") / f"{kind}-{short_hash(subject)}.json"
        self._readings: dict[str, tuple[float, float, float]] = {}
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):  # damaged
            self._readings = {
                key: (float(prefill), float(decoding), float(when))
                for key, (prefill, decoding, when) in read_record(self._path)["readings"].items()
                if time.time() - when < kept_seconds
            }
        self._inherited = set(self._readings)

    def reading(self, what: object, take: Callable[[], Reading]) -> Reading:
        if (key := short_hash(what)) not in self._readings:
            taken = take()
            self._readings[key] = taken.prefill, taken.decoding, time.time()
            write_record("peers", self._path.name, _Record(self._readings))
        return Reading(*self._readings[key][:2])

    def is_from_earlier_run(self, what: object) -> bool:
        return short_hash(what) in self._inherited

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
