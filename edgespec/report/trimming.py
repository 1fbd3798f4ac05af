"""What the size of the draft's head does to coverage and to speed."""

from collections.abc import Callable, Sequence
from statistics import median

from edgespec.report.figures import TrimPoint
from edgespec.report.passes import pass_seconds
from edgespec.report.summary import Case, decoding_speed, mbsu, tokens_a_pass
from edgespec.report.trials import Runner, Trial

_SHORTEST_CASES = 4
_PASS_REPEATS = 5
_PASS_CONTEXT = 64


def sweep_head_sizes(
    runner: Runner,
    cases: Sequence[Case],
    answers: Sequence[Sequence[int]],
    max_tokens: int,
    progress: Callable[[float], None],
) -> list[TrimPoint]:
    """Coverage is over all the `answers`. Speed is over the few cases with the shortest prompts."""
    draft, stored = runner.parts.draft, runner.parts.draft_source
    if not (runner.can_trim and draft and stored):
        return []
    whole = len(runner.ranking)
    own = runner.own_head_rows or whole
    sizes = sorted({max(whole // share, 1) for share in (32, 8, 2, 1)} | {own})
    long_answers = [i for i, answer in enumerate(answers) if 2 * len(answer) > max_tokens]
    timed = sorted(long_answers or range(len(cases)), key=lambda i: len(cases[i].prompt))
    timed = timed[:_SHORTEST_CASES]
    trials: dict[int, list[Trial]] = {size: [] for size in sizes}
    seconds: dict[int, list[float]] = {size: [] for size in sizes}
    context = min(_PASS_CONTEXT, draft.sequence.backend.context - 1)
    for turn, index in enumerate(timed):
        for size in sizes[::-1] if turn % 2 else sizes:
            rows = size % whole
            trials[size].append(runner.answer(cases[index].prompt, max_tokens, head_rows=rows))
            seconds[size] += [
                pass_seconds(draft.sequence, 1, context) for _ in range(_PASS_REPEATS)
            ]
        progress((turn + 1) / len(timed))
    runner.use_head(runner.own_head_rows)
    return [
        TrimPoint(
            rows=size,
            chosen=size == own,
            coverage=_coverage(set(runner.ranking[:size]), cases, answers),
            draft_bytes=stored.facts.pass_bytes(size),
            draft_pass_seconds=median(seconds[size]),
            tokens_a_pass=tokens_a_pass(trials[size]),
            mbsu=mbsu(trials[size], runner.parts.facts.pass_bytes()),
            tokens_per_second=decoding_speed(trials[size]),
        )
        for size in sizes
    ]


def _coverage(head: set[int], cases: Sequence[Case], answers: Sequence[Sequence[int]]) -> float:
    missed = sum(
        len(set(answer) - head - set(case.prompt))  # once written, a token is in the head too
        for case, answer in zip(cases, answers, strict=True)
    )
    return 1 - missed / sum(map(len, answers))
