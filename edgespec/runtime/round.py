"""One round of decoding. Plain decoding is the round whose tree is only its root."""

from collections.abc import Collection
from dataclasses import dataclass
from time import perf_counter

from edgespec.backends.contract import Logits
from edgespec.runtime.sampling import Sampler
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.planner import Planner
from edgespec.runtime.speculate.tree import Tree, root_of


@dataclass(frozen=True)
class Round:
    tokens: list[int]  # all but the last were guessed
    logits: list[Logits]  # from which each was chosen
    guesses: int
    depth: int  # of the deepest guess


def decode_round(
    target: CachedSequence,
    history: list[int],
    room: int,
    sampler: Sampler,
    planner: Planner | None,
    stop_tokens: Collection[int],
) -> Round:
    """Add from 1 to `room` tokens to `history`, all of which but the last is in the cache."""
    tree = planner.propose(history, room) if planner else Tree([root_of(history)])

    started = perf_counter()
    logits = target.forward(tree.tokens, tree.parents, len(tree.tokens))
    seconds = perf_counter() - started

    # Each token is chosen just as plain decoding would. Guesses only decide how far one pass goes.
    path: list[int] = []
    row: int | None = 0
    while row is not None:
        path.append(row)
        history.append(token := sampler.choose(logits[row]))
        row = None if token in stop_tokens else tree.row_after(row, token)

    target.commit(path, [tree.tokens[row] for row in path])
    if planner:
        planner.learn(history, tree, path, logits, seconds)
    return Round(
        tokens=history[-len(path) :],
        logits=[logits[row] for row in path],
        guesses=len(tree.nodes) - 1,
        depth=max(node.depth for node in tree.nodes),
    )
