"""llama.cpp's own tokenizer, which knows every kind that a GGUF file can name."""

import ctypes
import re
import weakref
from collections.abc import Sequence
from pathlib import Path

from edgespec.gguf.llama_library import library, load_model
from edgespec.text.contract import Added, as_opening, check_unicode, hidden_ids

_SPACES = " \t\n\v\f\r"  # what llama.cpp strips


class LlamaTokenizer:
    def __init__(self, path: Path) -> None:
        self._llama = llama = library()
        model = load_model(path, only_tokens=True)
        weakref.finalize(self, llama.llama_model_free, model)
        self.vocabulary = llama.llama_model_get_vocab(model)
        self.size: int = llama.llama_vocab_n_tokens(self.vocabulary)
        self._pieces: dict[int, bytes] = {}
        attributes = [llama.llama_vocab_get_attr(self.vocabulary, id) for id in range(self.size)]
        hidden = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        self.added = {
            id: Added(self.token_bytes(id).decode(errors="replace"), bool(attributes[id] & hidden))
            for id in range(self.size)
            if attributes[id] & (hidden | llama.LLAMA_TOKEN_ATTR_USER_DEFINED)
        }
        self.special_ids = hidden_ids(self.added)
        self.begin_token: int = llama.llama_vocab_bos(self.vocabulary)
        self.end_token: int = llama.llama_vocab_eos(self.vocabulary)
        ends = {id for id in range(self.size) if llama.llama_vocab_is_eog(self.vocabulary, id)}
        self.stop_tokens = sorted(ends | {self.end_token} - {-1})

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._encode(text, add_special_tokens, True)

    def encode_parts(self, parts: Sequence[str | int], controls: frozenset[int]) -> list[int]:
        llama, ids = self._llama, []
        # llama.cpp matches user-defined tokens whatever it is told, so the text is cut in them.
        plain = [self.added[id].text for id in controls if not self.added[id].special]
        cuts = "|".join(f"(?<={re.escape(text[0])})(?={re.escape(text[1:])})" for text in plain)

        def has(place: int, attribute: int) -> bool:
            token = parts[place] if 0 <= place < len(parts) else ""
            return isinstance(token, int) and bool(
                llama.llama_vocab_get_attr(self.vocabulary, token) & attribute
            )

        for place, part in enumerate(parts):
            if isinstance(part, int):
                ids.append(part)
                continue
            text = part.lstrip(_SPACES) if has(place - 1, llama.LLAMA_TOKEN_ATTR_RSTRIP) else part
            text = text.rstrip(_SPACES) if has(place + 1, llama.LLAMA_TOKEN_ATTR_LSTRIP) else text
            for piece in re.split(cuts, text) if cuts else [text]:
                ids += self._encode(piece, False, False)
        return ids

    def _encode(self, text: str, add_special_tokens: bool, finds_controls: bool) -> list[int]:
        check_unicode(text)
        data, room = text.encode(), 0
        while True:
            ids = (ctypes.c_int32 * (room := room or len(data) + 8))()
            count = self._llama.llama_tokenize(
                self.vocabulary, data, len(data), ids, room, add_special_tokens, finds_controls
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
