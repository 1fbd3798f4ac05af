"""What a pass costs: by its rows, ours and the peers' in turn, and by the draft's head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from time import perf_counter

from edgespec.report.bench.figures import PassCost, TrimPoint
from edgespec.report.bench.summary import Case, decoding_speed, mbsu, tokens_a_pass
from edgespec.report.bench.trials import Runner, Trial
from edgespec.report.peers import Peer
from edgespec.runtime.sequence import CachedSequence
from edgespec.sources import DraftHead

ROWS = (1, 2, 4, 8, 12, 16)
CONTEXT_TOKENS = 256
_REPEATS = 9
_SHORTEST_CASES = 4
_PASS_REPEATS = 5
_PASS_CONTEXT = 64


def pass_seconds(sequence: CachedSequence, rows: int, context_tokens: int) -> float:
    sequence.prefill([0] * context_tokens)  # which tokens the cache holds makes no difference
    sequence.end_prompt()
    for _ in range(2):  # the first wakes the threads, as the last round would have
        started = perf_counter()
        sequence.forward([0] * rows, range(-1, rows - 1), rows)
        seconds = perf_counter() - started
        sequence.cache.commit([])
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


def sweep_head_sizes(
    runner: Runner,
    cases: Sequence[Case],
    answers: Sequence[Sequence[int]],
    max_tokens: int,
    progress: Callable[[float], None],
) -> list[TrimPoint]:
    """Coverage is over all the `answers`. Speed is over the few cases with the shortest prompts.

    A trained head has no pass that could be timed without its target.
    """
    draft, stored = runner.draft, runner.model.draft_source
    if not (runner.can_trim and draft and stored) or isinstance(stored, DraftHead):
        return []
    whole = len(draft.ranking)
    own = runner.own_head_rows or whole
    sizes = sorted({max(whole // share, 1) for share in (32, 8, 2, 1)} | {own})
    long_answers = [i for i, answer in enumerate(answers) if 2 * len(answer) > max_tokens]
    timed = sorted(long_answers or range(len(cases)), key=lambda i: len(cases[i].prompt))
    timed = timed[:_SHORTEST_CASES]
    trials: dict[int, list[Trial]] = {size: [] for size in sizes}
    seconds: dict[int, list[float]] = {size: [] for size in sizes}
    context = min(_PASS_CONTEXT, draft.backend.context - 1)
    sequence = CachedSequence(draft.backend)
    for turn, index in enumerate(timed):
        for size in sizes[::-1] if turn % 2 else sizes:
            rows = size % whole
            trials[size].append(runner.answer(cases[index].prompt, max_tokens, head_rows=rows))
            seconds[size] += [pass_seconds(sequence, 1, context) for _ in range(_PASS_REPEATS)]
        progress((turn + 1) / len(timed))
    runner.use_head(runner.own_head_rows)
    prompts, spelt = (
        [[piece for token in text for piece in draft.pieces(token)] for text in texts]
        for texts in ([case.prompt for case in cases], answers)
    )

    def headless(trial: Trial) -> Trial:
        passes = trial.stats.draft_passes if trial.stats else 0
        return replace(trial, draft_bytes=passes * stored.facts.body_bytes)

    return [
        TrimPoint(
            rows=size,
            chosen=size == own,
            coverage=_coverage(set(draft.ranking[:size]), prompts, spelt),
            draft_bytes=stored.facts.pass_bytes(size),
            draft_pass_seconds=median(seconds[size]),
            tokens_a_pass=tokens_a_pass(trials[size]),
            mbsu=mbsu(trials[size], runner.model.source.facts.pass_bytes()),
            tokens_per_second=decoding_speed(trials[size]),
            headless_mbsu=mbsu(
                list(map(headless, trials[size])), runner.model.source.facts.pass_bytes()
            ),
        )
        for size in sizes
    ]


def _coverage(head: set[int], prompts: list[list[int]], answers: list[list[int]]) -> float:
    missed = sum(
        len(set(answer) - head - set(prompt))  # once written, a token is in the head too
        for prompt, answer in zip(prompts, answers, strict=True)
    )
    return 1 - missed / sum(map(len, answers))
