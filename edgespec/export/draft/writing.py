"""Writes the draft: 4 bits, since its precision changes only its hit rate, and a trimmed head."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from edgespec.backends.choice import Hardware
from edgespec.bundle.manifest import Manifest, StoredModel, Text
from edgespec.bundle.tables import write_tables
from edgespec.bundle.writing import write_manifest
from edgespec.export.calibrate.answers import Sample
from edgespec.export.calibrate.calibration import Calibration
from edgespec.export.calibrate.weights import CalibratedWeights
from edgespec.export.draft import vocabulary
from edgespec.export.draft.respelling import Respelling
from edgespec.export.draft.successors import successor_tables
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.model_writer import copy_licences, copy_text, round_model, write_model
from edgespec.export.recipe import Recipe
from edgespec.export.weight_file import widened_when_calibrated
from edgespec.progress import Progress
from edgespec.sources import Bundled

_SMALL_WEIGHTS = 200e6  # up to here, error compensation takes well under a minute
_COMPENSATION_TOKENS, _QUICK_TOKENS = 6144, 1024
_SCORED_ANSWERS = 64
_TABLES_NAME = "draft-speculation.bin"


def draft_text(respelling: Respelling, draft: Checkpoint, folder: Path) -> Text | None:
    return copy_text(draft, folder, "draft-") if respelling.spelling else None


@dataclasses.dataclass
class DraftWriter:
    manifest: Manifest  # of the target alone
    checkpoint: Checkpoint
    respelling: Respelling
    recipe: Recipe
    folder: Path
    progress: Progress

    def add(self, calibration: Calibration, tabled: Calibration, work: Path) -> Manifest:
        """The weights are rounded for `calibration`, and the head is chosen from `tabled`."""
        learnt, target = self.manifest.speculation, self.manifest.target
        assert learnt
        copy_licences(self.checkpoint, self.folder, "draft")
        text = draft_text(self.respelling, self.checkpoint, self.folder)
        self.manifest = dataclasses.replace(self.manifest, draft_text=text)
        weights = self._calibrated(self.checkpoint, calibration, work / "draft", "the draft")
        if self.recipe.fit_draft:
            weights, curve = self._fitted(weights, calibration, work)
            learnt = dataclasses.replace(learnt, fitting=curve)

        self.progress("Trimming the draft's head", 0)
        tabled = self.respelling.of_all(tabled)
        stored, answered, always = self._write(weights), tabled.answered, tabled.special_tokens
        hits = self._hits(stored, answered[-_SCORED_ANSWERS:])
        hits = [[]] * (len(answered) - len(hits)) + hits
        size = (stored if text else target).architecture.vocabulary
        if (rows := self.recipe.trim_vocab) is None:
            rows = vocabulary.fastest_head_rows(answered, hits, always, target, stored, size)
        ranking = vocabulary.rank_tokens(tabled.samples, size, always)
        if text:
            write_tables(self.folder / _TABLES_NAME, successor_tables([], ranking))
            learnt = dataclasses.replace(learnt, draft_tables=_TABLES_NAME)
        ranked = [token for token in ranking.tolist() if token < stored.architecture.vocabulary]
        if 0 < rows < len(ranked):
            stored = self._write(weights, ranked[: max(rows, len(always))])
        self.progress("Trimming the draft's head", 1)
        positions = sum(map(len, hits))
        agreement = sum(map(sum, hits)) / positions if positions else None
        learnt = dataclasses.replace(learnt, draft_agreement=agreement)
        stored = dataclasses.replace(stored, fingerprint=self.checkpoint.fingerprint)
        return dataclasses.replace(self.manifest, draft=stored, speculation=learnt)

    def _fitted(
        self, unfitted: CalibratedWeights, calibration: Calibration, work: Path
    ) -> tuple[CalibratedWeights, tuple[tuple[float, float], ...]]:
        """Rounding can undo a small gain, so both drafts are compared as they would be stored."""
        from edgespec.export.draft.fitting import fit_draft
        from edgespec.export.training.lessons import Lessons

        minutes, target = self.recipe.fit_draft or 0, write_manifest(self.folder, self.manifest)
        with contextlib.closing(Lessons(target, calibration, work / "lessons")) as lessons:
            checkpoint, curve = fit_draft(
                self.checkpoint, lessons, self.respelling, minutes, work / "fit", self.progress
            )
        if checkpoint is not self.checkpoint:
            name = f"draft-fitted-{minutes}"
            fitted = self._calibrated(checkpoint, calibration, work / name, "the fitted draft")
            held_out = list(map(self.respelling.of, lessons.held_out))
            before, after = (self._hits(self._write(each), held_out) for each in (unfitted, fitted))
            if sum(map(sum, after)) > sum(map(sum, before)):
                return fitted, curve
        self.progress("Fitting gained nothing, so the draft stays as it was", 1)
        return unfitted, ()

    def _calibrated(
        self, checkpoint: Checkpoint, calibration: Calibration, work: Path, name: str
    ) -> CalibratedWeights:
        size = sum(math.prod(checkpoint.shape(tensor)) for tensor in checkpoint.tensor_names)
        compensate = size <= _SMALL_WEIGHTS or self.recipe.effort == "best"
        weights, shape = CalibratedWeights(checkpoint, work), checkpoint.architecture
        tokens = _COMPENSATION_TOKENS if compensate else _QUICK_TOKENS
        weights.calibrate(
            [
                [token if token < shape.vocabulary else 0 for token in sequence[: shape.context]]
                for sequence in self.respelling.of_all(calibration).sequences(tokens)
            ],
            partial(self.progress, f"Calibrating {name}"),
            compensate=compensate,
            measure=False,
        )
        return weights

    def _write(
        self, weights: CalibratedWeights, trimmed_ids: Sequence[int] | None = None
    ) -> StoredModel:
        weights.trimmed_ids = trimmed_ids or ()
        wider = widened_when_calibrated(weights.tensor_names)
        tensors = round_model(weights, "draft", "int4", weights.quantize, wider, trimmed_ids)
        return write_model(tensors, self.folder)

    def _hits(self, stored: StoredModel, samples: Sequence[Sample]) -> list[list[bool]]:
        bundle = write_manifest(self.folder, dataclasses.replace(self.manifest, draft=stored))
        with contextlib.closing(Hardware().open(Bundled(bundle, stored))) as backend:
            return vocabulary.draft_hits(backend, stored.architecture.vocabulary, samples)
