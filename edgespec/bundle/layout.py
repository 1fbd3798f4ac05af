"""The tensors that an architecture needs. `docs/bundle-format.md` says what each does."""

import dataclasses
from collections.abc import Container, Iterable

from edgespec.bundle.architecture import (
    Architecture,
    Attention,
    Convolution,
    DeltaNet,
    Experts,
    FeedForward,
    Mixer,
)
from edgespec.bundle.manifest import Precision, StoredModel

Shape = tuple[int, ...]

ALIGNMENT = 64  # of every array in a weight file
MATRIX_PRECISIONS: tuple[Precision, ...] = ("int4", "int8", "f16")
TRIMMED_HEAD = "trimmed_head"
LAYER_EMBEDDING = "layer_embedding"
MTP = "mtp."
_KV_BITS = {"auto": 4, "f16": 16, "int8": 8, "int4": 4, "zipcache": 4}
KV_MODES = tuple(_KV_BITS)
# Of `auto`. With the precise window's share, it leaves a third of 16 bits at 2,048 tokens.
EIGHT_BIT_SHARE = 0.07

_OPTIONAL = frozenset(
    {"head", "q_bias", "k_bias", "v_bias", "o_bias", "q_norm", "k_norm", "sinks", "output_scale"}
    | {"attention_out_norm", "ffn_out_norm", "shared_gate", "shared_out_norm"}
    | {"router_norm", "router_bias", "choice_bias", "expert_scales"}
    | {"expert_norm", "expert_out_norm", "expert_gate_bias", "expert_up_bias", "expert_down_bias"}
)
# Small matrices whose errors are not averaged away, so that they are never rounded to integers.
_DELICATE = ("router", "delta_a", "delta_b")


def tensor_shapes(architecture: Architecture) -> dict[str, Shape]:
    """Every tensor that such a model may have, but the trimmed head, in the order of use."""
    a = architecture
    shapes: dict[str, Shape] = {"embedding": (a.vocabulary, a.hidden)}
    if width := a.layer_embedding * len(a.layers):
        shapes[LAYER_EMBEDDING] = a.vocabulary, width
        shapes |= {"layer_projection": (width, a.hidden)}
        shapes |= {"layer_projection_norm": (a.layer_embedding,)}
    for index in range(len(a.layers)):
        shapes |= {f"layers.{index}.{part}": s for part, s in layer_shapes(a, index).items()}
    shapes |= {"norm": (a.hidden,), "head": (a.vocabulary, a.hidden)}
    if a.mtp:
        drafting: dict[str, Shape] = dict.fromkeys(("token_norm", "state_norm"), (a.hidden,))
        drafting |= {"fuse": (a.hidden, 2 * a.hidden), **layer_shapes(a.of_mtp(), 0)}
        drafting["norm"] = (a.hidden,)
        shapes |= {MTP + part: shape for part, shape in drafting.items()}
    return shapes


def layer_shapes(a: Architecture, index: int) -> dict[str, Shape]:
    shapes = mixer_shapes(a, a.mixers[index]) | _ffn_shapes(a.ffns[index], a.hidden)
    if width := a.layer_embedding:
        shapes |= {"embedding_gate": (width, a.hidden), "embedding_out": (a.hidden, width)}
        shapes["embedding_norm"] = (a.hidden,)
    return shapes | {"output_scale": (1,)}


def mixer_shapes(a: Architecture, mixer: Mixer) -> dict[str, Shape]:
    hidden = a.hidden
    shapes: dict[str, Shape] = {"attention_norm": (hidden,)}
    if isinstance(mixer, Convolution):
        convolution = {"conv_in": (3 * hidden, hidden), "conv": (hidden * mixer.taps,)}
        return shapes | convolution | {"o": (hidden, hidden)}
    if isinstance(mixer, DeltaNet):
        return shapes | _delta_shapes(mixer, hidden)
    return shapes | _attention_shapes(mixer, a)


def _attention_shapes(block: Attention, a: Architecture) -> dict[str, Shape]:
    width, keys = block.heads * block.head_dim, block.kv_heads * block.head_dim
    rows = {"q": width * (1 + a.gated_attention)}
    if block.kv_source is None:
        rows |= dict.fromkeys("k" if block.keys_as_values else "kv", keys)
    return {
        **{part: (count, a.hidden) for part, count in rows.items()},
        **{f"{part}_bias": (count,) for part, count in rows.items()},
        **{f"{part}_norm": (block.head_dim,) for part in rows if part != "v"},
        "sinks": (block.heads,),
        "o": (a.hidden, width),
        "o_bias": (a.hidden,),
        "attention_out_norm": (a.hidden,),
    }


def _delta_shapes(block: DeltaNet, hidden: int) -> dict[str, Shape]:
    heads, values = block.value_heads, block.value_heads * block.value_dim
    return {
        "delta_qkv": (block.channels, hidden),
        "delta_z": (values, hidden),
        "delta_b": (heads, hidden),
        "delta_a": (heads, hidden),
        "conv": (block.channels * block.taps,),
        "delta_a_bias": (heads,),
        "delta_rate": (heads,),
        "delta_norm": (block.value_dim,),
        "o": (hidden, values),
    }


def _ffn_shapes(block: FeedForward, hidden: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {"ffn_norm": (hidden,)}
    if width := block.shared if isinstance(block, Experts) else block.intermediate:
        shapes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    if isinstance(block, Experts):
        shapes |= _expert_shapes(block, hidden)
    return shapes | {"ffn_out_norm": (hidden,)}


def _expert_shapes(block: Experts, hidden: int) -> dict[str, Shape]:
    """A matrix holds one expert's rows after another's."""
    inward = block.count * block.intermediate, hidden
    matrices = {"expert_gate": inward, "expert_up": inward}
    matrices["expert_down"] = block.count * hidden, block.intermediate
    shared = ("shared_gate", "shared_out_norm") if block.shared else ()
    return {
        **dict.fromkeys((*shared, "router_norm", "expert_norm", "expert_out_norm"), (hidden,)),
        "router": (block.count, hidden),
        **dict.fromkeys(("router_bias", "choice_bias", "expert_scales"), (block.count,)),
        **matrices,
        **{f"{name}_bias": shape[:1] for name, shape in matrices.items()},
    }


def adapter_shapes(sublayers: Iterable[int], hidden: int, rank: int) -> dict[str, Shape]:
    parts: dict[str, Shape] = {"norm": (hidden,), "in": (rank, hidden), "out": (hidden, rank)}
    parts |= {"bias": (hidden,), "carry": (hidden,)}
    return {f"adapters.{s}.{part}": shape for s in sublayers for part, shape in parts.items()}


def part_of(name: str) -> str:
    """A tensor's name within its layer."""
    return name.rpartition(".")[2]


def head_name(tensor_names: Container[str]) -> str:
    """The matrix that makes the logits."""
    return next(name for name in (TRIMMED_HEAD, "head", "embedding") if name in tensor_names)


def tables(tensor_names: Container[str]) -> list[str]:
    """The matrices whose rows are looked up, at no cost in time."""
    return [name for name in ("embedding", LAYER_EMBEDDING) if name in tensor_names]


def has_separable_key_bias(tensor_names: Container[str], layer: int) -> bool:
    """Whether the keys can be cached without their bias. A norm would mix the two."""
    return f"layers.{layer}.k_bias" in tensor_names and f"layers.{layer}.k_norm" not in tensor_names


def is_optional(name: str) -> bool:
    return part_of(name) in _OPTIONAL


def is_delicate(name: str) -> bool:
    return part_of(name) in _DELICATE


def is_routed(name: str) -> bool:
    """Whether it is a matrix of which a token reads only its own experts' rows."""
    return part_of(name) in ("expert_gate", "expert_up", "expert_down")


def with_cache(model: StoredModel, mode: str) -> StoredModel:
    """Unmeasured, `auto` gives 8 bits to the first layers' keys, as export does on SmolLM2."""
    uniform = ((_KV_BITS[mode], _KV_BITS[mode]),) * len(model.kv_bits)
    cached = list(model.architecture.cached)
    precise = cached[: int(EIGHT_BIT_SHARE * 2 * len(cached))]
    usual = tuple((8, 4) if layer in precise else bits for layer, bits in enumerate(uniform))
    bits = (model.auto_kv_bits or usual) if mode == "auto" else uniform
    return dataclasses.replace(model, kv_bits=bits, zipcache=mode == "zipcache")
