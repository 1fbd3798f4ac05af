"""Finds the float model, and writes it at f16 into the cache if it is a checkpoint."""

import contextlib
import shutil
from pathlib import Path

from edgespec.bundle.kinds import Name, hub_id, is_bundle, kind_of
from edgespec.bundle.manifest import Bundle, Manifest
from edgespec.bundle.reading import open_bundle, verified
from edgespec.bundle.writing import staged_folder, write_manifest
from edgespec.cache import entry_name, file_states, shelf
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import Checkpoint, open_checkpoint
from edgespec.export.model_writer import copy_text, round_model, write_model
from edgespec.export.pipeline import open_source
from edgespec.export.recipe import EXPORTER_VERSION
from edgespec.finding import find_bundle
from edgespec.names import locate
from edgespec.names.drafts import is_auto
from edgespec.names.origins import record_origin
from edgespec.progress import Progress, silent
from edgespec.sources import Facts, Source
from edgespec.text.contract import first_difference
from edgespec.text.tokenizer import load_tokenizer


def open_reference(name: str, progress: Progress = silent) -> Bundle | Checkpoint:
    found = locate(name, progress)
    return verified(find_bundle(found)) if is_bundle(found) else open_source(found)


def source_checkpoint(source: Name | None, facts: Facts, flag: str) -> Checkpoint:
    """The checkpoint that a model was made from. `source` is what the user named it by."""
    if source and not is_auto(source) and kind_of(source := locate(source)) == "checkpoint":
        return open_checkpoint(source)
    recorded = facts.source
    lost = f"cannot find the checkpoint {recorded} that the model was made from: pass {flag}"
    # A name alone may be that of another checkpoint, unless it is the hub's.
    if not hub_id(recorded) and not (facts.fingerprint and Path(recorded).is_dir()):
        raise EdgespecError(lost)
    try:
        checkpoint = open_checkpoint(recorded)
    except EdgespecError as error:
        raise EdgespecError(f"{lost}\n{error}") from error
    if facts.fingerprint not in (None, checkpoint.fingerprint):
        raise EdgespecError(f"{lost}\n{checkpoint.folder} has other weights or settings")
    return checkpoint


def check_same_tokens(model: Source, reference: Bundle | Checkpoint) -> None:
    if isinstance(reference, Bundle):
        stored = reference.manifest.target
        name, size = stored.source, stored.architecture.vocabulary
        tokenizer = load_tokenizer(reference.file(reference.manifest.text.tokenizer))
    else:
        name, size = reference.name, reference.architecture.vocabulary
        tokenizer = reference.codec.tokenizer
    refusal = f"{name} cannot be the reference for {model.facts.source}"
    if size != model.facts.vocabulary:
        raise EdgespecError(f"{refusal}: it has {size} tokens, not {model.facts.vocabulary}")
    if (token := first_difference(model.codec.tokenizer, tokenizer)) is not None:
        raise EdgespecError(f"{refusal}: their tokenizers differ at token {token}")


def float_bundle(checkpoint: Checkpoint, progress: Progress) -> Bundle:
    files = str(checkpoint.folder.resolve()), file_states(checkpoint.folder)
    folder = shelf("references") / entry_name(checkpoint.name, files, EXPORTER_VERSION)
    record_origin(folder, [checkpoint.folder])
    with contextlib.suppress(EdgespecError):  # absent or damaged: write it again
        return verified(open_bundle(folder))
    shutil.rmtree(folder, ignore_errors=True)

    def report(done: int, total: int) -> None:
        progress("Writing the reference at f16", done / total)

    with staged_folder(folder, force=True) as staged:
        target = write_model(round_model(checkpoint, "target", "f16"), staged, report)
        write_manifest(staged, Manifest(target, copy_text(checkpoint, staged)))
    return verified(open_bundle(folder))
