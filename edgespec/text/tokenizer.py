"""A tokenizer.json, through the tokenizers package where there is one and it is lean enough."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edgespec.errors import EdgespecError
from edgespec.integrity import OpenFile
from edgespec.text.aliases import Aliases, Twin
from edgespec.text.contract import (
    ALPHABET,
    FALLBACK_BYTE,
    Added,
    Tokenizer,
    as_opening,
    check_unicode,
    hidden_ids,
)
from edgespec.text.description import (
    LARGE_VOCABULARY,
    InMemory,
    TokenizerFile,
    read_description,
    release_freed_memory,
    rewritten,
    unreadable,
)

# Parsing takes time, so only files with version 2.0's key, or a setting that we refuse, are parsed.
_NEEDS_READING = re.compile(rb'"(?:piece_normalizer"|continuing_subword_prefix"\s*:\s*"[^"])')


def load_tokenizer(source: str | Path | TokenizerFile) -> Tokenizer:
    file = OpenFile(Path(source)) if isinstance(source, str | Path) else source
    tokenizer = _read(file)
    release_freed_memory()
    return tokenizer


def _read(file: TokenizerFile) -> Tokenizer:
    try:
        import tokenizers
    except ImportError:  # Android has no wheel of it
        return _read_in_python(file)
    if (content := file.read()).count(b'":') > LARGE_VOCABULARY:  # nearly all its keys are tokens
        # Our reader takes half the memory, and needs no second copy for aliases.
        with contextlib.suppress(EdgespecError):
            return _read_in_python(InMemory(file.path, content))
    if _NEEDS_READING.search(content):
        content = rewritten(file, read_description(file)).content
    try:
        return _JsonTokenizer(file, tokenizers.Tokenizer.from_str(content.decode("utf-8-sig")))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a Rust panic is not an Exception
        raise unreadable(file, error) from error


def _read_in_python(file: TokenizerFile) -> Tokenizer:
    from edgespec.text.fallback import read_tokenizer

    return read_tokenizer(file)


class _JsonTokenizer:
    def __init__(self, file: TokenizerFile, loaded: Any) -> None:
        self._file, self._aliases = file, Aliases()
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
        self.added = {id: Added(token.content, token.special) for id, token in added.items()}
        self.special_ids = hidden_ids(self.added)
        self._pieces: dict[int, bytes] = {}
        self.size: int = max(self._library.get_vocab_size(False), max(added, default=-1) + 1)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        check_unicode(text)
        try:
            return list(self._library.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # the library raises plain Exception
            raise EdgespecError(f"the tokenizer cannot encode this text: {error}") from error

    def encode_parts(self, parts: Sequence[str | int], controls: frozenset[int]) -> list[int]:
        return self._aliases.encode(self, self._twin_with, parts, controls)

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

    def _twin_with(self, names: Mapping[int, str]) -> Twin:
        description = read_description(self._file)
        description["post_processor"] = None
        ids = {token.text: id for id, token in self.added.items()}
        for token in description["added_tokens"]:
            if (id := ids.get(token["content"], -1)) in names:
                token.update(content=names[id], normalized=False, single_word=False)
                ids[names[id]] = id
        # The library numbers added tokens afresh where the vocabulary lacks their names.
        first, vocabulary = len(description["model"]["vocab"]), description["model"]["vocab"]
        fresh = [t for t in description["added_tokens"] if t["content"] not in vocabulary]
        for place, token in enumerate(fresh, first):
            token["id"] = place
        twin = load_tokenizer(rewritten(self._file, description))
        real_ids = {id: ids[token.text] for id, token in twin.added.items()}
        return lambda text: twin.encode(text, False), real_ids

    def _spell(self, id: int) -> bytes:
        name: str | None = self._library.id_to_token(id)
        if name is None:
            return b""
        if id in self.special_ids or (self._byte_level and id in self.added):
            return name.encode()
        if self._byte_level and all(letter in ALPHABET for letter in name):
            return bytes(ALPHABET[letter] for letter in name)
        if self._byte_fallback and (byte := FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        # Decoders treat the first token specially, so read the second of a pair.
        return self._library_text([id, id])[len(self._library_text([id])) :].encode()

    def _library_text(self, ids: list[int]) -> str:
        return str(self._library.decode(ids, skip_special_tokens=False))
