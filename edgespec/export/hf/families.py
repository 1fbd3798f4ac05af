"""How each model family differs from Llama. A new family is one entry in `FAMILIES`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from edgespec.bundle.architecture import Architecture, Layer
from edgespec.bundle.layout import part_of
from edgespec.export.hf import layers
from edgespec.export.hf.settings import Settings
from edgespec.quant.search import Floats

# A layer's tensors: our name -> the checkpoint's. Those that share a source are its rows, in order.
# A layer takes those that its kind has. A * stands for an expert's number.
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
_QWEN_EXPERTS = {"router": "mlp.gate.weight"} | {
    f"expert_{part}": f"mlp.experts.*.{part}_proj.weight" for part in ("gate", "up", "down")
}
_SHARED_EXPERT = {"shared_gate": "mlp.shared_expert_gate.weight"} | {
    part: f"mlp.shared_expert.{part}_proj.weight" for part in ("gate", "up", "down")
}
_DELTA_NET = {
    **{f"delta_{part}": f"linear_attn.in_proj_{part}.weight" for part in ("qkv", "z", "b", "a")},
    "conv": "linear_attn.conv1d.weight",
    "delta_a_bias": "linear_attn.dt_bias",
    "delta_rate": "linear_attn.A_log",
    "delta_norm": "linear_attn.norm.weight",
    "recurrent_o": "linear_attn.out_proj.weight",
}
MTP_TENSORS = {
    "token_norm": "pre_fc_norm_embedding.weight",
    "state_norm": "pre_fc_norm_hidden.weight",
    "fuse": "fc.weight",
    "norm": "norm.weight",
}
_LFM2_NETWORK = {"gate": "w1.weight", "up": "w3.weight", "down": "w2.weight"}
_LFM2 = _LLAMA | {
    "attention_norm": "operator_norm.weight",
    "q_norm": "self_attn.q_layernorm.weight",
    "k_norm": "self_attn.k_layernorm.weight",
    "o": "self_attn.out_proj.weight",
    "conv_in": "conv.in_proj.weight",
    "conv": "conv.conv.weight",
    "recurrent_o": "conv.out_proj.weight",
    "ffn_norm": "ffn_norm.weight",
    "router": "feed_forward.gate.weight",
    "choice_bias": "feed_forward.expert_bias",
    **{part: f"feed_forward.{name}" for part, name in _LFM2_NETWORK.items()},
    **{f"expert_{part}": f"feed_forward.experts.*.{name}" for part, name in _LFM2_NETWORK.items()},
}
_GPT_OSS = _LLAMA | {
    "sinks": "self_attn.sinks",
    "router": "mlp.router.weight",
    "router_bias": "mlp.router.bias",
    **{
        f"expert_{part}{bias}": f"mlp.experts.{name}_proj{bias}"
        for part, name in (("gate", "gate_up"), ("up", "gate_up"), ("down", "down"))
        for bias in ("", "_bias")
    },
}
_GEMMA4 = {
    **_LLAMA,
    **_SANDWICH_NORMS,
    **_HEAD_NORMS,
    "embedding_gate": "per_layer_input_gate.weight",
    "embedding_out": "per_layer_projection.weight",
    "embedding_norm": "post_per_layer_input_norm.weight",
    "output_scale": "layer_scalar",
    "shared_out_norm": "post_feedforward_layernorm_1.weight",
    "router_norm": "router.scale",
    "router": "router.proj.weight",
    "expert_scales": "router.per_expert_scale",
    "expert_norm": "pre_feedforward_layernorm_2.weight",
    "expert_out_norm": "post_feedforward_layernorm_2.weight",
    **{f"expert_{part}": f"experts.*.{part}_proj.weight" for part in ("gate", "up", "down")},
}
_ENDS = {
    "norm": "norm.weight",
    "layer_embedding": "embed_tokens_per_layer.weight",
    "layer_projection": "per_layer_model_projection.weight",
    "layer_projection_norm": "per_layer_projection_norm.weight",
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
    ends: Mapping[str, str] = field(default_factory=_ENDS.copy)  # tensors outside the layers
    recurrent: tuple[str, ...] = ()  # what layer_types calls a layer that has no attention
    settings: tuple[str, ...] = ()  # that it reads, and other families refuse
    has_mtp: bool = False
    # In turn: its settings under the usual names, and what it changes in a layer and in the whole.
    respelt: Callable[[Settings], Mapping[str, object]] = lambda config: {}
    layer: Callable[[Settings, int, Layer], Layer] = lambda config, index, layer: layer
    model: Callable[[Settings, Architecture], Architecture] = lambda config, model: model

    def change_of(self, name: str, config: Settings) -> Callable[[Floats], Floats] | None:
        """From a stored vector to ours, where those differ."""
        part, offset, factor = part_of(name), 0.0, 1.0
        if part == "delta_rate":
            return lambda logarithms: -np.exp(logarithms.clip(max=80))
        if part == "router_norm":
            factor = config.integer("hidden_size") ** -0.5
        elif name == "norm" and "logits_scaling" in self.settings:
            factor = 1 / config.number("logits_scaling", 1)
        elif part.endswith("norm") and part != "delta_norm":
            offset = self.norm_offset
        return (lambda values: values * factor + offset) if offset or factor != 1 else None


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
_QWEN3_5 = Family(
    _LLAMA | _HEAD_NORMS | _DELTA_NET,
    {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    partial_rotary=True,
    norm_offset=1.0,
    recurrent=("linear_attention",),
    settings=("mrope_section", "mrope_interleaved"),  # for text, all sections have one position
    has_mtp=True,
    respelt=layers.qwen3_5_settings,
    layer=layers.qwen3_5_layer,
    model=layers.qwen3_5_model,
)
_LFM2_DENSE = Family(
    _LFM2,
    {
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "block_ffn_dim_multiplier": 1.0,
    },
    ends={"norm": "embedding_norm.weight"},
    recurrent=("conv",),
    respelt=layers.lfm2_settings,
    layer=layers.lfm2_layer,
)
_GEMMA4_TEXT = Family(
    _GEMMA4,
    _GEMMA
    | {
        "max_position_embeddings": 131072,
        "vocab_size": 262144,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "rope_parameters": {
            layers.SLIDING: {"rope_theta": 1e4},
            layers.FULL: {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
            },
        },
    },
    slides=_all_but_every_sixth,
    scales_embedding=True,
    settings=("per_layer_config",),
    respelt=layers.gemma4_settings,
    layer=layers.gemma4_layer,
    model=layers.gemma4_model,
)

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
    "granite": Family(_LLAMA, settings=("logits_scaling",), model=layers.granite_model),
    "ministral3": Family(
        _LLAMA,
        {
            "max_position_embeddings": 262144,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 16384,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
        slides=_always,
        settings=("llama_4_scaling_beta", "max_position_embeddings"),
        model=layers.ministral3_model,
    ),
    "qwen3_moe": Family(
        _LLAMA | _HEAD_NORMS | _QWEN_EXPERTS,
        _QWEN | {"num_key_value_heads": 4},
        slides=_always,
        settings=("num_local_experts",),
        layer=layers.qwen3_moe_layer,
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        tensors={**_QWEN3_5.tensors, **_QWEN_EXPERTS, **_SHARED_EXPERT},
        defaults={**_QWEN3_5.defaults, "num_key_value_heads": 2, "intermediate_size": 512},
        layer=layers.qwen3_5_moe_layer,
    ),
    "lfm2": _LFM2_DENSE,
    "lfm2_moe": replace(_LFM2_DENSE, respelt=layers.lfm2_moe_settings, layer=layers.lfm2_moe_layer),
    "gpt_oss": Family(
        _GPT_OSS,
        {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "sliding_window": 128,
            "attention_bias": True,
            "rope_theta": 1.5e5,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
        slides=_even_layers,
        settings=("num_local_experts",),
        layer=layers.gpt_oss_layer,
    ),
    "gemma4_text": _GEMMA4_TEXT,
    "gemma4_unified_text": replace(
        _GEMMA4_TEXT,
        defaults={
            **_GEMMA4_TEXT.defaults,
            "max_position_embeddings": 262144,
            "sliding_window": 1024,
            "hidden_size_per_layer_input": 0,
        },
    ),
}
# Models with other towers, and what their `text_config` may be.
MULTIMODAL: Mapping[str, tuple[str, ...]] = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "mistral3": ("mistral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
}


def matrix_modules() -> dict[str, list[str]]:
    """Of all families: transformers' name of a layer's linear module, and our matrices in it."""
    modules: dict[str, list[str]] = {}
    for part, source in (entry for family in FAMILIES.values() for entry in family.tensors.items()):
        is_vector = part.endswith("norm") or part in ("conv", "shared_gate")
        if source.endswith(".weight") and "*" not in source and not is_vector:
            parts = modules.setdefault(source.removesuffix(".weight"), [])
            parts += {part.removeprefix("recurrent_")}.difference(parts)
    return modules
