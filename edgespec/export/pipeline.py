"""The whole export: checkpoints in, a bundle or GGUF files out."""

import contextlib
import dataclasses
import importlib.util
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from edgespec.backends.choice import Hardware
from edgespec.backends.native.extension import why_not_native
from edgespec.bundle.kinds import Name, gguf_path
from edgespec.bundle.manifest import Bundle, Manifest, Speculation, StoredModel
from edgespec.bundle.reading import open_bundle
from edgespec.bundle.tables import write_tables
from edgespec.bundle.writing import staged_folder, workspace, write_manifest
from edgespec.cache import entry_name, file_states
from edgespec.errors import EdgespecError, UsageError
from edgespec.export.calibrate import calibration
from edgespec.export.calibrate.answers import Sample
from edgespec.export.calibrate.budget import Budget
from edgespec.export.calibrate.calibration import Calibration
from edgespec.export.calibrate.conversion import describe_conversion, kept_precisions
from edgespec.export.calibrate.target import refine_target
from edgespec.export.distilling import check_distillable, scale_minutes, with_fitted_scales
from edgespec.export.draft.respelling import Respelling
from edgespec.export.draft.successors import successor_tables
from edgespec.export.draft.vocabulary import rank_tokens
from edgespec.export.draft.writing import DraftWriter
from edgespec.export.early_exit.preparation import prepare_early_exit
from edgespec.export.hf.checkpoint import Checkpoint, open_checkpoint
from edgespec.export.hf.heads import head_settings
from edgespec.export.hf.lora import Adapter
from edgespec.export.model_writer import (
    copy_licences,
    copy_text,
    round_model,
    write_model,
)
from edgespec.export.onnx.graphs import write_graphs
from edgespec.export.recipe import EXPORTER_VERSION, Recipe
from edgespec.export.resuming import resumable_folder
from edgespec.export.uncalibrated import write_uncalibrated
from edgespec.names import locate
from edgespec.names.drafts import is_auto, known_draft
from edgespec.progress import Progress, by_bytes, silent
from edgespec.runtime.sequence import CachedSequence
from edgespec.sources import Bundled

_TABLES_NAME = "speculation.bin"
_ANSWERS_NAME = "answers.npz"
_CHECKED_ROWS = 4096
_CONVERSION_SAMPLES = 3


@contextlib.contextmanager
def _naming_missing_packages() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise EdgespecError(f"exporting needs the package {error.name}") from error


@_naming_missing_packages()
def export_bundle(
    recipe: Recipe, destination: Path, *, force: bool = False, progress: Progress = silent
) -> Bundle:
    """The bundle appears whole or not at all. Run again, an interrupted export resumes."""
    from edgespec.export.card import write_card

    _check_apart(recipe, destination)
    with staged_folder(destination, force) as folder:
        if recipe.lora_drop and (reason := why_not_native()):
            raise EdgespecError(
                f"--lora-drop fits its adapters on the native backend, but {reason}"
            )
        export = Export.opening(recipe, progress)
        write_card(folder, recipe, export.fill(folder).manifest, export.target, export.draft)
    return open_bundle(destination)


@_naming_missing_packages()
def export_gguf(
    recipe: Recipe, destination: Path, *, force: bool = False, progress: Progress = silent
) -> Manifest:
    """As `export_bundle`. Returns the manifest of the bundle that the files were made from."""
    from edgespec.export.card import write_card
    from edgespec.gguf.convert.model import check_writable, write_gguf_folder

    recipe.check_for_gguf()
    with _converting(recipe, destination, force, progress, check_writable) as (
        export,
        bundle,
        folder,
    ):
        write_gguf_folder(bundle, export.target, export.draft, recipe.kv, folder, progress)
        write_card(folder, recipe, bundle.manifest, export.target, export.draft)
    return bundle.manifest


@_naming_missing_packages()
def export_genai(
    recipe: Recipe, destination: Path, *, force: bool = False, progress: Progress = silent
) -> Manifest:
    """As `export_gguf`, for onnxruntime-genai."""
    from edgespec.export.genai import check_writable, write_genai_folder

    recipe.check_for_genai()
    if recipe.has_budget:
        recipe = dataclasses.replace(recipe, weights="int4")  # the grids that ONNX has
    with _converting(recipe, destination, force, progress, check_writable) as (
        export,
        bundle,
        folder,
    ):
        write_genai_folder(bundle, export.target, folder)
    return bundle.manifest


@contextlib.contextmanager
def _converting(
    recipe: Recipe,
    destination: Path,
    force: bool,
    progress: Progress,
    check: Callable[[Checkpoint], None],
) -> Iterator[tuple["Export", Bundle, Path]]:
    """A scratch bundle, and the staged folder in which to write it in another format."""
    _check_apart(recipe, destination)
    with staged_folder(destination, force) as folder, workspace(folder) as scratch:
        export = Export.opening(recipe, progress)
        for checkpoint in filter(None, (export.target, export.draft)):
            check(checkpoint)
        (scratch / "bundle").mkdir()
        yield export, export.fill(scratch / "bundle", early_exit=False), folder


class Export:
    def __init__(
        self, recipe: Recipe, target: Checkpoint, draft: Checkpoint | None, progress: Progress
    ) -> None:
        """Everything that can be refused is refused here, before the long work."""
        self._recipe, self._progress, self.target, self.draft = recipe, progress, target, draft
        _check_flags(recipe, target)
        self._text = self._tabled = calibration.prepare(target, recipe.calibration)
        if recipe.calibration and not recipe.tables_from_calibration:
            # The tables and the draft's head spell out their text, and bundles get shared.
            self._tabled = calibration.prepare(target, None)
        if draft:
            self._respelling = Respelling(target, draft)
            if recipe.fit_draft:
                _check_trainable(draft)
            _check_weights(draft)

    @classmethod
    def opening(cls, recipe: Recipe, progress: Progress) -> "Export":
        adapter = Adapter(recipe.lora) if recipe.lora else None
        target = open_source(locate(recipe.target, progress), adapter, progress)
        name = recipe.draft
        if is_auto(name):
            body = (each for each in target.tensor_names if each.startswith("layers."))
            weights = sum(math.prod(target.shape(each)) for each in body)
            name = None if target.architecture.mtp else known_draft(target.name, weights)
            if not name and (recipe.fit_draft or recipe.trim_vocab):
                raise UsageError("there is no draft to fit or trim: name one with --draft")
        if name and head_settings(name := locate(name, progress)):
            raise UsageError(
                f"{name} is a draft head, which no export holds: give it as the draft when you "
                "run the exported model"
            )
        draft = open_source(name, None, progress) if name else None
        return cls(recipe, target, draft, progress)

    def fill(self, folder: Path, *, early_exit: bool = True, keeps_answers: bool = False) -> Bundle:
        """With `keeps_answers`, `extend` can give the bundle a draft later."""
        recipe, target, text, progress = self._recipe, self.target, self._text, self._progress
        if recipe.effort == "none":
            bundle = write_uncalibrated(recipe, target, self.draft, folder, progress)
            _check_output(bundle, bundle.manifest.target, text)
            settings = bundle.manifest.settings | self._conversion(bundle, text.samples)
            return write_manifest(folder, dataclasses.replace(bundle.manifest, settings=settings))
        copy_licences(target, folder, "target")

        # Plain rounding is good enough to write the answers that the final weights are fitted to.
        report = by_bytes(progress, "Reading the target")
        kept = kept_precisions(target, recipe.weights)
        rounded = write_model(
            round_model(target, "target", recipe.precision, target.round, kept), folder, report
        )
        settings = {"weights": recipe.precision, "effort": recipe.effort}
        for key, used in (("calibration", text), ("tables", self._tabled)):
            settings[key] = "the user's text" if recipe.calibration and used is text else "built-in"
        manifest = Manifest(rounded, copy_text(target, folder), settings=settings)
        with resumable_folder(self._work_name(), self.target, self.draft) as work:
            self._answer(write_manifest(folder, manifest), work)
            refined, peaks = refine_target(
                target, rounded, recipe, text, folder, work / "target", progress
            )
            refined = dataclasses.replace(refined, fingerprint=target.fingerprint)
            tabled = self._tabled
            ranking = rank_tokens(
                tabled.samples, target.architecture.vocabulary, text.special_tokens
            )
            write_tables(folder / _TABLES_NAME, successor_tables(tabled.answered, ranking))
            manifest = dataclasses.replace(
                manifest, target=refined, speculation=Speculation(_TABLES_NAME)
            )
            bundle = write_manifest(folder, manifest)
            _check_output(bundle, refined, text)
            if minutes := scale_minutes(recipe, target, progress):
                bundle = with_fitted_scales(bundle, target, text, minutes, work, progress)
                settings["scales"] = f"distilled for {minutes:.3g} minutes"
            manifest = self._with_draft(manifest, folder, work)
            settings |= self._conversion(bundle, text.answered)
            found = None
            if early_exit and not (why_not_native() or target.architecture.why_no_early_exit()):
                found = prepare_early_exit(bundle, recipe, text, work, progress)
            fixed = recipe.fixed_kinds(target.architecture.context)
            refined = write_graphs(
                folder, "target", refined, cache_peaks=peaks, early_exit=found, fixed_kinds=fixed
            )
            manifest = dataclasses.replace(manifest, target=refined, early_exit=found)
            if manifest.draft and fixed:
                with_fixed = write_graphs(folder, "draft", manifest.draft, fixed_kinds=fixed)
                manifest = dataclasses.replace(manifest, draft=with_fixed)
            if keeps_answers:
                calibration.save_samples(text.samples, folder / _ANSWERS_NAME)
            return write_manifest(folder, manifest)

    def extend(self, base: Bundle, folder: Path) -> Bundle:
        """Fill the folder with a bundle that kept its answers, and with the draft."""
        if not calibration.restore(self._text, base.folder / _ANSWERS_NAME):
            raise EdgespecError(f"{base.folder / _ANSWERS_NAME} was lost or damaged")
        for name in base.manifest.files.keys() - {_ANSWERS_NAME}:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(base.folder / name, folder / name)
            except OSError:  # this file system has no links
                shutil.copyfile(base.folder / name, folder / name)
        with resumable_folder(self._work_name(), self.target, self.draft) as work:
            return write_manifest(folder, self._with_draft(base.manifest, folder, work))

    def _conversion(self, bundle: Bundle, samples: Sequence[Sample]) -> dict[str, str]:
        """Of a GGUF file's weights."""
        if not self.target.folder.is_file():
            return {}
        self._progress("Measuring the conversion's loss", 0)
        last = [sample.tokens for sample in samples[-_CONVERSION_SAMPLES:]]
        described = describe_conversion(self.target, bundle, last)
        self._progress("Measuring the conversion's loss", 1)
        return {"conversion": described}

    def _work_name(self) -> str:
        """Only what decides the saved steps counts, so that other flags may change on resuming."""
        recipe, models = self._recipe, filter(None, (self.target, self.draft))
        files = [(str(model.folder.resolve()), file_states(model.folder)) for model in models]
        flags = recipe.weights, recipe.effort, recipe.answered_tokens, self._tabled is self._text
        budget = recipe.has_budget and (recipe.bits, recipe.size, bool(recipe.fixed_rows))
        weights = files, budget, self.target.fingerprint  # which an adapter changes
        return entry_name(self.target.name, EXPORTER_VERSION, weights, flags, self._text.samples)

    def _answer(self, bundle: Bundle, work: Path) -> None:
        _check_output(bundle, bundle.manifest.target, self._text)
        jobs = [(self._text, "answers.npz", self._recipe.answered_tokens)]
        if self._tabled is not self._text:
            jobs.append((self._tabled, "built-in.npz", 1))
        for text, name, needed_tokens in jobs:
            if not calibration.restore(text, work / name):
                calibration.answer(text, bundle, needed_tokens, self._progress)
                calibration.save_samples(text.samples, work / name)

    def _with_draft(self, manifest: Manifest, folder: Path, work: Path) -> Manifest:
        if not self.draft:
            return manifest
        writer = DraftWriter(
            manifest, self.draft, self._respelling, self._recipe, folder, self._progress
        )
        manifest = writer.add(self._text, self._tabled, work)
        assert manifest.draft
        _check_output(write_manifest(folder, manifest), manifest.draft, self._text)
        return manifest


def _check_apart(recipe: Recipe, destination: Path) -> None:
    for source in filter(None, (recipe.target, recipe.draft, recipe.lora)):
        place = Path(os.path.realpath(os.path.expanduser(source)))  # noqa: PTH111 - it never raises
        if os.path.lexists(place) and place.is_relative_to(os.path.realpath(destination)):
            raise EdgespecError(f"{destination} holds the export's own source: name a new folder")


def _check_flags(recipe: Recipe, target: Checkpoint) -> None:
    a = target.architecture
    if recipe.has_budget:
        Budget(target, recipe)
    check_distillable(recipe, target)
    if recipe.lora_drop and (reason := a.why_no_early_exit()):
        raise UsageError(f"--lora-drop skips layers, which {target.name} cannot, since {reason}")
    if reason := a.why_no_graph():
        if recipe.fixed_rows:
            raise UsageError(
                f"--fixed-rows makes graphs, and {target.name} has none, since {reason}"
            )
        if missing := why_not_native():
            raise EdgespecError(f"only the native backend runs {target.name}, but {missing}")


def _check_trainable(draft: Checkpoint) -> None:
    if draft.folder.is_file():
        raise UsageError(f"--fit-draft trains a checkpoint, and {draft.folder} is a GGUF file")
    for package in ("torch", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise EdgespecError(f"--fit-draft needs {package}: install edgespec's `fit` extra")


def _check_weights(checkpoint: Checkpoint) -> None:
    """Reading refuses NaN, which is better found before the long work."""
    for name in checkpoint.tensor_names:
        for first in range(0, checkpoint.shape(name)[0], _CHECKED_ROWS):
            checkpoint.read(name, slice(first, first + _CHECKED_ROWS))


def _check_output(bundle: Bundle, model: StoredModel, text: Calibration) -> None:
    shape = model.architecture
    tokens = [
        token % shape.vocabulary for token in text.samples[0].tokens[: min(16, shape.context)]
    ]
    with contextlib.closing(Hardware().open(Bundled(bundle, model))) as backend:
        logits = CachedSequence(backend).append(tokens, len(tokens))
    if not np.isfinite(logits).all():
        raise EdgespecError(
            f"{model.source} gives logits that are not finite: its weights are damaged, or its "
            "training diverged"
        )


def open_source(
    source: Name, adapter: Adapter | None = None, progress: Progress = silent
) -> Checkpoint:
    """A GGUF file, a checkpoint folder or a Hugging Face id."""
    if path := gguf_path(source):
        from edgespec.gguf.convert.checkpoint import open_gguf_checkpoint

        checkpoint = open_gguf_checkpoint(path)
    else:
        checkpoint = open_checkpoint(source, progress)
    return checkpoint.adapted(adapter) if adapter else checkpoint
