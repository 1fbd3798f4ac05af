"""What a forecast needs of a device: measured here, or read from `edgespec doctor --json`."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec.device import cpu_name, default_threads, memory_bytes
from edgespec.errors import MALFORMED, EdgespecError, UsageError
from edgespec.options import check_number
from edgespec.report.estimate.speeds import Speeds, measure_speeds

VERSION = 1
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Profile:
    cpu: str
    memory: float | None  # bytes
    speeds: Speeds


def known_memory() -> int | None:
    return None if (memory := memory_bytes()) == float("inf") else int(memory)


def own_profile(types: Collection[str]) -> Profile:
    return Profile(cpu_name(), known_memory(), measure_speeds(default_threads(), types))


def read_profile(path: Path, types: Collection[str]) -> Profile:
    with path.open("rb") as file:
        if len(content := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
            raise UsageError(f"{path} has over {_MAX_BYTES >> 20} MB, so it is no device's profile")
    try:
        return _checked(json.loads(content), types)
    except (*MALFORMED, EdgespecError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise UsageError(
            f"{path} is no usable profile: {cause:.200}. Make one on that device, with edgespec "
            "doctor --json FILE"
        ) from error


def _checked(stored: Any, types: Collection[str]) -> Profile:
    def number(name: str, value: Any) -> float:
        check_number(name, value, 1e-12, 1e18)
        return float(value)

    if stored["version"] > VERSION:
        raise ValueError("it is from a newer edgespec")
    if not (speeds := stored["speeds"]):
        raise ValueError("that device has no native backend")
    decoding, prefill = (
        {kind: number(kind, speeds[part][kind]) for kind in types}
        for part in ("decoding", "prefill")
    )
    others = (number(name, speeds[name]) for name in ("attention", "layer_seconds"))
    memory = stored["memory"] and number("memory", stored["memory"])
    return Profile(str(stored["cpu"]), memory or None, Speeds(decoding, prefill, *others))
