"""How far a benchmark's ratios can be trusted."""

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

# Student's t at 97.5%, by degrees of freedom. Past these, the formula below is within 1%.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78}
_IDLE_FIELDS = (3, 4)  # of a CPU's line in /proc/stat; stolen time counts as busy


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
        lines = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    except (AttributeError, OSError):
        return None
    counts = (enumerate(line[1:9]) for line in lines if line and line[0] in ours)
    ticks = sum(int(count) for line in counts for i, count in line if i not in _IDLE_FIELDS)
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
