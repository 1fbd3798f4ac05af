"""A bundle's target, or its draft."""

from __future__ import annotations

import dataclasses
from functools import cached_property

from edgespec.bundle import traffic
from edgespec.bundle.layout import TRIMMED_HEAD
from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.bundle.reading import verified
from edgespec.bundle.tables import Tables, read_tables
from edgespec.runtime.backends.contract import Backend
from edgespec.runtime.backends.opening import Hardware
from edgespec.runtime.depth import Depths
from edgespec.runtime.grammar import GrammarFactory
from edgespec.runtime.sources.contract import Facts
from edgespec.runtime.text.codec import TextCodec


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
