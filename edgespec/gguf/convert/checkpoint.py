"""A GGUF file, seen as a checkpoint."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.layout import Shape, is_optional, tensor_shapes
from edgespec.bundle.manifest import Architecture
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import Checkpoint, Part
from edgespec.gguf.convert import layout
from edgespec.gguf.convert.vocabulary import end_tokens, rebuild_tokenizer, token_id, token_list
from edgespec.gguf.header import GgufHeader, GgufTensor, read_header
from edgespec.quant.grid import Quantized
from edgespec.text.description import InMemory

_EXACT = ("Q4_0", "Q8_0")
_FLOATS = ("F32", "F16", "BF16")
_FUSED = {"q": "attn_qkv", "k": "attn_qkv", "v": "attn_qkv", "gate": "ffn_up"}
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


@dataclass(frozen=True)
class _Rows:
    header: GgufHeader
    name: str
    first_row: int = 0
    places: NDArray[np.intp] | None = None  # of the bundle's rows, where the file has another order

    @property
    def tensor(self) -> GgufTensor:
        return self.header.tensors[self.name]

    @property
    def quantized_as(self) -> tuple[str, float] | None:
        tensor = self.tensor
        bits = 8 * tensor.nbytes / math.prod(tensor.shape)
        return None if tensor.kind in _FLOATS else (tensor.kind, bits)

    def read(self, first_row: int, rows: int) -> NDArray[np.float32]:
        if 0 in self.tensor.shape or (len(self.tensor.shape) == 1 and self.quantized_as):
            raise self.header.damage(f"{self.name} is empty, or is a quantised vector")
        try:
            kind = gguf.GGMLQuantizationType[self.tensor.kind]
            with np.errstate(all="ignore"):
                values = gguf.dequantize(self._bytes(first_row, rows), kind)
        except (KeyError, NotImplementedError):
            raise EdgespecError(
                f"{self.header.path}: {self.name} is stored as {self.tensor.kind}, "
                "which only the gguf backend reads"
            ) from None
        if not np.isfinite(values).all():
            raise self.header.damage(f"{self.name} holds NaN or infinite weights")
        return values.astype(np.float32).reshape(rows, *self.tensor.shape[1:])

    def read_exactly(self, first_row: int, rows: int) -> Quantized | None:
        if self.tensor.kind not in _EXACT:
            return None
        quantized = layout.from_blocks(self._bytes(first_row, rows), self.tensor.kind)
        if self.tensor.kind == "Q8_0":  # llama.cpp never writes -128, and no kernel can negate it
            quantized.codes.clip(1, out=quantized.codes)
        return quantized

    def _bytes(self, first_row: int, rows: int) -> NDArray[np.uint8]:
        row_bytes = self.tensor.nbytes // self.tensor.shape[0]
        start, count = (first_row, rows) if self.places is None else (0, len(self.places))
        offset = self.tensor.offset + (self.first_row + start) * row_bytes
        data = np.fromfile(self.header.path, np.uint8, count * row_bytes, offset=offset)
        if len(data) < count * row_bytes:
            raise EdgespecError(f"{self.header.path} is truncated")
        data = data.reshape(count, row_bytes)
        return data if self.places is None else data[self.places[first_row : first_row + rows]]


def open_gguf_checkpoint(path: Path) -> Checkpoint:
    header = read_header(path)
    header.check_ours()
    if header.get("split.count", int, 1) > 1:
        raise EdgespecError(f"{path} is one of several parts: join them with llama-gguf-split")
    if "token_embd.weight" not in header.tensors:
        raise header.damage("it lacks token_embd.weight")
    name = next((name for name in layout.ROPE_DIVISORS if name in header.tensors), None)
    divisors = _Rows(header, name).read(0, header.tensors[name].shape[0]) if name else None
    architecture = layout.read_architecture(header, divisors)
    parts = _find_parts(header, architecture)
    description, tokens = rebuild_tokenizer(header), token_list(header)
    if len(tokens) != architecture.vocabulary:
        raise header.damage(
            f"it has {len(tokens)} tokens, but {architecture.vocabulary} embeddings"
        )
    template = header.get("tokenizer.chat_template", str, "")
    special = {variable: token_id(header, name) for variable, name in _SPECIAL.items()}
    return Checkpoint(
        name=header.get("general.name", str, "") or path.stem,
        folder=path,
        config={"model_type": header.get("general.architecture", str)},
        architecture=architecture,
        stop_tokens=end_tokens(header),
        special_tokens={
            name: tokens[index] for name, index in special.items() if index is not None
        },
        chat_template=template or None,
        tokenizer_file=InMemory(path, json.dumps(description).encode()),
        licence_files=(),
        _parts=parts,
        _files=(path,),
    )


def _find_parts(header: GgufHeader, architecture: Architecture) -> dict[str, Part]:
    kind, parts = header.get("general.architecture", str), {}
    taken: dict[str, Shape] = {}  # of each stored tensor, so far
    for name, shape in tensor_shapes(architecture).items():
        source = layout.gguf_name(name)
        fused = _FUSED.get(name.rpartition(".")[2].removesuffix("_bias"))
        if source not in header.tensors and fused:
            block, layer, _, suffix = source.split(".")
            source = f"{block}.{layer}.{fused}.{suffix}"
        if source not in header.tensors:
            if is_optional(name):
                continue
            raise header.damage(f"it lacks {layout.gguf_name(name)}")
        first_row = taken.get(source, (0,))[0]
        taken[source] = (first_row + shape[0], *shape[1:])
        order = layout.row_order(kind, name, shape[0], architecture)
        rows = _Rows(header, source, first_row, None if order is None else np.argsort(order))
        parts[name] = Part(rows, 0, shape, 0.0)
    for source, tensor in header.tensors.items():
        if source not in taken and not source.startswith("rope_"):
            raise EdgespecError(
                f"{header.path} has the tensor {source!a:.80}, which edgespec lacks"
            )
        if taken.get(source, tensor.shape) != tensor.shape:
            raise header.damage(
                f"{source} has shape {list(tensor.shape)}, not {list(taken[source])}"
            )
    return parts
