"""edgespec chat"""

import signal
import threading
from dataclasses import dataclass, replace
from typing import Annotated, Any

from edgespec.cli.flags import System
from edgespec.cli.inputs import at_terminal, is_command, user_messages, with_files_read
from edgespec.cli.terminal import open_model, say, show_answer
from edgespec.errors import UsageError
from edgespec.loading import Loading
from edgespec.options import option
from edgespec.runtime.model import Model
from edgespec.runtime.settings import Settings
from edgespec.text.codec import SAMPLING_DEFAULTS, Messages, latest_turns

_HELP = "/new starts again, /exit leaves, /help shows this, and Ctrl-C stops an answer."


@dataclass(frozen=True)
class Sampling:
    """Where a flag is not given, the model's own advice counts."""

    temperature: float | None = option(None, "0 is greedy. By default, the model's advice, or 0.")
    top_k: int | None = option(None, "Sample from this many likeliest tokens. 0 is all.")
    top_p: float | None = option(None, "Sample from the likeliest tokens up to this share.")
    min_p: float | None = option(None, "Drop tokens below this share of the likeliest.")
    repetition_penalty: float | None = option(None, "On prompt and answer. 1 is none.")


def chat(
    loading: Loading,
    settings: Annotated[Settings, "raw", *SAMPLING_DEFAULTS],
    sampling: Sampling,
    system: System = None,
) -> None:
    """Hold a conversation. /new starts again, /exit leaves, and Ctrl-C stops an answer."""
    given = {name: value for name, value in vars(sampling).items() if value is not None}
    keywords = with_files_read(replace(settings, **given))
    opening = [] if system is None else [{"role": "system", "content": system}]
    with open_model(loading) as model:
        if model.codec.template is None:
            raise UsageError("this model has no chat template: use edgespec run --raw")
        keywords |= model.codec.sampling | given
        turns: Messages = []
        if at_terminal():
            say(_HELP)
        for line in user_messages():
            if line == "/exit":
                break
            if line == "/new":
                turns = []
                continue
            if is_command(line):
                say(
                    _HELP if line in ("/help", "/?") else f"edgespec: {line} is no command. {_HELP}"
                )
                continue
            try:
                asked = _fitted(model, opening, [*turns, {"role": "user", "content": line}])
                answer = _show_answer(model, opening + asked, keywords)
            except UsageError as error:
                if not at_terminal():
                    raise
                say(f"edgespec: {error}")  # the conversation is worth keeping
            else:
                turns = [*asked, {"role": "assistant", "content": answer}]


def _fitted(model: Model, opening: Messages, turns: Messages) -> Messages:
    """`turns` without the oldest ones, if they would leave too little room for an answer."""
    if len(turns) == 1 or model.codec.fits(opening + turns, model.context * 3 // 4):
        return turns
    # Each cut makes the model read the whole conversation again, so cut deep and seldom.
    kept = latest_turns(model.codec, opening, turns, model.context // 2)
    say(f"edgespec: the context is full; leaving out {len(turns) - len(kept)} old messages")
    return kept


def _show_answer(model: Model, messages: Messages, keywords: dict[str, Any]) -> str:
    cancel = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: cancel.set())
    try:
        keywords["cancel"] = cancel
        chunks = model.stream(messages, **keywords)
        return show_answer(model, chunks).answer
    finally:
        signal.signal(signal.SIGINT, previous)
