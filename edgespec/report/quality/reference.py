"""Finds the float model, and writes it at f16 into the cache if it is a checkpoint."""

import contextlib
import hashlib
import re
from pathlib import Path

from edgespec.bundle.manifest import VERSION, Bundle, Manifest
from edgespec.bundle.reading import open_bundle
from edgespec.bundle.writing import staged_folder, write_manifest
from edgespec.cache import cache_folder
from edgespec.errors import EdgespecError
from edgespec.export.checkpoint import Checkpoint, open_checkpoint
from edgespec.export.model_writer import copy_text, write_model
from edgespec.export.progress import Progress
from edgespec.loading import find_bundle, is_bundle
from edgespec.runtime.text.tokenizer import load_tokenizer


def open_reference(name: str) -> Bundle | Checkpoint:
    return find_bundle(name) if is_bundle(name) else open_checkpoint(name)


def source_checkpoint(source: str, bundle: Bundle) -> Checkpoint:
    """The checkpoint that `source`, opened as `bundle`, was made from."""
    if not is_bundle(source):
        return open_checkpoint(source)
    recorded = bundle.manifest.target.source
    lost = f"cannot find {recorded}, which {source} was made from: pass --reference CHECKPOINT"
    if "/" not in recorded and not Path(recorded).is_dir():  # a folder's name, not a hub id
        raise EdgespecError(lost)
    try:
        return open_checkpoint(recorded)
    except EdgespecError as error:
        raise EdgespecError(f"{lost}\n{error}") from error


def check_same_tokens(bundle: Bundle, reference: Bundle | Checkpoint) -> None:
    if isinstance(reference, Bundle):
        stored = reference.manifest.target
        name, size = stored.source, stored.architecture.vocabulary
        file = reference.folder / reference.manifest.text.tokenizer
    else:
        name, size = reference.name, reference.architecture.vocabulary
        file = reference.tokenizer_file
    target, own_file = bundle.manifest.target, bundle.folder / bundle.manifest.text.tokenizer
    refusal = f"{name} cannot be the reference for {target.source}"
    if size != target.architecture.vocabulary:
        raise EdgespecError(
            f"{refusal}: it has {size} tokens, not {target.architecture.vocabulary}"
        )
    if file.read_bytes() == own_file.read_bytes():
        return
    ours, theirs = load_tokenizer(own_file), load_tokenizer(file)
    for token in range(min(ours.size, theirs.size)):
        if ours.token_bytes(token) != theirs.token_bytes(token):
            raise EdgespecError(f"{refusal}: their tokenizers differ at token {token}")


def float_bundle(checkpoint: Checkpoint, progress: Progress) -> Bundle:
    files = sorted((p.name, p.stat()) for p in checkpoint.folder.iterdir() if p.is_file())
    stamps = [(name, status.st_size, status.st_mtime_ns) for name, status in files]
    key = hashlib.sha256(repr((VERSION, str(checkpoint.folder.resolve()), stamps)).encode())
    label = re.sub(r"[^\w.-]+", "-", Path(checkpoint.name).name, flags=re.ASCII)[:60]
    folder = cache_folder() / "references" / f"{label}-{key.hexdigest()[:16]}"
    with contextlib.suppress(EdgespecError):  # absent or damaged: write it again
        return open_bundle(folder)

    def report(done: int, total: int) -> None:
        progress("Writing the reference at f16", done / total)

    with staged_folder(folder, force=True, marker="*") as staged:
        target = write_model(checkpoint, staged, "target", "f16", report)
        write_manifest(staged, Manifest(target, copy_text(checkpoint, staged)))
    return open_bundle(folder)
