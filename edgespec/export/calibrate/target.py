"""Writes the target with calibrated weights, and chooses where more bits go."""

import dataclasses
from functools import partial
from pathlib import Path

from edgespec.bundle.layout import head_name, tensor_shapes, with_cache
from edgespec.bundle.manifest import Precision, StoredModel
from edgespec.export.calibrate.budget import Budget, has_fragile_table, most_repaying
from edgespec.export.calibrate.calibration import Calibration
from edgespec.export.calibrate.conversion import kept_precisions
from edgespec.export.calibrate.weights import CalibratedWeights
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.model_writer import round_model, write_model
from edgespec.export.recipe import Recipe
from edgespec.export.weight_file import widened_when_calibrated
from edgespec.progress import Progress, by_bytes
from edgespec.quant.cache import allocate_bits
from edgespec.quant.search import Floats

_TRIAL_TOKENS = 768
# A layer whose output 8 bits would change more keeps 16. It is the squared error, relative.
_MOST_CACHE_HARM = 1e-3


def refine_target(
    checkpoint: Checkpoint,
    rounded: StoredModel,
    recipe: Recipe,
    calibration: Calibration,
    folder: Path,
    work: Path,
    progress: Progress,
) -> tuple[StoredModel, list[Floats] | None]:
    """`rounded` is what plain rounding wrote into the folder. Also returns the cache's peaks."""
    model, peaks = rounded, None
    if recipe.calibrates:
        kept, head = kept_precisions(checkpoint, recipe.weights), head_name(checkpoint.tensor_names)
        precisions = widened_when_calibrated(checkpoint.tensor_names)
        widens = recipe.effort == "best" and not recipe.has_budget
        if recipe.has_budget:
            kept = (budget := Budget(checkpoint, recipe)).kept
            trial = work.with_name(f"{work.name}-trial")
            precisions = _spent(checkpoint, budget, calibration, trial, progress)
        elif widens or has_fragile_table(checkpoint):
            precisions[head] = "int8"
        rounds = recipe.precision == "int4"
        weights = CalibratedWeights(
            checkpoint,
            work,
            rounds_head=rounds and head not in kept,
            kept=kept if rounds else checkpoint.tensor_names,
            precisions=precisions,
        )
        weights.calibrate(
            calibration.sequences(recipe.calibration_tokens),
            partial(progress, "Calibrating the target"),
            compensate=recipe.effort == "best",
            measure=True,
            weigh=widens,
        )
        harms, architecture = weights.harms(), checkpoint.architecture
        if rounds:
            if widens:
                precisions = precisions | most_repaying(harms, tensor_shapes(architecture))
            report = by_bytes(progress, "Writing the target")
            tensors = round_model(weights, "target", "int4", weights.quantize, precisions | kept)
            for graph in rounded.graphs.values():  # these weights may have none
                (folder / graph).unlink()
            model = write_model(tensors, folder, report)
        peaks = weights.cache_peaks() if recipe.packs_cache else None
        cached, layers = list(architecture.cached), range(len(architecture.layers))

        def harm(index: int, what: str) -> float:
            """To all the layers that read this one's cache."""
            readers = (i for i, m in architecture.attention.items() if index in (i, m.kv_source))
            return sum(harms[f"layers.{reader}.{what}"] for reader in readers)

        chosen = allocate_bits([(harm(i, "keys"), harm(i, "values")) for i in cached])
        by_layer = dict(zip(cached, chosen, strict=True))
        auto = tuple(by_layer.get(index, (8, 8)) for index in layers)
        model = dataclasses.replace(model, auto_kv_bits=auto)
        fragile = [harm(index, "cache") > _MOST_CACHE_HARM for index in layers]
        default = [
            (16, 16) if wide else bits for wide, bits in zip(fragile, model.kv_bits, strict=True)
        ]
        model = dataclasses.replace(model, kv_bits=tuple(default))
    return with_cache(model, recipe.kv) if recipe.kv else model, peaks


def _spent(
    checkpoint: Checkpoint, budget: Budget, calibration: Calibration, work: Path, progress: Progress
) -> dict[str, Precision]:
    """A first rounding, on little text, shows what each matrix loses."""
    trial = CalibratedWeights(checkpoint, work, rounds_head=False, kept=budget.kept)
    report = partial(progress, "Weighing the matrices")
    sequences = calibration.sequences(_TRIAL_TOKENS)
    trial.calibrate(sequences, report, compensate=False, measure=False, weigh=True)
    return budget.spend(trial.harms())
