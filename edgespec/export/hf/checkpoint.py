"""A Hugging Face checkpoint, seen through the tensor names and architecture of a bundle."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.kinds import Name, hub_id
from edgespec.bundle.layout import Shape, tensor_shapes
from edgespec.bundle.manifest import Architecture, Precision
from edgespec.bundle.ownership import is_licence
from edgespec.errors import EdgespecError
from edgespec.export.hf import hub, tokens
from edgespec.export.hf.architecture import decoder_settings, read_architecture
from edgespec.export.hf.families import ATTENTION_BIASES, Family
from edgespec.export.hf.listing import adapter_refusal, check_listing, quantised_refusal
from edgespec.export.hf.lora import Adapter, Update
from edgespec.export.hf.settings import Settings, read_json
from edgespec.export.hf.shards import ShardTensor, find_tensors
from edgespec.export.weight_file import round_to_nearest
from edgespec.integrity import file_digest
from edgespec.quant.grid import Quantized
from edgespec.text.codec import TextCodec
from edgespec.text.description import TokenizerFile
from edgespec.text.template import ChatTemplate
from edgespec.text.tokenizer import load_tokenizer

# What torch.compile, distributed training and PEFT wrap a model or its layers in.
_WRAPPERS = re.compile(r"\b(_orig_mod|(_fsdp_wrapped_|_checkpoint_wrapped_)?module|base_model)\.")
_DECODER_PREFIX = re.compile(r"^(language_model\.|model\.)*")
_UNUSED = re.compile(r"vision_tower\.|multi_modal_projector\.|.*rotary_emb\.inv_freq$")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_COMPARED_ROWS = 1024
_LARGEST_FACTOR = 65504  # of a norm or bias: float16's range, which trained models stay far within


class StoredRows(Protocol):
    @property
    def quantized_as(self) -> tuple[str, float] | None:
        """Its type's name and bits a weight, unless it is float."""

    def read(self, first_row: int, rows: int) -> NDArray[np.float32]: ...

    def read_exactly(self, first_row: int, rows: int) -> Quantized | None:
        """None unless it is on one of our own grids."""


@dataclass(frozen=True)
class _UpdatedRows:
    part: "Part"
    update: Update

    @property
    def quantized_as(self) -> tuple[str, float] | None:
        return self.part.stored.quantized_as

    def read(self, first_row: int, rows: int) -> NDArray[np.float32]:
        stored = self.part.stored.read(self.part.first_row + first_row, rows)
        return self.update.applied(first_row, stored)

    def read_exactly(self, first_row: int, rows: int) -> None:
        return None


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
    sampling: dict[str, float]  # that its makers advise
    tokenizer_file: TokenizerFile
    licence_files: tuple[Path, ...]  # with the model card, often alone in stating the licence
    _parts: dict[str, Part] = field(repr=False)
    _files: tuple[Path, ...] = field(repr=False)  # that decide what the model computes

    @cached_property
    def fingerprint(self) -> str:
        """The same wherever the files lie, and whatever they are called."""
        digests = sorted(file_digest(path) for path in self._files)
        return hashlib.sha256("".join(digests).encode()).hexdigest()

    @cached_property
    def codec(self) -> TextCodec:
        source, rows = self.chat_template, self.architecture.vocabulary
        template = ChatTemplate(source, self.special_tokens) if source else None
        tokenizer = load_tokenizer(self.tokenizer_file)
        return TextCodec(tokenizer, template, self.stop_tokens, rows, self.sampling)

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
        if values.ndim == 1 and (largest := np.abs(values).max(initial=0)) > _LARGEST_FACTOR:
            raise EdgespecError(
                f"{self.name}: {name} holds a weight of {largest:g}, with which the model's "
                "activations overflow; the checkpoint is damaged, or its training diverged"
            )
        return values + np.float32(part.offset) if part.offset else values

    def updated(self, updates: Mapping[str, Update]) -> "Checkpoint":
        parts = self._parts.copy()
        for name, update in updates.items():
            part = self._parts.get(name) or self._parts["embedding"]  # a head that was tied
            parts[name] = Part(_UpdatedRows(part, update), 0, part.shape, 0.0)
        return replace(self, _parts=parts)

    def adapted(self, adapter: Adapter) -> "Checkpoint":
        updated = self.updated(adapter.updates(self.name, self.architecture, self._parts))
        return replace(updated, _files=(*self._files, *adapter.files))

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


def open_checkpoint(source: Name) -> Checkpoint:
    """Check a checkpoint folder or hub model, downloading it if need be. Weights stay on disk."""
    name, folder, listing = _locate(source)
    check_listing(listing, folder)
    whole_config = Settings(read_json(folder / "config.json"), str(folder / "config.json"))
    family, config = decoder_settings(whole_config)
    architecture, stored = read_architecture(family, config), _by_plain_name(find_tensors(folder))
    files = {folder / "config.json", *(tensor.path for tensor in stored.values())}
    parts, rows = _find_parts(folder, stored, family, config, architecture), architecture.vocabulary
    tokenizer_file = tokens.read_tokenizer_file(folder)
    ids = tokens.read_token_ids(tokenizer_file, rows)
    checkpoint = Checkpoint(
        name=name,
        folder=folder,
        config=dict(config.values),
        architecture=architecture,
        stop_tokens=tokens.read_stop_tokens(folder, (whole_config, config), ids, rows),
        special_tokens=tokens.read_special_tokens(folder),
        chat_template=tokens.read_chat_template(folder),
        sampling=tokens.read_sampling(folder),
        tokenizer_file=tokenizer_file,
        licence_files=tuple(
            folder / name for name in listing if is_licence(name) and (folder / name).is_file()
        ),
        _parts=parts,
        _files=tuple(files),
    )
    tokens.check_rows(checkpoint.codec, rows, checkpoint.special_tokens.get("eos_token"), folder)
    return checkpoint


def _locate(source: Name) -> tuple[str, Path, list[str]]:
    """The model's name, its folder, and the files there."""
    name = hub_id(source)
    try:
        folder = hub.download(source) if name else Path(source).expanduser()
        if source and folder.is_dir():
            return name or folder.resolve().name, folder, sorted(p.name for p in folder.iterdir())
        if source and folder.exists():
            raise EdgespecError(f"{source} is a file; give the checkpoint's folder, or a GGUF file")
    except (OSError, RuntimeError, ValueError) as error:
        raise EdgespecError(f"cannot open {source!s:.200}: {error}") from error
    if isinstance(source, str):
        raise EdgespecError(f"{source!r} is neither a folder nor a Hugging Face id, owner/name")
    raise EdgespecError(f"{source} does not exist")


def _plain(name: str) -> str:
    return _DECODER_PREFIX.sub("", _WRAPPERS.sub("", name))


def _by_plain_name(tensors: dict[str, ShardTensor]) -> dict[str, ShardTensor]:
    stored: dict[str, ShardTensor] = {}
    for name, tensor in tensors.items():
        if ".lora_" in name or ".base_layer." in name:
            raise adapter_refusal(f"{tensor.path} holds {name:.120}, a part of")
        if name.endswith(".qweight"):
            raise quantised_refusal(f"{tensor.path} holds {name:.120}")
        first = stored.setdefault(_plain(name), tensor)
        if first is not tensor:
            raise EdgespecError(f"{tensor.path}: {first.name} and {name} are the same tensor")
    return stored


def _find_parts(
    folder: Path,
    stored: dict[str, ShardTensor],
    family: Family,
    config: Settings,
    architecture: Architecture,
) -> dict[str, Part]:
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
