"""A model's description, as the C++ core takes it."""

import numpy as np
from numpy.typing import NDArray

import edgespec._native as _native
from edgespec.bundle.architecture import Architecture, Convolution, DeltaNet, Experts
from edgespec.bundle.layout import has_separable_key_bias
from edgespec.bundle.reading import Tensors

_SALIENT_SHARE = 0.1  # gives ZipCache about the bytes of `auto`
_SMALL_BIAS = 1.0  # about a key's own size. Keeping a larger one apart costs a little time


def key_biases(tensors: Tensors) -> tuple[dict[str, NDArray[np.float32]], dict[int, list[float]]]:
    """The parts that are cached with the keys, by tensor, and those kept apart, by layer."""
    small, large, stored = {}, {}, tensors.description
    for index, a in stored.architecture.cached.items():
        if has_separable_key_bias(stored.tensors, index) and not a.keys_as_values:
            name, pairs = f"layers.{index}.k_bias", a.pairs
            bias = tensors.read(name, slice(0, a.kv_heads * a.head_dim))[0].reshape(a.kv_heads, -1)
            if not a.softcap and f"layers.{index}.sinks" not in stored.tensors:
                # What rope leaves alone adds the same to all of a row's scores.
                bias = np.where(np.arange(a.head_dim) < 2 * pairs, bias, 0)
            apart = np.zeros(bias.shape, bool)
            sizes = np.hypot(bias[:, :pairs], bias[:, pairs : 2 * pairs])
            apart[:, : 2 * pairs] = np.tile(sizes > _SMALL_BIAS, 2)
            small[name] = np.where(apart, 0, bias).ravel()
            if apart.any():
                large[index] = np.where(apart, bias, 0).ravel().tolist()
    return small, large


def native_shape(tensors: Tensors, context: int, biases: dict[int, list[float]]) -> _native.Shape:
    stored, adapters, a = tensors.description, tensors.adapters, tensors.description.architecture
    every = stored.tensors | (adapters.tensors if adapters else {})
    layers = [
        _native.LayerShape(_mixer(a, index, bits, biases.get(index, [])), _ffn(a, index))
        for index, bits in enumerate(stored.kv_bits)
    ]
    return _native.Shape(
        hidden=a.hidden,
        vocabulary=a.vocabulary,
        context=context,
        norm_epsilon=a.norm_epsilon,
        embedding_scale=a.embedding_scale,
        logit_softcap=a.logit_softcap,
        salient_share=_SALIENT_SHARE if stored.zipcache else 0,
        adapter_rank=adapters.rank if adapters else 0,
        layers=layers,
        ropes=[_native.Rope(rope.frequencies, rope.scale) for rope in a.rotaries],
        formats={name: tensor.format for name, tensor in every.items() if len(tensor.shape) == 2},
        layer_embedding=a.layer_embedding,
        fused=every["fuse"].shape[1] if "fuse" in every else 0,
        unfused=every["unfuse"].shape[0] if "unfuse" in every else 0,
        wide_attention="fuse" in every and every["layers.0.q"].shape[1] != a.hidden,
        borrows_cache=a.layers[0].kv_source is not None,
    )


def _mixer(
    a: Architecture, index: int, bits: tuple[int, int], key_bias: list[float]
) -> _native.AttentionShape | _native.ConvolutionShape | _native.DeltaShape:
    m = a.mixers[index]
    if isinstance(m, Convolution):
        return _native.ConvolutionShape(m.taps)
    if isinstance(m, DeltaNet):
        return _native.DeltaShape(m.key_heads, m.value_heads, m.key_dim, m.value_dim, m.taps)
    return _native.AttentionShape(
        heads=m.heads,
        kv_heads=m.kv_heads,
        head_dim=m.head_dim,
        scale=m.scale,
        softcap=m.softcap,
        window=m.window,
        rope=a.rotaries.index(m.rope) if m.rope else -1,
        key_bits=bits[0],
        value_bits=bits[1],
        key_bias=key_bias,
        kv_source=-1 if m.kv_source is None else m.kv_source,
        gated=a.gated_attention,
        keys_as_values=m.keys_as_values,
        normalizes_values=a.normalizes_values,
        query_growth=a.query_growth,
        query_period=a.query_period,
    )


def _ffn(a: Architecture, index: int) -> _native.DenseShape | _native.ExpertsShape:
    f, gelu = a.ffns[index], a.activation == "gelu_tanh"
    if not isinstance(f, Experts):
        return _native.DenseShape(f.intermediate, gelu, 0, 1)
    each, shared = (
        _native.DenseShape(n, gelu, f.limit, f.steepness) for n in (f.intermediate, f.shared)
    )
    return _native.ExpertsShape(
        f.count, f.used, each, shared, f.gating == "sigmoid", f.normalized, f.scale
    )
