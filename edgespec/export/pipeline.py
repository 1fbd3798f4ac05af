"""The whole export: checkpoints in, a bundle out."""

import dataclasses
from pathlib import Path

from edgespec.bundle.manifest import Bundle, Manifest, Speculation
from edgespec.bundle.reading import open_bundle
from edgespec.bundle.tables import write_tables
from edgespec.bundle.writing import staged_folder, write_manifest
from edgespec.cache import entry_name
from edgespec.export import calibration
from edgespec.export.checkpoint import Checkpoint, open_checkpoint
from edgespec.export.draft import add_draft
from edgespec.export.model_writer import check_same_tokens, copy_licences, copy_text, write_model
from edgespec.export.progress import Progress, by_bytes, silent
from edgespec.export.recipe import Recipe
from edgespec.export.resuming import resumable_folder
from edgespec.export.successors import successor_tables
from edgespec.export.target import refine_target
from edgespec.export.vocabulary import rank_tokens
from edgespec.prompts import builtin_prompts, read_prompts

_TABLES_NAME = "speculation.bin"
_WORK_VERSION = 1  # of the files in an unfinished export's folder
_CHECKED_ROWS = 4096


def export_bundle(
    recipe: Recipe, destination: Path, *, force: bool = False, progress: Progress = silent
) -> Bundle:
    """The bundle appears whole or not at all. Run again, an interrupted export resumes."""
    file = recipe.calibration
    prompts = read_prompts(file) if file else builtin_prompts("calibration")
    with staged_folder(destination, force) as folder:
        target = open_checkpoint(recipe.target)
        draft = open_checkpoint(recipe.draft) if recipe.draft else None
        text = calibration.prepare(target, prompts, file)
        if draft:
            check_same_tokens(target, draft)
            _check_weights(draft)
            copy_licences(draft, folder, "draft")
        copy_licences(target, folder, "target")

        # Plain rounding is good enough to write the answers that the final weights are fitted to.
        report = by_bytes(progress, "Reading the target")
        rounded = write_model(target, folder, "target", recipe.weights, report)
        settings = {"weights": recipe.weights, "effort": recipe.effort}
        settings["calibration"] = file.name if file else "built-in"
        manifest = Manifest(rounded, copy_text(target, folder), settings=settings)
        sources = [str(checkpoint.folder) for checkpoint in (target, draft) if checkpoint]
        name = entry_name(sources, _WORK_VERSION, settings, recipe.calibration_tokens, text.samples)
        with resumable_folder(name) as work:
            if not calibration.restore(text, work / "answers.json"):
                bundle = write_manifest(folder, manifest)
                calibration.answer(text, bundle, recipe.calibration_tokens, progress)
                calibration.save(text, work / "answers.json")
            refined = refine_target(
                target, rounded, recipe, text, folder, work / "target", progress
            )
            ranking = rank_tokens(text.samples, target.architecture.vocabulary, text.special_tokens)
            write_tables(folder / _TABLES_NAME, successor_tables(text.answered, ranking))
            learnt = Speculation(_TABLES_NAME)
            manifest = dataclasses.replace(manifest, target=refined, speculation=learnt)
            if draft:
                manifest = add_draft(
                    manifest,
                    draft,
                    recipe,
                    text,
                    ranking.tolist(),
                    folder,
                    work / "draft",
                    progress,
                )
            write_manifest(folder, manifest)
    return open_bundle(destination)


def _check_weights(checkpoint: Checkpoint) -> None:
    """Reading refuses NaN, which is better found before the long work."""
    for name in checkpoint.tensor_names:
        for first in range(0, checkpoint.shape(name)[0], _CHECKED_ROWS):
            checkpoint.read(name, slice(first, first + _CHECKED_ROWS))
