"""Turns timed answers into a report's rows, and says how far their ratios can be trusted."""

import dataclasses
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from statistics import median
from typing import TypeVar

from edgespec.report.bench.figures import ALL, LongContext, Report, Row
from edgespec.report.bench.trials import Trial
from edgespec.report.peers.contract import Timing

# Student's t at 97.5%, by degrees of freedom. Past these, the formula below is within 1%.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78}
_IDLE_FIELDS = (3, 4)  # of a CPU's line in /proc/stat; stolen time counts as busy

Prefilled = TypeVar("Prefilled", Row, LongContext)


@dataclass(frozen=True)
class Case:
    category: str
    prompt: list[int]


@dataclass(frozen=True)
class Series:
    """One method's answers, in the order of the cases."""

    timings: list[Timing]
    baseline: str  # the method that its speed is compared with
    twin: str  # the method whose tokens it should repeat


def summarize(
    cases: Sequence[Case],
    series: Mapping[str, Series],
    *,
    target_bytes: int,
    bandwidth: float,
    peak_memory: Mapping[str, int],
) -> list[Row]:
    def row(method: str, category: str) -> Row:
        chosen = [i for i, case in enumerate(cases) if category in (case.category, ALL)]
        own, baseline, twin = (
            [series[name].timings[i] for i in chosen]
            for name in (method, series[method].baseline, series[method].twin)
        )
        speeds = [decoding_speed([timing]) for timing in own if timing.decode_seconds] or [0.0]
        prompt_tokens = sum(len(cases[i].prompt) for i in chosen)
        ours = [timing for timing in own if isinstance(timing, Trial)]
        stats = [trial.stats for trial in ours if trial.stats]
        passes, seconds = sum(s.target_passes for s in stats), sum(t.decode_seconds for t in own)
        traffic = sum(trial.target_bytes + trial.draft_bytes for trial in ours)
        busy = sum(trial.backend_seconds or 0 for trial in ours)
        passes_by_depth = _sum_columns(s.drafted_by_depth for s in stats)
        return Row(
            category=category,
            method=method,
            tokens_per_second=decoding_speed(own),
            spread=(min(speeds), max(speeds)),
            speedup=_ratio(decoding_speed(own), decoding_speed(baseline)),
            request_speedup=_ratio(_request_speed(own), _request_speed(baseline)),
            first_token_seconds=median(timing.prefill_seconds for timing in own),
            prompt_tokens_per_second=_ratio(prompt_tokens, sum(t.prefill_seconds for t in own)),
            tokens_a_pass=tokens_a_pass(own) or None,
            rows_a_pass=1 + sum(s.drafted for s in stats) / passes if passes else None,
            draft_passes_a_round=sum(s.draft_passes for s in stats) / passes if passes else None,
            acceptance_by_depth=[
                accepted / drafted
                for accepted, drafted in zip(
                    _sum_columns(s.accepted_by_depth for s in stats),
                    passes_by_depth,
                    strict=True,
                )
            ]
            or None,
            mbsu=mbsu(ours, target_bytes) if passes else None,
            bytes_a_token=traffic / _decoded(own) if passes else None,
            bandwidth_share=traffic / seconds / bandwidth if passes else None,
            python_share=1 - busy / seconds if busy and passes else None,
            peak_memory_bytes=peak_memory.get(category) if ours else None,
            identical=all(a.agrees_with(b) for a, b in zip(own, twin, strict=True)),
            drafted=sum(s.drafted for s in stats) if stats else None,
            passes_by_depth=passes_by_depth or None,
            prompt_speeds=[decoding_speed([timing]) for timing in own],
        )

    rows = []
    for method in series:
        parts = [row(method, name) for name in dict.fromkeys(case.category for case in cases)]
        means = {
            field: _geometric_mean(getattr(part, field) for part in parts)
            for field in ("tokens_per_second", "speedup", "request_speedup")
        }
        whole = dataclasses.replace(row(method, ALL), **means)  # type: ignore[arg-type]
        if whole.mbsu:
            whole = dataclasses.replace(whole, mbsu=_geometric_mean(p.mbsu or 0 for p in parts))
        rows += [*parts, whole]
    speeds = {(each.method, each.category): each.prompt_speeds for each in rows}

    def with_interval(row: Row) -> Row:
        base = speeds[series[row.method].baseline, row.category]
        interval = ratio_interval(row.speedup, row.prompt_speeds, base)
        return dataclasses.replace(row, speedup_interval=interval)

    return list(map(with_interval, rows))


def with_peak_shares(report: Report) -> Report:
    """A row's multiply-adds are the weights that it goes through. Attention is left out."""
    if not (peak := report.device.int8_peak):
        return report
    work = report.workload
    peak_seconds = work.body_weights / peak  # of a prompt's token

    def with_share(each: Prefilled) -> Prefilled:
        share = each.prompt_tokens_per_second * peak_seconds
        return dataclasses.replace(each, prefill_peak_share=share)

    return dataclasses.replace(
        report,
        rows=[with_share(row) for row in report.rows],
        long_context=[with_share(each) for each in report.long_context],
        pass_costs=[
            dataclasses.replace(c, peak_share=c.rows * work.target_weights / c.seconds / peak)
            for c in report.pass_costs
        ],
    )


def decoding_speed(timings: Sequence[Timing]) -> float:
    return _ratio(_decoded(timings), sum(timing.decode_seconds for timing in timings))


def tokens_a_pass(timings: Sequence[Timing]) -> float:
    return _ratio(_decoded(timings), sum(timing.target_passes or 0 for timing in timings))


def mbsu(trials: Sequence[Trial], target_bytes: int) -> float:
    """tau / (c * gamma + 1), which is the tokens gained for each reading of the target's bytes."""
    draft_share = sum(trial.draft_bytes for trial in trials) / target_bytes
    return _ratio(_decoded(trials), sum(t.target_passes or 0 for t in trials) + draft_share)


def _decoded(timings: Sequence[Timing]) -> int:
    return sum(len(timing.tokens) - 1 for timing in timings)


def _request_speed(timings: Sequence[Timing]) -> float:
    seconds = sum(timing.prefill_seconds + timing.decode_seconds for timing in timings)
    return _ratio(sum(len(timing.tokens) for timing in timings), seconds)


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


def _geometric_mean(values: Iterable[float]) -> float:
    """A category whose answers were all one token long has no speed, and is left out."""
    logs = [math.log(value) for value in values if value > 0]
    return math.exp(sum(logs) / len(logs)) if logs else 0.0


def _sum_columns(rows: Iterable[Sequence[int]]) -> list[int]:
    return [sum(column) for column in zip_longest(*rows, fillvalue=0)]


def ratio_interval(
    ratio: float | None, speeds: Sequence[float], base: Sequence[float]
) -> tuple[float, float] | None:
    """95%, from how much the ratio varies between prompts."""
    logs = [math.log(a / b) for a, b in zip(speeds, base, strict=False) if a and b]
    if not ratio or len(logs) < 2:
        return None
    t = _T.get(len(logs) - 1, 1.96 + 2.4 / (len(logs) - 2 or 1))
    factor = math.exp(t * statistics.stdev(logs) / math.sqrt(len(logs)))
    return ratio / factor, ratio * factor


def watch_contention(threads: int) -> Callable[[], float]:
    """The result tells how many of the cores that `threads` need other programs have had since."""
    if (before := _others_seconds()) is None:
        # Elsewhere only the past minute's load is known, and that was partly our own loading.
        load = os.getloadavg()[0] - 1 if hasattr(os, "getloadavg") else 0
        return lambda: max(load - max((os.cpu_count() or 1) - threads, 0), 0)
    started, spare = time.monotonic(), max(len(os.sched_getaffinity(0)) - threads, 0)

    def contended() -> float:
        seconds = max(time.monotonic() - started, 0.25)  # the kernel counts in hundredths
        return max(((_others_seconds() or before) - before) / seconds - spare, 0)

    return contended


def _others_seconds() -> float | None:
    try:
        ours = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}
        lines = [line.split() for line in Path("/proc/stat").read_text("ascii").splitlines()]
    except (AttributeError, OSError):
        return None
    counts = (enumerate(line[1:9]) for line in lines if line and line[0] in ours)
    ticks = sum(int(count) for line in counts for i, count in line if i not in _IDLE_FIELDS)
    used = os.times()  # a peer's server has ended by the time that its answer is given
    ours_seconds = time.process_time() + used.children_user + used.children_system
    return ticks / os.sysconf("SC_CLK_TCK") - ours_seconds
