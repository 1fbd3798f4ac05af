"""Joins the stages of a tokenizer.json: added tokens, normalizer, words, merges, frame."""

import copy
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

from edgespec.errors import MALFORMED, EdgespecError
from edgespec.text.aliases import Aliases, Twin
from edgespec.text.contract import Added, Tokenizer, check_unicode, hidden_ids
from edgespec.text.description import TokenizerFile, read_description, unreadable
from edgespec.text.fallback.added import AddedTokens
from edgespec.text.fallback.bpe import BytePairs
from edgespec.text.fallback.components import Component, Unsupported, flatten
from edgespec.text.fallback.decoder import Decoder
from edgespec.text.fallback.normalizers import read_normalizer
from edgespec.text.fallback.words import read_splitter

_REMEMBERED_WORDS, _LONGEST_REMEMBERED = 8192, 256


def read_tokenizer(file: TokenizerFile) -> Tokenizer:
    try:
        return _Pipeline(file)
    except Unsupported as error:
        raise EdgespecError(
            f"{file.path} uses {error}, which needs the tokenizers package: pip install tokenizers"
        ) from error
    except (*MALFORMED, re.error) as error:
        raise unreadable(file, error) from error


class _Pipeline:
    def __init__(self, file: TokenizerFile) -> None:
        stages, self._aliases = read_description(file), Aliases()
        self._pairs = BytePairs(stages["model"])
        # A conversation is encoded again at every turn.
        self._remembered = functools.lru_cache(_REMEMBERED_WORDS)(self._pairs.encode)
        self._normalize = read_normalizer(stages.get("normalizer"))
        self._split = read_splitter(stages.get("pre_tokenizer"))
        self._prefix, self._suffix = _read_frame(stages.get("post_processor"))
        self._decoder = Decoder(stages.get("decoder"))
        self._listed = added = stages.get("added_tokens", [])
        normalized = self._look_for(added)
        self._added: dict[int, str] = {token["id"]: token["content"] for token in added}
        self._added |= {token["id"]: text for text, token in normalized.items()}
        self._names = {id: name for name, id in self._pairs.vocabulary.items()} | self._added
        self.size = max(self._names) + 1
        self.added = {token["id"]: Added(token["content"], token["special"]) for token in added}
        self.special_ids = hidden_ids(self.added)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        check_unicode(text)
        ids: list[int] = []
        for place, part in enumerate(self._parts(text)):
            if isinstance(part, int):
                ids.append(part)
            else:
                for word in self._split(part, place == 0):
                    is_short = len(word) <= _LONGEST_REMEMBERED
                    ids += self._remembered(word) if is_short else self._pairs.encode(word)
        return self._prefix + ids + self._suffix if add_special_tokens else ids

    def encode_parts(self, parts: Sequence[str | int], controls: frozenset[int]) -> list[int]:
        return self._aliases.encode(self, self._twin_with, parts, controls)

    def decode(self, ids: Sequence[int]) -> str:
        spelt = (self.token_bytes(id) for id in ids if id not in self.special_ids)
        first, *rest = [piece for piece in spelt if piece] or [b""]
        return b"".join([self._decoder.opening(first), *rest]).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        name = self._names.get(id, "")
        if id in self.special_ids or (self._decoder.byte_level and id in self._added):
            return name.encode(errors="replace")
        return self._decoder.spell(name)

    def _look_for(self, added: list[Component]) -> dict[str, Component]:
        """Returns those that are found in normalized text, by their spelling there."""
        self._raw = AddedTokens({t["content"]: t for t in added if not t["normalized"]})
        normalized = {self._normalize(t["content"]): t for t in added if t["normalized"]}
        self._normalized = AddedTokens(normalized)
        return normalized

    def _twin_with(self, names: Mapping[int, str]) -> Twin:
        renamed = {
            id: {"id": self.size + id, "content": name, "normalized": False}
            for id, name in names.items()
        }
        twin = copy.copy(self)
        twin._look_for([token | renamed.get(token["id"], {}) for token in self._listed])
        return lambda text: twin.encode(text, False), {self.size + id: id for id in names}

    def _parts(self, text: str) -> Iterator[str | int]:
        for part in self._raw.split(text):
            if isinstance(part, int):
                yield part
            else:
                yield from self._normalized.split(self._normalize(part))


def _read_frame(stage: Component | None) -> tuple[list[int], list[int]]:
    """The tokens that the post-processors put before and after a text."""
    prefix: list[int] = []
    suffix: list[int] = []
    for step in flatten(stage, "processors"):
        if step["type"] == "TemplateProcessing":
            sides: list[list[int]] = [[]]
            for item in step["single"]:
                if "Sequence" in item:
                    sides.append([])
                else:
                    sides[-1] += map(int, step["special_tokens"][item["SpecialToken"]["id"]]["ids"])
            if len(sides) != 2:
                raise Unsupported("a TemplateProcessing that does not hold the text once")
            prefix, suffix = sides[0] + prefix, suffix + sides[1]
        elif step["type"] != "ByteLevel":  # which moves only offsets
            raise Unsupported(f"the post-processor {step['type']}")
    return prefix, suffix
