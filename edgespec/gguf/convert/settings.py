"""Describes a checkpoint's architecture in GGUF metadata, or says why llama.cpp would misrun it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Architecture, Attention, Convolution, DeltaNet, Rotary
from edgespec.bundle.rope import yarn_magnitude
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.gguf.header import GgufHeader, GgufTensor
from edgespec.gguf.layout import read_architecture
from edgespec.gguf.names import gguf_name
from edgespec.gguf.rope import STILL

Metadata = dict[str, Any]

# A checkpoint's model_type -> llama.cpp's architecture, where the two differ.
_KINDS = {
    "mistral": "llama",
    "phi3": "llama",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "lfm2_moe": "lfm2moe",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
_READS_OUTPUT_BIASES = ("llama", "granite", "mistral3", "gpt-oss")
_READS_DIVISORS = ("llama", "granite", "mistral3", "gemma4")
# Those that `Architecture.mixers` and `ffns` stand for.
_BY_LAYER = ("ffn", "heads", "kv_heads", "head_dim", "attention_scale", "layers", "rotaries", "mtp")


class GgufUnsupported(EdgespecError):
    """The checkpoint is sound, but has something that is not written to GGUF."""

    def __init__(self, checkpoint: Checkpoint, feature: str) -> None:
        super().__init__(f"{checkpoint.name} cannot be written as GGUF: it has {feature}")


@dataclasses.dataclass(frozen=True)
class GgufSettings:
    kind: str
    metadata: Metadata
    divisors: NDArray[np.float32] | None  # of the rotary frequencies


def gguf_settings(checkpoint: Checkpoint) -> GgufSettings:
    a, family = checkpoint.architecture, checkpoint.config["model_type"]
    kind = _KINDS.get(family, family)
    if feature := _misrun_feature(checkpoint, kind):
        raise GgufUnsupported(checkpoint, feature)
    # The file counts the layer that drafts with the others.
    whole = dataclasses.replace(a, layers=(*a.layers, *filter(None, [a.mtp])), mtp=None)
    slides = [_slides(whole, index) for index in range(len(whole.layers))]
    roped = [(slides[i], mixer) for i, mixer in whole.attention.items() if mixer.rope]
    usual = min(roped, key=lambda pair: pair[0])[1]
    keys: Metadata = {
        "vocab_size": a.vocabulary,
        "context_length": a.context,
        "block_count": len(whole.layers),
        "embedding_length": a.hidden,
        "feed_forward_length": _each([layer.ffn or a.ffn for layer in whole.layers]),
        "attention.head_count": a.heads,
        "attention.head_count_kv": _each([_kv_heads(whole, i) for i in range(len(slides))]),
        "attention.key_length": usual.head_dim,
        "attention.value_length": usual.head_dim,
        "attention.layer_norm_rms_epsilon": float(a.norm_epsilon),
    }
    assert usual.rope
    rope_keys, divisors = _rope(usual.rope)
    if divisors is None and kind == "gemma4":
        divisors = np.ones(usual.pairs, np.float32)
    if divisors is not None and kind not in _READS_DIVISORS:
        scaling = checkpoint.config.get("rope_scaling") or checkpoint.config.get("rope_parameters")
        raise GgufUnsupported(checkpoint, f"the rotary scaling {scaling}")
    keys |= (
        rope_keys | _windows(kind, whole, slides) | _experts(kind, whole) | _own(kind, whole, usual)
    )
    if a.mtp:
        keys["nextn_predict_layers"] = 1
    settings = GgufSettings(kind, {f"{kind}.{key}": v for key, v in keys.items()}, divisors)
    _check_read_back(checkpoint, settings)
    return settings


def _misrun_feature(checkpoint: Checkpoint, kind: str) -> str | None:
    """Of those that edgespec's own reader would take."""
    a, names = checkpoint.architecture, checkpoint.tensor_names
    if kind not in _READS_OUTPUT_BIASES and any(name.endswith(".o_bias") for name in names):
        return "attention biases"
    if kind == "gpt-oss" and "layers.0.o_bias" not in names:
        return "no attention biases"
    if kind in ("qwen2", "lfm2", "lfm2moe") and a.heads * a.head_dim != a.hidden:
        return "heads whose total width is not the hidden size"
    if not any(mixer.rope for mixer in a.attention.values()):
        return "no rotary positions"
    if any(isinstance(each, DeltaNet) and each.key_dim != each.value_dim for each in a.mixers):
        return "a linear_key_head_dim other than its linear_value_head_dim"
    if kind == "lfm2moe" and not any(name.endswith(".choice_bias") for name in names):
        return "no expert biases (use_expert_bias)"
    own = len(a.cached)
    sources = {(mixer.kv_source, _slides(a, index)) for index, mixer in a.attention.items()}
    if kind == "gemma4" and (
        own < 2 or {s for s in sources if s[0] is not None} - {(own - 2, True), (own - 1, False)}
    ):
        return "caches shared otherwise than from a sliding layer and the full one after it"
    return None


def _each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def _kv_heads(a: Architecture, index: int) -> int:
    layer = a.layers[index]
    return 0 if layer.convolution else layer.kv_heads or a.kv_heads


def _slides(a: Architecture, index: int) -> bool:
    """A window as long as the context shows only in the layer's rotary, which is listed first."""
    layer = a.layers[index]
    return bool(layer.window) or (layer.rotary == 0 and len(a.rotaries) > 1)


def _rope(rotary: Rotary) -> tuple[Metadata, NDArray[np.float32] | None]:
    keys: Metadata = {"rope.dimension_count": 2 * len(rotary.frequencies)}
    scale, divisors = rotary.scale, None
    if yarn := rotary.yarn:
        scale /= yarn_magnitude(yarn.factor)
        keys |= {
            "rope.freq_base": float(yarn.theta),
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(yarn.factor),
            "rope.scaling.original_context_length": yarn.original_context,
            "rope.scaling.yarn_beta_fast": float(yarn.beta_fast),
            "rope.scaling.yarn_beta_slow": float(yarn.beta_slow),
            "rope.scaling.yarn_truncate": yarn.truncate,
        }
    else:
        keys["rope.freq_base"], divisors = _base(rotary), _divisors(rotary)
        if np.allclose(divisors, factor := float(divisors[0]), rtol=1e-4):
            keys |= (
                {"rope.scaling.type": "linear", "rope.scaling.factor": factor}
                if factor != 1
                else {}
            )
            divisors = None
    return keys | ({"rope.scaling.attn_factor": float(scale)} if scale != 1 else {}), divisors


def _base(rotary: Rotary) -> float:
    """From the first two pairs, which a scaling leaves alone or changes alike."""
    first, second = (*filter(None, rotary.frequencies), 1e-4, 1e-4)[:2]
    exponent = len(rotary.frequencies) * np.log(first / second)
    return float(f"{np.exp(exponent.clip(np.log(2), 70)):.5g}")


def _divisors(rotary: Rotary) -> NDArray[np.float32]:
    pairs, frequencies = len(rotary.frequencies), np.array(rotary.frequencies)
    unscaled = _base(rotary) ** (-np.arange(pairs) / pairs)
    still = np.full(pairs, STILL)
    return np.asarray(np.divide(unscaled, frequencies, still, where=frequencies > 0), np.float32)


def _windows(kind: str, a: Architecture, slides: list[bool]) -> Metadata:
    if not kind.startswith(("gemma", "gpt-oss")):
        return {}
    keys: Metadata = {
        "attention.sliding_window": max(each.window for each in a.layers) or a.context
    }
    every = [*slides, False].index(False) + 1
    keys["attention.sliding_window_pattern"] = every if kind in ("gemma2", "gemma3") else slides
    local = a.attention[slides.index(True) if any(slides) else 0]
    if kind in ("gemma3", "gemma4") and local.rope:
        keys["rope.freq_base_swa"] = _base(local.rope)
    if kind == "gemma4":
        keys |= {f"attention.{each}_length_swa": local.head_dim for each in ("key", "value")}
        keys["rope.dimension_count_swa"] = 2 * local.pairs
    return keys


def _experts(kind: str, a: Architecture) -> Metadata:
    if not (experts := a.experts):
        return {}
    keys = {
        "count": experts.count,
        "used_count": experts.used,
        "feed_forward_length": experts.intermediate,
    }
    keys |= {"shared_feed_forward_length": experts.shared} if kind == "qwen35moe" else {}
    keys |= {"gating_func": 1 + (experts.gating == "sigmoid")} if kind == "lfm2moe" else {}
    return {f"expert_{key}": value for key, value in keys.items()}


def _own(kind: str, a: Architecture, usual: Attention) -> Metadata:
    keys = Metadata({"final_logit_softcapping": float(a.logit_softcap)} if "gemma" in kind else {})
    if kind == "gemma2":
        keys["attn_logit_softcapping"] = float(a.attention_softcap)
    elif kind == "gemma4":
        keys["attention.shared_kv_layers"] = len(a.layers) - len(a.cached)
        keys["embedding_length_per_layer_input"] = a.layer_embedding
    elif kind == "granite":  # the other two multipliers are in these, the epsilon and the last norm
        keys |= {"attention.scale": float(usual.scale), "embedding_scale": float(a.embedding_scale)}
        keys |= {"residual_scale": 1.0, "logit_scale": 1.0}
    elif kind == "mistral3" and a.query_growth:
        keys["attention.temperature_scale"] = float(a.query_growth)
        keys["rope.scaling.original_context_length"] = a.query_period
    elif kind.startswith("lfm2"):
        taps = (each.taps for each in a.mixers if isinstance(each, Convolution))
        keys["shortconv.l_cache"] = next(taps, 3)
        if kind == "lfm2moe":
            keys["leading_dense_block_count"] = sum(not layer.experts for layer in a.layers)
    elif kind.startswith("qwen35"):
        block = next(
            (each for each in a.mixers if isinstance(each, DeltaNet)), DeltaNet(1, 1, 32, 32, 4)
        )
        sizes = {
            "conv_kernel": block.taps,
            "state_size": block.key_dim,
            "group_count": block.key_heads,
        }
        sizes |= {
            "time_step_rank": block.value_heads,
            "inner_size": block.value_heads * block.value_dim,
        }
        keys |= {f"ssm.{name}": size for name, size in sizes.items()}
        keys["attention.recurrent_layers"] = [bool(layer.delta_net) for layer in a.layers]
        # An image's three positions take turns among the pairs. For text they are the same.
        keys["rope.dimension_sections"] = [*((usual.pairs + 2 - i) // 3 for i in range(3)), 0]
    return keys


def _check_read_back(checkpoint: Checkpoint, settings: GgufSettings) -> None:
    wanted, path, kind = checkpoint.architecture, Path(checkpoint.name), settings.kind
    tensors = {
        gguf_name(kind, name, wanted): GgufTensor("F16", checkpoint.shape(name), path, 0, 0)
        for name in checkpoint.tensor_names
    }
    metadata = settings.metadata | {"general.architecture": kind}
    found = read_architecture(GgufHeader(path, metadata, tensors), settings.divisors)
    if [layer.window for layer in found.layers] != [layer.window for layer in wanted.layers]:
        raise GgufUnsupported(checkpoint, "a sliding window that llama.cpp would not apply")
    if not all(map(_rotates_alike, found.attention.values(), wanted.attention.values())):
        raise GgufUnsupported(checkpoint, "rotary positions that llama.cpp would rotate otherwise")
    blocks = zip([*wanted.mixers, *wanted.ffns], [*found.mixers, *found.ffns], strict=True)
    for ours, theirs in [(wanted, found), *blocks]:
        if type(ours) is not type(theirs):
            raise GgufUnsupported(checkpoint, f"layers of kinds that llama.cpp's {kind} cannot mix")
        for name in (field.name for field in dataclasses.fields(ours)):
            one, other = getattr(ours, name), getattr(theirs, name)
            is_covered = name == "rope" or (ours is wanted and name in _BY_LAYER)
            if not (
                is_covered or (np.isclose(one, other) if isinstance(one, float) else one == other)
            ):
                what = name if ours is wanted else f"{type(ours).__name__.lower()}_{name}"
                raise GgufUnsupported(
                    checkpoint, f"the {what} {one}, where llama.cpp's {kind} has {other}"
                )


def _rotates_alike(first: Attention, second: Attention) -> bool:
    if not (first.rope and second.rope and first.pairs == second.pairs):
        return first.rope == second.rope
    return np.allclose(first.rope.frequencies, second.rope.frequencies, rtol=1e-4, atol=0)
