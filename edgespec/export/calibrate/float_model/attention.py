"""The attention block in float32."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from edgespec.bundle.manifest import Architecture, Attention
from edgespec.export.calibrate.float_model.operators import (
    LayerTensors,
    Observer,
    norm,
    project,
    rms,
)
from edgespec.quant.search import Floats

Cache = Callable[[Floats, Floats], tuple[Floats, Floats]]  # one sequence's keys and values


def run_attention(
    architecture: Architecture,
    index: int,
    tensors: LayerTensors,
    stream: Floats,
    lengths: Sequence[int],
    observe: Observer = lambda name, rows: None,
    cache: Cache = lambda keys, values: (keys, values),
) -> Floats:
    """The first half of a layer."""
    a = architecture.mixers[index]

    def heads(name: str) -> Floats:  # [tokens, heads, head_dim]
        projected = project(tensors, name, x).reshape(len(x), -1, a.head_dim)
        return norm(architecture, tensors, f"{name}_norm", projected)

    observe("qkv", x := norm(architecture, tensors, "attention_norm", stream))
    q, k, v = map(heads, "qkv")
    spans = [slice(*span) for span in pairwise(accumulate(lengths, initial=0))]
    if "k_bias" in tensors or "v_bias" in tensors:
        cache = partial(_without_biases, a, tensors, cache)
    mixed = np.concatenate([_attend(a, q[s], k[s], v[s], cache) for s in spans])
    update = norm(architecture, tensors, "attention_out_norm", project(tensors, "o", mixed))
    observe("o", mixed / rms(architecture, stream := stream + update))
    return stream


def _without_biases(
    a: Attention,
    tensors: LayerTensors,
    cache: Cache,
    keys: Floats,
    values: Floats,
) -> tuple[Floats, Floats]:
    """Backends keep the biases out of the cache, where they would swamp the rest."""
    key_bias, value_bias = np.zeros_like(keys), np.zeros_like(values)
    if "k_bias" in tensors and "k_norm" not in tensors:
        key_bias += tensors["k_bias"].reshape(keys.shape[1:])
        _rope(a, key_bias)
    if "v_bias" in tensors:
        value_bias += tensors["v_bias"].reshape(values.shape[1:])
    keys, values = cache(keys - key_bias, values - value_bias)
    return keys + key_bias, values + value_bias


def _rope(a: Attention, x: Floats) -> None:
    if rotary := a.rope:
        angles = np.outer(np.arange(len(x)), rotary.frequencies).astype(np.float32)[:, None]
        cosines, sines = np.cos(angles) * rotary.scale, np.sin(angles) * rotary.scale
        pairs = angles.shape[-1]
        first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
        first[:], second[:] = first * cosines - second * sines, second * cosines + first * sines


def _attend(a: Attention, q: Floats, k: Floats, v: Floats, cache: Cache) -> Floats:
    length, positions = len(q), np.arange(len(q))
    for x in (q, k):
        _rope(a, x)
    k, v = cache(k, v)
    # [key heads, group, tokens, head_dim]
    grouped = q.reshape(length, a.kv_heads, -1, a.head_dim).transpose(1, 2, 0, 3)
    scores = grouped * a.scale @ k.transpose(1, 2, 0)[:, None]
    if cap := a.softcap:
        scores = cap * np.tanh(scores / cap)
    distance = positions[:, None] - positions
    scores += np.where((distance < 0) | (distance >= (a.window or length)), np.float32(-np.inf), 0)
    scores -= scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores, out=scores)
    weights *= weights > 1e-20  # subnormal numbers are very slow
    mixed: Floats = weights @ v.transpose(1, 0, 2)[:, None] / weights.sum(axis=-1, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(length, -1)
