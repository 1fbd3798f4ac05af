"""llama.cpp's own tokenizer, which knows every kind that a GGUF file can name."""

import ctypes
import weakref
from collections.abc import Sequence
from pathlib import Path

from edgespec.runtime.backends.llama_library import library, load_model
from edgespec.runtime.text.spelling import TOOL_TAGS
from edgespec.runtime.text.tokenizer import as_opening, check_unicode


class LlamaTokenizer:
    def __init__(self, path: Path) -> None:
        self._llama = llama = library()
        model = load_model(path, only_tokens=True)
        weakref.finalize(self, llama.llama_model_free, model)
        self.vocabulary = llama.llama_model_get_vocab(model)
        self.size: int = llama.llama_vocab_n_tokens(self.vocabulary)
        self._pieces: dict[int, bytes] = {}
        attributes = [llama.llama_vocab_get_attr(self.vocabulary, id) for id in range(self.size)]
        unusual = [id for id, x in enumerate(attributes) if not x & llama.LLAMA_TOKEN_ATTR_NORMAL]
        hidden = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        self.special_ids = frozenset(
            id
            for id in unusual
            if attributes[id] & hidden
            and self.token_bytes(id).decode(errors="replace") not in TOOL_TAGS
        )
        self.begin_token: int = llama.llama_vocab_bos(self.vocabulary)
        self.end_token: int = llama.llama_vocab_eos(self.vocabulary)
        ends = {id for id in unusual if llama.llama_vocab_is_eog(self.vocabulary, id)}
        self.stop_tokens = sorted(ends | {self.end_token} - {-1})

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        check_unicode(text)
        data, room = text.encode(), 0
        while True:
            ids = (ctypes.c_int32 * (room := room or len(data) + 8))()
            count = self._llama.llama_tokenize(
                self.vocabulary, data, len(data), ids, room, add_special_tokens, True
            )
            if count >= 0:
                return list(ids[:count])
            room = -count

    def decode(self, ids: Sequence[int]) -> str:
        shown = [int(id) for id in ids if id not in self.special_ids and self.token_bytes(id)]
        if not shown:
            return ""
        pieces = [self.token_bytes(id) for id in shown]
        alone, first = (
            ctypes.create_string_buffer(len(pieces[0]) + 1),
            (ctypes.c_int32 * 1)(shown[0]),
        )
        size = self._llama.llama_detokenize(
            self.vocabulary, first, 1, alone, len(alone), False, True
        )
        pieces[0] = as_opening(pieces[0], alone.raw[: max(size, 0)].decode(errors="replace"))
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        if id not in self._pieces:
            if not 0 <= id < self.size:
                return b""
            spell = self._llama.llama_token_to_piece
            piece = ctypes.create_string_buffer(-spell(self.vocabulary, int(id), None, 0, 0, True))
            spell(self.vocabulary, int(id), piece, len(piece), 0, True)
            self._pieces[id] = piece.raw
        return self._pieces[id]
