"""The models in a user's Ollama folder, which is only ever read.

`manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, each a file `blobs/sha256-HASH`.
"""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from edgespec.errors import EdgespecError, UsageError

PREFIX = "ollama:"
_DEFAULTS = ("registry.ollama.ai", "library")
_FORM = re.compile(r"((?:\w[\w.:-]*/)?(?:\w[\w-]*/)?\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."
_MAX_MANIFEST_BYTES = 4 << 20


@dataclass(frozen=True)
class OllamaModel:
    manifest: Path

    @property
    def name(self) -> str:
        return _shortest(*self.manifest.parts[-4:])

    def layers(self) -> list[tuple[str, Path]]:
        """Each one's kind, such as "model" or "template", and its file."""
        blobs = self.manifest.parents[4] / "blobs"
        try:
            with self.manifest.open("rb") as file:
                listed = json.loads(file.read(_MAX_MANIFEST_BYTES))["layers"]
            return [
                (layer["mediaType"].removeprefix(_LAYER), blobs / _blob_name(layer["digest"]))
                for layer in listed
            ]
        except OSError as error:
            raise EdgespecError(f"cannot read {self.manifest}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise EdgespecError(f"{self.manifest} is not an Ollama manifest") from error

    def files(self) -> list[Path]:
        """Those of its weights that are there."""
        with contextlib.suppress(EdgespecError):
            return [p for kind, p in self.layers() if kind == "model" and os.access(p, os.F_OK)]
        return []

    def weights(self) -> Path:
        layers = self.layers()
        if any(kind == "adapter" for kind, _ in layers):
            raise EdgespecError(
                f"{self.name} has an adapter, which edgespec cannot apply. "
                "Without it, it would be another model"
            )
        if len(found := [path for kind, path in layers if kind == "model"]) != 1:
            raise EdgespecError(f"Ollama does not hold {self.name} as one GGUF file")
        if not os.access(found[0], os.R_OK):
            raise EdgespecError(f"{found[0]}, the weights of {self.name}, is missing or unreadable")
        return found[0]


def folders() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser().absolute()]
    # The second is that of Linux's system service.
    return [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]


def models() -> list[OllamaModel]:
    found: dict[str, OllamaModel] = {}
    for folder in folders():
        with contextlib.suppress(OSError):
            for path in filter(Path.is_file, sorted(folder.glob("manifests/*/*/*/[!.]*"))):
                found.setdefault(OllamaModel(path).name, OllamaModel(path))
    return list(found.values())


def full_name(name: str) -> str:
    """As `ollama list` shows it, behind our prefix."""
    if not (parts := _FORM.fullmatch(name.removeprefix(PREFIX))):
        raise UsageError(f"{name!r:.200} is not of the form ollama:NAME or ollama:NAME:TAG")
    steps = parts[1].split("/")
    return _shortest(*_DEFAULTS[: 3 - len(steps)], *steps, parts[2] or "latest")


def find(name: str) -> OllamaModel:
    wanted, known = full_name(name), models()
    for model in sorted(known, key=lambda model: model.name != wanted):
        if model.name.lower() == wanted.lower():
            return model
    stem = wanted.lower().rpartition(":")[0]
    others = [model.name for model in known if model.name.lower().rpartition(":")[0] == stem]
    advice = "Pull it with Ollama, or set OLLAMA_MODELS to Ollama's folder"
    raise EdgespecError(
        f"{wanted} is not in {' or '.join(map(str, folders()))}. "
        + (f"There is {', '.join(others)}" if others else advice)
    )


def _shortest(*parts: str) -> str:
    *steps, tag = parts
    for default in _DEFAULTS:
        if steps[0].lower() != default:
            break
        del steps[0]
    return f"{PREFIX}{'/'.join(steps)}:{tag}"


def _blob_name(digest: str) -> str:
    if not (parts := _DIGEST.fullmatch(digest)):
        raise ValueError(digest)
    return f"sha256-{parts[1]}"
