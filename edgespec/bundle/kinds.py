"""Tells the kinds of stored model apart, by what lies at a path."""

import contextlib
import os
from pathlib import Path
from typing import Literal

from edgespec.bundle.hub_names import hub_name
from edgespec.bundle.manifest import MANIFEST_NAME
from edgespec.errors import UsageError
from edgespec.gguf.header import MAGIC
from edgespec.gguf.keys import TARGET_NAME

Name = str | os.PathLike[str]
Kind = Literal["bundle", "gguf", "optimum", "checkpoint"]
_UNUSABLE = (OSError, RuntimeError, ValueError)  # such a name may still be a Hugging Face id


def hub_id(source: Name) -> str | None:
    """A checkpoint's name on the hub: owner/name, with any @revision."""
    return str(name) if (name := hub_name(source)) and not name.tag else None


def is_bundle(source: Name) -> bool:
    with contextlib.suppress(*_UNUSABLE):
        # A bundle that has lost its manifest should be reported as that.
        return any((_path(source) / name).exists() for name in (MANIFEST_NAME, "target.data"))
    return False


def gguf_path(source: Name) -> Path | None:
    """A file that claims to be GGUF, or the target in a folder of ours."""
    with contextlib.suppress(*_UNUSABLE):
        if (path := _path(source)).is_dir():
            return path / TARGET_NAME if (path / TARGET_NAME).exists() else None
        if path.suffix.lower() == ".gguf":
            return path
        if path.is_file():
            with path.open("rb") as file:
                return path if file.read(len(MAGIC)) == MAGIC else None
    return None


def kind_of(source: Name) -> Kind:
    """Whatever is none of the others is a checkpoint: a folder of safetensors, or a hub id."""
    if is_bundle(source):
        return "bundle"
    if gguf_path(source):
        return "gguf"
    with contextlib.suppress(*_UNUSABLE):
        if ((folder := _path(source)) / "genai_config.json").exists():
            raise UsageError(
                f"{source} is a folder for onnxruntime-genai: give its checkpoint, or a bundle"
            )
        if any(folder.glob("*.onnx")) and not any(folder.glob("*.safetensors")):
            return "optimum"
    return "checkpoint"


def _path(source: Name) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a model is a path or a Hugging Face id, not {source!r}")
    return Path(source).expanduser()
