"""What commands show on stderr: progress, and one line of speed figures."""

import contextlib
import os
import sys
from collections.abc import Iterator

import rich.progress
from rich.console import Console

from edgespec.export.progress import Progress
from edgespec.loading import Loading, load_parts
from edgespec.runtime.model import Model
from edgespec.runtime.results import Stats


@contextlib.contextmanager
def progress_display() -> Iterator[Progress]:
    """Bars on a terminal, and a line for each stage in a log."""
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # a refreshing thread would disturb a benchmark
    )
    tasks: dict[str, rich.progress.TaskID] = {}
    shown: dict[str, int] = {}

    def show(stage: str, share: float) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=100)
            if bars.console.is_terminal:
                bars.start()
            else:
                print(f"{stage}...", file=sys.stderr)
        if shown.get(stage) != (percent := int(100 * min(share, 1))):
            shown[stage] = percent
            bars.update(tasks[stage], completed=percent, refresh=bars.console.is_terminal)

    try:
        with _stdout_on_stderr():
            yield show
    finally:
        if bars.live.is_started:
            bars.stop()


@contextlib.contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """Some drivers print as they load, which must not end up in an answer or in JSON."""
    with contextlib.ExitStack() as restoring:
        with contextlib.suppress(OSError):  # one of the two is closed
            restoring.callback(os.close, stdout := os.dup(1))
            restoring.callback(os.dup2, stdout, 1)
            os.dup2(2, 1)
        yield


def open_model(loading: Loading) -> Model:
    """`edgespec.load`, with a first export's progress shown."""
    with progress_display() as progress:
        return Model(load_parts(loading, progress))


def speed_line(stats: Stats, backend: str) -> str:
    line = f"{stats.generated_tokens} tokens"
    if stats.target_passes:
        a_pass = (stats.generated_tokens - 1) / stats.target_passes
        line += f" at {stats.tokens_per_second:.1f} tokens/s, {a_pass:.2f} a pass"
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    prompt = f"prompt of {stats.prompt_tokens}{cached} in {stats.prefill_seconds:.2f} s"
    return f"{line}; {prompt}; {backend} backend"
