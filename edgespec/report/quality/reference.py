"""Finds the float model, and writes it at f16 into the cache if it is a checkpoint."""

import contextlib
import os
from pathlib import Path

from edgespec.bundle.kinds import Name, is_bundle, is_checkpoint
from edgespec.bundle.manifest import VERSION, Bundle, Manifest
from edgespec.bundle.reading import open_bundle
from edgespec.bundle.writing import staged_folder, write_manifest
from edgespec.cache import cache_folder, entry_name
from edgespec.errors import EdgespecError
from edgespec.export.checkpoint import Checkpoint, open_checkpoint
from edgespec.export.model_writer import copy_text, write_model
from edgespec.export.progress import Progress
from edgespec.export.sources import open_source
from edgespec.loading import find_bundle
from edgespec.runtime.sources.contract import Source
from edgespec.runtime.text.tokenizer import first_difference, load_tokenizer


def open_reference(name: str) -> Bundle | Checkpoint:
    return find_bundle(name) if is_bundle(name) else open_source(name)


def source_checkpoint(source: Name, opened: Source) -> Checkpoint:
    """The checkpoint that `source` was made from."""
    if is_checkpoint(source):
        return open_checkpoint(os.fspath(source))
    recorded = opened.facts.source
    lost = f"cannot find {recorded}, which {source} was made from: pass --reference CHECKPOINT"
    if "/" not in recorded and not Path(recorded).is_dir():  # a folder's name, not a hub id
        raise EdgespecError(lost)
    try:
        return open_checkpoint(recorded)
    except EdgespecError as error:
        raise EdgespecError(f"{lost}\n{error}") from error


def check_same_tokens(model: Source, reference: Bundle | Checkpoint) -> None:
    if isinstance(reference, Bundle):
        stored = reference.manifest.target
        name, size = stored.source, stored.architecture.vocabulary
        file = reference.folder / reference.manifest.text.tokenizer
    else:
        name, size = reference.name, reference.architecture.vocabulary
        file = reference.tokenizer_file
    refusal = f"{name} cannot be the reference for {model.facts.source}"
    if size != model.facts.vocabulary:
        raise EdgespecError(f"{refusal}: it has {size} tokens, not {model.facts.vocabulary}")
    if (token := first_difference(model.codec.tokenizer, load_tokenizer(file))) is not None:
        raise EdgespecError(f"{refusal}: their tokenizers differ at token {token}")


def float_bundle(checkpoint: Checkpoint, progress: Progress) -> Bundle:
    folder = cache_folder() / "references" / entry_name([str(checkpoint.folder)], VERSION)
    with contextlib.suppress(EdgespecError):  # absent or damaged: write it again
        return open_bundle(folder)

    def report(done: int, total: int) -> None:
        progress("Writing the reference at f16", done / total)

    with staged_folder(folder, force=True, marker="*") as staged:
        target = write_model(checkpoint, staged, "target", "f16", report)
        write_manifest(staged, Manifest(target, copy_text(checkpoint, staged)))
    return open_bundle(folder)
