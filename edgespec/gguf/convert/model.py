"""Writes GGUF files a tensor at a time: a checkpoint's, or a finished bundle's very weights."""

import math
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Architecture
from edgespec.bundle.layout import TRIMMED_HEAD
from edgespec.bundle.manifest import Bundle, Precision, StoredModel
from edgespec.bundle.reading import read_tensor
from edgespec.bundle.traffic import trimmed_rows, usual_precision
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.weight_file import slabs_of
from edgespec.gguf import keys
from edgespec.gguf.convert.blocks import to_blocks
from edgespec.gguf.convert.settings import GgufUnsupported, gguf_settings
from edgespec.gguf.convert.tokenizer import describe_tokenizer
from edgespec.gguf.layout import ROPE_DIVISORS
from edgespec.gguf.names import gguf_name, row_order, stored_factor, stored_shape
from edgespec.integrity import BLANK_SEAL, seal_file
from edgespec.progress import Progress
from edgespec.quant.grid import Quantized

__all__ = ["GgufUnsupported", "check_writable", "write_gguf", "write_stored", "write_trimmed"]

_TYPES = {"int4": "Q4_0", "int8": "Q8_0"}  # the others have its names
_NO_TOKENIZER = {"tokenizer.ggml.model": "none"}
_OURS = {keys.FORMAT: keys.VERSION, keys.SEAL: BLANK_SEAL}

# By the bundle's name: its precision, its shape, and what reads its rows as they are stored.
Reader = Callable[[slice], NDArray[Any]]
Tensors = Mapping[str, tuple[Precision, tuple[int, ...], Reader]]
_STAGE = "Writing GGUF"


@dataclass(frozen=True)
class _Slabs:
    """Stands in for an array, which the gguf package only measures and has write itself."""

    kind: str
    name: str
    architecture: Architecture
    precision: Precision
    shape: tuple[int, ...]
    read: Reader

    @property
    def type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[_type_name(self.precision)]

    @property
    def nbytes(self) -> int:
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block * block_bytes

    def tofile(self, file: BinaryIO) -> None:
        order = row_order(self.kind, self.name, self.shape[0], self.architecture)
        factor = stored_factor(self.name, self.architecture)
        for rows in slabs_of(self.shape) if order is None else [slice(0, self.shape[0])]:
            values = self.read(rows) if order is None else self.read(rows)[order]
            file.write(np.ascontiguousarray(values if factor == 1 else values / factor).data)


def check_writable(checkpoint: Checkpoint) -> None:
    gguf_settings(checkpoint)
    _tokenizer(checkpoint)


def write_gguf(checkpoint: Checkpoint, path: Path, needs_tokenizer: bool = True) -> None:
    """Matrices are float16 and the rest float32, as `llama-quantize` expects them.

    Without `needs_tokenizer`, a tokenizer that llama.cpp would not reproduce is left out, and the
    file takes token ids only.
    """

    def entry(name: str) -> tuple[Precision, tuple[int, ...], Reader]:
        if len(shape := checkpoint.shape(name)) == 1:
            return "f32", shape, lambda rows: checkpoint.read(name, rows)
        return "f16", shape, lambda rows: checkpoint.read(name, rows).astype(np.float16)

    described = _tokenizer(checkpoint) if needs_tokenizer else describe_tokenizer(checkpoint)
    tensors = {name: entry(name) for name in checkpoint.tensor_names}
    _write(path, checkpoint, "f16", tensors, described or _NO_TOKENIZER)


def write_stored(
    path: Path, checkpoint: Checkpoint, bundle: Bundle, model: StoredModel, extra: Mapping[str, Any]
) -> None:
    """The very values of a bundle's model, which was exported from this checkpoint."""
    tensors = {name: t for name, t in _stored(bundle, model).items() if name != TRIMMED_HEAD}
    metadata = {**_tokenizer(checkpoint), **_OURS, **extra}
    metadata[keys.FINGERPRINT] = checkpoint.fingerprint
    _write(path, checkpoint, usual_precision(model), tensors, metadata)


def write_trimmed(path: Path, checkpoint: Checkpoint, bundle: Bundle, model: StoredModel) -> None:
    """The layers again, with the trimmed head as a tied table, for a backend that embeds."""
    tensors, kind = dict(_stored(bundle, model)), gguf_settings(checkpoint).kind
    tensors.pop("head", None)
    tensors["embedding"] = tensors.pop(TRIMMED_HEAD)
    metadata = {
        **_NO_TOKENIZER,
        **_OURS,
        keys.REAL_ARCHITECTURE: kind,
        keys.EMBEDDING_SCALE: float(model.architecture.embedding_scale),
        f"{kind}.vocab_size": tensors["embedding"][1][0],
    }
    _write(path, checkpoint, usual_precision(model), tensors, metadata, keys.TRIMMED_ARCHITECTURE)


def _tokenizer(checkpoint: Checkpoint) -> dict[str, Any]:
    if described := describe_tokenizer(checkpoint):
        return described
    raise GgufUnsupported(
        checkpoint,
        "a tokenizer.json of a kind that llama.cpp would split otherwise, such as one that adds a "
        "space only at the start of a text (Metaspace)",
    )


def _stored(bundle: Bundle, model: StoredModel) -> Tensors:
    def reader(name: str) -> Reader:
        def read(rows: slice) -> NDArray[Any]:
            values, scales = read_tensor(bundle, model, name, rows)
            return values if scales is None else to_blocks(Quantized(values, scales))

        return read

    return {name: (t.precision, t.shape, reader(name)) for name, t in model.tensors.items()}


def _type_name(precision: Precision) -> str:
    return _TYPES.get(precision, precision.upper())


def _write(
    path: Path,
    checkpoint: Checkpoint,
    precision: Precision,
    tensors: Tensors,
    metadata: Mapping[str, Any],
    claimed_kind: str | None = None,
) -> None:
    settings, a = gguf_settings(checkpoint), checkpoint.architecture
    if settings.kind == "gpt-oss":  # which llama.cpp never ties
        tensors = {"head": tensors["embedding"], **tensors}
    writer = gguf.GGUFWriter(None, claimed_kind or settings.kind)
    usual = _type_name(precision).replace("FP4", "FP4_MOE")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{usual}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in {"general.name": "model", **settings.metadata, **metadata}.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind.UINT32 if kind == kind.INT32 else kind)
    if (divisors := settings.divisors) is not None:
        writer.add_tensor_info(ROPE_DIVISORS[0], divisors.shape, divisors.dtype, divisors.nbytes)
    slabs = [_Slabs(settings.kind, name, a, *entry) for name, entry in tensors.items()]
    for each in slabs:
        name, shape = gguf_name(settings.kind, each.name, a), stored_shape(each.name, each.shape, a)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), each.nbytes, each.type)
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if divisors is not None:
            writer.write_tensor_data(divisors)
        for each in slabs:
            writer.write_tensor_data(cast("NDArray[Any]", each))
    finally:
        writer.close()
    if keys.SEAL in metadata:
        seal_file(path)


def write_gguf_folder(
    bundle: Bundle,
    target: Checkpoint,
    draft: Checkpoint | None,
    kv: str | None,
    folder: Path,
    progress: Progress,
) -> None:
    manifest, extra = bundle.manifest, dict[str, Any]({keys.CACHE: kv} if kv else {})
    learnt = manifest.speculation

    def listed(*names: str | None) -> list[str]:
        return [f"{manifest.files[name].sha256} {name}" for name in names if name]

    progress(_STAGE, 0)
    if learnt:
        for name in filter(None, (learnt.tables, learnt.draft_tables)):
            shutil.copyfile(bundle.folder / name, folder / name)
        licensed = [name for name in manifest.files if name.startswith("licences/")]
        extra[keys.TABLES] = learnt.tables
        extra[keys.FILES] = listed(*licensed, learnt.tables, learnt.draft_tables)
        if learnt.draft_agreement is not None:
            extra[keys.AGREEMENT] = float(learnt.draft_agreement)
    if draft and manifest.draft:
        extra[keys.DRAFT], tables = keys.DRAFT_NAME, learnt and learnt.draft_tables
        own = {keys.TABLES: tables, keys.FILES: listed(tables)} if tables else {}
        write_stored(folder / keys.DRAFT_NAME, draft, bundle, manifest.draft, own)
        if trimmed_rows(manifest.draft):
            extra[keys.TRIMMED_DRAFT] = keys.TRIMMED_NAME
            write_trimmed(folder / keys.TRIMMED_NAME, draft, bundle, manifest.draft)
    write_stored(folder / keys.TARGET_NAME, target, bundle, manifest.target, extra)
    if (licences := bundle.folder / "licences").is_dir():
        shutil.copytree(licences, folder / licences.name)
    progress(_STAGE, 1)
