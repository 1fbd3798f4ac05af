"""The attention block in float32."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from edgespec.bundle.architecture import Architecture, Attention
from edgespec.export.calibrate.float_model.operators import (
    LayerTensors,
    Observer,
    norm,
    normalized,
    project,
    rms,
    sigmoid,
    spans,
    unobserved,
)
from edgespec.quant.search import Floats

Cache = Callable[[Floats, Floats], tuple[Floats, Floats]]  # one sequence's keys and values


def run_attention(
    architecture: Architecture,
    index: int,
    tensors: LayerTensors,
    stream: Floats,
    lengths: Sequence[int],
    observe: Observer = unobserved,
    cache: Cache = lambda keys, values: (keys, values),
) -> Floats:
    """The first half of a layer."""
    a = architecture.attention[index]
    observe("qkv", x := norm(architecture, tensors, "attention_norm", stream), 1)
    q = project(tensors, "q", x).reshape(len(x), a.heads, -1, a.head_dim)  # then any gate
    queries = norm(architecture, tensors, "q_norm", q[:, :, 0])
    if a.kv_source is None:
        k, v = keys_and_values(architecture, a, tensors, x)
    else:
        k, v = tensors["shared"][:, : len(x)].copy()
    if growth := architecture.query_growth:
        positions = np.concatenate([np.arange(length) for length in lengths])
        queries *= 1 + growth * np.log1p(positions // architecture.query_period)[:, None, None]
    if "k_bias" in tensors or "v_bias" in tensors:
        cache = partial(_without_biases, a, tensors, cache)
    sinks = tensors.get("sinks")
    mixed = np.concatenate(
        [_attend(a, queries[s], k[s], v[s], cache, sinks) for s in spans(lengths)]
    )
    if architecture.gated_attention:
        mixed *= sigmoid(q[:, :, 1].reshape(len(x), -1))
    update = norm(architecture, tensors, "attention_out_norm", project(tensors, "o", mixed))
    observe("o", mixed, rms(architecture, stream := stream + update))
    return stream


def keys_and_values(
    architecture: Architecture, a: Attention, tensors: LayerTensors, x: Floats
) -> tuple[Floats, Floats]:
    """Each [tokens, kv_heads, head_dim], before rope."""
    k, v = (
        project(tensors, name, x).reshape(len(x), -1, a.head_dim)
        for name in ("kk" if a.keys_as_values else "kv")
    )
    v = normalized(architecture, v) if architecture.normalizes_values else v
    return norm(architecture, tensors, "k_norm", k), v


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
    if "v_bias" in tensors and "sinks" not in tensors:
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


def _attend(
    a: Attention, q: Floats, k: Floats, v: Floats, cache: Cache, sinks: Floats | None
) -> Floats:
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
    scores -= (largest := scores.max(axis=-1, keepdims=True))
    weights = np.exp(scores, out=scores)
    weights *= weights > 1e-20  # subnormal numbers are very slow
    totals = weights.sum(axis=-1, keepdims=True)
    if sinks is not None:
        totals += np.exp((sinks.reshape(a.kv_heads, -1, 1, 1) - largest).clip(max=80))
    mixed: Floats = weights @ v.transpose(1, 0, 2)[:, None] / totals
    return mixed.transpose(2, 0, 1, 3).reshape(length, -1)
