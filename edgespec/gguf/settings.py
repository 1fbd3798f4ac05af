"""Typed reading of a GGUF file's settings for its architecture."""

import math
from dataclasses import dataclass
from typing import Any

from edgespec.errors import EdgespecError
from edgespec.gguf.header import GgufHeader


@dataclass(frozen=True)
class Keys:
    header: GgufHeader
    kind: str

    def has(self, key: str) -> bool:
        return f"{self.kind}.{key}" in self.header.metadata

    def whole(
        self, key: str, default: int | None = None, most: float = math.inf, least: int = 1
    ) -> int:
        if not least <= (value := self.header.get(f"{self.kind}.{key}", int, default)) <= most:
            raise self.header.damage(f"{self.kind}.{key} is {value}, outside {least} to {most}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        return self.header.get(f"{self.kind}.{key}", float, default)

    def positive(self, key: str, default: float | None = None) -> float:
        if not 1e-18 < (value := self.real(key, default)) < 1e18:
            raise self.header.damage(f"{self.kind}.{key} is {value}, and must be positive")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return self.header.get(f"{self.kind}.{key}", bool, default)

    def listed(self, key: str) -> list[Any] | None:
        """With an entry for each layer, if it is a list."""
        values = self.header.metadata.get(f"{self.kind}.{key}")
        if not isinstance(values, list):
            return None
        if len(values) != self.whole("block_count") or not isinstance(values[0], int):
            raise self.header.damage(f"{self.kind}.{key} does not have an entry for each layer")
        return values

    def of_layer(self, key: str, layer: int, default: int | None = None) -> int:
        values = self.listed(key)
        return int(values[layer]) if values else self.whole(key, default, least=0)

    def lacking(self, what: str) -> EdgespecError:
        return EdgespecError(f"{self.header.path} has {what}, which edgespec lacks")
