"""A GGUF file, seen as a checkpoint."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.layout import tensor_shapes
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.hf.parts import Part
from edgespec.gguf import vocabulary
from edgespec.gguf.convert.blocks import from_blocks
from edgespec.gguf.header import read_header
from edgespec.gguf.heads import refuse_head
from edgespec.gguf.tensors import FLOATS, Rows, architecture_of, find_rows
from edgespec.quant.grid import Quantized

_EXACT = ("Q4_0", "Q8_0")


@dataclass(frozen=True)
class _Dequantized:
    rows: Rows

    @property
    def quantized_as(self) -> tuple[str, float] | None:
        kind = self.rows.tensor.kind
        return None if kind in FLOATS else (kind, 8 * self.rows.row_bytes / self.rows.shape[-1])

    def read(self, first_row: int, rows: int) -> NDArray[np.float32]:
        stored, tensor, span = self.rows, self.rows.tensor, slice(first_row, first_row + rows)
        if tensor.kind in FLOATS:
            return stored.read_floats(span)
        try:
            kind = gguf.GGMLQuantizationType[tensor.kind]
            with np.errstate(all="ignore"):
                values = gguf.dequantize(stored.read_bytes(span), kind)
        except (KeyError, NotImplementedError):
            raise EdgespecError(
                f"{tensor.path}: {stored.name} is stored as {tensor.kind}, which edgespec lacks"
            ) from None
        return stored.checked(values.astype(np.float32).reshape(rows, *stored.shape[1:]))

    def read_exactly(self, first_row: int, rows: int) -> Quantized | None:
        if (kind := self.rows.tensor.kind) not in _EXACT:
            return None
        quantized = from_blocks(self.rows.read_bytes(slice(first_row, first_row + rows)), kind)
        if kind == "Q8_0":  # llama.cpp never writes -128, and a bundle's grid lacks it
            quantized.codes.clip(1, out=quantized.codes)
        return quantized

    def read_blocks(self, first_row: int, rows: int) -> NDArray[np.uint8]:
        return self.rows.read_bytes(slice(first_row, first_row + rows))


def open_gguf_checkpoint(path: Path) -> Checkpoint:
    header = read_header(path)
    header.check_ours()
    refuse_head(header)
    architecture = architecture_of(header)
    found = find_rows(header, architecture, tensor_shapes(architecture))
    return Checkpoint(
        name=header.get("general.name", str, "") or path.stem,
        folder=path,
        config={"model_type": header.get("general.architecture", str)},
        architecture=architecture,
        tokenizer_file=vocabulary.tokenizer_file(header),
        stop_tokens=vocabulary.end_tokens(header),
        special_tokens=vocabulary.special_tokens(header),
        chat_template=vocabulary.chat_template(header),
        sampling=vocabulary.sampling(header),
        licence_files=(),
        _parts={name: Part(_Dequantized(r), 0, r.shape) for name, r in found.items()},
        _files=tuple(header.parts),
    )
