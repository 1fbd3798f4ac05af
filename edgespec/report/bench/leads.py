"""Our ratio to the fastest of all peers' methods, on each figure."""

from collections.abc import Iterator
from operator import attrgetter

from edgespec.report.bench import figures
from edgespec.report.bench.figures import DECODING, DEFAULT, OURS, PREFILL, REQUESTS, Lead, Report
from edgespec.report.bench.summary import ratio_interval

_SPEEDS = {DECODING: "tokens_per_second", PREFILL: "prompt_tokens_per_second"}


def leads(report: Report) -> list[Lead]:
    return [*_on_prompts(report), *_at_long_context(report)]


def _on_prompts(report: Report) -> Iterator[Lead]:
    rows = figures.rows_of(report)
    theirs = [row for row in rows.values() if figures.engine_of(report, row.method) != OURS]
    if not theirs or not (ours := rows.get(DEFAULT)):
        return
    for figure in (DECODING, REQUESTS, PREFILL):
        # Every method's speed-up on whole requests is over the same plain decoding.
        value = attrgetter(_SPEEDS.get(figure, "request_speedup"))
        best = max(theirs, key=value)
        if ratio := figures.ratio(value(ours), value(best)):
            ends = ratio_interval(ratio, ours.prompt_speeds, best.prompt_speeds)
            yield Lead(
                figure,
                None,
                ratio,
                figures.engine_of(report, best.method),
                best.method,
                (value(ours), value(best)) if figure in _SPEEDS else None,
                ends if figure == DECODING else None,
            )


def _at_long_context(report: Report) -> Iterator[Lead]:
    for ours in (each for each in report.long_context if each.engine == OURS):
        length = ours.prompt_tokens
        theirs = [e for e in report.long_context if e.prompt_tokens == length and e.engine != OURS]
        for figure in (PREFILL, DECODING) if theirs else ():
            value = attrgetter(_SPEEDS[figure])
            best = max(theirs, key=value)
            if ratio := figures.ratio(value(ours), value(best)):
                speeds = value(ours), value(best)
                yield Lead(figure, length, ratio, best.engine, f"{best.engine} plain", speeds, None)
