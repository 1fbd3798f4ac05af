"""Small versioned files in the cache. One that is lost or cannot be written costs no load."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from edgespec.cache import Shelf, shelf
from edgespec.errors import EdgespecError
from edgespec.files import write_whole

_VERSION = 1


def read_record(path: Path) -> dict[str, Any]:
    """Empty if it is absent, damaged or of another version."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and record.pop("version", None) == _VERSION:
            return record
    return {}


def write_record(on: Shelf, name: str, record: Any) -> None:
    content = json.dumps({"version": _VERSION} | dataclasses.asdict(record), indent=1)
    with contextlib.suppress(EdgespecError, OSError):
        write_whole(shelf(on) / name, content.encode())
