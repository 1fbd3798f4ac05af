"""A model's graphs: which ones a provider runs, and sessions on them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgespec.backends.onnx.copies import private_copy
from edgespec.backends.onnx.providers import CPU, Provider, onnxruntime, open_session
from edgespec.bundle import graph_names as names
from edgespec.bundle.layout import head_name
from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.errors import EdgespecError

PACKING_SINCE = (1, 27)
_BIASES_APART_SINCE = 3  # before this bundle version, packed graphs round keys with their bias


@dataclass(frozen=True)
class Graphs:
    bundle: Bundle
    model: StoredModel
    threads: int
    provider: Provider = CPU

    @property
    def head_rows(self) -> int:
        return self.model.tensors[head_name(self.model.tensors)].shape[0]

    def padded_kinds(self) -> list[str]:
        """Those to try on the provider, the best first."""
        provider, held = self.provider, self.model.graphs
        takes_fixed = names.HALF in provider.graphs
        if takes_fixed and any(map(names.fixed_shape, held)):
            return [names.FIXED]
        return [kind for kind in provider.graphs if kind in held] or [names.PLAIN]

    def open(
        self,
        kind: str,
        sizes: Mapping[str, int] | None = None,
        options: Mapping[str, str] | None = None,
    ) -> Any:
        """`options` go to the provider, unless the user has set them."""
        folder, model = self.bundle.folder, self.model
        if kind not in model.graphs:
            raise EdgespecError(f"{folder} has no {kind} ONNX graph of {model.source}")
        if held := self.bundle.held:
            adapters = self.bundle.manifest.adapters_of(model)
            used = [model.weights, *model.graphs.values()]
            used += [adapters.weights] if adapters else []
            folder = private_copy({name: held[name] for name in used})
        provider = replace(self.provider, options={**(options or {}), **self.provider.options})
        return open_session(folder / model.graphs[kind], provider, self.threads, sizes)


def fixed_shapes(model: StoredModel) -> tuple[tuple[int, ...], int]:
    """The row counts of the model's fixed graphs, and the capacity that they share."""
    shapes = sorted(filter(None, map(names.fixed_shape, model.graphs)))
    capacities = {capacity for _, capacity in shapes}
    if len(capacities) != 1 or min(capacities) <= names.FIXED_SPARE_SLOTS:
        raise EdgespecError(f"{model.source} has no usable fixed graphs: export with --fixed-rows")
    return tuple(rows for rows, _ in shapes), min(capacities)


def cpu_graph(bundle: Bundle, model: StoredModel) -> str:
    wants_packing = all(bits < 16 for pair in model.kv_bits for bits in pair)
    if bundle.manifest.version < _BIASES_APART_SINCE and "layers.0.k_bias" in model.tensors:
        wants_packing = False
    if wants_packing and names.PACKED in model.graphs and _runtime_packs():
        return names.PACKED
    return names.FUSED if names.FUSED in model.graphs else names.PLAIN


def _runtime_packs() -> bool:
    try:
        version = onnxruntime().__version__
    except EdgespecError:
        return False
    return tuple(map(int, version.split(".")[:2])) >= PACKING_SINCE
