"""A mixture of experts in float32, one expert at a time."""

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Architecture, Experts
from edgespec.export.calibrate.float_model.dense import gated
from edgespec.export.calibrate.float_model.operators import (
    LayerTensors,
    Observer,
    activate,
    norm,
    project,
    rms,
    sigmoid,
)
from edgespec.quant.search import Floats


def run_experts(
    a: Architecture, block: Experts, tensors: LayerTensors, stream: Floats, observe: Observer
) -> Floats:
    def through(name: str) -> Floats:
        return norm(a, tensors, name if name in tensors else "ffn_norm", stream)

    chosen, weights = _route(block, tensors, project(tensors, "router", through("router_norm")))
    observe("experts", x := through("expert_norm"), 1)
    update = np.zeros_like(stream)
    for expert in np.unique(chosen).tolist():
        rows, ranks = np.nonzero(chosen == expert)
        update[rows] += weights[rows, ranks, None] * _expert(a, block, tensors, expert, x[rows])
    update = norm(a, tensors, "expert_out_norm", update)
    if block.shared:
        observe("gate_up", x := through("ffn_norm"), 1)
        inner = gated(a, tensors, x)
        observe("down", inner, rms(a, stream))
        shared = norm(a, tensors, "shared_out_norm", project(tensors, "down", inner))
        update += (
            shared * sigmoid(x @ tensors["shared_gate"][:, None])
            if "shared_gate" in tensors
            else shared
        )
    return stream + norm(a, tensors, "ffn_out_norm", update)


def _route(
    block: Experts, tensors: LayerTensors, logits: Floats
) -> tuple[NDArray[np.intp], Floats]:
    if block.gating == "sigmoid":
        scores = sigmoid(logits)
    else:
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    chosen = np.argsort(-(scores + tensors.get("choice_bias", 0)), axis=1, kind="stable")[
        :, : block.used
    ]
    weights = np.take_along_axis(scores, chosen, axis=1)
    if block.normalized:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-6 * (block.gating == "sigmoid")
    if "expert_scales" in tensors:
        weights *= tensors["expert_scales"][chosen]
    return chosen, weights * np.float32(block.scale)


def _expert(
    a: Architecture, block: Experts, tensors: LayerTensors, expert: int, x: Floats
) -> Floats:
    def product(name: str, height: int, x: Floats) -> Floats:
        rows = slice(expert * height, (expert + 1) * height)
        y = x @ tensors[name][rows].T
        return y + tensors[f"{name}_bias"][rows] if f"{name}_bias" in tensors else y

    gate, up = (product(name, block.intermediate, x) for name in ("expert_gate", "expert_up"))
    if limit := block.limit:
        gate = gate.clip(max=limit)
        inner = gate * sigmoid(gate * np.float32(block.steepness)) * (up.clip(-limit, limit) + 1)
    else:
        inner = activate(a.activation, gate) * up
    return product("expert_down", a.hidden, inner)
