"""A source is a stored model's description, text and tensors. It knows no backend."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle import traffic
from edgespec.bundle.architecture import Architecture
from edgespec.bundle.kinds import Kind
from edgespec.bundle.layout import MTP, TRIMMED_HEAD, Shape
from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.bundle.reading import Tensors, tensors_of
from edgespec.bundle.tables import Tables, read_tables
from edgespec.errors import EdgespecError
from edgespec.text.codec import TextCodec
from edgespec.text.contract import first_difference
from edgespec.text.description import TokenizerFile
from edgespec.text.grammar import GrammarFactory


@dataclass(frozen=True)
class Facts:
    source: str  # a hub id, or a file's or folder's name
    vocabulary: int
    hidden: int
    context: int
    precision: str  # of most matrices
    file_bytes: int
    body_bytes: int  # the weights that a pass reads before the head
    head_row_bytes: int
    body_weights: int
    trimmed_rows: int = 0  # of a draft whose stored head is trimmed
    agreement: float | None = None  # of a draft with its own target
    fingerprint: str | None = None  # of the checkpoint that edgespec made it from

    @classmethod
    def of(cls, model: StoredModel, file_bytes: int, agreement: float | None = None) -> Facts:
        head_row_bytes = traffic.head_of(model).nbytes // model.architecture.vocabulary
        return cls(
            source=model.source,
            vocabulary=model.architecture.vocabulary,
            hidden=model.architecture.hidden,
            context=model.architecture.context,
            precision=traffic.usual_precision(model),
            file_bytes=file_bytes,
            body_bytes=traffic.pass_bytes(model, 1) - head_row_bytes,
            head_row_bytes=head_row_bytes,
            body_weights=traffic.weight_count(model),
            trimmed_rows=traffic.trimmed_rows(model),
            agreement=agreement,
            fingerprint=model.fingerprint,
        )

    def pass_bytes(self, head_rows: int = 0) -> int:
        """With this many of the head's rows, or all for 0."""
        return self.body_bytes + self.head_row_bytes * (head_rows or self.vocabulary)


class Source(Protocol):
    kind: ClassVar[Kind]

    @property
    def location(self) -> Path: ...

    @property
    def facts(self) -> Facts: ...

    @property
    def codec(self) -> TextCodec: ...

    @property
    def tensors(self) -> Tensors | None:
        """None if the native backend cannot run it."""

    @property
    def tables(self) -> Tables | None: ...

    @property
    def draft(self) -> Source | None:
        """The one that was exported with it."""

    def grammar_factory(self) -> GrammarFactory: ...


class Bundled:
    """A bundle's target, or its draft."""

    kind: ClassVar[Kind] = "bundle"

    def __init__(self, bundle: Bundle, model: StoredModel | None = None) -> None:
        self.bundle, self.location, manifest = bundle, bundle.folder, bundle.manifest
        self.model = model = model or manifest.target
        self.is_target = model is manifest.target
        self.text = manifest.text_of(model)
        learnt = None if self.is_target else manifest.speculation
        agreement = learnt.draft_agreement if learnt else None
        self.facts = Facts.of(model, manifest.files[model.weights].size, agreement)
        self.tensors = tensors_of(bundle, model)
        self.draft = Bundled(bundle, manifest.draft) if self.is_target and manifest.draft else None

    @cached_property
    def codec(self) -> TextCodec:
        return TextCodec.from_bundle(self.bundle, self.model)

    @cached_property
    def tables(self) -> Tables | None:
        return read_tables(self.bundle, self.model)

    def untrimmed(self) -> Bundled:
        """With its whole head, which only the native backend can then run."""
        tensors = {name: t for name, t in self.model.tensors.items() if name != TRIMMED_HEAD}
        return Bundled(self.bundle, dataclasses.replace(self.model, tensors=tensors))

    def grammar_factory(self) -> GrammarFactory:
        tokenizer = self.bundle.file(self.text.tokenizer)
        return GrammarFactory(
            tokenizer, self.facts.vocabulary, self.codec.stop_tokens, self.codec.tokenizer
        )


@dataclass(frozen=True)
class OptimumFolder:
    """What `optimum-cli export onnx` wrote."""

    kind: ClassVar[Kind] = "optimum"

    location: Path
    graph: Path
    facts: Facts
    codec: TextCodec
    tokenizer_file: TokenizerFile
    head_shape: tuple[int, int]  # the key heads, and their size
    tensors: None = None
    tables: None = None
    draft: None = None

    def grammar_factory(self) -> GrammarFactory:
        return GrammarFactory(
            self.tokenizer_file, self.facts.vocabulary, self.codec.stop_tokens, self.codec.tokenizer
        )


@dataclass(frozen=True, eq=False)
class DraftHead:
    """A small model that drafts from a target's hidden states. Only `native` runs one."""

    kind: ClassVar[Kind] = "checkpoint"
    tables: ClassVar[None] = None
    draft: ClassVar[None] = None

    location: Path
    facts: Facts
    tensors: Tensors
    codec: TextCodec  # the target's
    taps: tuple[int, ...]  # the target's layers that it reads. One past the last is the final norm

    def grammar_factory(self) -> GrammarFactory:
        raise NotImplementedError("a draft head only drafts")


@dataclass(frozen=True, eq=False)
class EagleHead(DraftHead):
    tokens: list[int]  # the target's token for each row of its head
    embedding: NDArray[np.float16] | None  # unless it has the target's
    token_norm: NDArray[np.float32]
    state_norm: NDArray[np.float32]
    fusing_norm: NDArray[np.float32] | None
    adds_to_normalised: bool  # its attention's output, rather than to the state as it came


@dataclass(frozen=True, eq=False)
class MtpHead(DraftHead):
    token_norm: NDArray[np.float32]
    state_norm: NDArray[np.float32]

    @classmethod
    def within(cls, holder: Tensors, location: Path, target: Source) -> MtpHead:
        """The `mtp.` tensors of a model, as a model of their own that has the target's head."""
        stored, theirs = holder.description, _description(target)
        a = stored.architecture.of_mtp()
        _check_fit(location, a.hidden, a.vocabulary, target)
        parts = {name.removeprefix(MTP): name for name in stored.tensors if name.startswith(MTP)}
        token_norm, state_norm = (
            holder.read(parts.pop(part), slice(0, a.hidden))[0]
            for part in ("token_norm", "state_norm")
        )
        names = {p if p in ("fuse", "norm") else f"layers.0.{p}": n for p, n in parts.items()}
        tensors = {own: stored.tensors[name] for own, name in names.items()}
        model = StoredModel(f"{stored.source} (MTP)", a, "", tensors, {}, ((16, 16),))
        with_head = dataclasses.replace(model, tensors=tensors | {"head": traffic.head_of(theirs)})
        return cls(
            location,
            Facts.of(with_head, sum(tensor.nbytes for tensor in tensors.values())),
            Tensors(model, lambda name, rows: holder.read(names[name], rows)),
            target.codec,
            (len(theirs.architecture.layers),),
            token_norm,
            state_norm,
        )


@dataclass(frozen=True, eq=False)
class AssistantHead(DraftHead):
    @staticmethod
    def fitted(
        name: object, own: Architecture, width: int, target: Source
    ) -> tuple[Architecture, dict[str, Shape]]:
        """With each layer on the target's last cache of its kind. Also its two projections."""
        _check_fit(name, width, own.vocabulary, target)
        theirs, layers = _description(target).architecture, []
        for layer, mixer in zip(own.layers, own.attention.values(), strict=True):
            kind = mixer.head_dim, bool(mixer.window)
            alike = [i for i, m in theirs.cached.items() if (m.head_dim, bool(m.window)) == kind]
            if not alike or not theirs.normalizes_values:
                raise EdgespecError(f"{name} reads a cache that {target.facts.source} lacks")
            source = theirs.cached[alike[-1]]
            sizes = {"window": source.window, "kv_heads": source.kv_heads}
            layers.append(dataclasses.replace(layer, kv_source=alike[-1], **sizes))  # type: ignore[arg-type]
        own = dataclasses.replace(own, layers=tuple(layers), context=theirs.context)
        return own, {"fuse": (own.hidden, 2 * width), "unfuse": (width, own.hidden)}

    @classmethod
    def of(cls, location: Path, tensors: Tensors, target: Source) -> AssistantHead:
        model, taps = tensors.description, (len(_description(target).architecture.layers),)
        facts = Facts.of(model, sum(tensor.nbytes for tensor in model.tensors.values()))
        return cls(location, facts, tensors, target.codec, taps)


def _description(target: Source) -> StoredModel:
    assert target.tensors
    return target.tensors.description


def _check_fit(name: object, hidden: int, vocabulary: int, target: Source) -> None:
    facts = target.facts
    if (hidden, vocabulary) != (facts.hidden, facts.vocabulary):
        raise EdgespecError(
            f"{name} is a head for a model with a hidden size of {hidden} and a vocabulary of "
            f"{vocabulary}, but {facts.source} has {facts.hidden} and {facts.vocabulary}"
        )


def first_different_token(target: Source, other: Source) -> int | None:
    if isinstance(target, Bundled) and isinstance(other, Bundled):
        hashes = {
            each.bundle.manifest.files[each.text.tokenizer].sha256 for each in (target, other)
        }
        if len(hashes) == 1:
            return None
    return first_difference(target.codec.tokenizer, other.codec.tokenizer)
