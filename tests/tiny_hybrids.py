"""Tiny random checkpoints, saved by transformers, of the families with other kinds of layer."""

import copy
from pathlib import Path

import numpy as np
import tiny_models
from tiny_models import WINDOW

from edgespec.backends.top import log_softmax

_DELTA = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 500.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LFM2 = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "norm_eps": 1e-4,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL] * 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 9.0,
    "vocab_size_per_layer_input": tiny_models.VOCABULARY,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
SETTINGS = {
    "qwen3.5": _DELTA | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3.5 uneven": _DELTA
    | {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention"] * 3 + [_FULL],
        "attention_bias": True,
        "linear_num_key_heads": 4,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 40,
        "linear_conv_kernel_dim": 2,
    },
    "qwen3.5 experts": _DELTA
    | _EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64},
    "qwen3 experts": _EXPERTS | {"model_type": "qwen3_moe", "head_dim": 32, "norm_topk_prob": True},
    "qwen3 some experts": _EXPERTS
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 4,
        "num_experts": 40,
        "num_experts_per_tok": 5,
    }
    | {"decoder_sparse_step": 2, "mlp_only_layers": [1]},
    "lfm2": _LFM2 | {"model_type": "lfm2", "block_multiple_of": 32, "tie_word_embeddings": True},
    "lfm2 experts": _LFM2 | _EXPERTS | {"model_type": "lfm2_moe", "num_dense_layers": 1},
    "lfm2 plain experts": _LFM2
    | _EXPERTS
    | {"model_type": "lfm2_moe", "num_dense_layers": 0, "conv_L_cache": 5, "use_expert_bias": False}
    | {"norm_topk_prob": False, "routed_scaling_factor": 1.5},
    "gpt-oss": {
        "model_type": "gpt_oss",
        "head_dim": 32,
        "intermediate_size": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": WINDOW,
        "rope_parameters": YARN | {"rope_theta": 500.0, "truncate": False},
    },
    "gemma4": _GEMMA
    | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4 experts": _GEMMA
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4 unified": _GEMMA
    | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True, "attention_bias": True},
    "granite": {
        "model_type": "granite",
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 1.5,
        "rms_norm_eps": 0.05,
    },
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 32,
        "rope_parameters": YARN
        | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4},
    },
}
NAMES = tuple(SETTINGS)
TOKENS = (
    np.random.default_rng(0).integers(3, 320, 200).tolist()
)  # past every window, and three pages


def divergence(expected, found) -> float:
    """The mean KL over tokens."""
    expected, found = log_softmax(expected), log_softmax(found)
    return float((np.exp(expected) * (expected - found)).sum(axis=1).mean())


def config_of(name, **overrides):
    import transformers

    return transformers.AutoConfig.for_model(
        **copy.deepcopy(tiny_models.COMMON | SETTINGS[name] | overrides)
    )


def write(folder, name, *, seed=0, **overrides) -> Path:
    import transformers

    return save(
        transformers.AutoModelForCausalLM.from_config(config_of(name, **overrides)), folder, seed
    )


def save(model, folder, seed=0, **options) -> Path:
    """With weights under which every tensor matters, and which float16 holds exactly."""
    random = np.random.default_rng(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim():
            tensor.numpy()[...] = random_tensor(random, name, tensor.shape, model.config.model_type)
    model.save_pretrained(folder, **options)
    tiny_models.write_text_files(Path(folder))
    return Path(folder)


def random_tensor(random, name, shape, kind):
    values = random.standard_normal(shape, np.float32)
    if "norm" in name or name.endswith(("scale", "scalar")):
        is_centred = kind.startswith("qwen3_5") and "linear_attn" not in name
        signs = (
            random.choice([-1, 1], shape)
            if name.endswith(("l.norm.weight", "g_norm.weight"))
            else 1
        )
        size = (
            0.4
            if kind.startswith("gemma") and name.endswith(("q_norm.weight", "k_norm.weight"))
            else 1
        )
        values = size * signs * (1 + 0.2 * values) - is_centred
    elif name.endswith("A_log"):
        values -= 2  # a memory of some tokens
    elif name.endswith(("bias", "sinks")):
        values *= 2 if name.endswith(("k_proj.bias", "sinks")) else 0.3
    elif "embed_tokens" in name or "lm_head" in name:
        values *= (1 if kind.startswith("gemma") else 3) * shape[-1] ** -0.5
        values[: len(tiny_models.SPECIAL_TOKENS)] /= 4  # so that answers run to their limit
    else:
        inputs = shape[1] if kind == "gpt_oss" and len(shape) == 3 else shape[-1]
        values *= (4 if kind == "gpt_oss" and "gate_up" in name else 1) * inputs**-0.5
        values *= 0.1 if kind == "gpt_oss" and "down" in name else 1
    return values.astype(np.float16).astype(np.float32)


def add_mtp(folder, seed=3):
    """Qwen3.5's drafting layer, which transformers does not save."""
    random = np.random.default_rng(seed)

    def add(weights):
        hidden = len(next(w for name, w in weights.items() if name.endswith("model.norm.weight")))
        shapes = {"fc.weight": (hidden, 2 * hidden)}
        shapes |= {
            f"{n}.weight": (hidden,)
            for n in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        for name, values in weights.items():
            if ".layers.1." in name:  # the one with attention
                shapes["layers.0." + name.partition(".layers.1.")[2]] = values.shape
        weights |= {f"mtp.{n}": random_tensor(random, n, s, "qwen3_5") for n, s in shapes.items()}

    tiny_models.edit_weights(folder, add)
    return folder


def write_assistant(folder, seed=4, sliding_window=WINDOW) -> Path:
    import transformers

    text = {"hidden_size": 32, "num_hidden_layers": 3, "layer_types": [_SLIDING, _SLIDING, _FULL]}
    text |= {
        "num_kv_shared_layers": 3,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    text = config_of(
        "gemma4",
        use_double_wide_mlp=False,
        final_logit_softcapping=None,
        sliding_window=sliding_window,
        **text,
    )
    settings = {"backbone_hidden_size": 64, "num_centroids": 4, "centroid_intermediate_top_k": 4}
    config = transformers.AutoConfig.for_model("gemma4_assistant", text_config=text, **settings)
    return save(transformers.AutoModelForCausalLM.from_config(config), folder, seed)
