"""A Hugging Face checkpoint, seen through the tensor names and architecture of a bundle."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Architecture
from edgespec.bundle.kinds import Name, hub_id
from edgespec.bundle.layout import Shape
from edgespec.bundle.manifest import Precision
from edgespec.bundle.ownership import is_licence
from edgespec.errors import EdgespecError
from edgespec.export.hf import hub, tokens
from edgespec.export.hf.architecture import decoder_settings, read_architecture
from edgespec.export.hf.listing import check_listing
from edgespec.export.hf.lora import Adapter, Update
from edgespec.export.hf.parts import Part, StoredTensors, find_parts, with_mtp
from edgespec.export.hf.settings import Settings, read_json
from edgespec.export.hf.views import FloatRows
from edgespec.export.weight_file import round_to_nearest
from edgespec.integrity import file_digest
from edgespec.progress import Progress, silent
from edgespec.quant.grid import Quantized
from edgespec.text.codec import TextCodec
from edgespec.text.description import TokenizerFile
from edgespec.text.template import ChatTemplate
from edgespec.text.tokenizer import load_tokenizer

_LARGEST_FACTOR = 65504  # of a norm or bias: float16's range, which trained models stay far within


@dataclass(frozen=True)
class _UpdatedRows(FloatRows):
    part: Part
    update: Update

    @property
    def quantized_as(self) -> tuple[str, float] | None:
        return self.part.stored.quantized_as

    def read(self, first_row: int, rows: int) -> NDArray[np.float32]:
        stored = self.part.stored.read(self.part.first_row + first_row, rows)
        return self.update.applied(first_row, stored)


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
        return values

    def read_blocks(self, name: str, rows: slice) -> NDArray[np.uint8]:
        """Of a matrix that is stored as MXFP4."""
        part = self._parts[name]
        return part.stored.read_blocks(part.first_row + rows.start, rows.stop - rows.start)

    def updated(self, updates: Mapping[str, Update]) -> "Checkpoint":
        parts = self._parts.copy()
        for name, update in updates.items():
            part = self._parts.get(name) or self._parts["embedding"]  # a head that was tied
            parts[name] = Part(_UpdatedRows(part, update), 0, part.shape)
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


def open_checkpoint(source: Name, progress: Progress = silent) -> Checkpoint:
    """Check a checkpoint folder or hub model, downloading it if need be. Weights stay on disk."""
    name, folder, listing = _locate(source, progress)
    check_listing(listing, folder)
    whole_config = Settings(read_json(folder / "config.json"), str(folder / "config.json"))
    family, config = decoder_settings(whole_config)
    architecture, stored = read_architecture(family, config), StoredTensors(folder, whole_config)
    architecture = with_mtp(architecture, stored, family)
    parts, rows = find_parts(stored, family, config, architecture), architecture.vocabulary
    stored.refuse_unused()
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
        _files=(folder / "config.json", *stored.files),
    )
    tokens.check_rows(checkpoint.codec, rows, checkpoint.special_tokens.get("eos_token"), folder)
    return checkpoint


def _locate(source: Name, progress: Progress) -> tuple[str, Path, list[str]]:
    """The model's name, its folder, and the files there."""
    name = hub_id(source)
    try:
        folder = hub.download(source, progress) if name else Path(source).expanduser()
        if source and folder.is_dir():
            return name or folder.resolve().name, folder, sorted(p.name for p in folder.iterdir())
        if source and folder.exists():
            raise EdgespecError(f"{source} is a file; give the checkpoint's folder, or a GGUF file")
    except (OSError, RuntimeError, ValueError) as error:
        raise EdgespecError(f"cannot open {source!s:.200}: {error}") from error
    if isinstance(source, str):
        raise EdgespecError(f"{source!r} is neither a folder nor a Hugging Face id, owner/name")
    raise EdgespecError(f"{source} does not exist")
