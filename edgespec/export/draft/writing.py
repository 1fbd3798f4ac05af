"""Writes the draft: 4 bits, since its precision changes only its hit rate, and a trimmed head."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from edgespec.backends.choice import Hardware
from edgespec.bundle.manifest import Manifest, StoredModel
from edgespec.bundle.writing import write_manifest
from edgespec.export.calibrate.calibration import Calibration
from edgespec.export.calibrate.weights import CalibratedWeights
from edgespec.export.draft import vocabulary
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.model_writer import copy_licences, round_model, write_model
from edgespec.export.recipe import Recipe
from edgespec.progress import Progress
from edgespec.sources import Bundled

_SMALL_WEIGHTS = 200e6  # up to here, error compensation takes well under a minute
_COMPENSATION_TOKENS, _QUICK_TOKENS = 6144, 1024
_SCORED_ANSWERS = 64


def add_draft(
    manifest: Manifest,
    checkpoint: Checkpoint,
    recipe: Recipe,
    calibration: Calibration,
    tabled: Calibration,
    folder: Path,
    work: Path,
    progress: Progress,
) -> Manifest:
    """The weights are fitted to `calibration`, and the head is chosen from `tabled`."""
    assert manifest.speculation
    copy_licences(checkpoint, folder, "draft")
    size = sum(math.prod(checkpoint.shape(name)) for name in checkpoint.tensor_names)
    compensate = size <= _SMALL_WEIGHTS or recipe.effort == "best"
    weights = CalibratedWeights(checkpoint, work)
    architecture = checkpoint.architecture
    sequences = calibration.sequences(_COMPENSATION_TOKENS if compensate else _QUICK_TOKENS)
    weights.calibrate(
        [
            [t if t < architecture.vocabulary else 0 for t in s[: architecture.context]]
            for s in sequences
        ],
        partial(progress, "Calibrating the draft"),
        compensate=compensate,
        measure=False,
    )

    def write(trimmed_ids: Sequence[int] | None) -> StoredModel:
        weights.trimmed_ids = trimmed_ids or ()
        tensors = round_model(
            weights, "draft", "int4", weights.quantize, {"embedding": "int8"}, trimmed_ids
        )
        return write_model(tensors, folder)

    progress("Trimming the draft's head", 0)
    stored, answered = write(None), tabled.answered
    bundle = write_manifest(folder, dataclasses.replace(manifest, draft=stored))
    with contextlib.closing(Hardware().open(Bundled(bundle, stored))) as backend:
        hits = vocabulary.draft_hits(backend, architecture.vocabulary, answered[-_SCORED_ANSWERS:])
    hits = [[]] * (len(answered) - len(hits)) + hits
    rows, always = recipe.trim_vocab, calibration.special_tokens
    if rows is None:
        rows = vocabulary.fastest_head_rows(answered, hits, always, manifest.target, stored)
    ranking = vocabulary.rank_tokens(
        tabled.samples, manifest.target.architecture.vocabulary, always
    )
    ranked = [token for token in ranking.tolist() if token < architecture.vocabulary]
    if 0 < rows < len(ranked):
        stored = write(ranked[: max(rows, len(always))])
    progress("Trimming the draft's head", 1)
    positions = sum(map(len, hits))
    agreement = sum(map(sum, hits)) / positions if positions else None
    learnt = dataclasses.replace(manifest.speculation, draft_agreement=agreement)
    stored = dataclasses.replace(stored, fingerprint=checkpoint.fingerprint)
    return dataclasses.replace(manifest, draft=stored, speculation=learnt)
