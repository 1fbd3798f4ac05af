"""GGUF files of every weight type, whole or in parts, written with the gguf package."""

import gguf
import numpy as np
from tiny_models import write_tiny_checkpoint

from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.gguf.convert.model import write_gguf
from edgespec.gguf.header import read_header

# Each tiny family, less the settings that GGUF cannot hold.
GGUF_FAMILIES = [
    ("llama2", {}),
    ("llama3", {}),
    ("smollm2", {}),
    ("qwen2", {"use_sliding_window": False}),
    ("qwen3", {"rope_scaling": None}),
    ("gemma2", {"query_pre_attn_scalar": 32}),
    ("gemma3", {"query_pre_attn_scalar": 32}),
    ("smollm3", {"no_rope_layer_interval": 4, "num_hidden_layers": 4}),
]
# The package cannot round to these. They get random bytes, with float16s of these sizes and places.
RANDOM = {
    "Q4_K": {0: 5e-4, 2: 4e-3},
    "Q5_K": {0: 2e-4, 2: 3e-3},
    "Q6_K": {208: 6e-5},
    "IQ4_NL": {0: 1e-3},
    "IQ4_XS": {0: 6e-5},
    "Q2_K": {80: 6e-3, 82: 9e-3},
    "Q3_K": {108: 2e-3},
}


def wide_file(folder, **overrides):
    """At float16, with rows that K-quants can hold."""
    shape = {"hidden_size": 256, "intermediate_size": 512} | overrides
    write_gguf(open_checkpoint(str(write_tiny_checkpoint(folder, **shape))), folder / "wide.gguf")
    return folder / "wide.gguf"


def stored_as(weights, kind, random):
    if kind not in RANDOM:
        return gguf.quantize(weights, gguf.GGMLQuantizationType[kind])
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = random.integers(0, 256, (len(weights), weights.shape[1] // block, size), np.uint8)
    spread = random.uniform(0.5, 1.5, (*data.shape[:2], 1))
    for place, scale in RANDOM[kind].items():
        data[..., place : place + 2] = (scale * spread).astype(np.float16).view(np.uint8)
    return data.reshape(len(weights), -1)


def rewrite(source, path, kinds=("F16",), metadata=None, part_tensors=0, change=None, without=()):
    """The matrices take their types from `kinds` in turn. Returns the first part's path."""
    header, random, turn = read_header(source), np.random.default_rng(0), 0
    keys = {**header.metadata, **(metadata or {})}
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), split_max_tensors=part_tensors)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind.UINT32 if kind == kind.INT32 else kind)
    for name, t in header.tensors.items():
        if name.startswith(without):
            continue
        stored = np.fromfile(source, np.uint8, t.nbytes, offset=t.offset)
        data, kind = stored.view({"F16": "<f2", "F32": "<f4"}[t.kind]).reshape(t.shape), t.kind
        if len(t.shape) == 2:
            kind, turn = kinds[turn % len(kinds)], turn + 1
            data = stored_as(data.astype(np.float32), kind, random)
        if change:
            change(name, data)
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
