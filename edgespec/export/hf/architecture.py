"""Reads a Hugging Face configuration into the one description that every family shares."""

import math
from typing import Literal

from edgespec.bundle.architecture import Architecture, Layer, Rotary
from edgespec.bundle.limits import MAX_HEAD_DIM, check_architecture
from edgespec.errors import EdgespecError
from edgespec.export.hf.families import DEFAULTS, FAMILIES, MULTIMODAL, Family
from edgespec.export.hf.layers import FULL, SLIDING, layer_count, own_settings
from edgespec.export.hf.low_precision import check_quantization
from edgespec.export.hf.rope import read_rotary
from edgespec.export.hf.settings import Settings

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "rope_local_base_freq")
_UNSUPPORTED = {
    "mlp_bias": "feed-forward biases are not supported",
    "conv_bias": "convolutions with biases are not supported",
    "num_local_experts": "this family has no experts",
    "per_layer_config": "this family's layers must all have one shape",
}
# Settings that may have only these values.
_ALLOWED = {
    "use_bidirectional_attention": (False, "vision"),
    "is_causal": (True,),
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "mtp_use_dedicated_embeddings": (False,),
}


def decoder_settings(config: Settings) -> tuple[Family, Settings]:
    """The family, and the text decoder's settings with the family's defaults filled in."""
    kind = config.choice("model_type", (*FAMILIES, *MULTIMODAL))
    if kind in MULTIMODAL:  # the decoder lies beside other towers
        _refuse_unsupported(config, ())
        text, kinds = config.section("text_config"), MULTIMODAL[kind]
        kind = text.choice("model_type", kinds, kinds[0]) if len(kinds) > 1 else kinds[0]
        # Where either says tied, a head that is stored all the same is still compared.
        is_tied = config.flag("tie_word_embeddings", kind.startswith(("mi", "gemma")))
        tying = {"tie_word_embeddings": True} if is_tied else {}
        config = Settings({**text.values, **tying, "model_type": kind}, text.where)
    family = FAMILIES[kind]
    _refuse_unsupported(config, family.settings)
    given = {k: v for k, v in config.values.items() if v is not None or k != "rope_parameters"}
    config = Settings({**DEFAULTS, **family.defaults, **given}, config.where)
    return family, Settings({**config.values, **family.respelt(config)}, config.where)


def read_architecture(family: Family, config: Settings) -> Architecture:
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_dim, context = (
        _head_dim(config, hidden // heads),
        config.integer("max_position_embeddings"),
    )
    rotaries: list[Rotary] = []
    layers = []
    for index, slides in enumerate(_sliding_layers(family, config)):
        own = own_settings(config, index)
        rotary, fixed_until = _layer_rotary(family, config, _head_dim(own, head_dim), slides)
        context = min(context, fixed_until)
        has_rope = family.has_rope(config, index)
        if has_rope and rotary not in rotaries:
            rotaries.append(rotary)
        window = config.integer("sliding_window") if slides else 0
        layer = Layer(
            window if window < context else 0,
            rotaries.index(rotary) if has_rope else None,
            kv_heads=own.integer("num_key_value_heads", 0, lowest=0) or None,
            head_dim=own.integer("head_dim", 0, lowest=0) or None,
        )
        layers.append(family.layer(config, index, layer))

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
    architecture = family.model(config, architecture)
    check_architecture(architecture, config.where)
    return architecture


def _head_dim(config: Settings, usual: int) -> int:
    head_dim = config.integer("head_dim", usual or None)
    if head_dim > MAX_HEAD_DIM or head_dim % 2:
        raise EdgespecError(
            f"{config.where}: head_dim is {head_dim}; it must be even and at most {MAX_HEAD_DIM}"
        )
    return head_dim


def _refuse_unsupported(config: Settings, supported: tuple[str, ...]) -> None:
    check_quantization(config)
    for key, value in config.values.items():
        if value and key in _UNSUPPORTED and key not in supported:
            raise config.refusal(key, _UNSUPPORTED[key])
        if key in _ALLOWED and value not in (None, *_ALLOWED[key]):
            raise config.refusal(key, "edgespec does not implement that")
        if value and key.startswith(("rope_", "rotary_")) and key not in _ROPE_KEYS:
            raise config.refusal(key, "edgespec does not know this rotary setting")


def _sliding_layers(family: Family, config: Settings) -> list[bool]:
    count = layer_count(config)
    has_window = config.has("sliding_window") and config.flag("use_sliding_window", True)
    if config.has("layer_types"):
        kinds = config.items("layer_types", count)
        known = (FULL, SLIDING) if family.slides and has_window else (FULL, *family.recurrent)
        if any(kind not in known for kind in kinds):
            raise config.refusal("layer_types", f"this model's layers can be {' or '.join(known)}")
        return [kind == SLIDING for kind in kinds]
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
    if FULL in settings.values or SLIDING in settings.values:
        settings = settings.section(SLIDING if slides else FULL)
    elif is_local:
        settings = Settings({}, config.where)
    scaling = config.section("rope_scaling")
    if scaling.values and not is_local:
        theta = settings.values.get("rope_theta")
        settings = Settings({"rope_theta": theta, **scaling.values}, scaling.where)
    theta_key = "rope_local_base_freq" if is_local else "rope_theta"
    theta = (settings if settings.has(theta_key) else config).number(theta_key)
    return read_rotary(
        config,
        settings,
        theta=theta,
        head_dim=head_dim,
        partial=family.partial_rotary,
        known=family.settings,
    )
