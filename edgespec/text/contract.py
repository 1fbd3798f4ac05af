"""What the runtime needs from a tokenizer."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from edgespec.errors import UsageError
from edgespec.text.markers import ANSWER_TAGS, HARMONY_TAGS, is_harmony

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 upwards."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    alphabet = {chr(byte): byte for byte in range(256) if byte not in hidden}
    return alphabet | {chr(0x100 + rank): byte for rank, byte in enumerate(hidden)}


ALPHABET = _byte_level_alphabet()


class Added(NamedTuple):
    """A token that is matched whole in the text, and never built by merges."""

    text: str
    special: bool


class Tokenizer(Protocol):
    @property
    def size(self) -> int:
        """One more than the highest id. A model's head may be padded past it."""

    @property
    def added(self) -> Mapping[int, Added]: ...

    @property
    def special_ids(self) -> frozenset[int]:
        """The control tokens, which are no part of an answer's text."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def encode_parts(self, parts: Sequence[str | int], controls: frozenset[int]) -> list[int]:
        """Text and ids in turn. In the text, the spelling of one of `controls` is only text."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids` as the start of a document, without control tokens."""

    def token_bytes(self, id: int) -> bytes:
        """What a token spells in mid-text: a control token its name, an unknown id nothing."""


def hidden_ids(added: Mapping[int, Added]) -> frozenset[int]:
    """A thought or a tool call could not be found without its tags."""
    shown = ANSWER_TAGS | (HARMONY_TAGS if is_harmony({t.text for t in added.values()}) else set())
    return frozenset(id for id, (text, special) in added.items() if special and text not in shown)


def encode_as_text(tokenizer: Tokenizer, text: str, controls: frozenset[int]) -> list[int]:
    """`encode_parts` builds a twin of the tokenizer, so it runs only where it must."""
    ids = tokenizer.encode(text, False)
    return ids if controls.isdisjoint(ids) else tokenizer.encode_parts([text], controls)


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
