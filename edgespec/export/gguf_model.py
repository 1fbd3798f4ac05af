"""Writes a checkpoint as a 16-bit GGUF file, a tensor at a time."""

from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import Architecture
from edgespec.errors import EdgespecError
from edgespec.export.checkpoint import Checkpoint
from edgespec.export.gguf_tokenizer import add_tokenizer

# A checkpoint's model_type -> llama.cpp's architecture.
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_MODEL_TENSORS = {"embedding": "token_embd", "norm": "output_norm", "head": "output"}
_LAYER_TENSORS = {
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "o": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "ffn_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}
_ROTATED = (".q", ".k", ".q_bias", ".k_bias")


class GgufUnsupported(EdgespecError):
    """The checkpoint is sound, but has something that is not written to GGUF."""

    def __init__(self, checkpoint: Checkpoint, feature: str) -> None:
        super().__init__(f"{checkpoint.name} cannot be written as GGUF: it has {feature}")


def write_gguf(checkpoint: Checkpoint, path: Path, needs_tokenizer: bool = True) -> None:
    """Matrices are float16 and the rest float32, as `llama-quantize` expects them.

    Without `needs_tokenizer`, a tokenizer that llama.cpp would not reproduce is left out, and the
    file takes token ids only.
    """
    kind = _architecture_name(checkpoint)
    base, divisors = _rotary_settings(checkpoint, kind)
    writer = gguf.GGUFWriter(None, kind)
    writer.add_name(Path(checkpoint.name).name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_rope_freq_base(base)
    _add_sizes(writer, checkpoint.architecture)
    if not add_tokenizer(writer, checkpoint):
        if needs_tokenizer:
            raise GgufUnsupported(checkpoint, "a tokenizer.json of an unrecognised kind")
        writer.add_tokenizer_model("none")

    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    for name in checkpoint.tensor_names:
        shape = checkpoint.shape(name)
        dtype = _stored_type(len(shape))
        writer.add_tensor_info(_gguf_name(name), shape, dtype, int(np.prod(shape)) * dtype.itemsize)
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if divisors is not None:
            writer.write_tensor_data(divisors)
        for name in checkpoint.tensor_names:
            values = checkpoint.read(name)
            if kind == "llama" and name.endswith(_ROTATED):
                values = _interleave_halves(values, checkpoint.architecture.head_dim)
            writer.write_tensor_data(values.astype(_stored_type(values.ndim)))
    finally:
        writer.close()


def _architecture_name(checkpoint: Checkpoint) -> str:
    family = checkpoint.config["model_type"]
    if family not in _ARCHITECTURES:
        raise GgufUnsupported(
            checkpoint, f"model_type {family!r}, which is none of {', '.join(_ARCHITECTURES)}"
        )
    if checkpoint.architecture.activation != "silu":
        raise GgufUnsupported(checkpoint, f"the activation {checkpoint.architecture.activation}")
    if any(layer.window for layer in checkpoint.architecture.layers):
        raise GgufUnsupported(checkpoint, "a sliding window")
    if family == "qwen3" and "layers.0.o_bias" in checkpoint.tensor_names:
        raise GgufUnsupported(checkpoint, "attention biases")
    return _ARCHITECTURES[family]


def _rotary_settings(checkpoint: Checkpoint, kind: str) -> tuple[float, NDArray[np.float32] | None]:
    """The base, and what each of its frequencies is divided by if the checkpoint scales them."""
    (rotary,) = checkpoint.architecture.rotaries
    config = checkpoint.config
    nested = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    base = float(nested.get("rope_theta") or config["rope_theta"])
    pairs = len(rotary.frequencies)
    divisors = base ** (-np.arange(pairs) / pairs) / np.array(rotary.frequencies)
    is_scaled = not np.allclose(divisors, 1, rtol=1e-5)
    if rotary.scale != 1 or (is_scaled and kind != "llama"):
        raise GgufUnsupported(checkpoint, f"the rotary scaling {nested}")
    return base, divisors.astype(np.float32) if is_scaled else None


def _add_sizes(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    writer.add_vocab_size(architecture.vocabulary)
    writer.add_context_length(architecture.context)
    writer.add_block_count(len(architecture.layers))
    writer.add_embedding_length(architecture.hidden)
    writer.add_feed_forward_length(architecture.ffn)
    writer.add_head_count(architecture.heads)
    writer.add_head_count_kv(architecture.kv_heads)
    writer.add_key_length(architecture.head_dim)
    writer.add_value_length(architecture.head_dim)
    writer.add_rope_dimension_count(architecture.head_dim)
    writer.add_layer_norm_rms_eps(architecture.norm_epsilon)


def _gguf_name(name: str) -> str:
    if name in _MODEL_TENSORS:
        return f"{_MODEL_TENSORS[name]}.weight"
    _, layer, part = name.split(".")
    suffix = "bias" if part.endswith("_bias") else "weight"
    return f"blk.{layer}.{_LAYER_TENSORS[part.removesuffix('_bias')]}.{suffix}"


def _stored_type(dimensions: int) -> np.dtype[np.floating]:
    return np.dtype(np.float16) if dimensions == 2 else np.dtype(np.float32)


def _interleave_halves(values: NDArray[np.float32], head_dim: int) -> NDArray[np.float32]:
    """llama.cpp's Llama turns neighbouring outputs of a head, where a checkpoint's turns halves."""
    order = np.arange(len(values)).reshape(-1, 2, head_dim // 2).transpose(0, 2, 1)
    return values[order.ravel()]
