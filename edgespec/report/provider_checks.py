"""Tries each installed provider against the CPU, on a bundle or on a small random model."""

import contextlib
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.onnx.backend import OnnxBackend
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
        backend = OnnxBackend(
            bundle, target, threads=threads, context=context, provider=name, checked=False
        )
        with contextlib.closing(backend):
            return ProviderCheck(None, backend.graph, backend.placement, backend.compare_with_cpu())
    except EdgespecError as error:
        return ProviderCheck(str(error))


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
