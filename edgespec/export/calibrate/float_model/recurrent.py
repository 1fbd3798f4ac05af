"""The short convolution and the gated delta rule in float32."""

from collections.abc import Sequence

import numpy as np

from edgespec.bundle.architecture import Architecture, Convolution, DeltaNet
from edgespec.export.calibrate.float_model.operators import (
    LayerTensors,
    Observer,
    activate,
    norm,
    project,
    rms,
    sigmoid,
    spans,
)
from edgespec.quant.search import Floats


def run_recurrent(
    architecture: Architecture,
    block: Convolution | DeltaNet,
    tensors: LayerTensors,
    stream: Floats,
    lengths: Sequence[int],
    observe: Observer,
) -> Floats:
    observe("qkv", x := norm(architecture, tensors, "attention_norm", stream), 1)
    weights = tensors["conv"].reshape(-1, block.taps)
    if isinstance(block, Convolution):
        before, after, inputs = np.split(project(tensors, "conv_in", x), 3, axis=1)
        mixed = after * _convolve(before * inputs, weights, lengths)
    else:
        qkv = activate("silu", _convolve(project(tensors, "delta_qkv", x), weights, lengths))
        strengths = sigmoid(project(tensors, "delta_b", x))
        decays = np.exp(tensors["delta_rate"] * np.logaddexp(project(tensors, "delta_a", x), 0))
        heads = np.concatenate(
            [_delta_rule(block, qkv[s], strengths[s], decays[s]) for s in spans(lengths)]
        )
        mixed = norm(architecture, tensors, "delta_norm", heads).reshape(len(x), -1)
        mixed *= activate("silu", project(tensors, "delta_z", x))
    stream = stream + project(tensors, "o", mixed)
    observe("o", mixed, rms(architecture, stream))
    return stream


def _convolve(x: Floats, weights: Floats, lengths: Sequence[int]) -> Floats:
    out = np.zeros_like(x)
    for span in spans(lengths):
        for back, tap in enumerate(weights.T[::-1][: span.stop - span.start]):
            out[span.start + back : span.stop] += x[span.start : span.stop - back] * tap
    return out


def _delta_rule(block: DeltaNet, qkv: Floats, strengths: Floats, decays: Floats) -> Floats:
    """One sequence's [tokens, value_heads, value_dim]."""

    def unit(x: Floats) -> Floats:  # [tokens, value_heads, 1, key_dim]
        x = x.reshape(len(x), block.key_heads, 1, block.key_dim)
        x = x / np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + 1e-6)
        return np.tile(x, (1, block.value_heads // block.key_heads, 1, 1))

    width = block.key_heads * block.key_dim
    queries, keys = unit(qkv[:, :width]) * block.key_dim**-0.5, unit(qkv[:, width : 2 * width])
    values = qkv[:, 2 * width :].reshape(len(qkv), block.value_heads, 1, -1)
    state = np.zeros((block.value_heads, block.key_dim, block.value_dim), np.float32)
    outputs = np.empty_like(values)
    for t, key in enumerate(keys):
        state *= decays[t, :, None, None]
        state += key.mT * ((values[t] - key @ state) * strengths[t, :, None, None])
        outputs[t] = queries[t] @ state
    return outputs[:, :, 0]
