"""How llama.cpp reads a GGUF file: its tensors' names and order, and its architectures."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.layout import MAX_HEAD_DIM, MAX_LAYERS, check_architecture
from edgespec.bundle.manifest import Architecture, Layer, Rotary
from edgespec.errors import EdgespecError
from edgespec.gguf.header import GgufHeader

ARCHITECTURES = ("llama", "qwen2", "qwen3", "smollm3", "phi3", "gemma2", "gemma3")
ROPE_DIVISORS = ("rope_freqs.weight", "rope_factors_short.weight")

_MODEL_TENSORS = {"embedding": "token_embd", "norm": "output_norm", "head": "output"}
_LAYER_TENSORS = {
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "o": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "attention_out_norm": "post_attention_norm",
    "ffn_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "ffn_out_norm": "post_ffw_norm",
}
_ROTATES_NEIGHBOURS = ("llama", "smollm3")  # the others rotate halves, as a bundle does
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # llama.cpp knows those by their layers
# Those that are read here, or change nothing. Any other might change what the model computes.
_SETTINGS = frozenset(
    {"vocab_size", "context_length", "block_count", "embedding_length", "feed_forward_length"}
    | {"attn_logit_softcapping", "final_logit_softcapping", "expert_count", "expert_used_count"}
    | {f"attention.{key}" for key in ("head_count", "head_count_kv", "key_length", "value_length")}
    | {"attention.layer_norm_rms_epsilon", "attention.rope_pattern"}
    | {"attention.sliding_window", "attention.sliding_window_pattern"}
    | {f"rope.{key}" for key in ("dimension_count", "freq_base", "freq_base_swa", "scale_linear")}
    | {f"rope.scaling.{key}" for key in ("type", "factor", "attn_factor", "finetuned")}
    | {"rope.scaling.original_context_length"}
)
_NEUTRAL = {"attention.causal": True, "pooling_type": 0, "nextn_predict_layers": 0}


def gguf_name(name: str) -> str:
    if name in _MODEL_TENSORS:
        return f"{_MODEL_TENSORS[name]}.weight"
    _, layer, part = name.split(".")
    suffix = "bias" if part.endswith("_bias") else "weight"
    return f"blk.{layer}.{_LAYER_TENSORS[part.removesuffix('_bias')]}.{suffix}"


def row_order(kind: str, name: str, rows: int, a: Architecture) -> NDArray[np.intp] | None:
    """For each row in the file, which of the bundle's it is. None if the order is the same."""
    if kind not in _ROTATES_NEIGHBOURS or not name.endswith((".q", ".k", ".q_bias", ".k_bias")):
        return None
    pairs, head = len(a.rotaries[0].frequencies), np.arange(a.head_dim)
    head[: 2 * pairs] = head[: 2 * pairs].reshape(2, pairs).T.ravel()
    return (np.arange(0, rows, a.head_dim)[:, None] + head).ravel()


def read_architecture(header: GgufHeader, divisors: NDArray[np.float32] | None) -> Architecture:
    """`divisors` are those of the rotary frequencies, if the file has any."""
    kind = header.get("general.architecture", str)
    if kind not in ARCHITECTURES:
        raise EdgespecError(
            f"{header.path} has the architecture {kind!r:.60}, and edgespec's own are "
            f"{', '.join(ARCHITECTURES)}"
        )

    if "token_embd.weight" not in header.tensors:
        raise header.damage("it lacks token_embd.weight")

    def whole(key: str, default: int | None = None, most: float = math.inf) -> int:
        if not 0 < (value := header.get(f"{kind}.{key}", int, default)) <= most:
            raise header.damage(f"{kind}.{key} is {value}, outside 1 to {most}")
        return value

    def real(key: str, default: float | None = None) -> float:
        return header.get(f"{kind}.{key}", float, default)

    if header.get(f"{kind}.expert_count", int, 0):
        raise EdgespecError(f"{header.path} is a mixture of experts, which edgespec lacks")
    for key, value in header.metadata.items():
        owner, _, setting = key.partition(".")
        if owner == kind and setting not in _SETTINGS and value != _NEUTRAL.get(setting):
            raise EdgespecError(f"{header.path} has the setting {key!a:.80}, which edgespec lacks")
    hidden, heads = whole("embedding_length"), whole("attention.head_count")
    head_dim = whole("attention.key_length", hidden // heads, MAX_HEAD_DIM)
    count, context = whole("block_count", most=MAX_LAYERS), whole("context_length")
    if "rope_factors_long.weight" in header.tensors:  # which would take over there
        context = min(context, whole("rope.scaling.original_context_length"))
    pairs = whole("rope.dimension_count", head_dim, head_dim) // 2
    rotaries = _rotaries(header, kind, pairs, divisors, real)
    layers, used = _layers(header, kind, count, context, rotaries)
    gemma = kind in _LAYERS_OF_27B
    architecture = Architecture(
        hidden=hidden,
        ffn=whole("feed_forward_length"),
        heads=heads,
        kv_heads=whole("attention.head_count_kv", heads),
        head_dim=head_dim,
        vocabulary=header.tensors["token_embd.weight"].shape[0],
        context=context,
        norm_epsilon=real("attention.layer_norm_rms_epsilon"),
        attention_scale=(hidden / heads if count == _LAYERS_OF_27B.get(kind) else head_dim) ** -0.5,
        layers=layers,
        rotaries=used,
        activation="gelu_tanh" if gemma else "silu",
        embedding_scale=math.sqrt(hidden) if gemma else 1.0,
        attention_softcap=real("attn_logit_softcapping", 50.0) if kind == "gemma2" else 0.0,
        logit_softcap=real("final_logit_softcapping", 30.0 * (kind == "gemma2")) if gemma else 0.0,
    )
    check_architecture(architecture, str(header.path))
    return architecture


def _rotaries(
    header: GgufHeader,
    kind: str,
    pairs: int,
    divisors: NDArray[np.float32] | None,
    real: Callable[[str, float], float],
) -> tuple[Rotary, Rotary]:
    """For the layers that see everything, and for those with a window."""
    scaling = header.get(f"{kind}.rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear", "longrope"):
        raise EdgespecError(
            f"{header.path} has the rotary scaling {scaling!r:.40}, which edgespec lacks"
        )
    factor = 1.0 if scaling == "none" else real("rope.scaling.factor", 0.0)
    factor = factor or real("rope.scale_linear", 0.0) or 1.0

    def rotary(base: float, divisors: Any) -> Rotary:
        if base <= 1 or np.shape(divisors) not in ((), (pairs,)) or np.min(divisors) <= 0:
            raise header.damage("its rotary settings are out of range")
        frequencies = base ** -(np.arange(pairs) / pairs) / divisors
        scale = real("rope.scaling.attn_factor", 1.0)
        return Rotary(tuple(frequencies.clip(max=1e38).astype(np.float32).tolist()), scale)

    usual = rotary(real("rope.freq_base", 1e4), factor * (1.0 if divisors is None else divisors))
    if kind == "gemma3":
        return usual, rotary(real("rope.freq_base_swa", 1e4), 1.0)
    base = real("rope.freq_base_swa", 0.0) if kind == "gemma2" else 0
    return usual, rotary(base, factor) if base else usual


def _layers(
    header: GgufHeader, kind: str, count: int, context: int, rotaries: tuple[Rotary, Rotary]
) -> tuple[tuple[Layer, ...], tuple[Rotary, ...]]:
    window, pattern = 0, f"{kind}.attention.sliding_window_pattern"
    if kind in ("phi3", "gemma2", "gemma3"):
        window = header.get(f"{kind}.attention.sliding_window", int, 4096 * (kind == "gemma2"))
    if isinstance(slides := header.metadata.get(pattern), list):
        if len(slides) != count:
            raise header.damage(f"{pattern} does not have an entry for each layer")
    else:
        every = header.get(pattern, int, {"gemma2": 2, "gemma3": 6}.get(kind, 0))
        slides = [not every or (index + 1) % every for index in range(count)]
    usual = [kind != "smollm3" or (index + 1) % 4 for index in range(count)]
    if len(has_rope := header.get(f"{kind}.attention.rope_pattern", list, usual)) != count:
        raise header.damage(f"{kind}.attention.rope_pattern does not have an entry for each layer")
    layers, used = [], dict[Rotary, int]()
    for index in range(count):
        windowed = bool(window and slides[index])
        rotary = used.setdefault(rotaries[windowed], len(used)) if has_rope[index] else None
        layers.append(Layer(window if windowed and window < context else 0, rotary))
    return tuple(layers), tuple(used)
