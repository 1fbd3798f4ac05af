"""What llama.cpp calls each of our tensors, and how it lays them out."""

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Architecture, Attention, Convolution, DeltaNet, Experts
from edgespec.bundle.layout import MTP, Shape, part_of

_MODEL_TENSORS = {
    "embedding": "token_embd",
    "layer_embedding": "per_layer_token_embd",
    "layer_projection": "per_layer_model_proj",
    "layer_projection_norm": "per_layer_proj_norm",
    "norm": "output_norm",
    "head": "output",
    "fuse": "nextn.pre_projection",
    "unfuse": "nextn.post_projection",
}
# With no ending here, it is .bias for a bias and .weight for the rest.
_LAYER_TENSORS = {
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "o": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "sinks": "attn_sinks",
    "attention_out_norm": "post_attention_norm",
    "conv_in": "shortconv.in_proj",
    "delta_qkv": "attn_qkv",
    "delta_z": "attn_gate",
    "delta_b": "ssm_beta",
    "delta_a": "ssm_alpha",
    "delta_norm": "ssm_norm",
    "ffn_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "ffn_out_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "choice": "exp_probs_b",
    "expert_gate": "ffn_gate_exps",
    "expert_up": "ffn_up_exps",
    "expert_down": "ffn_down_exps",
    "expert_norm": "pre_ffw_norm_2",
    "expert_out_norm": "post_ffw_norm_2",
    "shared_gate": "ffn_gate_inp_shexp",
    "shared_out_norm": "post_ffw_norm_1",
    "embedding_gate": "inp_gate",
    "embedding_out": "proj",
    "embedding_norm": "post_norm",
    "output_scale": "layer_output_scale",
    # Of the layer that drafts.
    "fuse": "nextn.eh_proj",
    "token_norm": "nextn.enorm",
    "state_norm": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
_WHOLE_NAMES = {
    "delta_rate": "ssm_a",
    "delta_a_bias": "ssm_dt.bias",
    "router_norm": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
}
_BY_MIXER: dict[type, dict[str, str]] = {
    Attention: {},
    Convolution: {"conv": "shortconv.conv", "o": "shortconv.out_proj"},
    DeltaNet: {"conv": "ssm_conv1d", "o": "ssm_out"},
}
_SWAPPED_NORMS = {"ffn_norm": "post_attention_norm", "attention_out_norm": "ffn_norm"}
_BY_KIND = {
    "gpt-oss": _SWAPPED_NORMS,
    "qwen35": _SWAPPED_NORMS,
    "qwen35moe": _SWAPPED_NORMS | {part: f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
# Where a tensor may lie among the rows of another, if the file lacks its own.
_FUSED = {
    **dict.fromkeys("qkv", "attn_qkv"),
    **dict.fromkeys(("delta_qkv", "delta_z"), "attn_qkv_gate"),
    **dict.fromkeys(("delta_b", "delta_a"), "ssm_beta_alpha"),
    **dict.fromkeys(("expert_gate", "expert_up"), "ffn_gate_up_exps"),
    "gate": "ffn_up",
}
# The others rotate halves, as a bundle does.
_ROTATES_NEIGHBOURS = ("llama", "smollm3", "granite", "mistral3")


def gguf_name(kind: str, name: str, a: Architecture) -> str:
    if name == "norm" and kind.startswith("lfm2"):
        return "token_embd_norm.weight"
    if name in _MODEL_TENSORS:
        return f"{_MODEL_TENSORS[name]}.weight"
    (block, own, index), part = _layer(name, a), part_of(name)
    names = _LAYER_TENSORS | _BY_MIXER[type(own.mixers[index])] | _BY_KIND.get(kind, {})
    ending = "bias" if part.endswith("_bias") else "weight"
    return (
        f"blk.{block}.{_WHOLE_NAMES.get(part) or names[part.removesuffix('_bias')] + '.' + ending}"
    )


def fused_name(name: str, a: Architecture) -> str | None:
    if not (fused := _FUSED.get(part_of(name).removesuffix("_bias"))):
        return None
    return f"blk.{_layer(name, a)[0]}.{fused}.{'bias' if name.endswith('_bias') else 'weight'}"


def stored_shape(name: str, shape: Shape, a: Architecture) -> Shape:
    """Experts and a convolution's channels have a dimension of their own there."""
    part = part_of(name)
    if "." in name:
        _, own, index = _layer(name, a)
        mixer, ffn = own.mixers[index], own.ffns[index]
        if part == "conv" and not isinstance(mixer, Attention):
            return shape[0] // mixer.taps, mixer.taps
        if isinstance(ffn, Experts) and part.startswith(
            ("expert_gate", "expert_up", "expert_down")
        ):
            return ffn.count, shape[0] // ffn.count, *shape[1:]
    return shape


def stored_factor(name: str, a: Architecture, logit_scale: float = 1.0) -> float:
    """A stored vector, times this, is ours."""
    if name == "norm":
        return 1 / logit_scale
    return a.hidden**-0.5 if part_of(name) == "router_norm" else 1.0


def row_order(kind: str, name: str, rows: int, a: Architecture) -> NDArray[np.intp] | None:
    """For each row in the file, which of the bundle's it is. None if the order is the same."""
    is_rotated = name.endswith((".q", ".k", ".q_bias", ".k_bias")) and a.rotaries
    if kind not in _ROTATES_NEIGHBOURS or not is_rotated:
        return None
    pairs, head = len(a.rotaries[0].frequencies), np.arange(a.head_dim)
    head[: 2 * pairs] = head[: 2 * pairs].reshape(2, pairs).T.ravel()
    return (np.arange(0, rows, a.head_dim)[:, None] + head).ravel()


def _layer(name: str, a: Architecture) -> tuple[int, Architecture, int]:
    """Its number in the file, and where it is described."""
    if name.startswith(MTP):
        return len(a.layers), a.of_mtp(), 0
    return (index := int(name.split(".")[1])), a, index
