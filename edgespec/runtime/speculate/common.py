"""Drafting tables that every model starts from: what other models tend to write.

They are kept by each token's text, and so serve any tokenizer. `tools/common_tables.py` makes them.
"""

from functools import cache
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.tables import Tables
from edgespec.errors import EdgespecError
from edgespec.sources import Source
from edgespec.text.contract import Tokenizer

NAME = "common.npz"
LOGPROB_STEP = 1 / 8
_ABSENT = -2  # a key's padding is -1


def drafting_tables(source: Source) -> Tables:
    """An export sees a few thousand tokens, too few to do without the common tables."""
    own, common = source.tables, common_tables(source)
    if own is None or own.successors.shape[1] != common.successors.shape[1]:
        return own or common
    return Tables(  # of two rows with one key, the later counts
        own.ranking,
        np.concatenate([common.keys, own.keys]),
        np.concatenate([common.successors, own.successors]),
        np.concatenate([common.logprobs, own.logprobs]),
    )


def common_tables(source: Source) -> Tables:
    stored, codec, vocabulary = _stored(), source.codec, source.facts.vocabulary
    pieces = stored["pieces"].tobytes().split(b"\0")  # the most used first
    ids = np.full(len(pieces) + 1, _ABSENT, np.int32)
    ids[: min(len(pieces), vocabulary)] = [_id_of(codec.tokenizer, p) for p in pieces[:vocabulary]]
    ids[ids >= vocabulary], ids[-1] = _ABSENT, -1

    keys = ids[stored["keys"]]
    known = (keys != _ABSENT).all(axis=1)
    successors = ids[stored["successors"][known]]
    logprobs = np.where(successors < 0, -np.inf, -LOGPROB_STEP * stored["surprises"][known])
    order = np.argsort(-logprobs, axis=1, kind="stable")

    # The rest follow by id, which is the order in which a tokenizer learnt them.
    always = sorted(t for t in codec.control_tokens if t < vocabulary)
    ranked = np.concatenate([np.array(always, np.int32), ids[ids >= 0], np.arange(vocabulary)])
    return Tables(
        ranked[np.sort(np.unique(ranked, return_index=True)[1])].astype(np.int32),
        keys[known],
        np.take_along_axis(successors, order, 1).clip(0),
        np.take_along_axis(logprobs, order, 1).astype(np.float32),
    )


@cache
def _stored() -> dict[str, NDArray[Any]]:
    with resources.files(__package__).joinpath(NAME).open("rb") as file, np.load(file) as arrays:
        return dict(arrays)


def _id_of(tokenizer: Tokenizer, piece: bytes) -> int:
    text = piece.decode()
    for spelt in (text, f"\n{text}"):  # SentencePiece puts a space before the first
        try:
            ids = tokenizer.encode(spelt, False)
        except EdgespecError:
            break
        if ids and tokenizer.token_bytes(ids[-1]) == piece:
            return ids[-1]
    return _ABSENT
