"""How many bytes a model reads for a token, which is what bounds its speed."""

import math
from collections import Counter

from edgespec.bundle.manifest import Adapters, Precision, StoredModel, Tensor


def head_of(model: StoredModel) -> Tensor:
    return model.tensors.get("head", model.tensors["embedding"])


def pass_bytes(model: StoredModel, head_rows: int = 0) -> int:
    """The weights that one pass reads, with this many of the head's rows, or all for 0."""
    head = head_of(model)
    return sum(t.nbytes for t in _body(model)) + head.nbytes // head.shape[0] * (
        head_rows or head.shape[0]
    )


def sublayer_bytes(model: StoredModel) -> list[int]:
    """Of each layer's attention, and then its feed-forward half."""
    sizes = [0] * (2 * len(model.architecture.layers))
    for name, tensor in model.tensors.items():
        if name.startswith("layers."):
            _, layer, part = name.split(".")
            sizes[2 * int(layer) + part.startswith(("ffn", "gate", "up", "down"))] += tensor.nbytes
    return sizes


def adapter_bytes(adapters: Adapters | None) -> int:
    """Of one adapter."""
    tensors = adapters.tensors if adapters else {}
    count = sum(name.endswith(".in") for name in tensors)
    return sum(tensor.nbytes for tensor in tensors.values()) // max(count, 1)


def usual_precision(model: StoredModel) -> Precision:
    """That of most matrices."""
    return Counter(t.precision for t in _body(model) if len(t.shape) == 2).most_common(1)[0][0]


def trimmed_rows(model: StoredModel) -> int:
    """0 where the head is whole."""
    return model.tensors["trimmed_head"].shape[0] if "trimmed_head" in model.tensors else 0


def weight_count(model: StoredModel) -> int:
    """The multiplications that a prompt's token takes, attention aside."""
    return sum(math.prod(tensor.shape) for tensor in _body(model))


def _body(model: StoredModel) -> list[Tensor]:
    ends = ("embedding", "head", "trimmed_head")
    return [tensor for name, tensor in model.tensors.items() if name not in ends]
