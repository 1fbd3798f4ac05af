"""edgespec chat"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from edgespec.cli import options
from edgespec.cli.inputs import read_schema
from edgespec.cli.terminal import open_model, speed_line
from edgespec.errors import UsageError
from edgespec.loading import Loading
from edgespec.runtime.model import Model
from edgespec.runtime.settings import Keywords, Settings

Messages = list[dict[str, str]]


def chat(
    source: options.Source,
    system: Annotated[str | None, Option(help="A system message to begin with.")] = None,
    draft: options.Draft = None,
    backend: options.Backend = "auto",
    provider: options.Provider = None,
    draft_provider: options.DraftProvider = None,
    threads: options.Threads = None,
    context: options.Context = None,
    kv: options.Kv = None,
    max_tokens: options.MaxTokens = 1024,
    stop: options.Stop = None,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = 0,
    top_p: options.TopP = 1.0,
    min_p: options.MinP = 0.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    seed: options.Seed = None,
    speculate: options.Speculate = "auto",
    early_exit: options.EarlyExit = None,
    json_schema: options.JsonSchema = None,
) -> None:
    """Hold a conversation. /new starts again, /exit leaves, and Ctrl-C stops an answer."""
    keywords = Keywords(
        max_tokens=max_tokens,
        stop=stop or (),
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        speculate=speculate,
        early_exit=early_exit,
        json_schema=read_schema(json_schema),
    )
    Settings(**keywords)  # a bad flag should not wait for an export
    opening = [] if system is None else [{"role": "system", "content": system}]
    loading = Loading(source, draft, backend, provider, threads, context, kv, draft_provider)
    with open_model(loading) as model:
        if model.codec.template is None:
            raise UsageError("this model has no chat template: use edgespec run --raw")
        turns: Messages = []
        for line in _typed_lines():
            if line == "/exit":
                break
            if line == "/new":
                turns = []
                continue
            try:
                asked = _fitted(model, opening, [*turns, {"role": "user", "content": line}])
                answer = _show_answer(model, opening + asked, keywords)
            except UsageError as error:
                if not _at_terminal():
                    raise
                print(f"edgespec: {error}", file=sys.stderr)  # the conversation is worth keeping
            else:
                turns = [*asked, {"role": "assistant", "content": answer}]


def _at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()


def _typed_lines() -> Iterator[str]:
    if _at_terminal():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() line editing and history

        print("/new starts again, /exit leaves, and Ctrl-C stops an answer.", file=sys.stderr)
    while True:
        try:
            line = input("\n> " if _at_terminal() else "")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise UsageError(f"the input is not {error.encoding} text") from error
        if line := line.removeprefix("\ufeff").strip():
            yield line


def _fitted(model: Model, opening: Messages, turns: Messages) -> Messages:
    """`turns` without the oldest ones, if they would leave too little room for an answer."""

    def length(first: int) -> int:
        return len(model.codec.encode_prompt(opening + turns[first:]))

    if len(turns) == 1 or length(0) <= model.context * 3 // 4:
        return turns
    # Each cut makes the model read the whole conversation again, so cut deep and seldom.
    last = len(turns) - 1
    first = next((i for i in range(2, last, 2) if length(i) <= model.context // 2), last)
    print(f"edgespec: the context is full; leaving out {first} old messages", file=sys.stderr)
    return turns[first:]


def _show_answer(model: Model, messages: Messages, keywords: Keywords) -> str:
    text = ""
    cancel = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: cancel.set())
    try:
        for chunk in model.stream(messages, **(keywords | Keywords(cancel=cancel))):
            print(chunk.text, end="\n" if chunk.result else "", flush=True)
            if chunk.result:
                text = chunk.result.text
                print(speed_line(chunk.result.stats, model.backend), file=sys.stderr)
    finally:
        signal.signal(signal.SIGINT, previous)
    return text
