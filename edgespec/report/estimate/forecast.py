"""Adds up what a model's pass would take at a device's measured speeds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.backends.native.sizes import lasting_bytes, passing_bytes
from edgespec.bundle import traffic
from edgespec.bundle.architecture import Architecture
from edgespec.bundle.manifest import StoredModel, Tensor
from edgespec.report.estimate.profile import Profile
from edgespec.report.estimate.speeds import HIDDEN, Speeds
from edgespec.runtime.footprint import Footprint

_BUNDLES_TYPES = {"int4": "Q4_0", "int8": "Q8_0", "f16": "F16", "f32": "F32"}
_SPEED_SPREAD, _MEMORY_SPREAD = 1.26, 1.15  # either way
_ELEMENTWISE = 0.06  # of prefill at the measured width. It grows as a model narrows

Range = tuple[float, float]


@dataclass(frozen=True)
class Forecast:
    model: str
    cpu: str
    context: int
    tokens_per_second: Range
    prefill_tokens_per_second: Range
    peak_bytes: tuple[int, int]
    device_bytes: float | None
    version: int = 1


def types_of(model: StoredModel) -> set[str]:
    """Those whose speeds its forecast needs."""
    return {*_body(model), _type(traffic.head_of(model)), "F16"}


def forecast(models: Sequence[StoredModel], profile: Profile, context: int) -> Forecast:
    """Of plain decoding at the end of `context` tokens, and of their prefill."""
    target, speeds, draft = models[0], profile.speeds, models[1:]
    head = traffic.head_of(models[-1])
    peak = Footprint(models, head.nbytes // head.shape[0] if draft else 0).usual(context)
    return Forecast(
        target.source,
        profile.cpu,
        context,
        _around(1 / _decoding_seconds(target, speeds, context)),
        _around(1 / _prefill_seconds(target, speeds, context)),
        (int(peak / _MEMORY_SPREAD), int(peak * _MEMORY_SPREAD)),
        profile.memory,
    )


def _decoding_seconds(model: StoredModel, speeds: Speeds, context: int) -> float:
    a, weights, head = model.architecture, _body(model), traffic.head_of(model)
    weights[_type(head)] += a.vocabulary * a.hidden
    products = sum(count / speeds.decoding[kind] for kind, count in weights.items())
    cache = lasting_bytes(model, context) + passing_bytes(model, context) / 2
    attention = cache / 2 / speeds.decoding["F16"] + _attention(a, context) / speeds.attention
    return products + attention + len(a.layers) * speeds.layer_seconds


def _prefill_seconds(model: StoredModel, speeds: Speeds, context: int) -> float:
    a = model.architecture
    # Layers past the last with a cache or state of its own run only for a prompt's last token.
    own = [i for i in range(len(a.layers)) if i in a.cached or i not in a.attention]
    weights = _body(model, max(own) + 1)
    products = sum(count / speeds.prefill[kind] for kind, count in weights.items())
    narrowness = (1 + _ELEMENTWISE * HIDDEN / a.hidden) / (1 + _ELEMENTWISE)
    return products * narrowness + _attention(a, context / 2) / speeds.attention


def _body(model: StoredModel, layers: int | None = None) -> Counter[str]:
    """The weights that a token meets before the head, by type."""
    counts = Counter[str]()
    for name, count in traffic.weights_met(model).items():
        is_later = layers and name.startswith("layers.") and int(name.split(".")[1]) >= layers
        if len(model.tensors[name].shape) == 2 and not is_later:
            counts[_type(model.tensors[name])] += count
    return counts


def _attention(a: Architecture, position: float) -> float:
    mixers = a.attention.values()
    return sum(2 * m.heads * m.head_dim * min(m.window or position, position) for m in mixers)


def _type(tensor: Tensor) -> str:
    return _BUNDLES_TYPES.get(tensor.format, tensor.format)


def _around(speed: float) -> Range:
    return speed / _SPEED_SPREAD, speed * _SPEED_SPREAD
