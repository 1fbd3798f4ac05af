"""The gated feed-forward block in float32."""

from edgespec.bundle.architecture import Architecture
from edgespec.export.calibrate.float_model.operators import (
    LayerTensors,
    Observer,
    activate,
    norm,
    project,
    rms,
)
from edgespec.quant.search import Floats


def run_dense(a: Architecture, tensors: LayerTensors, stream: Floats, observe: Observer) -> Floats:
    observe("gate_up", x := norm(a, tensors, "ffn_norm", stream), 1)
    inner = gated(a, tensors, x)
    updated = stream + norm(a, tensors, "ffn_out_norm", project(tensors, "down", inner))
    observe("down", inner, rms(a, updated))
    return updated


def gated(a: Architecture, tensors: LayerTensors, x: Floats) -> Floats:
    inner = activate(a.activation, project(tensors, "gate", x))
    inner *= project(tensors, "up", x)
    return inner
