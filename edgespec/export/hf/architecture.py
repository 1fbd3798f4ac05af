"""Reads a Hugging Face configuration into the one description that every family shares."""

import math
from typing import Literal

from edgespec.bundle.layout import MAX_HEAD_DIM, MAX_LAYERS, check_architecture
from edgespec.bundle.manifest import Architecture, Layer, Rotary
from edgespec.errors import EdgespecError
from edgespec.export.hf.families import DEFAULTS, FAMILIES, Family
from edgespec.export.hf.rope import read_rotary
from edgespec.export.hf.settings import Settings

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "rope_local_base_freq")
_UNSUPPORTED = {
    "quantization_config": "export from the original bfloat16, float16 or float32 weights",
    "mlp_bias": "feed-forward biases are not supported",
    "use_bidirectional_attention": "only causal attention is supported",
    "num_local_experts": "mixtures of experts are not supported",
    "per_layer_config": "layers must all have one shape",
}


def decoder_settings(config: Settings) -> tuple[Family, Settings]:
    """The family, and the text decoder's settings with the family's defaults filled in."""
    if config.values.get("model_type") == "gemma3":  # the decoder lies beside a vision tower
        _refuse_unsupported(config)
        text = config.section("text_config")
        config = Settings({**text.values, "model_type": "gemma3_text"}, text.where)
    family = FAMILIES[config.choice("model_type", tuple(FAMILIES))]
    _refuse_unsupported(config)
    return family, Settings({**DEFAULTS, **family.defaults, **config.values}, config.where)


def read_architecture(family: Family, config: Settings) -> Architecture:
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_dim = config.integer("head_dim", hidden // heads or None)
    if head_dim > MAX_HEAD_DIM or head_dim % 2:
        raise EdgespecError(
            f"{config.where}: head_dim is {head_dim}; it must be even and at most {MAX_HEAD_DIM}"
        )
    context = config.integer("max_position_embeddings")
    rotaries: list[Rotary] = []
    layers = []
    for index, slides in enumerate(_sliding_layers(family, config)):
        rotary, fixed_until = _layer_rotary(family, config, head_dim, slides)
        context = min(context, fixed_until)
        has_rope = family.has_rope(config, index)
        if has_rope and rotary not in rotaries:
            rotaries.append(rotary)
        window = config.integer("sliding_window") if slides else 0
        layers.append(
            Layer(window if window < context else 0, rotaries.index(rotary) if has_rope else None)
        )

    def optional_number(key: str, otherwise: float) -> float:
        return config.number(key) if config.has(key) else otherwise

    activation = "hidden_activation" if config.has("hidden_activation") else "hidden_act"
    architecture = Architecture(
        hidden=hidden,
        ffn=config.integer("intermediate_size"),
        heads=heads,
        kv_heads=config.integer("num_key_value_heads", heads),
        head_dim=head_dim,
        vocabulary=config.integer("vocab_size"),
        context=context,
        norm_epsilon=config.number("rms_norm_eps"),
        attention_scale=optional_number("query_pre_attn_scalar", head_dim) ** -0.5,
        layers=tuple(layers),
        rotaries=tuple(rotaries),
        activation=_ACTIVATIONS[config.choice(activation, tuple(_ACTIVATIONS))],
        embedding_scale=math.sqrt(hidden) if family.scales_embedding else 1.0,
        attention_softcap=optional_number("attn_logit_softcapping", 0.0),
        logit_softcap=optional_number("final_logit_softcapping", 0.0),
    )
    check_architecture(architecture, config.where)
    return architecture


def _refuse_unsupported(config: Settings) -> None:
    for key, value in config.values.items():
        if value and key in _UNSUPPORTED:
            raise config.refusal(key, _UNSUPPORTED[key])
        if value and key.startswith(("rope_", "rotary_")) and key not in _ROPE_KEYS:
            raise config.refusal(key, "edgespec does not know this rotary setting")


def _sliding_layers(family: Family, config: Settings) -> list[bool]:
    count = config.integer("num_hidden_layers")
    if count > MAX_LAYERS:
        raise config.refusal("num_hidden_layers", f"the most is {MAX_LAYERS}")
    has_window = config.has("sliding_window") and config.flag("use_sliding_window", True)
    if config.has("layer_types"):
        kinds = config.items("layer_types", count)
        known = (_FULL, _SLIDING) if family.slides and has_window else (_FULL,)
        if any(kind not in known for kind in kinds):
            raise config.refusal("layer_types", f"this model's layers can be {' or '.join(known)}")
        return [kind == _SLIDING for kind in kinds]
    if not has_window:
        return [False] * count
    if family.slides is None:
        raise config.refusal("sliding_window", "this family has no sliding window")
    return [family.slides(config, layer) for layer in range(count)]


def _layer_rotary(
    family: Family, config: Settings, head_dim: int, slides: bool
) -> tuple[Rotary, int]:
    is_local = slides and config.has("rope_local_base_freq")
    settings = config.section("rope_parameters")
    if _FULL in settings.values or _SLIDING in settings.values:
        settings = settings.section(_SLIDING if slides else _FULL)
    elif is_local:
        settings = Settings({}, config.where)
    scaling = config.section("rope_scaling")
    if scaling.values and not is_local:
        theta = settings.values.get("rope_theta")
        settings = Settings({"rope_theta": theta, **scaling.values}, scaling.where)
    theta_key = "rope_local_base_freq" if is_local else "rope_theta"
    theta = (settings if settings.has(theta_key) else config).number(theta_key)
    return read_rotary(
        config, settings, theta=theta, head_dim=head_dim, partial=family.partial_rotary
    )
