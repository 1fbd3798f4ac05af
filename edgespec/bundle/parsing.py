"""Manifest JSON to dataclasses and back. The annotations in `manifest.py` are the schema."""

import dataclasses
import functools
import json
import sys
import types
import typing
from typing import Any, Literal

from edgespec.bundle.manifest import VERSION, Manifest
from edgespec.errors import EdgespecError

MAX_MANIFEST_BYTES = 8 << 20
_MAX_INTEGER = 1 << 53


class _Mismatch(ValueError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path.lstrip('.') or 'the manifest':.200} {problem}")


def format_manifest(manifest: Manifest) -> bytes:
    return json.dumps(dataclasses.asdict(manifest), indent=1).encode() + b"\n"


def parse_manifest(content: bytes, where: str) -> Manifest:
    """Check types only. Nothing may nest deeper than the schema does. `where` begins an error."""
    if len(content) > MAX_MANIFEST_BYTES:
        raise EdgespecError(f"{where} is larger than {MAX_MANIFEST_BYTES >> 20} MB")
    try:
        document = json.loads(content.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
        # Before anything else, as a newer format may differ in any other way.
        version = document.get("version") if isinstance(document, dict) else None
        if type(version) is int and version > VERSION:
            raise EdgespecError(
                f"{where} has version {version}, and this edgespec reads up to {VERSION}; "
                "upgrade edgespec"
            )
        if type(version) is not int or version < 1:
            raise _Mismatch("version", f"must be from 1 to {VERSION}")
        manifest: Manifest = _convert(document, Manifest, "")
    except _Mismatch as error:
        raise EdgespecError(f"{where}: {error}") from None
    except RecursionError:
        raise EdgespecError(f"{where} is nested too deeply") from None
    except ValueError as error:
        raise EdgespecError(f"{where} is truncated or is not JSON: {error}") from None
    return manifest


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise _Mismatch(ascii(key), "appears twice")
        members[key] = value
    return members


def _convert(value: Any, kind: Any, path: str) -> Any:
    if kind in (int, float, str, bool):
        return _scalar(value, kind, path)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _convert(value, arguments[0], path)
    if origin is Literal:
        if value not in arguments:
            raise _Mismatch(path, f"must be one of {', '.join(arguments)}")
        return value
    if origin is tuple:
        if not isinstance(value, list):
            raise _Mismatch(path, "must be a list")
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) != len(value):
            raise _Mismatch(path, f"must have {len(kinds)} entries")
        return tuple(_convert(item, kinds[i], f"{path}[{i}]") for i, item in enumerate(value))
    if not isinstance(value, dict):
        raise _Mismatch(path, "must be an object")
    if origin is dict:
        return {
            _scalar(key, str, path): _convert(item, arguments[1], f"{path}.{key}")
            for key, item in value.items()
        }
    return _record(value, kind, path)


def _scalar(value: Any, kind: type, path: str) -> Any:
    if kind is int and (type(value) is not int or not 0 <= value <= _MAX_INTEGER):
        raise _Mismatch(path, "must be a whole number from 0 to 2^53")
    if kind is float and (type(value) not in (int, float) or not abs(value) <= sys.float_info.max):
        raise _Mismatch(path, "must be a finite number")
    if kind is bool and type(value) is not bool:
        raise _Mismatch(path, "must be true or false")
    if kind is str and (type(value) is not str or value.encode(errors="ignore").decode() != value):
        raise _Mismatch(path, "must be text")
    return kind(value)


def _record(members: dict[str, Any], kind: Any, path: str) -> Any:
    kinds, required = _schema(kind)
    if unknown := members.keys() - kinds.keys():
        raise _Mismatch(path, f"has an unknown field, {min(unknown)!a:.80}")
    if missing := required - members.keys():
        raise _Mismatch(f"{path}.{min(missing)}", "is missing")
    return kind(**{key: _convert(members[key], kinds[key], f"{path}.{key}") for key in members})


@functools.cache
def _schema(kind: Any) -> tuple[dict[str, Any], set[str]]:
    required = {
        field.name
        for field in dataclasses.fields(kind)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    }
    return typing.get_type_hints(kind), required
