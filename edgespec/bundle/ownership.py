"""Tells the files that an export wrote from a user's own, which --force must never remove."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from edgespec.bundle.manifest import MANIFEST_NAME
from edgespec.bundle.reading import read_manifest
from edgespec.errors import MALFORMED, EdgespecError
from edgespec.files import read_text
from edgespec.gguf import keys
from edgespec.gguf.header import read_header
from edgespec.integrity import file_digest

CARD_NAME = "README.md"
LIST_NAME = "edgespec-export.json"
_CARD_SEAL = b"<!-- edgespec-card %s -->\n"
_MAX_CARD_BYTES = 1 << 16
_WEIGHTS = ".data"  # nobody edits these, so a change that does not add to one is damage


def is_licence(name: str) -> bool:
    """With the model card, which is often alone in stating the licence."""
    starts = ("LICENSE", "LICENCE", "NOTICE", "USE_POLICY")
    return name == CARD_NAME or ("/" not in name and name.upper().startswith(starts))


def sealed_card(text: str) -> bytes:
    """A card ends with its own hash, which tells an edited one. Loading never reads it."""
    return _sealed(text.encode())


def _sealed(body: bytes) -> bytes:
    return body + _CARD_SEAL % hashlib.sha256(body).hexdigest().encode()


def list_written(folder: Path) -> None:
    """For a format that has no place of its own for its files' hashes."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    names = {path.relative_to(folder).as_posix(): path for path in paths}
    files = {name: file_digest(path) for name, path in names.items() if not name.startswith(".")}
    (folder / LIST_NAME).write_text(json.dumps({"version": 1, "files": files}, indent=1), "utf-8")


def foreign_files(folder: Path) -> Iterator[str]:
    """The names of all in the folder that no export wrote, or that was edited since."""
    written: set[str] = set()
    for listed in (_of_bundle, _of_gguf, _of_card, _of_list):
        with contextlib.suppress(EdgespecError, OSError):
            written |= listed(folder)
    parents = {str(parent) for name in written for parent in PurePosixPath(name).parents}
    for root, folders, files in os.walk(folder, onerror=_raise):
        for entry in sorted([*folders, *files]):
            name = (path := Path(root, entry)).relative_to(folder).as_posix()
            if path.is_symlink() or name not in (parents if entry in folders else written):
                yield name


def _of_bundle(folder: Path) -> set[str]:
    written = {MANIFEST_NAME}
    for name, record in read_manifest(folder).files.items():
        path = folder / name
        damaged = name.endswith(_WEIGHTS) and path.is_file() and path.stat().st_size <= record.size
        if damaged or _has_digest(path, record.sha256):
            written.add(name)
    return written


def _of_gguf(folder: Path) -> set[str]:
    target = read_header(folder / keys.TARGET_NAME)
    if not target.is_as_exported:
        return set()
    written = {keys.TARGET_NAME}
    for name in (target.get(key, str, "") for key in (keys.DRAFT, keys.TRIMMED_DRAFT)):
        if (folder / name).is_file() and read_header(folder / name).is_as_exported:
            written.add(name)
    if keys.FILES in target.metadata:
        return written | {
            n for n, sha256 in target.files.items() if _has_digest(folder / n, sha256)
        }
    # Version 1 lists no files, so these go by their names.
    licences = (path for role in ("target", "draft") for path in folder.glob(f"licences/{role}/*"))
    written |= {p.relative_to(folder).as_posix() for p in licences if is_licence(p.name)}
    return written | {target.get(keys.TABLES, str, "")}


def _of_card(folder: Path) -> set[str]:
    if not (path := folder / CARD_NAME).is_file():
        return set()
    with path.open("rb") as file:  # git on Windows changes line ends, which is no edit
        card = read_text(file, CARD_NAME, _MAX_CARD_BYTES).encode(errors="replace")
    return {CARD_NAME} if card == _sealed(card[: -len(_sealed(b""))]) else set()


def _of_list(folder: Path) -> set[str]:
    with (folder / LIST_NAME).open("rb") as file, contextlib.suppress(*MALFORMED):
        listed = json.loads(read_text(file, LIST_NAME, 1 << 20))
        files = listed["files"] if listed["version"] == 1 else {}
        return {LIST_NAME, *(n for n, sha256 in files.items() if _has_digest(folder / n, sha256))}
    return set()


def _has_digest(path: Path, sha256: str) -> bool:
    return path.is_file() and file_digest(path) == sha256


def _raise(error: OSError) -> None:
    raise error
