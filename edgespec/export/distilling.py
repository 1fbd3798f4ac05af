"""The stage of an export that distils the target's scales, and what it needs."""

import contextlib
import importlib.util
import math
from pathlib import Path

from edgespec.bundle.manifest import Bundle
from edgespec.bundle.writing import write_manifest
from edgespec.device import memory_bytes
from edgespec.errors import UsageError
from edgespec.export.calibrate.calibration import Calibration
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.recipe import Recipe
from edgespec.export.training.lessons import Lessons
from edgespec.progress import Progress

_WEIGHTS_A_MINUTE = 100e6
_LEAST_MINUTES = 0.1  # a model with less is a toy
_BYTES_A_WEIGHT = 6  # SmolLM2-1.7B peaks at 5.4


def _why_not(target: Checkpoint) -> str | None:
    lacks_torch = importlib.util.find_spec("torch") is None
    missing = "that needs torch, from edgespec's `fit` extra" if lacks_torch else None
    return target.architecture.why_not_trainable() or missing


def check_distillable(recipe: Recipe, target: Checkpoint) -> None:
    if (recipe.fit_scales or recipe.fit_adapters) and (reason := _why_not(target)):
        flag = "--fit-scales" if recipe.fit_scales else "--fit-adapters"
        raise UsageError(f"{flag} cannot train {target.name}, since {reason}")


def scale_minutes(recipe: Recipe, target: Checkpoint, progress: Progress) -> float:
    if recipe.fit_scales is not None or recipe.effort != "best":
        return recipe.fit_scales or 0
    weights = sum(math.prod(target.shape(name)) for name in target.tensor_names)
    if (minutes := weights / _WEIGHTS_A_MINUTE) < _LEAST_MINUTES:
        return 0
    reason, needed = _why_not(target), _BYTES_A_WEIGHT * weights
    if not reason and needed > memory_bytes():
        reason = f"that needs about {needed / 1e9:.0f} GB of memory"
    if reason:
        progress(f"The scales are not distilled, since {reason}", 1)
    return 0 if reason else minutes


def with_fitted_scales(
    bundle: Bundle,
    source: Checkpoint,
    text: Calibration,
    minutes: float,
    work: Path,
    progress: Progress,
) -> Bundle:
    from edgespec.export.training.scales import fit_scales

    weights = bundle.folder / bundle.manifest.target.weights
    fitted, work = weights.with_suffix(".fitted"), work / "scales"
    with contextlib.closing(Lessons(bundle, text, work.with_name("scale-lessons"))) as lessons:
        fit_scales(bundle, source, lessons, minutes, work, fitted, progress)
    for file in bundle.held.values():
        file.close()
    fitted.replace(weights)
    return write_manifest(bundle.folder, bundle.manifest)
