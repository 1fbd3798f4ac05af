"""Describes a checkpoint's architecture in GGUF metadata, or says why llama.cpp would misrun it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import Architecture, Rotary
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.gguf.header import GgufHeader, GgufTensor
from edgespec.gguf.layout import read_architecture

# A checkpoint's model_type -> llama.cpp's architecture, where the two differ.
_KINDS = {"mistral": "llama", "phi3": "llama", "gemma3_text": "gemma3"}


class GgufUnsupported(EdgespecError):
    """The checkpoint is sound, but has something that is not written to GGUF."""

    def __init__(self, checkpoint: Checkpoint, feature: str) -> None:
        super().__init__(f"{checkpoint.name} cannot be written as GGUF: it has {feature}")


@dataclasses.dataclass(frozen=True)
class GgufSettings:
    kind: str
    metadata: dict[str, Any]
    divisors: NDArray[np.float32] | None  # of the rotary frequencies


def gguf_settings(checkpoint: Checkpoint) -> GgufSettings:
    a, family = checkpoint.architecture, checkpoint.config["model_type"]
    kind = _KINDS.get(family, family)
    if kind != "llama" and "layers.0.o_bias" in checkpoint.tensor_names:
        raise GgufUnsupported(checkpoint, "attention biases")
    if kind == "qwen2" and a.heads * a.head_dim != a.hidden:
        raise GgufUnsupported(checkpoint, "heads whose total width is not the hidden size")
    if not a.rotaries:
        raise GgufUnsupported(checkpoint, "no rotary positions")
    usual = a.rotaries[-1]  # Gemma 3's first layer has a window, and so the other one
    keys: dict[str, Any] = {
        "vocab_size": a.vocabulary,
        "context_length": a.context,
        "block_count": len(a.layers),
        "embedding_length": a.hidden,
        "feed_forward_length": a.ffn,
        "attention.head_count": a.heads,
        "attention.head_count_kv": a.kv_heads,
        "attention.key_length": a.head_dim,
        "attention.value_length": a.head_dim,
        "attention.layer_norm_rms_epsilon": float(a.norm_epsilon),
        "rope.dimension_count": 2 * len(usual.frequencies),
        "rope.freq_base": _base(usual),
    }
    divisors = _divisors(usual)
    if np.allclose(divisors, divisors[0], rtol=1e-4):
        if divisors[0] != 1:
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(divisors[0])}
        divisors = divisors[:0]
    elif kind != "llama":
        scaling = checkpoint.config.get("rope_scaling") or checkpoint.config.get("rope_parameters")
        raise GgufUnsupported(checkpoint, f"the rotary scaling {scaling}")
    if usual.scale != 1:
        keys["rope.scaling.attn_factor"] = float(usual.scale)
    if kind.startswith("gemma"):
        window = max(layer.window for layer in a.layers)
        slides = [bool(layer.window) or layer.rotary != len(a.rotaries) - 1 for layer in a.layers]
        keys["attention.sliding_window"] = window or a.context
        keys["attention.sliding_window_pattern"] = [*slides, False].index(False) + 1
        keys["final_logit_softcapping"] = float(a.logit_softcap)
    if kind == "gemma2":
        keys["attn_logit_softcapping"] = float(a.attention_softcap)
    if kind == "gemma3":
        keys["rope.freq_base_swa"] = _base(a.rotaries[0])
    metadata = {f"{kind}.{key}": value for key, value in keys.items()}
    settings = GgufSettings(kind, metadata, divisors if len(divisors) else None)
    _check_read_back(checkpoint, settings)
    return settings


def _base(rotary: Rotary) -> float:
    """From the first two pairs, which a scaling leaves alone or changes alike."""
    first, second = (*rotary.frequencies, 1e-4)[:2]
    base = max((first / second) ** len(rotary.frequencies), 2.0)
    return float(f"{base:.5g}")


def _divisors(rotary: Rotary) -> NDArray[np.float32]:
    pairs = len(rotary.frequencies)
    unscaled: NDArray[np.float64] = _base(rotary) ** (-np.arange(pairs) / pairs)
    return np.asarray(unscaled / rotary.frequencies, np.float32)


def _check_read_back(checkpoint: Checkpoint, settings: GgufSettings) -> None:
    wanted = checkpoint.architecture
    shape, path = (wanted.vocabulary, wanted.hidden), Path(checkpoint.name)
    tensors = {"token_embd.weight": GgufTensor("F16", shape, path, 0, 0)}
    metadata = settings.metadata | {"general.architecture": settings.kind}
    found = read_architecture(GgufHeader(path, metadata, tensors), settings.divisors)
    if [layer.window for layer in found.layers] != [layer.window for layer in wanted.layers]:
        raise GgufUnsupported(checkpoint, "a sliding window that llama.cpp would not apply")
    if found.layers != wanted.layers or not all(map(_alike, found.rotaries, wanted.rotaries)):
        raise GgufUnsupported(checkpoint, "rotary positions that llama.cpp would rotate otherwise")
    for field in dataclasses.fields(Architecture):
        ours, theirs = getattr(wanted, field.name), getattr(found, field.name)
        same = np.isclose(ours, theirs) if isinstance(ours, float) else ours == theirs
        if field.name != "rotaries" and not same:
            raise GgufUnsupported(
                checkpoint,
                f"the {field.name} {ours}, where llama.cpp's {settings.kind} has {theirs}",
            )


def _alike(first: Rotary, second: Rotary) -> bool:
    return np.allclose(first.frequencies, second.frequencies, rtol=1e-4, atol=0)
