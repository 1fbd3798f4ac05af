"""The early-exit stage of an export."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from edgespec.backends.choice import Hardware
from edgespec.backends.contract import Backend
from edgespec.bundle.layout import adapter_shapes
from edgespec.bundle.manifest import BLOCK, Adapters, Bundle, EarlyExit, StoredModel
from edgespec.bundle.reading import tensors_of
from edgespec.bundle.traffic import adapter_bytes, pass_bytes, sublayer_bytes
from edgespec.errors import EdgespecError
from edgespec.export.calibrate.answers import Sample, encode_prompts, write_answers
from edgespec.export.calibrate.calibration import Calibration
from edgespec.export.early_exit.fitting import Fitted, fit_adapters
from edgespec.export.early_exit.losses import measure_losses
from edgespec.export.early_exit.probe import Probe
from edgespec.export.early_exit.search import Trials, search_order
from edgespec.export.recipe import Recipe
from edgespec.export.resuming import load_arrays, save_arrays
from edgespec.export.training.lessons import Lessons
from edgespec.export.weight_file import encoding, place_in_order, round_to_nearest, write_weights
from edgespec.progress import Progress
from edgespec.prompts import builtin_prompts
from edgespec.quant.search import Floats
from edgespec.runtime.early_exit import (
    DEFAULT_SPEEDUP,
    Depths,
    EarlyExitSetting,
    LoRADrop,
    SkipDecode,
)
from edgespec.sources import Bundled
from edgespec.text.codec import TextCodec

_ADAPTERS_NAME = "adapters.data"
_RANK_SHARE = 1 / 8  # of the hidden size
_SKIPPABLE_SHARE = 0.6  # of a pass's bytes, which lets SkipDecode reach 2x
_SPEEDUPS = (DEFAULT_SPEEDUP, 1.3, 1.5, 2.0)
_SPLIT = 12  # of this many samples, one is for the search, one for the losses, and the rest fitted


@dataclasses.dataclass(frozen=True)
class _Budget:
    search: tuple[int, int]  # samples, and tokens of each answer
    rivals: tuple[int, ...]
    losses: tuple[int, int]


_QUICK = _Budget((3, 36), (1, *[2] * 7), (6, 40))
_THOROUGH = _Budget((8, 96), (1, *[3] * 19), (10, 128))


def prepare_early_exit(
    bundle: Bundle, recipe: Recipe, text: Calibration, work: Path, progress: Progress
) -> EarlyExit | None:
    """Writes the adapters' file, if the recipe asks for them."""
    target = bundle.manifest.target
    budget = _THOROUGH if recipe.lora_drop or recipe.effort == "best" else _QUICK
    samples = [s for s in map(Sample.as_answer, text.answered) if len(s.tokens) > s.start]
    if not samples:
        if recipe.lora_drop:
            raise EdgespecError(f"cannot fit adapters: {target.source} ended every answer at once")
        return None
    candidates = _candidates(target)
    fitted: dict[int, Fitted] = {}
    with _opened(bundle) as backend:
        if recipe.lora_drop:
            rest = [s for i, s in enumerate(samples) if i % _SPLIT > 1] or samples
            report = partial(progress, "Fitting the adapters")
            fitted = fit_adapters(
                Probe(backend, target.architecture, rest), candidates, _rank(target), work, report
            )
        if saved := load_arrays(work / "order.npz"):
            order = saved["order"].tolist()
        else:
            count, tokens = budget.search
            # A prompt's rows cost time and tell nothing, so short ones are taken.
            brief = sorted(
                samples[::_SPLIT], key=lambda s: (len(s.tokens) - s.start < tokens, s.start)
            )
            probe = Probe(backend, target.architecture, _cut(brief[:count], tokens))
            order = _search(target, probe, candidates, fitted, budget.rivals, progress)
            save_arrays(work / "order.npz", {"order": order})
    count, tokens = budget.losses
    held_out, adapters = (samples[1::_SPLIT] or samples)[:count], None
    if fitted:
        arrays = {f"adapters.{s}.{p}": x for s in order for p, x in fitted[s].tensors.items()}
        adapters = _write_adapters(bundle, order, arrays)
        if minutes := recipe.fit_adapters:
            taught = text.without(held_out)
            adapters = _distilled(
                bundle, order, arrays, taught, minutes, work / "adapters", progress
            )
    found = EarlyExit(tuple(order), (), adapters)
    bundle = Bundle(bundle.folder, dataclasses.replace(bundle.manifest, early_exit=found))
    with _opened(bundle) as backend:
        return _with_losses(backend, target, found, held_out, tokens, progress)


def search_loaded_model(
    backend: Backend, target: StoredModel, codec: TextCodec, progress: Progress
) -> EarlyExit:
    """For a model that no export has searched. It first writes a few short answers to search on."""
    (searched, searched_tokens), (held, tokens) = _QUICK.search, _QUICK.losses
    prompts = encode_prompts(codec, builtin_prompts("calibration")[::_SPLIT], backend.context)
    samples = sorted(prompts, key=lambda sample: sample.start)[: searched + held]

    def expired() -> bool:
        written = max(len(sample.top) for sample in samples)
        progress("Answering a few prompts", written / (tokens + 1))
        return written > tokens

    answered = map(Sample.as_answer, write_answers(backend, samples, (), expired))
    if not (answers := [sample for sample in answered if len(sample.tokens) > sample.start]):
        raise EdgespecError(f"a context of {backend.context} is too short to search for early exit")
    probe = Probe(backend, target.architecture, _cut(answers[:searched], searched_tokens))
    found = EarlyExit(
        tuple(_search(target, probe, _candidates(target), {}, _QUICK.rivals, progress)), ()
    )
    return _with_losses(backend, target, found, answers[searched:] or answers, tokens, progress)


def _with_losses(
    backend: Backend,
    target: StoredModel,
    found: EarlyExit,
    held_out: Sequence[Sample],
    tokens: int,
    progress: Progress,
) -> EarlyExit:
    depths, report = Depths(target, found), partial(progress, "Measuring early exit's loss")
    losses = measure_losses(
        backend, depths, _settings(depths, tokens), _cut(held_out, tokens), report
    )
    return dataclasses.replace(found, losses=losses)


def _candidates(target: StoredModel) -> range:
    """The first layer and the last feed-forward half always run."""
    sublayers = 2 * len(target.architecture.layers)
    return range(2, sublayers - 1) or range(sublayers - 1)


def _opened(bundle: Bundle) -> contextlib.closing[Backend]:
    return contextlib.closing(Hardware("native").open(Bundled(bundle), kv="int8"))


def _search(
    target: StoredModel,
    probe: Probe,
    candidates: Sequence[int],
    fitted: Mapping[int, Fitted],
    rivals: Sequence[int],
    progress: Progress,
) -> list[int]:
    sizes = sublayer_bytes(target)
    price = adapter_bytes(_placed(target, [0])) if fitted else 0
    worth = {sublayer: max(sizes[sublayer] - price, 1) for sublayer in candidates}
    return search_order(
        Trials(probe, {sublayer: each.estimate for sublayer, each in fitted.items()}),
        worth,
        lambda order: sum(worth[s] for s in order) > _SKIPPABLE_SHARE * pass_bytes(target),
        rivals=rivals,
        progress=partial(progress, "Searching for layers to skip"),
    )


def _placed(target: StoredModel, order: Sequence[int]) -> Adapters:
    shapes = adapter_shapes(order, target.architecture.hidden, _rank(target))
    tensors = place_in_order(shapes, {name: "int8" for name, s in shapes.items() if len(s) == 2})
    return Adapters(_rank(target), _ADAPTERS_NAME, tensors)


def _distilled(
    bundle: Bundle,
    order: Sequence[int],
    arrays: Mapping[str, Floats],
    text: Calibration,
    minutes: float,
    work: Path,
    progress: Progress,
) -> Adapters:
    from edgespec.export.early_exit.distillation import distil_adapters

    target = bundle.manifest.target
    depths = Depths(target, EarlyExit(tuple(order), (), _placed(target, order)))
    with (
        _opened(bundle) as teacher,
        contextlib.closing(Lessons(bundle, text, work.with_name("adapter-lessons"))) as lessons,
    ):
        arrays, curve = distil_adapters(
            tensors_of(bundle, target), teacher, depths, arrays, lessons, minutes, work, progress
        )
    points = tuple((round(seconds / 60, 2), round(score, 4)) for seconds, score in curve)
    return dataclasses.replace(_write_adapters(bundle, order, arrays), fitting=points)


def _write_adapters(bundle: Bundle, order: Sequence[int], arrays: Mapping[str, Floats]) -> Adapters:
    target = bundle.manifest.target
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise EdgespecError(f"cannot fit adapters: {target.source} gives infinite activations")
    adapters = _placed(target, order)
    path = bundle.folder / adapters.weights
    read = encoding(adapters.tensors, lambda name, rows: arrays[name][rows], round_to_nearest)
    write_weights(path, adapters.tensors, read)
    return adapters


def _settings(depths: Depths, horizon: int) -> list[EarlyExitSetting]:
    settings: list[EarlyExitSetting] = [SkipDecode(speedup, horizon) for speedup in _SPEEDUPS]
    settings.append(SkipDecode(horizon=horizon, order="paper"))
    if depths.found and depths.found.adapters:
        settings += [LoRADrop(speedup=speedup) for speedup in _SPEEDUPS[:-1]]
    return list(dict.fromkeys(map(depths.within_reach, settings)))


def _rank(target: StoredModel) -> int:
    return max(round(_RANK_SHARE * target.architecture.hidden / BLOCK), 1) * BLOCK


def _cut(samples: Sequence[Sample], tokens: int) -> list[Sample]:
    return [Sample(sample.tokens[: sample.start + tokens], sample.start) for sample in samples]
