"""Which of a model's graphs ONNX Runtime's CPU provider runs."""

from edgespec.bundle import graph_names as names
from edgespec.bundle.manifest import StoredModel

PACKING_SINCE = (1, 27)


def cpu_graph(model: StoredModel) -> str:
    wants_packing = all(bits < 16 for pair in model.kv_bits for bits in pair)
    if wants_packing and names.PACKED in model.graphs and _runtime_packs():
        return names.PACKED
    return names.FUSED if names.FUSED in model.graphs else names.PLAIN


def _runtime_packs() -> bool:
    try:
        import onnxruntime
    except ImportError:
        return False
    return tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= PACKING_SINCE
