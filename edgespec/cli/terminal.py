"""What commands show: answers on stdout, and thoughts, progress, notices and speed on stderr."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator

from edgespec.loading import Loading
from edgespec.progress import Progress, on_terminal
from edgespec.runtime.model import Model
from edgespec.runtime.results import Chunk, Result, Stats
from edgespec.terminal import fit_for, is_terminal, obeys_escapes


def say(text: str) -> None:
    print(fit_for(sys.stderr, text), file=sys.stderr)


class Notices(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return fit_for(sys.stderr, f"edgespec: {super().format(record)}")


@contextlib.contextmanager
def progress_display() -> Iterator[Progress]:
    """Bars on a terminal, and a line for each stage in a log."""
    stages: set[str] = set()

    def in_log(stage: str, share: float) -> None:
        if stage not in stages:
            stages.add(stage)
            say(f"{stage}...")

    with _stdout_on_stderr(), on_terminal() as bars:
        yield bars if is_terminal(sys.stderr) else in_log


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
        return loading.open(progress)


def show_answer(model: Model, chunks: Iterable[Chunk]) -> Result:
    is_thinking = False
    for chunk in chunks:
        if chunk.reasoning:
            _show_thought(chunk.reasoning if is_thinking else f"Thinking: {chunk.reasoning}")
            is_thinking = True
        if is_thinking and (chunk.answer or chunk.result):
            _show_thought("\n\n")
            is_thinking = False
        print(fit_for(sys.stdout, chunk.answer), end="\n" if chunk.result else "", flush=True)
    assert chunk.result
    stats = chunk.result.stats
    if chunk.result.finish_reason == "length":
        is_full = stats.prompt_tokens + stats.generated_tokens >= model.context
        limit = f"the context of {model.context} is full" if is_full else "it reached --max-tokens"
        say(f"edgespec: the answer was cut short: {limit}")
    say(speed_line(stats, model.backend))
    return chunk.result


def _show_thought(text: str) -> None:
    text, is_dim = (
        fit_for(sys.stderr, text),
        obeys_escapes(sys.stderr) and "NO_COLOR" not in os.environ,
    )
    print(f"\x1b[2m{text}\x1b[22m" if is_dim else text, end="", file=sys.stderr, flush=True)


def speed_line(stats: Stats, backend: str) -> str:
    line = f"{stats.generated_tokens} tokens"
    if stats.target_passes:
        a_pass = (stats.generated_tokens - 1) / stats.target_passes
        line += f" at {stats.tokens_per_second:.1f} tokens/s, {a_pass:.2f} a pass"
    if stats.near_ties:
        line += f", {stats.near_ties} not the model's own choice"
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    prompt = f"prompt of {stats.prompt_tokens}{cached} in {stats.prefill_seconds:.2f} s"
    return f"{line}; {prompt}; {backend} backend"
