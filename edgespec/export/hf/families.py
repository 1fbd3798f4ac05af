"""How each model family differs from Llama. A new family is one entry in `FAMILIES`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from edgespec.export.hf.settings import Settings

# A layer's tensors: our name -> the checkpoint's. Those that share a source are its rows, in order.
_LLAMA = {
    "attention_norm": "input_layernorm.weight",
    "q": "self_attn.q_proj.weight",
    "k": "self_attn.k_proj.weight",
    "v": "self_attn.v_proj.weight",
    "o": "self_attn.o_proj.weight",
    "ffn_norm": "post_attention_layernorm.weight",
    "gate": "mlp.gate_proj.weight",
    "up": "mlp.up_proj.weight",
    "down": "mlp.down_proj.weight",
}
_QKV_BIASES = {f"{part}_bias": f"self_attn.{part}_proj.bias" for part in "qkv"}
ATTENTION_BIASES = _QKV_BIASES | {"o_bias": "self_attn.o_proj.bias"}
_HEAD_NORMS = {"q_norm": "self_attn.q_norm.weight", "k_norm": "self_attn.k_norm.weight"}
_FUSED = dict.fromkeys(("q", "k", "v"), "self_attn.qkv_proj.weight") | dict.fromkeys(
    ("gate", "up"), "mlp.gate_up_proj.weight"
)
_SANDWICH_NORMS = {
    "attention_out_norm": "post_attention_layernorm.weight",
    "ffn_norm": "pre_feedforward_layernorm.weight",
    "ffn_out_norm": "post_feedforward_layernorm.weight",
}

LayerRule = Callable[[Settings, int], bool]


def _always(config: Settings, layer: int) -> bool:
    return True


def _upper_layers(config: Settings, layer: int) -> bool:
    return layer >= config.integer("max_window_layers", 28, lowest=0)


def _even_layers(config: Settings, layer: int) -> bool:
    return layer % 2 == 0


def _all_but_every_sixth(config: Settings, layer: int) -> bool:
    return (layer + 1) % config.integer("sliding_window_pattern", 6) != 0


def _smollm3_has_rope(config: Settings, layer: int) -> bool:
    if not config.has("no_rope_layers"):
        return (layer + 1) % config.integer("no_rope_layer_interval", 4) != 0
    # Despite the name, 1 marks a layer that has rope.
    flag = config.items("no_rope_layers", config.integer("num_hidden_layers"))[layer]
    if flag not in (0, 1):
        raise config.refusal("no_rope_layers", "it must hold zeros and ones")
    return bool(flag)


@dataclass(frozen=True)
class Family:
    tensors: Mapping[str, str]
    defaults: Mapping[str, object] = field(default_factory=dict)  # where config.json is silent
    slides: LayerRule | None = None  # which layers have the window, unless layer_types says
    has_rope: LayerRule = _always
    partial_rotary: bool = False
    norm_offset: float = 0.0  # added to the stored weight of every norm
    scales_embedding: bool = False  # by the square root of the hidden size


DEFAULTS: Mapping[str, object] = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
_QWEN = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_GEMMA = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}

FAMILIES: Mapping[str, Family] = {
    "llama": Family(_LLAMA),  # SmolLM2 too
    "mistral": Family(
        _LLAMA,
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        slides=_always,
    ),
    "qwen2": Family(_LLAMA | _QKV_BIASES, _QWEN, slides=_upper_layers),
    "qwen3": Family(_LLAMA | _HEAD_NORMS, _QWEN | {"head_dim": 128}, slides=_upper_layers),
    "phi3": Family(
        _LLAMA | _FUSED,
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        slides=_always,
        partial_rotary=True,
    ),
    "gemma2": Family(
        _LLAMA | _SANDWICH_NORMS,
        _GEMMA
        | {
            "max_position_embeddings": 8192,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        slides=_even_layers,
        norm_offset=1.0,
        scales_embedding=True,
    ),
    "gemma3_text": Family(
        _LLAMA | _SANDWICH_NORMS | _HEAD_NORMS,
        _GEMMA
        | {
            "max_position_embeddings": 131072,
            "vocab_size": 262208,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        slides=_all_but_every_sixth,
        norm_offset=1.0,
        scales_embedding=True,
    ),
    "smollm3": Family(
        _LLAMA,
        {
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
        },
        slides=lambda config, layer: not _smollm3_has_rope(config, layer),
        has_rope=_smollm3_has_rope,
    ),
}
