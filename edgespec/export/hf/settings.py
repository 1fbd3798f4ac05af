"""Typed reading of a checkpoint's JSON files, with errors that name the file and the setting."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec.errors import EdgespecError

MAX_TEXT_BYTES = 256 << 20  # the largest tokenizers are about 35 MB
_LARGEST_NUMBER = 1e18


def read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise EdgespecError(f"{path} is missing")
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise EdgespecError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MB")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise EdgespecError(f"cannot read {path}: {error}") from error
    if text.startswith("version https://git-lfs"):
        raise EdgespecError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    return text


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise EdgespecError(f"{path} is truncated or is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise EdgespecError(f"{path} must hold a JSON object")
    return content


@dataclass(frozen=True)
class Settings:
    """A JSON object. A null counts as absent, and an absent setting with no default is an error."""

    values: Mapping[str, Any]
    where: str

    @classmethod
    def of_optional(cls, path: Path) -> "Settings":
        return cls(read_json(path) if path.exists() else {}, str(path))

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refusal(self, key: str, reason: str) -> EdgespecError:
        if not self.has(key):
            return EdgespecError(f"{self.where}: {key} is missing")
        return EdgespecError(f"{self.where}: {key} is {json.dumps(self.values[key]):.80}; {reason}")

    def integer(self, key: str, default: int | None = None, lowest: int = 1) -> int:
        value = self._value(key, default)
        if type(value) is not int or not lowest <= value <= _LARGEST_NUMBER:
            raise self.refusal(key, f"it must be a whole number from {lowest} up")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if not _is_positive(value):
            raise self.refusal(key, "it must be a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.items(key, count)
        if not all(map(_is_positive, values)):
            raise self.refusal(key, "it must hold positive numbers")
        return [float(value) for value in values]

    def items(self, key: str, count: int) -> list[Any]:
        values = self.values.get(key)
        if not isinstance(values, list) or len(values) != count:
            raise self.refusal(key, f"it must be a list of {count}")
        return values

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._value(key, default)
        if not isinstance(value, bool):
            raise self.refusal(key, "it must be true or false")
        return value

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        value = self._value(key, default)
        if value not in choices:
            raise self.refusal(key, f"edgespec supports {', '.join(choices)}")
        return str(value)

    def section(self, key: str) -> "Settings":
        value = self._value(key, {})
        if not isinstance(value, dict):
            raise self.refusal(key, "it must be an object")
        return Settings(value, f"{self.where}: {key}")

    def _value(self, key: str, default: object) -> Any:
        return self.values[key] if self.has(key) else default


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1 / _LARGEST_NUMBER <= value <= _LARGEST_NUMBER
