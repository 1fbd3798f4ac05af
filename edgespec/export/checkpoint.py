"""A Hugging Face checkpoint, seen through the tensor names and architecture of a bundle."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.layout import Shape, tensor_shapes
from edgespec.bundle.manifest import Architecture, Precision
from edgespec.errors import EdgespecError
from edgespec.export import hub, tokens
from edgespec.export.architecture import decoder_settings, read_architecture
from edgespec.export.families import ATTENTION_BIASES, Family
from edgespec.export.settings import Settings, read_json
from edgespec.export.shards import ShardTensor, find_tensors
from edgespec.export.weight_file import round_to_nearest
from edgespec.quant.grid import Quantized

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DECODER_PREFIX = re.compile(r"^(language_model\.|model\.)*")
_UNUSED = re.compile(r"vision_tower\.|multi_modal_projector\.|.*rotary_emb\.inv_freq$")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_COMPARED_ROWS = 1024


class StoredRows(Protocol):
    @property
    def quantized_as(self) -> tuple[str, float] | None:
        """Its type's name and bits a weight, unless it is float."""

    def read(self, first_row: int, rows: int) -> NDArray[np.float32]: ...

    def read_exactly(self, first_row: int, rows: int) -> Quantized | None:
        """None unless it is on one of our own grids."""


@dataclass(frozen=True)
class Part:
    """Consecutive rows of a stored tensor, which are one of ours."""

    stored: StoredRows
    first_row: int
    shape: Shape
    offset: float  # added to every value


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the hub id, or the folder's name
    folder: Path  # or the GGUF file
    config: dict[str, Any]  # the decoder's part of config.json, with its family's defaults
    architecture: Architecture
    stop_tokens: tuple[int, ...]
    special_tokens: dict[str, str]  # template variables such as bos_token
    chat_template: str | None
    tokenizer_file: Path
    licence_files: tuple[Path, ...]  # with the model card, often alone in stating the licence
    _parts: dict[str, Part] = field(repr=False)

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """In the order of use. `head` is absent when it is tied to the embedding."""
        return tuple(self._parts)

    def shape(self, name: str) -> Shape:
        return self._parts[name].shape

    def read(self, name: str, rows: slice | None = None) -> NDArray[np.float32]:
        part = self._parts[name]
        start, stop, step = (rows or slice(None)).indices(part.shape[0])
        if step != 1:
            raise ValueError("rows must be consecutive")
        values = part.stored.read(part.first_row + start, max(stop - start, 0))
        return values + np.float32(part.offset) if part.offset else values

    def quantized_as(self, name: str) -> tuple[str, float] | None:
        return self._parts[name].stored.quantized_as

    def read_exactly(self, name: str, rows: slice) -> Quantized | None:
        if (part := self._parts.get(name)) is None:
            return None
        start, stop, _ = rows.indices(part.shape[0])
        return part.stored.read_exactly(part.first_row + start, stop - start)

    def round(
        self, name: str, rows: slice, weights: NDArray[np.float32], precision: Precision
    ) -> Quantized:
        """To the nearest level, unless it is stored at this very precision."""
        exact = self.read_exactly(name, rows)
        if exact and exact.precision == precision:
            return exact
        return round_to_nearest(name, rows, weights, precision)


def open_checkpoint(source: str) -> Checkpoint:
    """Check a checkpoint folder or hub model, downloading it if need be. Weights stay on disk."""
    name, folder = _locate(source)
    whole_config = Settings(read_json(folder / "config.json"), str(folder / "config.json"))
    family, config = decoder_settings(whole_config)
    architecture = read_architecture(family, config)
    parts = _find_parts(folder, family, config, architecture)
    ids = tokens.read_token_ids(folder / "tokenizer.json", architecture.vocabulary)
    return Checkpoint(
        name=name,
        folder=folder,
        config=dict(config.values),
        architecture=architecture,
        stop_tokens=tokens.read_stop_tokens(
            folder, (whole_config, config), ids, architecture.vocabulary
        ),
        special_tokens=tokens.read_special_tokens(folder),
        chat_template=tokens.read_chat_template(folder),
        tokenizer_file=folder / "tokenizer.json",
        licence_files=tuple(
            path
            for path in sorted(folder.iterdir())
            if path.is_file() and (hub.is_licence(path.name) or path.name == hub.MODEL_CARD)
        ),
        _parts=parts,
    )


def _locate(source: str) -> tuple[str, Path]:
    try:
        path = Path(source).expanduser()
        if source and path.is_dir():
            return path.resolve().name, path
        if source and path.exists():
            raise EdgespecError(f"{source} is a file; give the checkpoint's folder, or a GGUF file")
    except (OSError, RuntimeError) as error:
        raise EdgespecError(f"cannot open {source:.200}: {error}") from error
    if not _HUB_ID.fullmatch(source):
        raise EdgespecError(f"{source!r} is neither a folder nor a Hugging Face id")
    return source, hub.download(source)


def _find_parts(
    folder: Path, family: Family, config: Settings, architecture: Architecture
) -> dict[str, Part]:
    stored = {_DECODER_PREFIX.sub("", name): entry for name, entry in find_tensors(folder).items()}
    shapes = tensor_shapes(architecture)
    is_tied = config.flag("tie_word_embeddings")
    if is_tied and _EMBEDDING not in stored and _HEAD in stored:
        stored[_EMBEDDING] = stored.pop(_HEAD)

    layer = {**family.tensors, **(ATTENTION_BIASES if config.flag("attention_bias") else {})}
    names_by_source = {_EMBEDDING: ["embedding"], "norm.weight": ["norm"]}
    if _HEAD in stored or not is_tied:
        names_by_source[_HEAD] = ["head"]
    for index in range(len(architecture.layers)):
        for name, source in layer.items():
            names = names_by_source.setdefault(f"layers.{index}.{source}", [])
            names.append(f"layers.{index}.{name}")

    parts = {}
    for source, names in names_by_source.items():
        if source not in stored:
            shown = source if source == _HEAD else f"model.{source}"
            raise EdgespecError(f"{folder}: the weights lack {shown}")
        first_row = 0
        for name in names:
            offset = family.norm_offset if name.endswith("norm") else 0.0
            parts[name] = Part(stored[source], first_row, shapes[name], offset)
            first_row += shapes[name][0]
        stored[source].check((first_row, *shapes[names[0]][1:]))
    for source, entry in stored.items():
        if source not in names_by_source and not _UNUSED.match(source):
            raise EdgespecError(f"{entry.path}: config.json gives no use for {entry.name}")

    # As in transformers, a stored head that differs from the embedding outranks the setting.
    if is_tied and _HEAD in stored and _are_equal(stored[_HEAD], stored[_EMBEDDING]):
        del parts["head"]
    return {name: parts[name] for name in shapes if name in parts}


def _are_equal(first: ShardTensor, second: ShardTensor) -> bool:
    rows = first.shape[0]
    slabs = ((row, min(_COMPARED_ROWS, rows - row)) for row in range(0, rows, _COMPARED_ROWS))
    return all(np.array_equal(first.read(*slab), second.read(*slab)) for slab in slabs)
