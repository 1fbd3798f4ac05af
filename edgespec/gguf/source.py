"""Any GGUF file. One that edgespec wrote also names its draft and tables."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from edgespec.bundle import traffic
from edgespec.bundle.kinds import Kind
from edgespec.bundle.layout import KV_MODES, tensor_shapes, with_cache
from edgespec.bundle.reading import Tensors
from edgespec.bundle.tables import Tables, read_tables_file
from edgespec.errors import EdgespecError, UsageError
from edgespec.gguf import keys, trial, vocabulary
from edgespec.gguf.header import GgufHeader, read_header
from edgespec.gguf.heads import refuse_head
from edgespec.gguf.tensors import architecture_of, native_tensors
from edgespec.gguf.tokenizer import LlamaTokenizer
from edgespec.integrity import OpenFile
from edgespec.sources import Facts
from edgespec.text.codec import TextCodec
from edgespec.text.contract import Tokenizer
from edgespec.text.grammar import GrammarFactory
from edgespec.text.template import ChatTemplate
from edgespec.text.tokenizer import load_tokenizer

EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
SPARE_CELLS = 128  # in llama.cpp's cache, for draft tokens when the context is nearly full
_PRECISIONS = {"F32": "f32", "F16": "f16", "BF16": "f16", "Q8_0": "int8", "Q4_0": "int4"}

_log = logging.getLogger("edgespec")


class GgufFile:
    kind: ClassVar[Kind] = "gguf"

    def __init__(self, path: Path, trimmed: Path | None = None) -> None:
        """`trimmed` is a copy of this model with a trimmed head, which then runs in its place."""
        self.location, self.header = path, read_header(path)
        self.header.check_ours()
        if self.header.get("general.architecture", str) == keys.TRIMMED_ARCHITECTURE:
            raise UsageError(f"{path} is only a part of a draft: name its folder")
        refuse_head(self.header)
        self.facts = _facts(self.header)
        self.trusted = keys.SEAL in self.header.metadata and self.header.is_as_exported
        self.trimmed = read_header(trimmed) if trimmed else None
        if self.trimmed:
            self.trimmed.check_ours()
            table = self.trimmed.tensors.get(EMBEDDING)
            if not table or table.shape[1:] != (self.facts.hidden,):
                raise self.trimmed.damage(f"it is no trimmed copy of {path.name}")
            self.facts = dataclasses.replace(self.facts, trimmed_rows=table.shape[0])
        self.tensors, self.why_not_native = None, None
        try:
            self.tensors = self._native_tensors()
        except EdgespecError as error:  # llama.cpp knows more, and is left to judge
            self.why_not_native = str(error)
        if self.tensors:  # a token reads only some of the experts and tables
            model, head_row = self.tensors.description, self.facts.head_row_bytes
            used = traffic.pass_bytes(model, 1) - head_row, traffic.weight_count(model)
            self.facts = dataclasses.replace(self.facts, body_bytes=used[0], body_weights=used[1])

    def _native_tensors(self) -> Tensors:
        architecture = architecture_of(self.header)
        shapes = tensor_shapes(architecture)
        tensors = native_tensors(self.header, self.facts.source, architecture, shapes)
        vocabulary.check_rules(self.header)
        if (kv := self.header.get(keys.CACHE, str, "f16")) not in KV_MODES:
            raise self.header.damage(f"{keys.CACHE} is {kv!r:.40}")
        return dataclasses.replace(tensors, description=with_cache(tensors.description, kv))

    @cached_property
    def _tokenizer(self) -> LlamaTokenizer:
        if self.header.get("tokenizer.ggml.model", str) in ("none", "no_vocab"):
            raise EdgespecError(f"{self.location} has no tokenizer")
        try:
            self.try_once()
            return LlamaTokenizer(self.location)
        except EdgespecError as error:
            raise EdgespecError(
                f"{self.why_not_native}. Only llama.cpp may run it, but {error}"
            ) from None

    @cached_property
    def codec(self) -> TextCodec:
        """llama.cpp's tokenizer serves only a file that needs llama.cpp anyway."""
        header = self.header
        tokenizer: Tokenizer
        if self.tensors:
            tokenizer = load_tokenizer(vocabulary.tokenizer_file(header))
            special, stops = vocabulary.special_tokens(header), vocabulary.end_tokens(header)
        else:
            tokenizer = theirs = self._tokenizer
            ids = {"bos_token": theirs.begin_token, "eos_token": theirs.end_token}
            special = {key: theirs.token_bytes(ids[key]).decode(errors="replace") for key in ids}
            stops = (*theirs.stop_tokens, *header.token_ids(keys.STOP_TOKENS))
        source = vocabulary.chat_template(header)
        template = ChatTemplate(source, special) if source else None
        sampling = vocabulary.sampling(header)
        return TextCodec(tokenizer, template, stops, self.facts.vocabulary, sampling)

    @cached_property
    def tables(self) -> Tables | None:
        if not (path := self._beside(keys.TABLES)):
            return None
        file = OpenFile(path, self.header.files.get(path.name))
        return read_tables_file(file, self.facts.vocabulary)

    @cached_property
    def draft(self) -> GgufFile | None:
        if not (path := self._beside(keys.DRAFT)):
            return None
        draft = GgufFile(path, self._beside(keys.TRIMMED_DRAFT) if self.tables else None)
        if keys.AGREEMENT in self.header.metadata:
            agreement = min(max(self.header.get(keys.AGREEMENT, float), 0), 1)
            draft.facts = dataclasses.replace(draft.facts, agreement=agreement)
        return draft

    def grammar_factory(self) -> GrammarFactory:
        def index(**settings: Any) -> Any:
            from llguidance.llamacpp import lltokenizer_from_vocab

            return lltokenizer_from_vocab(self._tokenizer.vocabulary, **settings)

        tokenizer = vocabulary.tokenizer_file(self.header) if self.tensors else index
        return GrammarFactory(
            tokenizer, self.facts.vocabulary, self.codec.stop_tokens, self.codec.tokenizer
        )

    def try_once(self) -> None:
        if not self.trusted:
            trial.try_once(self.header.parts)
            self.trusted = True

    def _beside(self, key: str) -> Path | None:
        """A file may have been copied without the others, and then runs alone."""
        if not (name := self.header.get(key, str, "")):
            return None
        if not name.replace("-", "").replace(".", "").isalnum() or name.startswith("."):
            raise self.header.damage(f"{key} is no file name")
        if (path := self.location.with_name(name)).is_file():
            return path
        _log.warning("%s is missing, so %s will speculate less well", path, self.location.name)
        return None


def _facts(header: GgufHeader) -> Facts:
    kind = header.get("general.architecture", str)
    if not any(key.startswith(f"{kind}.") for key in header.metadata):
        raise header.damage(f"it names the architecture {kind!r:.60}, and has no settings for it")
    hidden, context = (header.get(f"{kind}.{k}_length", int) for k in ("embedding", "context"))
    if "rope_factors_long.weight" in header.tensors:
        # llama.cpp rotates keys by other factors once its cache is larger than this.
        context = header.get(f"{kind}.rope.scaling.original_context_length", int) - SPARE_CELLS
    tokens = len(header.get("tokenizer.ggml.tokens", list))
    if min(hidden, context, tokens) < 1:
        raise header.damage("its width, context or vocabulary is empty")
    body = [tensor for name, tensor in header.tensors.items() if name not in (EMBEDDING, _HEAD)]
    head = header.tensors.get(_HEAD) or header.tensors.get(EMBEDDING)
    if head and head.shape[0] != tokens:
        raise header.damage(f"it has {tokens} tokens, but a head of {head.shape[0]} rows")
    kinds = Counter(tensor.kind for tensor in body if len(tensor.shape) > 1).most_common(1)
    return Facts(
        source=header.get("general.name", str, "") or header.path.stem,
        vocabulary=tokens,
        hidden=hidden,
        context=context,
        precision=_PRECISIONS.get(kinds[0][0], kinds[0][0]) if kinds else "unknown",
        file_bytes=sum(path.stat().st_size for path in header.parts),
        body_bytes=max(sum(tensor.nbytes for tensor in body), 1),
        head_row_bytes=head.nbytes // tokens if head else 0,
        body_weights=max(sum(math.prod(tensor.shape) for tensor in body), 1),
        fingerprint=header.get(keys.FINGERPRINT, str, "") or None,
    )
