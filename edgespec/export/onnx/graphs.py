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
    if model.why_no_graph():
        return model
    from edgespec.export.onnx import chain  # these are slow to import
    from edgespec.export.onnx.decoder import Decoder
    from edgespec.export.onnx.gated import GatedDecoder
    from edgespec.export.onnx.scatter import ScatterChain

    if model.architecture.attention_softcap and "layers.0.k_bias" in model.tensors:
        cache_peaks = None  # the operator would cap the scores before the bias's share is added
    fused = [names.FUSED] if cache_peaks is None else [names.FUSED, names.PACKED]
    if any(mixer.head_dim % FUSED_HEAD_MULTIPLE for mixer in model.architecture.attention.values()):
        fused = []
    built = {
        kind: Decoder(model, kind, cache_peaks).build()
        for kind in (*fused, names.PLAIN, names.HALF, names.DENSE, *fixed_kinds)
    }
    if early_exit:
        for kind in map(names.gated, fused):
            built[kind] = GatedDecoder(model, kind, cache_peaks, early_exit).build()
    for kind in names.CHAINS if chain.can_fuse(model.architecture) else [names.SCATTER]:
        built[kind] = (ScatterChain if kind == names.SCATTER else chain.FusedChain)(
            model, kind
        ).build()
        built[names.crop(kind)] = chain.crop_graph(kind)
    graphs = {kind: f"{role}.{kind}.onnx" for kind in built}
    for kind, name in graphs.items():
        (folder / name).write_bytes(built[kind])
    return dataclasses.replace(model, graphs=graphs)
