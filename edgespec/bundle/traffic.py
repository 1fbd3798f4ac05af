"""How many bytes a model reads for a token, which is what bounds its speed."""

import math
from collections import Counter

from edgespec.bundle.layout import LAYER_EMBEDDING, MTP, TRIMMED_HEAD, is_routed, mixer_shapes
from edgespec.bundle.manifest import Adapters, Precision, StoredModel, Tensor


def head_of(model: StoredModel) -> Tensor:
    return model.tensors.get("head") or model.tensors["embedding"]


def pass_bytes(model: StoredModel, head_rows: int = 0) -> int:
    """The weights that one pass reads, with this many of the head's rows, or all for 0."""
    head = head_of(model)
    body = sum(_used(model, name, model.tensors[name].nbytes) for name in _body(model))
    return body + head.nbytes // head.shape[0] * (head_rows or head.shape[0])


def routed_bytes(model: StoredModel) -> int:
    """The part of `pass_bytes` that is a token's own experts."""
    routed = filter(is_routed, _body(model))
    return sum(_used(model, name, model.tensors[name].nbytes) for name in routed)


def sublayer_bytes(model: StoredModel) -> list[int]:
    """Of each layer's mixer, and then its feed-forward half."""
    a = model.architecture
    sizes, mixers = [0] * (2 * len(a.layers)), [mixer_shapes(a, mixer) for mixer in a.mixers]
    for name, tensor in model.tensors.items():
        if name.startswith("layers."):
            _, layer, part = name.split(".")
            sizes[2 * int(layer) + (part not in mixers[int(layer)])] += _used(
                model, name, tensor.nbytes
            )
    return sizes


def adapter_bytes(adapters: Adapters | None) -> int:
    """Of one adapter."""
    tensors = adapters.tensors if adapters else {}
    count = sum(name.endswith(".in") for name in tensors)
    return sum(tensor.nbytes for tensor in tensors.values()) // max(count, 1)


def usual_precision(model: StoredModel) -> Precision:
    """That of most matrices."""
    tensors = map(model.tensors.__getitem__, _body(model))
    return Counter(t.precision for t in tensors if len(t.shape) == 2).most_common(1)[0][0]


def trimmed_rows(model: StoredModel) -> int:
    """0 where the head is whole."""
    return model.tensors["trimmed_head"].shape[0] if "trimmed_head" in model.tensors else 0


def weight_count(model: StoredModel) -> int:
    """The multiplications that a prompt's token takes, attention aside."""
    return sum(weights_met(model).values())


def weights_met(model: StoredModel) -> dict[str, int]:
    """By a token on its way to the head, in each tensor."""
    return {name: _used(model, name, math.prod(model.tensors[name].shape)) for name in _body(model)}


def _body(model: StoredModel) -> list[str]:
    ends = ("embedding", "head", TRIMMED_HEAD, LAYER_EMBEDDING)
    return [name for name in model.tensors if name not in ends and not name.startswith(MTP)]


def _used(model: StoredModel, name: str, whole: int) -> int:
    """One token's share."""
    experts = is_routed(name) and model.architecture.layers[int(name.split(".")[1])].experts
    return whole * experts.used // experts.count if experts else whole
