"""How a long job tells of its progress."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator

from edgespec.terminal import harmless, is_terminal

Progress = Callable[[str, float], None]  # a stage's name, and the share of it that is done
Listener = Callable[[str, int, int], object]  # a user's: a stage's name, steps done, steps in all

_STEPS = 1000


def silent(stage: str, share: float) -> None:
    pass


def by_bytes(progress: Progress, stage: str) -> Callable[[int, int], None]:
    return lambda done, total: progress(stage, done / total)


def in_steps(listener: Listener) -> Progress:
    def tell(stage: str, share: float) -> None:
        listener(stage, int(_STEPS * min(share, 1)), _STEPS)

    return tell


@contextlib.contextmanager
def on_terminal() -> Iterator[Progress]:
    """Bars on stderr if it is a terminal, from the first stage on. Elsewhere, nothing."""
    with contextlib.ExitStack() as closing:
        bars: list[Progress] = []

        def show(stage: str, share: float) -> None:
            if not bars:
                bars.append(closing.enter_context(_bars()))
            bars[0](stage, share)

        # A frozen program may lack rich.
        yield show if is_terminal(sys.stderr) and importlib.util.find_spec("rich") else silent


@contextlib.contextmanager
def _bars() -> Iterator[Progress]:
    import rich.progress
    from rich.console import Console

    tasks: dict[str, rich.progress.TaskID] = {}
    shown: dict[str, int] = {}

    def show(stage: str, share: float) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(harmless(stage), total=100)
        if shown.get(stage) != (percent := int(100 * min(share, 1))):
            shown[stage] = percent
            bars.update(tasks[stage], completed=percent, refresh=True)

    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # a refreshing thread would disturb a benchmark
        redirect_stdout=False,
    ) as bars:
        yield show
