"""The checkpoint in float32 numpy, a layer at a time, to see what each matrix is given."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from edgespec.bundle.manifest import Architecture, Layer
from edgespec.export.weight_file import WeightSource
from edgespec.quant.search import Floats

# The matrices that share an input, by the name of that input.
INPUTS = {"qkv": ("q", "k", "v"), "o": ("o",), "gate_up": ("gate", "up"), "down": ("down",)}

LayerTensors = Mapping[str, Floats]  # by name, without the layer's prefix
Observer = Callable[[str, Floats], None]  # an input's name, and its rows
Cache = Callable[[Floats, Floats], tuple[Floats, Floats]]  # one sequence's keys and values


def embed(source: WeightSource, sequences: Sequence[Sequence[int]]) -> Floats:
    """[tokens, hidden], one sequence after another."""
    tokens = [token for sequence in sequences for token in sequence]
    rows = {token: source.read("embedding", slice(token, token + 1))[0] for token in set(tokens)}
    stream: Floats = np.stack([rows[token] for token in tokens])
    return stream * np.float32(source.architecture.embedding_scale)


def read_layer(source: WeightSource, index: int) -> dict[str, Floats]:
    prefix = f"layers.{index}."
    return {
        name.removeprefix(prefix): source.read(name)
        for name in source.tensor_names
        if name.startswith(prefix)
    }


def run_layer(
    architecture: Architecture,
    index: int,
    tensors: LayerTensors,
    stream: Floats,
    lengths: Sequence[int],
    observe: Observer = lambda name, rows: None,
    cache: Cache = lambda keys, values: (keys, values),
) -> Floats:
    """An observed row is scaled by how much its error would matter in the residual stream."""
    stream = run_attention(architecture, index, tensors, stream, lengths, observe, cache)
    observe("gate_up", x := _norm(architecture, tensors, "ffn_norm", stream))
    wide = _activate(architecture, _project(tensors, "gate", x))
    wide *= _project(tensors, "up", x)
    updated = stream + _norm(architecture, tensors, "ffn_out_norm", _project(tensors, "down", wide))
    wide /= _rms(architecture, updated)
    observe("down", wide)
    return updated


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

    def heads(name: str) -> Floats:  # [tokens, heads, head_dim]
        projected = _project(tensors, name, x).reshape(len(x), -1, architecture.head_dim)
        return _norm(architecture, tensors, f"{name}_norm", projected)

    observe("qkv", x := _norm(architecture, tensors, "attention_norm", stream))
    q, k, v = map(heads, "qkv")
    spans = [slice(*span) for span in pairwise(accumulate(lengths, initial=0))]
    layer = architecture.layers[index]
    if "k_bias" in tensors or "v_bias" in tensors:
        cache = partial(_without_biases, architecture, layer, tensors, cache)
    mixed = np.concatenate([_attend(architecture, layer, q[s], k[s], v[s], cache) for s in spans])
    update = _norm(architecture, tensors, "attention_out_norm", _project(tensors, "o", mixed))
    observe("o", mixed / _rms(architecture, stream := stream + update))
    return stream


def relative_error(found: Floats, exact: Floats) -> float:
    """The mean over tokens, each against its own size, as the next norm will see it."""
    errors = np.square(found - exact).sum(axis=1) / (np.square(exact).sum(axis=1) + 1e-30)
    return float(errors.mean())


def leading(lengths: Sequence[int], tokens: int) -> list[int]:
    """The lengths of as many sequences as hold this many tokens."""
    return list(lengths[: 1 + int(np.searchsorted(np.cumsum(lengths), tokens))])


def _norm(architecture: Architecture, tensors: LayerTensors, name: str, x: Floats) -> Floats:
    return normalized(architecture, x) * tensors[name] if name in tensors else x


def _project(tensors: LayerTensors, name: str, x: Floats) -> Floats:
    projected = x @ tensors[name].T
    return projected + tensors[f"{name}_bias"] if f"{name}_bias" in tensors else projected


def normalized(architecture: Architecture, x: Floats) -> Floats:
    return x / _rms(architecture, x)


def _rms(architecture: Architecture, x: Floats) -> Floats:
    rms: Floats = np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + architecture.norm_epsilon)
    return rms


def _activate(architecture: Architecture, x: Floats) -> Floats:
    # Both activations are x * (1 + tanh(z)) / 2.
    silu = architecture.activation == "silu"
    z: Floats = x * (0.5 if silu else 0.7978845608 * (1 + 0.044715 * x * x))
    np.tanh(z, out=z)
    z += 1
    z *= x
    z *= 0.5
    return z


def _without_biases(
    architecture: Architecture,
    layer: Layer,
    tensors: LayerTensors,
    cache: Cache,
    keys: Floats,
    values: Floats,
) -> tuple[Floats, Floats]:
    """Backends keep the biases out of the cache, where they would swamp the rest."""
    key_bias, value_bias = np.zeros_like(keys), np.zeros_like(values)
    if "k_bias" in tensors and "k_norm" not in tensors:
        key_bias += tensors["k_bias"].reshape(keys.shape[1:])
        _turn(architecture, layer, key_bias)
    if "v_bias" in tensors:
        value_bias += tensors["v_bias"].reshape(values.shape[1:])
    keys, values = cache(keys - key_bias, values - value_bias)
    return keys + key_bias, values + value_bias


def _turn(architecture: Architecture, layer: Layer, x: Floats) -> None:
    if layer.rotary is not None:
        rotary = architecture.rotaries[layer.rotary]
        angles = np.outer(np.arange(len(x)), rotary.frequencies).astype(np.float32)[:, None]
        cosines, sines = np.cos(angles) * rotary.scale, np.sin(angles) * rotary.scale
        pairs = angles.shape[-1]
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
        a[:], b[:] = a * cosines - b * sines, b * cosines + a * sines


def _attend(
    architecture: Architecture, layer: Layer, q: Floats, k: Floats, v: Floats, cache: Cache
) -> Floats:
    length, positions = len(q), np.arange(len(q))
    for x in (q, k):
        _turn(architecture, layer, x)
    k, v = cache(k, v)
    # [key heads, group, tokens, head_dim]
    grouped = q.reshape(length, architecture.kv_heads, -1, architecture.head_dim).transpose(
        1, 2, 0, 3
    )
    scores = grouped * architecture.attention_scale @ k.transpose(1, 2, 0)[:, None]
    if cap := architecture.attention_softcap:
        scores = cap * np.tanh(scores / cap)
    distance = positions[:, None] - positions
    scores += np.where(
        (distance < 0) | (distance >= (layer.window or length)), np.float32(-np.inf), 0
    )
    scores -= scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores, out=scores)
    weights *= weights > 1e-20  # subnormal numbers are very slow
    mixed: Floats = weights @ v.transpose(1, 0, 2)[:, None] / weights.sum(axis=-1, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(length, -1)
