"""Tries each installed provider against the CPU, on a bundle or on a small random model."""

import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.onnx.graphs import Graphs
from edgespec.backends.onnx.opening import open_padded
from edgespec.backends.onnx.providers import find_provider
from edgespec.bundle.architecture import Architecture, Layer, Rotary
from edgespec.bundle.layout import is_optional, tensor_shapes
from edgespec.bundle.manifest import Bundle, Manifest, Text
from edgespec.errors import EdgespecError


@dataclass(frozen=True)
class ProviderCheck:
    refusal: str | None = None
    graph: str | None = None
    placement: dict[str, int] = field(default_factory=dict)  # nodes, by the provider that ran them
    logit_error: float | None = None  # against the CPU's, as a share of their spread
    weight_share: float | None = None  # of the bytes that a pass reads, on the provider
    step_rows: int | None = None
    is_exact: bool | None = None  # whether speculation leaves every bit as it is


def check_providers(
    names: Sequence[str], bundle: Bundle | None, threads: int
) -> dict[str, ProviderCheck]:
    if not names:
        return {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        bundle = bundle or _random_bundle(Path(scratch))
        return {name: _check(name, bundle, threads) for name in names}


def _check(name: str, bundle: Bundle, threads: int) -> ProviderCheck:
    target = bundle.manifest.target
    context = target.architecture.context
    try:
        graphs = Graphs(bundle, target, threads, find_provider(name))
        backend, found = open_padded(graphs, context, afresh=True)
    except EdgespecError as error:
        return ProviderCheck(str(error))
    backend.close()
    return ProviderCheck(
        graph=backend.graph,
        placement=found.placement.nodes,
        logit_error=found.logit_error,
        weight_share=found.placement.weight_share,
        step_rows=backend.step_rows,
        is_exact=backend.batch_invariant,
    )


class _RandomWeights:
    name = "a small random model"
    architecture = Architecture(
        hidden=64,
        ffn=128,
        heads=4,
        kv_heads=2,
        head_dim=16,
        vocabulary=256,
        context=64,
        norm_epsilon=1e-5,
        attention_scale=0.25,
        layers=(Layer(window=8), Layer()),
        rotaries=(Rotary(tuple(3.0**-pair for pair in range(8))),),
    )
    _shapes = tensor_shapes(architecture)
    tensor_names = tuple(name for name in _shapes if not is_optional(name))

    def read(self, name: str, rows: slice | None = None) -> NDArray[np.float32]:
        if len(shape := self._shapes[name]) == 1:
            return np.ones(shape, np.float32)
        random = np.random.default_rng(zlib.crc32(name.encode()))
        weights = random.normal(0, 1.5 * shape[1] ** -0.5, shape).astype(np.float32)
        return weights[rows or slice(None)]


def _random_bundle(folder: Path) -> Bundle:
    try:
        from edgespec.export.model_writer import round_model, write_model

        target = write_model(round_model(_RandomWeights(), "target", "int4"), folder)
    except ImportError as error:
        raise EdgespecError(
            f"checking providers needs the package {error.name}, or a bundle as --model"
        ) from error
    return Bundle(folder, Manifest(target, Text("", None, {}, ())))
