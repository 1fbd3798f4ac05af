"""Puts a checkpoint's weights, graphs, tokenizer and licences into a bundle's folder."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, cast

import numpy as np

from edgespec.bundle.layout import TRIMMED_HEAD, head_name
from edgespec.bundle.manifest import Precision, StoredModel, Text
from edgespec.bundle.reading import StoredRows, Tensors
from edgespec.errors import UsageError
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.onnx.graphs import write_graphs
from edgespec.export.weight_file import (
    BlockSource,
    Progress,
    Quantizer,
    WeightSource,
    encoding,
    place_tensors,
    round_to_nearest,
    write_weights,
)
from edgespec.quant.search import Floats

Role = Literal["target", "draft"]


def write_model(
    tensors: Tensors, folder: Path, progress: Progress = lambda *_: None
) -> StoredModel:
    """Write the weight file, and the graphs over it."""
    model = tensors.description
    write_weights(folder / model.weights, model.tensors, tensors.read, progress)
    return write_graphs(folder, Path(model.weights).stem, model)


def round_model(
    checkpoint: WeightSource,
    role: Role,
    precision: Precision,
    quantize: Quantizer = round_to_nearest,
    precisions: Mapping[str, Precision] | None = None,
    trimmed_ids: Sequence[int] | None = None,
) -> Tensors:
    """Tensors that are rounded as they are read, to be written or run.

    `precisions` overrides `precision` for single matrices. `trimmed_ids` adds a `trimmed_head`
    that holds the head's rows for those tokens, in that order.
    """
    architecture = checkpoint.architecture
    ids = [] if trimmed_ids is None else [int(token) for token in trimmed_ids]
    if trimmed_ids is not None and not (
        ids and 0 <= min(ids) <= max(ids) < architecture.vocabulary
    ):
        raise UsageError(f"a trimmed head needs token ids from 0 to {architecture.vocabulary - 1}")
    tensors = place_tensors(checkpoint, precision, precisions or {}, len(ids) or None)
    bits = 16 if precision == "f16" else 8
    model = StoredModel(
        source=checkpoint.name,
        architecture=architecture,
        weights=f"{role}.data",
        tensors=tensors,
        graphs={},
        kv_bits=((bits, bits),) * len(architecture.layers),
    )

    def read(name: str, rows: slice) -> Floats:
        if name != TRIMMED_HEAD:
            return checkpoint.read(name, rows)
        head = head_name(checkpoint.tensor_names)
        return np.concatenate([checkpoint.read(head, slice(i, i + 1)) for i in ids[rows]])

    encoded = encoding(tensors, read, quantize)

    def stored(name: str, rows: slice) -> StoredRows:
        is_kept = tensors[name].precision == "mxfp4"
        return (
            (cast(BlockSource, checkpoint).read_blocks(name, rows), None)
            if is_kept
            else encoded(name, rows)
        )

    return Tensors(model, stored)


def copy_text(checkpoint: Checkpoint, folder: Path, prefix: str = "") -> Text:
    tokenizer, template = f"{prefix}tokenizer.json", None
    (folder / tokenizer).write_bytes(checkpoint.tokenizer_file.read())
    if checkpoint.chat_template is not None:
        template = f"{prefix}chat_template.jinja"
        (folder / template).write_bytes(checkpoint.chat_template.encode(errors="replace"))
    codec = checkpoint.codec
    return Text(tokenizer, template, checkpoint.special_tokens, codec.stop_tokens, codec.sampling)


def copy_licences(checkpoint: Checkpoint, folder: Path, role: Role) -> None:
    destination = folder / "licences" / role
    for path in checkpoint.licence_files:
        destination.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, destination / path.name)
