"""How llama.cpp reads a GGUF file's architecture."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Architecture, Convolution, DeltaNet, Experts, Layer, Rotary
from edgespec.bundle.limits import MAX_HEAD_DIM, MAX_LAYERS, check_architecture
from edgespec.errors import EdgespecError
from edgespec.gguf.header import GgufHeader
from edgespec.gguf.rope import read_rotary
from edgespec.gguf.settings import Keys

ROPE_DIVISORS = ("rope_freqs.weight", "rope_factors_short.weight")
ASSISTANT = "gemma4-assistant"


def _under(prefix: str, names: str) -> set[str]:
    return {prefix + name for name in names.split()}


# Those that are read here, or change nothing. Any other might change what the model computes.
_SETTINGS = frozenset(
    _under("", "vocab_size context_length block_count embedding_length feed_forward_length")
    | _under("", "attn_logit_softcapping final_logit_softcapping")
    | _under("attention.", "head_count head_count_kv key_length value_length rope_pattern")
    | _under("attention.", "layer_norm_rms_epsilon sliding_window sliding_window_pattern")
    | _under("rope.", "dimension_count freq_base freq_base_swa scale_linear")
    | _under("rope.scaling.", "type factor attn_factor finetuned original_context_length")
    | _under("rope.scaling.yarn_", "beta_fast beta_slow truncate log_multiplier attn_factor")
)
_NEUTRAL = dict.fromkeys(("pooling_type", "nextn_predict_layers"), 0) | {"attention.causal": 1}
_NEUTRAL |= dict.fromkeys(("expert_count", "expert_used_count"), 0)
_EXPERTS = _under("expert_", "count used_count feed_forward_length")
_DELTA_NET = _under("ssm.", "conv_kernel state_size group_count time_step_rank inner_size")
_DELTA_NET |= _under("", "full_attention_interval attention.recurrent_layers")
_DELTA_NET |= _under("", "rope.dimension_sections nextn_predict_layers")
_GEMMA4 = _under("attention.", "shared_kv_layers key_length_swa value_length_swa") | _EXPERTS
_GEMMA4 |= _under("", "rope.dimension_count_swa embedding_length_per_layer_input")
# Each architecture, and the settings that it has beyond the usual ones.
ARCHITECTURES: dict[str, set[str]] = {
    **{kind: set() for kind in ("llama", "qwen2", "qwen3", "smollm3", "phi3", "gemma2", "gemma3")},
    "granite": _under("", "attention.scale embedding_scale residual_scale logit_scale"),
    "mistral3": {"attention.temperature_scale"},
    "qwen3moe": _EXPERTS,
    "qwen35": _DELTA_NET,
    "qwen35moe": _DELTA_NET | _EXPERTS | {"expert_shared_feed_forward_length"},
    "lfm2": {"shortconv.l_cache"},
    "lfm2moe": _EXPERTS
    | _under("", "shortconv.l_cache leading_dense_block_count expert_gating_func"),
    "gpt-oss": _EXPERTS,
    "gemma4": _GEMMA4,
    ASSISTANT: _GEMMA4 | _under("", "embedding_length_out nextn_predict_layers"),
}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # llama.cpp knows those by their layers
# Every so many layers have no window. 0 is all layers, and other architectures have none.
_WINDOWS = {"phi3": 0, "lfm2": 0, "gemma2": 2, "gpt-oss": 2, "gemma3": 6, "gemma4": 6, ASSISTANT: 6}
_SOFTMAX, _SIGMOID = 1, 2


def read_architecture(header: GgufHeader, divisors: NDArray[np.float32] | None) -> Architecture:
    """`divisors` are those of the rotary frequencies, if the file has any.

    An assistant is read as if its layers had caches of their own.
    """
    keys = _checked_keys(header)
    kind, hidden = keys.kind, keys.whole("embedding_length")
    heads, count = keys.whole("attention.head_count"), keys.whole("block_count", most=MAX_LAYERS)
    drafting = 0 if kind == ASSISTANT else keys.whole("nextn_predict_layers", 0, count - 1, least=0)
    head_dim = keys.whole("attention.key_length", hidden // heads, MAX_HEAD_DIM)
    context, gemma = keys.whole("context_length"), kind.startswith("gemma")
    if "rope_factors_long.weight" in header.tensors:  # which would take over there
        context = min(context, keys.whole("rope.scaling.original_context_length"))
    rotaries = dict[Rotary, int]()
    layers = [_layer(keys, index, head_dim, context, divisors, rotaries) for index in range(count)]
    has_mtp = drafting and f"blk.{count - drafting}.nextn.eh_proj.weight" in header.tensors
    usual = next((layer for layer in layers if layer.kv_heads), Layer(kv_heads=heads))
    is_27b = count == _LAYERS_OF_27B.get(kind)
    softcap = keys.real("final_logit_softcapping", 30.0 * (kind == "gemma2")) if gemma else 0.0
    architecture = Architecture(
        hidden=hidden,
        ffn=layers[0].ffn or hidden,
        heads=heads,
        kv_heads=usual.kv_heads or heads,
        head_dim=usual.head_dim or head_dim,
        vocabulary=header.tensors["token_embd.weight"].shape[0],
        context=context,
        norm_epsilon=keys.real("attention.layer_norm_rms_epsilon"),
        attention_scale=(hidden / heads if is_27b else head_dim) ** -0.5,
        layers=tuple(layers[: count - drafting]),
        rotaries=tuple(rotaries),
        activation="gelu_tanh" if gemma else "silu",
        embedding_scale=math.sqrt(hidden) if gemma else 1.0,
        attention_softcap=keys.real("attn_logit_softcapping", 50.0) if kind == "gemma2" else 0.0,
        logit_softcap=softcap,
        gated_attention=kind.startswith("qwen35"),
        mtp=layers[count - drafting] if has_mtp else None,
    )
    architecture = _with_own_settings(keys, _without_repeats(architecture))
    check_architecture(architecture, str(header.path))
    return architecture


def logit_scale(header: GgufHeader) -> float:
    """What the logits are divided by."""
    return Keys(header, header.get("general.architecture", str)).positive("logit_scale", 1.0)


def _checked_keys(header: GgufHeader) -> Keys:
    kind = header.get("general.architecture", str)
    if kind not in ARCHITECTURES:
        raise EdgespecError(
            f"{header.path} has the architecture {kind!r:.60}, and edgespec's own are "
            f"{', '.join(ARCHITECTURES)}"
        )
    if "token_embd.weight" not in header.tensors:
        raise header.damage("it lacks token_embd.weight")
    keys, known = Keys(header, kind), _SETTINGS | ARCHITECTURES[kind]
    for key in header.metadata:  # not its items, which would unpack the merges
        owner, _, setting = key.partition(".")
        if owner == kind and setting not in known and header.metadata[key] != _NEUTRAL.get(setting):
            raise keys.lacking(f"the setting {key!a:.80}")
    return keys


def _layer(
    keys: Keys,
    index: int,
    head_dim: int,
    context: int,
    divisors: NDArray[np.float32] | None,
    rotaries: dict[Rotary, int],
) -> Layer:
    """It adds its rotary to those that are known."""
    kind, experts = keys.kind, _experts(keys, index)
    width = keys.of_layer("feed_forward_length", index, experts.intermediate if experts else None)
    kv_heads = keys.of_layer("attention.head_count_kv", index, keys.whole("attention.head_count"))
    layer = Layer(rotary=None, ffn=width, experts=experts)
    if kind.startswith("lfm2") and not kv_heads:
        return replace(layer, convolution=Convolution(keys.whole("shortconv.l_cache")))
    if kind.startswith("qwen35") and _is_recurrent(keys, index):
        return replace(layer, delta_net=_delta_net(keys))
    if not (kv_heads and width):
        raise keys.header.damage(f"layer {index} has no heads, or no feed-forward part")
    slides = _slides(keys, index)
    window = (
        keys.whole("attention.sliding_window", 4096 * (kind == "gemma2"), least=0) if slides else 0
    )
    if kind.startswith("gemma4"):
        head_dim = keys.whole("attention.key_length_swa", most=MAX_HEAD_DIM) if slides else head_dim
        has_values = any(
            f"blk.{index}.attn_{n}.weight" in keys.header.tensors for n in ("v", "qkv")
        )
        source = _kv_source(keys, index)
        layer = replace(layer, kv_source=source, keys_as_values=source is None and not has_values)
    if _has_rope(keys, index):
        rotary = read_rotary(keys, head_dim, divisors, bool(window))
        layer = replace(layer, rotary=rotaries.setdefault(rotary, len(rotaries)))
    return replace(
        layer, window=window if window < context else 0, kv_heads=kv_heads, head_dim=head_dim
    )


def _has_rope(keys: Keys, index: int) -> bool:
    if pattern := keys.listed("attention.rope_pattern"):
        return bool(pattern[index])
    if keys.kind == "granite":
        return keys.flag("rope.scaling.finetuned", True)
    return keys.kind != "smollm3" or (index + 1) % 4 != 0


def _slides(keys: Keys, index: int) -> bool:
    if keys.kind not in _WINDOWS:
        return False
    if pattern := keys.listed("attention.sliding_window_pattern"):
        return bool(pattern[index])
    every = keys.whole("attention.sliding_window_pattern", _WINDOWS[keys.kind], least=0)
    return not every or (index + 1) % every != 0


def _kv_source(keys: Keys, index: int) -> int | None:
    own = keys.whole("block_count") - keys.whole("attention.shared_kv_layers", 0, least=0)
    if index < own or keys.kind == ASSISTANT:
        return None
    return max((i for i in range(own) if _slides(keys, i) == _slides(keys, index)), default=index)


def _is_recurrent(keys: Keys, index: int) -> bool:
    if listed := keys.listed("attention.recurrent_layers"):
        return bool(listed[index])
    drafts = index >= keys.whole("block_count") - keys.whole("nextn_predict_layers", 0, least=0)
    return not drafts and (index + 1) % keys.whole("full_attention_interval", 4) != 0


def _delta_net(keys: Keys) -> DeltaNet:
    heads, size = keys.whole("ssm.time_step_rank"), keys.whole("ssm.state_size")
    value_dim = keys.whole("ssm.inner_size") // heads
    return DeltaNet(
        keys.whole("ssm.group_count"), heads, size, value_dim, keys.whole("ssm.conv_kernel")
    )


def _experts(keys: Keys, index: int) -> Experts | None:
    count, kind = keys.whole("expert_count", 0, least=0), keys.kind
    if not count or index < keys.whole("leading_dense_block_count", 0, least=0):
        return None
    if kind.startswith("gemma4") and f"blk.{index}.ffn_gate_inp.weight" not in keys.header.tensors:
        return None
    width = keys.of_layer("expert_feed_forward_length", index)
    experts = Experts(count, keys.whole("expert_used_count"), width)
    if (gating := keys.whole("expert_gating_func", _SOFTMAX)) not in (_SOFTMAX, _SIGMOID):
        raise keys.lacking(f"the expert_gating_func {gating}")
    if kind == "gpt-oss":
        return replace(experts, limit=7.0, steepness=1.702)
    shared = {"qwen35moe": "expert_shared_feed_forward_length", "gemma4": "feed_forward_length"}
    return replace(
        experts,
        shared=keys.of_layer(shared[kind], index) if kind in shared else 0,
        gating="sigmoid" if gating == _SIGMOID else "softmax",
    )


def _without_repeats(a: Architecture) -> Architecture:
    def own(layer: Layer) -> Layer:
        sizes = ("ffn", "kv_heads", "head_dim")
        return replace(layer, **{n: None for n in sizes if getattr(layer, n) == getattr(a, n)})  # type: ignore[arg-type]

    return replace(a, layers=tuple(map(own, a.layers)), mtp=a.mtp and own(a.mtp))


def _with_own_settings(keys: Keys, a: Architecture) -> Architecture:
    if keys.kind == "granite":
        a = replace(
            a,
            attention_scale=keys.real("attention.scale", 0.0) or a.attention_scale,
            embedding_scale=keys.real("embedding_scale", 0.0) or 1.0,
        )
        return a.with_residual_scale(keys.positive("residual_scale", 1.0))
    if growth := keys.real("attention.temperature_scale", 0.0):
        period = keys.whole("rope.scaling.original_context_length", a.context)
        return replace(a, query_growth=growth, query_period=period)
    if keys.kind.startswith("gemma4"):
        width = keys.whole("embedding_length_per_layer_input", 0, least=0)
        return replace(a, attention_scale=1.0, normalizes_values=True, layer_embedding=width)
    return a
