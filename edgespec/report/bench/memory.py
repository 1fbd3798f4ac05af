"""Peak memory and load time, measured in a fresh process that holds nothing but the model."""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from time import perf_counter

from edgespec.device import can_start_python, peak_memory_bytes
from edgespec.errors import EdgespecError
from edgespec.loading import Loading, load
from edgespec.report.bench.figures import ALL
from edgespec.report.bench.summary import Case


def measure_memory(
    loading: Loading, cases: Sequence[Case], max_tokens: int
) -> tuple[float, dict[str, int]]:
    """The seconds that loading took, and the peak after each category's longest prompt."""
    if not can_start_python():
        # This process's peak is not the model's, so none is given.
        started = perf_counter()
        with load(**dataclasses.asdict(loading)):
            return perf_counter() - started, {}
    longest = {case.category: case.prompt for case in sorted(cases, key=lambda c: len(c.prompt))}
    prompts = sorted(longest.items(), key=lambda item: len(item[1]))
    job = {"loading": dataclasses.asdict(loading), "prompts": prompts, "max_tokens": max_tokens}
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps(job, default=os.fspath),
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise EdgespecError(f"the process that measures memory failed: {cause}")
    seconds, peaks = json.loads(done.stdout.splitlines()[-1])
    return seconds, {category: peak for category, peak in peaks.items() if peak}


def _measure_here() -> None:
    job, started = json.load(sys.stdin), perf_counter()
    with load(**job["loading"]) as model:
        seconds, peaks = perf_counter() - started, {}
        for category, prompt in job["prompts"]:
            model.generate(prompt, raw=True, max_tokens=job["max_tokens"])
            peaks[category] = peaks[ALL] = peak_memory_bytes()
    print(json.dumps([seconds, peaks]))


if __name__ == "__main__":
    _measure_here()
