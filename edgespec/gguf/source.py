"""Any GGUF file that llama.cpp runs. One that edgespec wrote also names its draft and tables."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.choice import Hardware
from edgespec.backends.contract import Backend
from edgespec.backends.llamacpp.backend import CACHE_TYPES, SPARE_CELLS, gpu_layers, open_gguf
from edgespec.backends.llamacpp.context import REPACKED_ROWS, LlamaSettings
from edgespec.bundle.tables import Tables, read_tables_file
from edgespec.errors import EdgespecError, UsageError
from edgespec.gguf import keys
from edgespec.gguf.header import GgufHeader, read_header
from edgespec.gguf.tokenizer import LlamaTokenizer
from edgespec.gguf.trial import try_once
from edgespec.integrity import OpenFile
from edgespec.sources import Facts
from edgespec.text.codec import TextCodec
from edgespec.text.grammar import GrammarFactory
from edgespec.text.template import ChatTemplate

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_KEY_BIASES = ("attn_k.bias", "attn_qkv.bias")
_PRECISIONS = {"F32": "f32", "F16": "f16", "BF16": "f16", "Q8_0": "int8", "Q4_0": "int4"}
_REPACKED = ("int4", "Q4_K", "IQ4_NL", "MXFP4")  # by llama.cpp, on both x86 and Arm

_log = logging.getLogger("edgespec")


class GgufFile:
    depths = None

    def __init__(self, path: Path, trimmed: Path | None = None) -> None:
        """`trimmed` is a copy of this model with a trimmed head, which then runs in its place."""
        self.location, self._header = path, read_header(path)
        self._header.check_ours()
        if self._header.get("general.architecture", str) == keys.TRIMMED_ARCHITECTURE:
            raise UsageError(f"{path} is only a part of a draft: name its folder")
        self.facts = _facts(self._header)
        self.trusted = keys.SEAL in self._header.metadata and self._header.is_as_exported
        self._trimmed = read_header(trimmed) if trimmed else None
        if self._trimmed:
            self._trimmed.check_ours()
            table = self._trimmed.tensors.get(_EMBEDDING)
            if not table or table.shape[1:] != (self.facts.hidden,):
                raise self._trimmed.damage(f"it is no trimmed copy of {path.name}")
            self.facts = dataclasses.replace(self.facts, trimmed_rows=table.shape[0])

    @cached_property
    def _tokenizer(self) -> LlamaTokenizer:
        if self._header.get("tokenizer.ggml.model", str) in ("none", "no_vocab"):
            raise EdgespecError(f"{self.location} has no tokenizer")
        self._try()
        return LlamaTokenizer(self.location)

    @cached_property
    def codec(self) -> TextCodec:
        tokenizer, template = self._tokenizer, self._header.get("tokenizer.chat_template", str, "")
        special = {
            name: tokenizer.token_bytes(token).decode(errors="replace")
            for name, token in (
                ("bos_token", tokenizer.begin_token),
                ("eos_token", tokenizer.end_token),
            )
        }
        stops = [*tokenizer.stop_tokens, *self._header.token_ids(keys.STOP_TOKENS)]
        return TextCodec(tokenizer, ChatTemplate(template, special) if template else None, stops)

    @cached_property
    def tables(self) -> Tables | None:
        if not (path := self._beside(keys.TABLES)):
            return None
        file = OpenFile(path, self._header.files.get(path.name))
        return read_tables_file(file, self.facts.vocabulary)

    @cached_property
    def draft(self) -> GgufFile | None:
        if not (path := self._beside(keys.DRAFT)):
            return None
        draft = GgufFile(path, self._beside(keys.TRIMMED_DRAFT) if self.tables else None)
        if keys.AGREEMENT in self._header.metadata:
            agreement = min(max(self._header.get(keys.AGREEMENT, float), 0), 1)
            draft.facts = dataclasses.replace(draft.facts, agreement=agreement)
        return draft

    def grammar_factory(self) -> GrammarFactory:
        def index(**settings: Any) -> Any:
            from llguidance.llamacpp import lltokenizer_from_vocab

            return lltokenizer_from_vocab(self._tokenizer.vocabulary, **settings)

        return GrammarFactory(index, self.facts.vocabulary, self.codec.stop_tokens)

    def open(self, hardware: Hardware, context: int, kv: str | None = None) -> Backend:
        cache = CACHE_TYPES.get(kv or self._header.get(keys.CACHE, str, "f16"))
        if cache is None:
            raise UsageError(f"the gguf backend takes kv={', '.join(CACHE_TYPES)}, not {kv}")
        offloaded = gpu_layers(hardware.provider)
        self._try()
        rows = REPACKED_ROWS if self.facts.precision in _REPACKED and not offloaded else ()
        settings = LlamaSettings(hardware.threads, cache, offloaded, context + SPARE_CELLS, rows)
        if cache != "f16" and any(n.endswith(_KEY_BIASES) for n in self._header.tensors):
            _log.warning(
                "llama.cpp would round this model's keys with their bias, so they keep 16 bits"
            )
            settings = dataclasses.replace(settings, precise_keys=True)
        if trimmed := self._trimmed:
            embed = _embedder(self._header, trimmed.get(keys.EMBEDDING_SCALE, float))
            real = trimmed.get(keys.REAL_ARCHITECTURE, str)
            settings = dataclasses.replace(settings, architecture=real, embed=embed)
        path = trimmed.path if trimmed else self.location
        return open_gguf(path, settings, self.facts.vocabulary, context)

    def _try(self) -> None:
        if not self.trusted:
            try_once(self.location)
            self.trusted = True

    def _beside(self, key: str) -> Path | None:
        """A file may have been copied without the others, and then runs alone."""
        if not (name := self._header.get(key, str, "")):
            return None
        if not name.replace("-", "").replace(".", "").isalnum() or name.startswith("."):
            raise self._header.damage(f"{key} is no file name")
        if (path := self.location.with_name(name)).is_file():
            return path
        _log.warning("%s is missing, so %s will guess less well", path, self.location.name)
        return None


def _facts(header: GgufHeader) -> Facts:
    kind = header.get("general.architecture", str)
    hidden, context = (header.get(f"{kind}.{k}_length", int) for k in ("embedding", "context"))
    if "rope_factors_long.weight" in header.tensors:
        # llama.cpp turns keys by other factors once its cache is larger than this.
        context = header.get(f"{kind}.rope.scaling.original_context_length", int) - SPARE_CELLS
    vocabulary = len(header.get("tokenizer.ggml.tokens", list))
    if min(hidden, context, vocabulary) < 1:
        raise header.damage("its width, context or vocabulary is empty")
    body = [tensor for name, tensor in header.tensors.items() if name not in (_EMBEDDING, _HEAD)]
    head = header.tensors.get(_HEAD) or header.tensors.get(_EMBEDDING)
    if head and head.shape[0] != vocabulary:
        raise header.damage(f"it has {vocabulary} tokens, but a head of {head.shape[0]} rows")
    kinds = Counter(tensor.kind for tensor in body if len(tensor.shape) > 1).most_common(1)
    return Facts(
        source=header.get("general.name", str, "") or header.path.stem,
        vocabulary=vocabulary,
        hidden=hidden,
        context=context,
        precision=_PRECISIONS.get(kinds[0][0], kinds[0][0]) if kinds else "unknown",
        file_bytes=header.path.stat().st_size,
        body_bytes=max(sum(tensor.nbytes for tensor in body), 1),
        head_row_bytes=head.nbytes // vocabulary if head else 0,
        body_weights=max(sum(math.prod(tensor.shape) for tensor in body), 1),
        fingerprint=header.get(keys.FINGERPRINT, str, "") or None,
    )


def _embedder(header: GgufHeader, scale: float) -> Callable[[Sequence[int]], NDArray[np.float32]]:
    table = header.tensors.get(_EMBEDDING)
    if not table or table.kind != "Q8_0" or len(table.shape) != 2:
        raise header.damage("a trimmed draft needs a Q8_0 embedding")
    block = np.dtype([("scale", "<f2"), ("levels", "i1", 32)])
    shape = table.shape[0], table.shape[1] // 32
    blocks = np.empty(shape, block)
    OpenFile(header.path).read_into(blocks.view(np.uint8).data, table.offset)

    def embed(tokens: Sequence[int]) -> NDArray[np.float32]:
        rows = blocks[list(tokens)]
        scales = rows["scale"].astype(np.float32)[..., None] * np.float32(scale)
        embeddings: NDArray[np.float32] = rows["levels"] * scales
        return embeddings

    return embed


def _trial(path: Path) -> None:
    """All that llama.cpp does with a file. Only a crash matters: the caller meets any error."""
    file = GgufFile(path)
    file.trusted = True
    with contextlib.suppress(EdgespecError):
        tokenizer = file.codec.tokenizer
        tokenizer.decode(range(tokenizer.size))
        tokenizer.encode("".join(map(chr, range(0x800))) + "\u4e00 \U0001f600", True)
    with contextlib.suppress(EdgespecError):
        backend = file.open(Hardware("gguf"), file.facts.context)
        for _ in range(min(file.facts.context, 2)):
            backend.forward([0], [-1], 1)
            backend.commit([0])


if __name__ == "__main__":
    _trial(Path(sys.argv[1]))
