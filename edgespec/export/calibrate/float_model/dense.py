"""The gated feed-forward block in float32."""

import numpy as np

from edgespec.bundle.manifest import Architecture
from edgespec.export.calibrate.float_model.operators import (
    LayerTensors,
    Observer,
    norm,
    project,
    rms,
)
from edgespec.quant.search import Floats


def run_dense(
    architecture: Architecture, index: int, tensors: LayerTensors, stream: Floats, observe: Observer
) -> Floats:
    observe("gate_up", x := norm(architecture, tensors, "ffn_norm", stream))
    gated = _activate(architecture.ffns[index].activation, project(tensors, "gate", x))
    gated *= project(tensors, "up", x)
    updated = stream + norm(architecture, tensors, "ffn_out_norm", project(tensors, "down", gated))
    gated /= rms(architecture, updated)
    observe("down", gated)
    return updated


def _activate(activation: str, x: Floats) -> Floats:
    # Both activations are x * (1 + tanh(z)) / 2.
    silu = activation == "silu"
    z: Floats = x * (0.5 if silu else 0.7978845608 * (1 + 0.044715 * x * x))
    np.tanh(z, out=z)
    z += 1
    z *= x
    z *= 0.5
    return z
