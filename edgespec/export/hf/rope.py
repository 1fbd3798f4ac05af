"""Turns a configuration's rotary settings into fixed frequencies."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import Rotary
from edgespec.export.hf.settings import Settings

Frequencies = NDArray[np.float64]  # [pairs]

_ORIGINAL = "original_max_position_embeddings"
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL)


@dataclass(frozen=True)
class _Unscaled:
    frequencies: Frequencies
    theta: float
    context: int
    original_context: int  # what the model was trained on before it was stretched

    def stretch(self, settings: Settings) -> float:
        return settings.number("factor", self.context / self.original_context)


@dataclass(frozen=True)
class _Scaled:
    frequencies: Frequencies
    context: int
    scale: float = 1.0


def _default(settings: Settings, base: _Unscaled) -> _Scaled:
    return _Scaled(base.frequencies, base.context)


def _linear(settings: Settings, base: _Unscaled) -> _Scaled:
    return _Scaled(base.frequencies / settings.number("factor"), base.context)


def _slowed(frequencies: Frequencies, factor: float, share: Frequencies) -> Frequencies:
    """Each frequency moved towards frequency / factor, by a share clipped to [0, 1]."""
    slowed: Frequencies = frequencies * (1 + np.clip(share, 0, 1) * (1 / factor - 1))
    return slowed


def _llama3(settings: Settings, base: _Unscaled) -> _Scaled:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high <= low:
        raise settings.refusal("high_freq_factor", "it must exceed low_freq_factor")
    turns = base.frequencies * base.original_context / math.tau
    share = (high - turns) / (high - low)
    return _Scaled(_slowed(base.frequencies, settings.number("factor"), share), base.context)


def _yarn(settings: Settings, base: _Unscaled) -> _Scaled:
    pairs, factor = len(base.frequencies), base.stretch(settings)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(base.original_context / (turns * math.tau), base.theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_makes(settings.number("beta_fast", 32))
    last = pair_that_makes(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs, dtype=np.float64) - first) / (last - first or 1e-3)
    scale = magnitude(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        scale = magnitude(settings.number("mscale")) / magnitude(settings.number("mscale_all_dim"))
    frequencies = _slowed(base.frequencies, factor, share)
    return _Scaled(frequencies, base.context, settings.number("attention_factor", scale))


def _longrope(settings: Settings, base: _Unscaled) -> _Scaled:
    # Past the original context the long factors take over, which would spoil every cached key.
    frequencies = base.frequencies / settings.numbers("short_factor", len(base.frequencies))
    scale = math.sqrt(1 + math.log(max(base.stretch(settings), 1), max(base.original_context, 2)))
    context = min(base.context, base.original_context)
    return _Scaled(frequencies, context, settings.number("attention_factor", scale))


_YARN_KEYS = ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "finetuned")
_SCALINGS: dict[str, tuple[Callable[[Settings, _Unscaled], _Scaled], tuple[str, ...]]] = {
    "default": (_default, ()),
    "linear": (_linear, ("factor",)),
    "dynamic": (_default, ("factor",)),  # changes nothing up to max_position_embeddings
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "yarn": (_yarn, ("factor", "attention_factor", *_YARN_KEYS)),
    "longrope": (_longrope, ("factor", "attention_factor", "short_factor", "long_factor")),
}


def read_rotary(
    config: Settings, settings: Settings, *, theta: float, head_dim: int, partial: bool
) -> tuple[Rotary, int]:
    """The rotation that `settings` describes, and the longest context over which it holds."""
    type_key = "rope_type" if settings.has("rope_type") else "type"
    if "short_factor" in settings.values and settings.values.get(type_key) in ("su", "yarn"):
        kind = "longrope"  # as the first Phi-3 releases spelt it
    else:
        kind = settings.choice(type_key, tuple(_SCALINGS), "default")
    scaling, keys = _SCALINGS[kind]
    for key in settings.values:
        if settings.has(key) and key not in keys + _COMMON_KEYS:
            raise settings.refusal(key, f"edgespec does not know it for rope_type {kind}")

    theta = settings.number("rope_theta", theta)
    if theta <= 1:
        holder = settings if settings.has("rope_theta") else config
        raise holder.refusal("rope_theta", "it must exceed 1")
    holder = settings if settings.has("partial_rotary_factor") else config
    share = holder.number("partial_rotary_factor", 1.0)
    rotated = int(head_dim * share)
    if share != 1 and (not partial or share > 1 or rotated < 2 or rotated % 2):
        raise holder.refusal(
            "partial_rotary_factor", "this model cannot rotate that part of a head"
        )

    context = config.integer("max_position_embeddings")
    original = config.integer(_ORIGINAL, settings.integer(_ORIGINAL, context))
    frequencies = theta ** -(np.arange(0, rotated, 2, dtype=np.float64) / rotated)
    scaled = scaling(settings, _Unscaled(frequencies, theta, context, original))
    # Rounded to float32, so that the manifest does not depend on the last bit of a platform's pow.
    return Rotary(
        tuple(scaled.frequencies.astype(np.float32).tolist()), scaled.scale
    ), scaled.context
