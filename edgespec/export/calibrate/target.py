"""Writes the target with calibrated weights, and chooses where more bits go."""

import dataclasses
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from edgespec.bundle.layout import Shape, head_name, tensor_shapes, with_cache
from edgespec.bundle.manifest import Precision, StoredModel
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

# Bits a weight, scales included. `best` may spend what llama.cpp's Q4_K_M does.
_LAYER_BUDGET, _HEAD_BUDGET = 4.82, 6.56
_INT4, _INT8 = 4.5, 8.5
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
        rounds = recipe.precision == "int4"
        rounds_head = rounds and recipe.effort == "quick" and head not in kept
        settled = kept if rounds else checkpoint.tensor_names
        weights = CalibratedWeights(checkpoint, work, rounds_head=rounds_head, kept=settled)
        weights.calibrate(
            calibration.sequences(recipe.calibration_tokens),
            partial(progress, "Calibrating the target"),
            compensate=recipe.effort == "best",
            measure=True,
        )
        harms, architecture = weights.harms(), checkpoint.architecture
        if rounds:
            precisions = widened_when_calibrated(checkpoint.tensor_names)
            if recipe.effort == "best":
                precisions[head] = "int8"
                precisions |= most_repaying(harms, tensor_shapes(architecture))
            report = by_bytes(progress, "Writing the target")
            tensors = round_model(weights, "target", "int4", weights.quantize, precisions | kept)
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


def most_repaying(harms: Mapping[str, float], shapes: Mapping[str, Shape]) -> dict[str, Precision]:
    """8 bits for the matrices with the most harm a weight, as far as the budget goes."""
    sizes = {name: math.prod(shapes[name]) for name in harms if name in shapes}
    bits = (_LAYER_BUDGET - _INT4) * sum(sizes.values())
    bits -= (_INT8 - _HEAD_BUDGET) * math.prod(shapes["embedding"])
    budget = bits / (_INT8 - _INT4)
    chosen: dict[str, Precision] = {}
    for name in sorted(sizes, key=lambda name: -harms[name] / sizes[name]):
        if sizes[name] <= budget:
            chosen[name], budget = "int8", budget - sizes[name]
    return chosen
