"""Which of a model's graphs each provider runs."""

from edgespec.backends.onnx.providers import CPU, Provider, onnxruntime
from edgespec.bundle import graph_names as names
from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.errors import EdgespecError

PACKING_SINCE = (1, 27)
_BIASES_APART_SINCE = 3  # before this bundle version, packed graphs round keys with their bias


def choose_graph(bundle: Bundle, model: StoredModel, provider: Provider) -> str:
    """Away from the CPU, fused attention is absent, float16 only, or wrong for a tree."""
    if provider.name == CPU.name:
        return cpu_graph(bundle, model)
    if provider.device:
        return names.RESIDENT if names.RESIDENT in model.graphs else names.PLAIN
    return names.FIXED if any(map(names.fixed_shape, model.graphs)) else names.PLAIN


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
