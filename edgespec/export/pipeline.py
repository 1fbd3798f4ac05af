"""The whole export: checkpoints in, a bundle or GGUF files out."""

import dataclasses
from pathlib import Path

from edgespec.bundle.manifest import Bundle, Manifest, Speculation
from edgespec.bundle.reading import open_bundle
from edgespec.bundle.tables import write_tables
from edgespec.bundle.workspace import workspace
from edgespec.bundle.writing import staged_folder, write_manifest
from edgespec.cache import entry_name
from edgespec.errors import EdgespecError
from edgespec.export import calibration
from edgespec.export.calibration import Calibration
from edgespec.export.checkpoint import Checkpoint
from edgespec.export.conversion import describe_conversion, kept_precisions
from edgespec.export.depth.preparation import prepare_early_exit
from edgespec.export.draft import add_draft
from edgespec.export.model_writer import check_same_tokens, copy_licences, copy_text, write_model
from edgespec.export.onnx_graphs import write_graphs
from edgespec.export.progress import Progress, by_bytes, silent
from edgespec.export.recipe import Recipe
from edgespec.export.resuming import resumable_folder
from edgespec.export.sources import open_source
from edgespec.export.successors import successor_tables
from edgespec.export.target import refine_target
from edgespec.export.vocabulary import rank_tokens
from edgespec.prompts import builtin_prompts, read_prompts
from edgespec.runtime.backends.extension import why_not_native

_TABLES_NAME = "speculation.bin"
_WORK_VERSION = 2  # of the files in an unfinished export's folder
_CHECKED_ROWS = 4096
_CONVERSION_SAMPLES = 3


def export_bundle(
    recipe: Recipe, destination: Path, *, force: bool = False, progress: Progress = silent
) -> Bundle:
    """The bundle appears whole or not at all. Run again, an interrupted export resumes."""
    with staged_folder(destination, force) as folder:
        if recipe.lora_drop and (reason := why_not_native()):
            raise EdgespecError(
                f"--lora-drop fits its adapters on the native backend, but {reason}"
            )
        _Export(recipe, progress).fill(folder, early_exit=why_not_native() is None)
    return open_bundle(destination)


def export_gguf(
    recipe: Recipe, destination: Path, *, force: bool = False, progress: Progress = silent
) -> Manifest:
    """As `export_bundle`. Returns the manifest of the bundle that the files were made from."""
    from edgespec.export.gguf_folder import write_gguf_folder
    from edgespec.export.gguf_model import check_writable

    recipe.check_for_gguf()
    with staged_folder(destination, force) as folder, workspace(folder) as scratch:
        export = _Export(recipe, progress)
        for checkpoint in filter(None, (export.target, export.draft)):
            check_writable(checkpoint)
        (scratch / "bundle").mkdir()
        bundle = export.fill(scratch / "bundle", early_exit=False)
        write_gguf_folder(bundle, export.target, export.draft, recipe.kv, folder, progress)
    return bundle.manifest


class _Export:
    def __init__(self, recipe: Recipe, progress: Progress) -> None:
        """Everything that can be refused is refused here, before the long work."""
        self._recipe, self._progress, file = recipe, progress, recipe.calibration
        prompts = read_prompts(file) if file else builtin_prompts("calibration")
        self.target = open_source(recipe.target)
        self.draft = open_source(recipe.draft) if recipe.draft else None
        self._text: Calibration = calibration.prepare(self.target, prompts, file)
        if self.draft:
            check_same_tokens(self.target, self.draft)
            _check_weights(self.draft)

    def fill(self, folder: Path, *, early_exit: bool) -> Bundle:
        recipe, target, draft, text = self._recipe, self.target, self.draft, self._text
        progress = self._progress
        copy_licences(target, folder, "target")
        if draft:
            copy_licences(draft, folder, "draft")

        # Plain rounding is good enough to write the answers that the final weights are fitted to.
        report, kept = (
            by_bytes(progress, "Reading the target"),
            kept_precisions(target, recipe.weights),
        )
        rounded = write_model(target, folder, "target", recipe.weights, report, target.round, kept)
        settings = {"weights": recipe.weights, "effort": recipe.effort}
        settings["calibration"] = recipe.calibration.name if recipe.calibration else "built-in"
        manifest = Manifest(rounded, copy_text(target, folder), settings=settings)
        sources = [str(checkpoint.folder) for checkpoint in (target, draft) if checkpoint]
        name = entry_name(sources, _WORK_VERSION, settings, recipe.answered_tokens, text.samples)
        with resumable_folder(name) as work:
            if not calibration.restore(text, work / "answers.json"):
                bundle = write_manifest(folder, manifest)
                calibration.answer(text, bundle, recipe.answered_tokens, progress)
                calibration.save(text, work / "answers.json")
            refined, peaks = refine_target(
                target, rounded, recipe, text, folder, work / "target", progress
            )
            ranking = rank_tokens(text.samples, target.architecture.vocabulary, text.special_tokens)
            write_tables(folder / _TABLES_NAME, successor_tables(text.answered, ranking))
            manifest = dataclasses.replace(
                manifest, target=refined, speculation=Speculation(_TABLES_NAME)
            )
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
            bundle = write_manifest(folder, manifest)
            if target.folder.is_file():
                progress("Measuring the conversion's loss", 0)
                last = [sample.tokens for sample in text.answered[-_CONVERSION_SAMPLES:]]
                settings["conversion"] = describe_conversion(target, bundle, last)
                progress("Measuring the conversion's loss", 1)
            found = None
            if early_exit:
                found = prepare_early_exit(bundle, recipe, text.answered, work, progress)
            fixed = recipe.fixed_kinds(target.architecture.context)
            refined = write_graphs(
                folder, "target", refined, cache_peaks=peaks, early_exit=found, fixed_kinds=fixed
            )
            manifest = dataclasses.replace(manifest, target=refined, early_exit=found)
            if manifest.draft and fixed:
                with_fixed = write_graphs(folder, "draft", manifest.draft, fixed_kinds=fixed)
                manifest = dataclasses.replace(manifest, draft=with_fixed)
            return write_manifest(folder, manifest)


def _check_weights(checkpoint: Checkpoint) -> None:
    """Reading refuses NaN, which is better found before the long work."""
    for name in checkpoint.tensor_names:
        for first in range(0, checkpoint.shape(name)[0], _CHECKED_ROWS):
            checkpoint.read(name, slice(first, first + _CHECKED_ROWS))
