"""Writes a model's ONNX graphs, which only point into its weight files."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from edgespec.bundle import graph_names as names
from edgespec.bundle.manifest import EarlyExit, StoredModel
from edgespec.quant.search import Floats

FUSED_HEAD_MULTIPLE = 8  # GroupQueryAttention refuses other head sizes


def write_graphs(
    folder: Path,
    role: str,
    model: StoredModel,
    *,
    cache_peaks: Sequence[Floats] | None = None,
    early_exit: EarlyExit | None = None,
    fixed_kinds: Sequence[str] = (),
) -> StoredModel:
    """Returns the model with its graphs listed."""
    if model.architecture.why_no_graph():
        return model
    from edgespec.export.onnx.decoder import Decoder  # slow to import
    from edgespec.export.onnx.gated import GatedDecoder

    if model.architecture.attention_softcap and "layers.0.k_bias" in model.tensors:
        cache_peaks = None  # the operator would cap the scores before the bias's share is added
    fused = [names.FUSED] if cache_peaks is None else [names.FUSED, names.PACKED]
    if any(mixer.head_dim % FUSED_HEAD_MULTIPLE for mixer in model.architecture.attention.values()):
        fused = []
    gated = [names.gated(kind) for kind in fused if early_exit]
    kinds = (*fused, *gated, names.PLAIN, names.RESIDENT, *fixed_kinds)
    graphs = {kind: f"{role}.{kind}.onnx" for kind in kinds}
    for kind, name in graphs.items():
        if early_exit and kind in gated:
            decoder: Decoder = GatedDecoder(model, kind, cache_peaks, early_exit)
        else:
            decoder = Decoder(model, kind, cache_peaks)
        (folder / name).write_bytes(decoder.build())
    return dataclasses.replace(model, graphs=graphs)
