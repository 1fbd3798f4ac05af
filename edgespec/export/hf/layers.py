"""How the families with hybrid layers, experts or shared caches describe those in config.json."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgespec.bundle.architecture import Architecture, Convolution, DeltaNet, Experts, Layer
from edgespec.bundle.limits import MAX_LAYERS
from edgespec.export.hf.settings import Settings

SLIDING, FULL = "sliding_attention", "full_attention"
_PER_LAYER = "per_layer_config"


def layer_count(config: Settings) -> int:
    if (count := config.integer("num_hidden_layers")) > MAX_LAYERS:
        raise config.refusal("num_hidden_layers", f"the most is {MAX_LAYERS}")
    return count


def _pattern(config: Settings, usual: str, every: int) -> list[str]:
    """`layer_types`, or else full attention in every so many layers."""
    if config.has("layer_types"):
        return config.items("layer_types", layer_count(config))
    return [usual if (layer + 1) % every else FULL for layer in range(layer_count(config))]


def _numbers(config: Settings, key: str) -> list[int]:
    listed = config.values.get(key) or []
    if not isinstance(listed, list) or any(type(each) is not int for each in listed):
        raise config.refusal(key, "it must list layers by number")
    return listed


def _expert_count(config: Settings) -> int:
    return config.integer(
        "num_local_experts" if config.has("num_local_experts") else "num_experts", lowest=0
    )


def _experts(config: Settings, width: str = "moe_intermediate_size", **more: Any) -> Experts:
    used = config.integer("num_experts_per_tok")
    return Experts(_expert_count(config), used, config.integer(width), **more)


def qwen3_moe_layer(config: Settings, index: int, layer: Layer) -> Layer:
    is_dense = index in _numbers(config, "mlp_only_layers") or not _expert_count(config)
    if is_dense or (index + 1) % config.integer("decoder_sparse_step", 1):
        return layer
    return replace(layer, experts=_experts(config, normalized=config.flag("norm_topk_prob")))


def qwen3_5_settings(config: Settings) -> Mapping[str, object]:
    every = config.integer("full_attention_interval", 4)
    return {"layer_types": _pattern(config, "linear_attention", every)}


def qwen3_5_layer(config: Settings, index: int, layer: Layer) -> Layer:
    if config.values["layer_types"][index] == FULL:
        return layer
    sizes = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    block = DeltaNet(*(config.integer(f"linear_{size}") for size in sizes))
    return replace(layer, rotary=None, delta_net=block)


def qwen3_5_moe_layer(config: Settings, index: int, layer: Layer) -> Layer:
    experts = _experts(config, shared=config.integer("shared_expert_intermediate_size"))
    return replace(qwen3_5_layer(config, index, layer), experts=experts)


def qwen3_5_model(config: Settings, model: Architecture) -> Architecture:
    return replace(model, gated_attention=True)


def lfm2_moe_settings(config: Settings) -> Mapping[str, object]:
    settings: dict[str, object] = {"rms_norm_eps": config.number("norm_eps", 1e-5)}
    settings["tie_word_embeddings"] = config.flag(
        "tie_embedding", config.flag("tie_word_embeddings", True)
    )
    if not config.has("layer_types"):
        layers = range(layer_count(config))
        attending = _numbers(config, "full_attn_idxs") if config.has("full_attn_idxs") else layers
        settings["layer_types"] = [FULL if layer in attending else "conv" for layer in layers]
    return settings


def lfm2_settings(config: Settings) -> Mapping[str, object]:
    width = config.integer("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if config.has("block_ffn_dim_multiplier"):
            step = config.integer("block_multiple_of", 256)
            width = -(-int(config.number("block_ffn_dim_multiplier") * width) // step) * step
    return {**lfm2_moe_settings(config), "intermediate_size": width}


def lfm2_layer(config: Settings, index: int, layer: Layer) -> Layer:
    if config.values["layer_types"][index] == FULL:
        return layer
    return replace(layer, rotary=None, convolution=Convolution(config.integer("conv_L_cache", 3)))


def lfm2_moe_layer(config: Settings, index: int, layer: Layer) -> Layer:
    if index >= config.integer("num_dense_layers", 2, lowest=0):
        normalized, scale = (
            config.flag("norm_topk_prob", True),
            config.number("routed_scaling_factor", 1),
        )
        experts = _experts(config, gating="sigmoid", normalized=normalized, scale=scale)
        layer = replace(layer, experts=experts)
    return lfm2_layer(config, index, layer)


def gpt_oss_layer(config: Settings, index: int, layer: Layer) -> Layer:
    limit, steepness = config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702)
    return replace(
        layer, experts=_experts(config, "intermediate_size", limit=limit, steepness=steepness)
    )


def granite_model(config: Settings, model: Architecture) -> Architecture:
    """The fourth multiplier, of the logits, goes into the last norm."""
    return replace(
        model,
        attention_scale=config.number("attention_multiplier", 1),
        embedding_scale=config.number("embedding_multiplier", 1),
    ).with_residual_scale(config.number("residual_multiplier", 1))


def ministral3_model(config: Settings, model: Architecture) -> Architecture:
    rope = config.section("rope_scaling" if config.has("rope_scaling") else "rope_parameters")
    if not rope.values.get("llama_4_scaling_beta"):
        return model
    growth, period = (
        rope.number("llama_4_scaling_beta"),
        rope.integer("original_max_position_embeddings"),
    )
    return replace(model, query_growth=growth, query_period=period)


def gemma4_settings(config: Settings) -> Mapping[str, object]:
    kinds = [*_pattern(config, SLIDING, 6)[:-1], FULL]  # as transformers forces the last
    if _PER_LAYER in config.values:
        return {"layer_types": kinds}
    wide = {"head_dim": config.integer("global_head_dim", 512)}
    if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
        wide["num_key_value_heads"] = config.integer("num_global_key_value_heads")
    by_layer = {str(layer): wide for layer, kind in enumerate(kinds) if kind == FULL}
    return {"layer_types": kinds, _PER_LAYER: by_layer}


def own_settings(config: Settings, index: int) -> Settings:
    """Those in which a layer differs from the model."""
    by_layer = config.section(_PER_LAYER)
    name = next(
        (name for name in by_layer.values if name.lstrip("0") == str(index).lstrip("0")), ""
    )
    own = by_layer.section(name)
    for key in own.values.keys() - {"head_dim", "num_key_value_heads"}:
        raise own.refusal(key, "edgespec cannot change that from layer to layer")
    return own


def gemma4_layer(config: Settings, index: int, layer: Layer) -> Layer:
    kinds, width = config.values["layer_types"], config.integer("intermediate_size")
    layer = replace(layer, keys_as_values=config.flag("attention_k_eq_v") and kinds[index] == FULL)
    if index >= (own := len(kinds) - config.integer("num_kv_shared_layers", 0, lowest=0)):
        if not (sources := [i for i in range(own) if kinds[i] == kinds[index]]):
            raise config.refusal("num_kv_shared_layers", f"no {kinds[index]} is left to share")
        width *= 1 + config.flag("use_double_wide_mlp")
        layer = replace(layer, kv_source=sources[-1], keys_as_values=False, ffn=width)
    if config.flag("enable_moe_block"):
        sizes = map(config.integer, ("num_experts", "top_k_experts", "moe_intermediate_size"))
        count, used, each = sizes
        layer = replace(layer, experts=Experts(count, used, each, shared=width))
    return layer


def gemma4_model(config: Settings, model: Architecture) -> Architecture:
    width = config.integer("hidden_size_per_layer_input", 0, lowest=0)
    if width and config.integer("vocab_size_per_layer_input") != model.vocabulary:
        raise config.refusal("vocab_size_per_layer_input", "it must equal vocab_size")
    return replace(model, attention_scale=1.0, normalizes_values=True, layer_embedding=width)
