"""Turns a configuration's rotary settings into fixed frequencies."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.architecture import Rotary, Yarn
from edgespec.bundle.rope import Frequencies, slowed, yarn_frequencies, yarn_magnitude
from edgespec.export.hf.settings import Settings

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
    yarn: Yarn | None = None


def _default(settings: Settings, base: _Unscaled) -> _Scaled:
    return _Scaled(base.frequencies, base.context)


def _linear(settings: Settings, base: _Unscaled) -> _Scaled:
    return _Scaled(base.frequencies / settings.number("factor"), base.context)


def _llama3(settings: Settings, base: _Unscaled) -> _Scaled:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high <= low:
        raise settings.refusal("high_freq_factor", "it must exceed low_freq_factor")
    turns = base.frequencies * base.original_context / math.tau
    share = (high - turns) / (high - low)
    return _Scaled(slowed(base.frequencies, settings.number("factor"), share), base.context)


def _yarn(settings: Settings, base: _Unscaled) -> _Scaled:
    betas = settings.number("beta_fast", 32), settings.number("beta_slow", 1)
    truncate = settings.flag("truncate", True)
    yarn = Yarn(
        base.theta, factor := base.stretch(settings), base.original_context, *betas, truncate
    )
    scale = yarn_magnitude(factor)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        some, every = settings.number("mscale"), settings.number("mscale_all_dim")
        scale = yarn_magnitude(factor, some) / yarn_magnitude(factor, every)
    frequencies = yarn_frequencies(yarn, len(base.frequencies))
    return _Scaled(frequencies, base.context, settings.number("attention_factor", scale), yarn)


def _proportional(settings: Settings, base: _Unscaled) -> _Scaled:
    """Pairs span the whole head, and only the first of them turn."""
    pairs = len(base.frequencies)
    turning = np.arange(pairs) < int(settings.number("partial_rotary_factor", 1) * pairs)
    return _Scaled(base.frequencies * turning / settings.number("factor", 1), base.context)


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
    "proportional": (_proportional, ("factor",)),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "yarn": (_yarn, ("factor", "attention_factor", *_YARN_KEYS)),
    "longrope": (_longrope, ("factor", "attention_factor", "short_factor", "long_factor")),
}


def read_rotary(
    config: Settings,
    settings: Settings,
    *,
    theta: float,
    head_dim: int,
    partial: bool,
    known: tuple[str, ...],
) -> tuple[Rotary, int]:
    """The rotation that `settings` describes, and the longest context over which it holds.

    The `known` keys are read elsewhere, or change nothing for text.
    """
    type_key = "rope_type" if settings.has("rope_type") else "type"
    if "short_factor" in settings.values and settings.values.get(type_key) in ("su", "yarn"):
        kind = "longrope"  # as the first Phi-3 releases spelt it
    else:
        kind = settings.choice(type_key, tuple(_SCALINGS), "default")
    scaling, keys = _SCALINGS[kind]
    for key in settings.values:
        if settings.has(key) and key not in keys + _COMMON_KEYS + known:
            raise settings.refusal(key, f"edgespec does not know it for rope_type {kind}")

    theta = settings.number("rope_theta", theta)
    if theta <= 1:
        holder = settings if settings.has("rope_theta") else config
        raise holder.refusal("rope_theta", "it must exceed 1")
    holder = settings if settings.has("partial_rotary_factor") else config
    share = 1 if kind == "proportional" else holder.number("partial_rotary_factor", 1.0)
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
    rounded = tuple(scaled.frequencies.astype(np.float32).tolist())
    return Rotary(rounded, scaled.scale, scaled.yarn), scaled.context
