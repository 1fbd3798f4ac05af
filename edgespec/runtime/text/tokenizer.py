"""The tokenizer contract, and its implementation over a `tokenizer.json`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from edgespec.errors import EdgespecError, UsageError
from edgespec.runtime.text.spelling import ALPHABET, FALLBACK_BYTE, TOOL_TAGS


class Tokenizer(Protocol):
    @property
    def size(self) -> int:
        """One more than the highest id. A model's head may be padded past it."""

    @property
    def special_ids(self) -> frozenset[int]:
        """The control tokens, which are no part of an answer's text."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids` as the start of a document, without control tokens."""

    def token_bytes(self, id: int) -> bytes:
        """What a token spells in mid-text: a control token its name, an unknown id nothing."""


def load_tokenizer(path: str | Path) -> Tokenizer:
    try:
        import tokenizers
    except ImportError:  # Android has no wheel of it
        from edgespec.runtime.text.fallback import read_tokenizer

        return read_tokenizer(Path(path))
    try:
        return _JsonTokenizer(tokenizers.Tokenizer.from_file(str(path)))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a Rust panic is not an Exception
        raise EdgespecError(f"cannot read the tokenizer {path}: {error}") from error


def check_unicode(text: str) -> None:
    """Refuses lone surrogates, which is how Python holds bytes that were not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"the text is not valid Unicode: it holds the lone surrogate "
            f"U+{ord(text[error.start]):04X}; was it read in the wrong encoding?"
        ) from None


def first_difference(ours: Tokenizer, theirs: Tokenizer) -> int | None:
    """The first id that the two spell differently. Padding, which spells nothing, is no matter."""
    pairs = (
        (ours.token_bytes(id), theirs.token_bytes(id)) for id in range(min(ours.size, theirs.size))
    )
    return next((id for id, (a, b) in enumerate(pairs) if a and b and a != b), None)


def as_opening(piece: bytes, decoded_alone: str) -> bytes:
    """A token's bytes at the start of a text, where SentencePiece drops the leading space."""
    spaces = len(piece) - len(piece.lstrip(b" "))
    kept = len(decoded_alone) - len(decoded_alone.lstrip(" "))
    return piece[max(spaces - kept, 0) :]


class _JsonTokenizer:
    def __init__(self, loaded: Any) -> None:
        decoder = b"" if loaded.decoder is None else loaded.decoder.__getstate__()
        self._byte_level = b'"ByteLevel"' in decoder
        self._byte_fallback = b'"ByteFallback"' in decoder
        if hasattr(loaded, "compile"):  # tokenizers 1.0
            loaded.truncation = loaded.padding = None
            self._library = loaded.compile()
            added = self._library.added_tokens
        else:
            loaded.no_truncation()
            loaded.no_padding()
            self._library = loaded
            added = loaded.get_added_tokens_decoder()
        self._added: dict[int, str] = {id: token.content for id, token in added.items()}
        self._pieces: dict[int, bytes] = {}
        self.special_ids = frozenset(
            id for id, token in added.items() if token.special and token.content not in TOOL_TAGS
        )
        self.size: int = max(self._library.get_vocab_size(False), max(added, default=-1) + 1)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        check_unicode(text)
        try:
            return list(self._library.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # the library raises plain Exception
            raise EdgespecError(f"the tokenizer cannot encode this text: {error}") from error

    def decode(self, ids: Sequence[int]) -> str:
        shown = [int(id) for id in ids if id not in self.special_ids and self.token_bytes(id)]
        if not shown:
            return ""
        pieces = [self.token_bytes(id) for id in shown]
        pieces[0] = as_opening(pieces[0], self._library_text(shown[:1]))
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        piece = self._pieces.get(id)
        if piece is None:
            if not 0 <= id < self.size:
                return b""
            piece = self._pieces[id] = self._spell(int(id))
        return piece

    def _spell(self, id: int) -> bytes:
        name: str | None = self._library.id_to_token(id)
        if name is None:
            return b""
        if id in self.special_ids or (self._byte_level and id in self._added):
            return name.encode()
        if self._byte_level and all(letter in ALPHABET for letter in name):
            return bytes(ALPHABET[letter] for letter in name)
        if self._byte_fallback and (byte := FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        # Decoders treat the first token specially, so read the second of a pair.
        return self._library_text([id, id])[len(self._library_text([id])) :].encode()

    def _library_text(self, ids: list[int]) -> str:
        return str(self._library.decode(ids, skip_special_tokens=False))
