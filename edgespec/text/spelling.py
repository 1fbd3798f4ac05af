"""Spells a target's tokens in those of a draft with another tokenizer, which are its pieces."""

import contextlib
from collections.abc import Sequence
from functools import cached_property

from edgespec.errors import EdgespecError
from edgespec.text.codec import TextCodec

Pieces = tuple[int, ...]

_MOST_PIECES = 8  # of one token. Only long runs of one letter have more
_PLAIN_TEXT = b"The 2 cats sat.\n"


class Spelling:
    def __init__(self, target: TextCodec, draft: TextCodec, draft_name: str) -> None:
        self._target, self._draft = _Speller(target), _Speller(draft)
        if self._draft.text(self._draft.spell(_PLAIN_TEXT)) != _PLAIN_TEXT:
            raise EdgespecError(f"{draft_name} cannot draft: its tokenizer cannot spell plain text")
        self._pieces: dict[int, Pieces] = {}
        self._first_tokens: dict[int, int | None] = {}

    def pieces(self, token: int) -> Pieces:
        """At least one."""
        if (pieces := self._pieces.get(token)) is None:
            pieces = self._pieces[token] = self._spell(token)[-_MOST_PIECES:] or (0,)
        return pieces

    def first_token(self, piece: int) -> int | None:
        """The target's token that the piece's text begins with. A control token has none."""
        if piece not in self._first_tokens:
            text = b"" if piece in self._draft.controls else self._draft.text([piece])
            self._first_tokens[piece] = next(iter(self._target.spell(text)), None)
        return self._first_tokens[piece]

    def framing(self, tokens: Sequence[int]) -> dict[int, Pieces]:
        """By position: the draft's own chat template, where the target's frames a turn."""
        found: dict[int, Pieces] = {}
        for position, token in enumerate(tokens):
            for run, pieces in self._frames.get(token, ()):
                if position not in found and run == list(tokens[position : position + len(run)]):
                    found |= dict.fromkeys(range(position, position + len(run)), ())
                    found[position] = pieces
        return found

    def whole(self, tokens: Sequence[int]) -> list[Pieces]:
        framing = self.framing(tokens)
        return [framing[i] if i in framing else self.pieces(t) for i, t in enumerate(tokens)]

    def _spell(self, token: int) -> Pieces:
        text, target, draft = self._target.text([token]), self._target, self._draft
        if token not in target.controls:
            return (
                (draft.ids[text],) if text in draft.ids and b"\n" not in text else draft.spell(text)
            )
        namesakes = [piece for piece in draft.controls if draft.text([piece]) == text]
        ends = draft.codec.stop_tokens if token in target.codec.stop_tokens else ()
        return (*namesakes, *ends)[:1] or draft.spell(text)

    @cached_property
    def _frames(self) -> dict[int, list[tuple[list[int], Pieces]]]:
        """By a run's first token, the longest first."""
        target, draft = self._target.codec, self._draft.codec
        frames: dict[int, list[tuple[list[int], Pieces]]] = {}
        if target.chat and draft.chat:
            for role in target.chat.frames.keys() & draft.chat.frames.keys():
                # Space at a frame's start may have joined the last token of the message.
                run = target.tokenizer.encode(target.chat.frames[role].lstrip(), False)
                pieces = tuple(draft.tokenizer.encode(draft.chat.frames[role].lstrip(), False))
                # A frame of plain text could as well be a part of what was said.
                if (
                    self._target.controls.intersection(run)
                    and 0 <= max(pieces, default=-1) < draft.rows
                ):
                    frames.setdefault(run[0], []).append((run, pieces))
        return {
            token: sorted(runs, key=lambda x: (-len(x[0]), x)) for token, runs in frames.items()
        }


class _Speller:
    def __init__(self, codec: TextCodec) -> None:
        self.codec, self._tokenizer = codec, codec.tokenizer
        self.controls = frozenset(id for id in codec.control_tokens if id < codec.rows)

    @cached_property
    def ids(self) -> dict[bytes, int]:
        """By text. Where two have the same, the later is no byte token of SentencePiece's."""
        ids = (
            id
            for id in range(min(self._tokenizer.size, self.codec.rows))
            if id not in self.controls
        )
        return {text: id for id in ids if (text := self._tokenizer.token_bytes(id))}

    def text(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self._tokenizer.token_bytes, ids))

    def spell(self, text: bytes) -> Pieces:
        """As in the middle of a document. Bytes that no token holds are left out."""
        # Line ends split otherwise when a word follows them, as one mostly does.
        word = b"a" if text.endswith(b"\n") else b""
        with contextlib.suppress(UnicodeDecodeError, EdgespecError):
            ids = self._tokenizer.encode((text + word).decode(), False)[: -len(word) or None]
            usable = self.controls.isdisjoint(ids) and max(ids, default=0) < self.codec.rows
            if usable and self.text(ids) == text:
                return tuple(ids)
        return self._longest_matches(text)

    def _longest_matches(self, text: bytes) -> Pieces:
        """For a part of a character, and for tokenizers that add a space or change letters."""
        found = []
        while text:
            size = next((n for n in range(len(text), 0, -1) if text[:n] in self.ids), 0)
            found += [self.ids[text[:size]]] if size else []
            text = text[max(size, 1) :]
        return tuple(found)
