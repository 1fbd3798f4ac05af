"""What opening a model needs to know of it, whatever its format."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from edgespec.backends.chained import Chained
from edgespec.backends.choice import Hardware
from edgespec.backends.contract import Backend
from edgespec.backends.onnx import providers
from edgespec.backends.onnx.agreement import check_agreement, check_once
from edgespec.backends.onnx.copies import private_copy
from edgespec.backends.onnx.optimum import OptimumLine
from edgespec.bundle import traffic
from edgespec.bundle.layout import TRIMMED_HEAD
from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.bundle.reading import verified
from edgespec.bundle.tables import Tables, read_tables
from edgespec.errors import UsageError
from edgespec.integrity import OpenFile
from edgespec.runtime.early_exit import Depths
from edgespec.text.codec import TextCodec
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

    def pass_bytes(self, head_rows: int = 0) -> int:
        """With this many of the head's rows, or all for 0."""
        return self.body_bytes + self.head_row_bytes * (head_rows or self.vocabulary)


class Source(Protocol):
    @property
    def location(self) -> Path: ...

    @property
    def facts(self) -> Facts: ...

    @property
    def codec(self) -> TextCodec: ...

    @property
    def tables(self) -> Tables | None: ...

    @property
    def depths(self) -> Depths | None:
        """None for a format whose layers cannot be skipped."""

    @property
    def draft(self) -> Source | None:
        """The one that was exported with it."""

    def grammar_factory(self) -> GrammarFactory: ...

    def open(self, hardware: Hardware, context: int, kv: str | None = None) -> Backend: ...


class Bundled:
    def __init__(self, bundle: Bundle, model: StoredModel | None = None) -> None:
        """By default, the target."""
        self.bundle = bundle = verified(bundle)
        manifest, self.location = bundle.manifest, bundle.folder
        self.model = model = model or manifest.target
        is_target = model is manifest.target
        head_row_bytes = traffic.head_of(model).nbytes // model.architecture.vocabulary
        learnt = None if is_target else manifest.speculation
        self.facts = Facts(
            source=model.source,
            vocabulary=model.architecture.vocabulary,
            hidden=model.architecture.hidden,
            context=model.architecture.context,
            precision=traffic.usual_precision(model),
            file_bytes=manifest.files[model.weights].size,
            body_bytes=traffic.pass_bytes(model, 1) - head_row_bytes,
            head_row_bytes=head_row_bytes,
            body_weights=traffic.weight_count(model),
            trimmed_rows=traffic.trimmed_rows(model),
            agreement=learnt.draft_agreement if learnt else None,
            fingerprint=model.fingerprint,
        )
        self.depths = Depths(model, manifest.early_exit) if is_target else None
        self.draft = Bundled(bundle, manifest.draft) if is_target and manifest.draft else None

    @cached_property
    def codec(self) -> TextCodec:
        return TextCodec.from_bundle(self.bundle)

    @cached_property
    def tables(self) -> Tables | None:
        return read_tables(self.bundle) if self.depths else None

    def untrimmed(self) -> Bundled:
        """With its whole head, which only the native backend can then run."""
        tensors = {name: t for name, t in self.model.tensors.items() if name != TRIMMED_HEAD}
        return Bundled(self.bundle, dataclasses.replace(self.model, tensors=tensors))

    def grammar_factory(self) -> GrammarFactory:
        tokenizer = self.bundle.file(self.bundle.manifest.text.tokenizer)
        return GrammarFactory(tokenizer, self.facts.vocabulary, self.codec.stop_tokens)

    def open(self, hardware: Hardware, context: int, kv: str | None = None) -> Backend:
        return hardware.open(self.bundle, self.model, context, kv)


@dataclass(frozen=True)
class OptimumFolder:
    location: Path
    graph: Path
    facts: Facts
    codec: TextCodec
    tokenizer_file: TokenizerFile
    head_shape: tuple[int, int]  # the key heads, and their size
    tables: None = None
    depths: None = None
    draft: None = None

    def grammar_factory(self) -> GrammarFactory:
        return GrammarFactory(self.tokenizer_file, self.facts.vocabulary, self.codec.stop_tokens)

    def open(self, hardware: Hardware, context: int, kv: str | None = None) -> Backend:
        if kv not in (None, "f16"):
            raise UsageError(f"kv={kv} needs a bundle: optimum's graph has a float cache")
        vocabulary, provider = self.facts.vocabulary, providers.find_provider(hardware.provider)
        graph, files = self.graph, list(self.location.glob(f"{glob.escape(self.graph.name)}*"))
        if len(files) > 1:  # its weights are in a file of their own
            graph = private_copy({path.name: OpenFile(path) for path in files}) / graph.name

        def line_on(provider: providers.Provider) -> OptimumLine:
            return OptimumLine(graph, provider, hardware.threads, vocabulary, self.head_shape)

        backend = Chained(line := line_on(provider), "onnx", vocabulary, context)
        if provider.name != providers.CPU.name:
            placement = providers.node_placement(line.session, provider)

            def check() -> float:
                reference = Chained(line_on(providers.CPU), "onnx", vocabulary, context)
                with contextlib.closing(reference):
                    return check_agreement(backend, reference, vocabulary, provider.name)

            stamp = self.graph.resolve(), self.graph.stat().st_mtime_ns
            check_once(self.facts.source, (stamp, providers.identity(provider)), placement, check)
        return backend
