"""Which architectures a bundle can hold, and the tensors that each needs."""

import dataclasses
from collections.abc import Container, Iterable

from edgespec.bundle.manifest import BLOCK, Architecture, Precision, StoredModel
from edgespec.errors import EdgespecError

Shape = tuple[int, ...]

ALIGNMENT = 64  # of every array in a weight file
MATRIX_PRECISIONS: tuple[Precision, ...] = ("int4", "int8", "f16")
TRIMMED_HEAD = "trimmed_head"

MAX_LAYERS = 512
MAX_WIDTH = 1 << 17
MAX_HEADS = 1024
MAX_HEAD_DIM = 256
MAX_VOCABULARY = 1 << 21
MAX_CONTEXT = 1 << 24
MAX_ROTARIES = 8
# Runtimes compute in float32, where anything outside these is zero or infinite after one product.
SMALLEST_FACTOR, LARGEST_FACTOR = 1e-18, 1e18

OPTIONAL_LAYER_TENSORS = frozenset(
    {"q_bias", "k_bias", "v_bias", "o_bias", "q_norm", "k_norm"}
    | {"attention_out_norm", "ffn_out_norm"}
)


def tensor_shapes(architecture: Architecture) -> dict[str, Shape]:
    """Every tensor that such a model may have, but the trimmed head, in the order of use."""
    hidden, ffn, head_dim = architecture.hidden, architecture.ffn, architecture.head_dim
    queries, keys = architecture.heads * head_dim, architecture.kv_heads * head_dim
    layer: dict[str, Shape] = {
        "attention_norm": (hidden,),
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "q_bias": (queries,),
        "k_bias": (keys,),
        "v_bias": (keys,),
        "q_norm": (head_dim,),
        "k_norm": (head_dim,),
        "o": (hidden, queries),
        "o_bias": (hidden,),
        "attention_out_norm": (hidden,),
        "ffn_norm": (hidden,),
        "gate": (ffn, hidden),
        "up": (ffn, hidden),
        "down": (hidden, ffn),
        "ffn_out_norm": (hidden,),
    }
    shapes: dict[str, Shape] = {"embedding": (architecture.vocabulary, hidden)}
    for index in range(len(architecture.layers)):
        shapes |= {f"layers.{index}.{part}": shape for part, shape in layer.items()}
    return shapes | {"norm": (hidden,), "head": (architecture.vocabulary, hidden)}


def adapter_shapes(sublayers: Iterable[int], hidden: int, rank: int) -> dict[str, Shape]:
    parts: dict[str, Shape] = {"norm": (hidden,), "in": (rank, hidden), "out": (hidden, rank)}
    parts |= {"bias": (hidden,), "carry": (hidden,)}
    return {f"adapters.{s}.{part}": shape for s in sublayers for part, shape in parts.items()}


def head_name(tensor_names: Container[str]) -> str:
    """The matrix that makes the logits."""
    return next(name for name in (TRIMMED_HEAD, "head", "embedding") if name in tensor_names)


def has_separable_key_bias(tensor_names: Container[str], layer: int) -> bool:
    """Whether the keys can be cached without their bias. A norm would mix the two."""
    return f"layers.{layer}.k_bias" in tensor_names and f"layers.{layer}.k_norm" not in tensor_names


def is_optional(name: str) -> bool:
    return name == "head" or name.rpartition(".")[2] in OPTIONAL_LAYER_TENSORS


def check_architecture(architecture: Architecture, where: str) -> None:
    """Refuse numbers that no backend can run. `where` begins the message."""

    def within(name: str, value: float, lowest: float, highest: float) -> None:
        if not lowest <= value <= highest:
            raise EdgespecError(f"{where}: {name} is {value}, outside {lowest} to {highest}")

    a = architecture
    within("heads", a.heads, 1, MAX_HEADS)
    within("kv_heads", a.kv_heads, 1, a.heads)
    within("head_dim", a.head_dim, 2, MAX_HEAD_DIM)
    within("vocabulary", a.vocabulary, 1, MAX_VOCABULARY)
    within("context", a.context, 1, MAX_CONTEXT)
    within("the number of layers", len(a.layers), 1, MAX_LAYERS)
    within("the number of rotaries", len(a.rotaries), 0, MAX_ROTARIES)
    within("norm_epsilon", a.norm_epsilon, SMALLEST_FACTOR, 1)
    within("attention_scale", a.attention_scale, SMALLEST_FACTOR, LARGEST_FACTOR)
    within("embedding_scale", a.embedding_scale, SMALLEST_FACTOR, LARGEST_FACTOR)
    within("attention_softcap", a.attention_softcap or 1, SMALLEST_FACTOR, LARGEST_FACTOR)
    within("logit_softcap", a.logit_softcap or 1, SMALLEST_FACTOR, LARGEST_FACTOR)
    widths = {"hidden": a.hidden, "ffn": a.ffn, "heads * head_dim": a.heads * a.head_dim}
    for name, width in widths.items():
        if width % BLOCK:
            raise EdgespecError(f"{where}: the {name} size, {width}, is not a multiple of {BLOCK}")
        within(name, width, BLOCK, MAX_WIDTH)
    if a.head_dim % 2:
        raise EdgespecError(f"{where}: head_dim is {a.head_dim}, and must be even")
    if a.heads % a.kv_heads:
        raise EdgespecError(f"{where}: {a.heads} heads cannot share {a.kv_heads} kv_heads evenly")
    for layer in a.layers:
        within("a layer's window", layer.window, 0, MAX_CONTEXT)
        if layer.rotary is not None:
            within("a layer's rotary", layer.rotary, 0, len(a.rotaries) - 1)
    for rotary in a.rotaries:
        within("the number of rotary frequencies", len(rotary.frequencies), 1, a.head_dim // 2)
        within("a rotary's scale", rotary.scale, SMALLEST_FACTOR, LARGEST_FACTOR)
        for frequency in rotary.frequencies:
            within("a rotary frequency", frequency, 0, LARGEST_FACTOR)


_BITS = {"auto": 4, "f16": 16, "int8": 8, "int4": 4, "zipcache": 4}
KV_MODES = tuple(_BITS)


def with_cache(model: StoredModel, mode: str) -> StoredModel:
    """Where export measured no layer's sensitivity, `auto` is 4 bits throughout."""
    uniform = ((_BITS[mode], _BITS[mode]),) * len(model.kv_bits)
    bits = (model.auto_kv_bits or uniform) if mode == "auto" else uniform
    return dataclasses.replace(model, kv_bits=bits, zipcache=mode == "zipcache")
