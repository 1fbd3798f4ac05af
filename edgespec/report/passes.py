"""The cost of one pass by its rows, ours and the peers' in turn."""

from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from time import perf_counter

from edgespec.report.figures import PassCost
from edgespec.report.peers import Peer
from edgespec.runtime.sequence import CachedSequence

ROWS = (1, 2, 4, 8, 12, 16)
CONTEXT_TOKENS = 256
_REPEATS = 9


def pass_seconds(sequence: CachedSequence, rows: int, context_tokens: int) -> float:
    filler = [0] * context_tokens  # which tokens the cache holds makes no difference
    sequence.extend(filler[sequence.rewind(filler) :], 0, bool)
    sequence.backend.end_prompt()
    for _ in range(2):  # the first wakes the threads, as the last round would have
        started = perf_counter()
        sequence.backend.forward([0] * rows, range(-1, rows - 1), rows)
        seconds = perf_counter() - started
        sequence.backend.commit([])
    return seconds


def measure_passes(
    target: CachedSequence,
    peers: Mapping[str, Peer],
    context_tokens: int,
    progress: Callable[[float], None],
) -> list[PassCost]:
    context_tokens = min(context_tokens, target.backend.context // 2)
    sizes = [rows for rows in ROWS if context_tokens + rows <= target.backend.context]
    engines: dict[str, Callable[[int, int], float | None]] = {
        "edgespec": partial(pass_seconds, target),
        **{name: peer.pass_seconds for name, peer in peers.items()},
    }
    readings: dict[tuple[str, int], list[float]] = {}
    for repeat in range(_REPEATS):
        for rows in sizes:
            for engine, measure in engines.items():
                if (seconds := measure(rows, context_tokens)) is not None:
                    readings.setdefault((engine, rows), []).append(seconds)
        progress((repeat + 1) / _REPEATS)
    return [
        PassCost(engine, context_tokens, rows, median(seconds))
        for (engine, rows), seconds in sorted(readings.items())
    ]
