"""Which architectures a bundle can hold, and the tensors that each needs."""

import dataclasses
from collections.abc import Container, Iterable

from edgespec.bundle.manifest import BLOCK, Architecture, Attention, Dense, Precision, StoredModel
from edgespec.errors import EdgespecError

Shape = tuple[int, ...]

ALIGNMENT = 64  # of every array in a weight file
MATRIX_PRECISIONS: tuple[Precision, ...] = ("int4", "int8", "f16")
TRIMMED_HEAD = "trimmed_head"
_KV_BITS = {"auto": 4, "f16": 16, "int8": 8, "int4": 4, "zipcache": 4}
KV_MODES = tuple(_KV_BITS)
# Of `auto`. With the precise window's share, it leaves a third of 16 bits at 2,048 tokens.
EIGHT_BIT_SHARE = 0.07

MAX_LAYERS = 512
MAX_WIDTH = 1 << 17
MAX_HEADS = 1024
MAX_HEAD_DIM = 512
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
    a = architecture
    shapes: dict[str, Shape] = {"embedding": (a.vocabulary, a.hidden)}
    for index, (mixer, ffn) in enumerate(zip(a.mixers, a.ffns, strict=True)):
        layer = _attention_shapes(mixer, a.hidden) | _dense_shapes(ffn, a.hidden)
        shapes |= {f"layers.{index}.{part}": shape for part, shape in layer.items()}
    return shapes | {"norm": (a.hidden,), "head": (a.vocabulary, a.hidden)}


def _attention_shapes(block: Attention, hidden: int) -> dict[str, Shape]:
    queries, keys = block.heads * block.head_dim, block.kv_heads * block.head_dim
    return {
        "attention_norm": (hidden,),
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "q_bias": (queries,),
        "k_bias": (keys,),
        "v_bias": (keys,),
        "q_norm": (block.head_dim,),
        "k_norm": (block.head_dim,),
        "o": (hidden, queries),
        "o_bias": (hidden,),
        "attention_out_norm": (hidden,),
    }


def _dense_shapes(block: Dense, hidden: int) -> dict[str, Shape]:
    return {
        "ffn_norm": (hidden,),
        "gate": (block.intermediate, hidden),
        "up": (block.intermediate, hidden),
        "down": (hidden, block.intermediate),
        "ffn_out_norm": (hidden,),
    }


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

    def in_blocks(name: str, width: int) -> None:
        if width % BLOCK:
            raise EdgespecError(f"{where}: the {name} size, {width}, is not a multiple of {BLOCK}")
        within(name, width, BLOCK, MAX_WIDTH)

    a = architecture
    within("vocabulary", a.vocabulary, 1, MAX_VOCABULARY)
    within("context", a.context, 1, MAX_CONTEXT)
    within("the number of layers", len(a.layers), 1, MAX_LAYERS)
    within("the number of rotaries", len(a.rotaries), 0, MAX_ROTARIES)
    within("norm_epsilon", a.norm_epsilon, SMALLEST_FACTOR, 1)
    within("embedding_scale", a.embedding_scale, SMALLEST_FACTOR, LARGEST_FACTOR)
    within("attention_softcap", a.attention_softcap or 1, SMALLEST_FACTOR, LARGEST_FACTOR)
    within("logit_softcap", a.logit_softcap or 1, SMALLEST_FACTOR, LARGEST_FACTOR)
    in_blocks("hidden", a.hidden)
    for index in (layer.rotary for layer in a.layers if layer.rotary is not None):
        within("a layer's rotary", index, 0, len(a.rotaries) - 1)
    for mixer, ffn in zip(a.mixers, a.ffns, strict=True):
        heads, kv_heads, head_dim = mixer.heads, mixer.kv_heads, mixer.head_dim
        within("heads", heads, 1, MAX_HEADS)
        within("kv_heads", kv_heads, 1, heads)
        within("head_dim", head_dim, 2, MAX_HEAD_DIM)
        within("attention_scale", mixer.scale, SMALLEST_FACTOR, LARGEST_FACTOR)
        within("a layer's window", mixer.window, 0, MAX_CONTEXT)
        in_blocks("ffn", ffn.intermediate)
        in_blocks("heads * head_dim", heads * head_dim)
        if head_dim % 2:
            raise EdgespecError(f"{where}: head_dim is {head_dim}, and must be even")
        if heads % kv_heads:
            raise EdgespecError(f"{where}: {heads} heads cannot share {kv_heads} kv_heads evenly")
        within("the number of rotary frequencies", mixer.pairs, 0, head_dim // 2)
    for rotary in a.rotaries:
        within("the number of rotary frequencies", len(rotary.frequencies), 1, MAX_HEAD_DIM // 2)
        within("a rotary's scale", rotary.scale, SMALLEST_FACTOR, LARGEST_FACTOR)
        for frequency in rotary.frequencies:
            within("a rotary frequency", frequency, 0, LARGEST_FACTOR)


def with_cache(model: StoredModel, mode: str) -> StoredModel:
    """Unmeasured, `auto` gives 8 bits to the first layers' keys, as export does on SmolLM2."""
    uniform = ((_KV_BITS[mode], _KV_BITS[mode]),) * len(model.kv_bits)
    precise = int(EIGHT_BIT_SHARE * 2 * len(uniform))
    usual = ((8, 4),) * precise + uniform[precise:]
    bits = (model.auto_kv_bits or usual) if mode == "auto" else uniform
    return dataclasses.replace(model, kv_bits=bits, zipcache=mode == "zipcache")
