"""edgespec chat"""

import signal
import threading
from typing import Annotated, Any

from edgespec.cli.flags import System
from edgespec.cli.inputs import at_terminal, is_command, read_schema, user_messages
from edgespec.cli.terminal import open_model, say, show_answer
from edgespec.errors import UsageError
from edgespec.loading import Loading
from edgespec.runtime.model import Model
from edgespec.runtime.settings import Settings
from edgespec.text.codec import Messages, latest_turns

_HELP = "/new starts again, /exit leaves, /help shows this, and Ctrl-C stops an answer."


def chat(loading: Loading, settings: Annotated[Settings, "raw"], system: System = None) -> None:
    """Hold a conversation. /new starts again, /exit leaves, and Ctrl-C stops an answer."""
    keywords = vars(settings) | {"json_schema": read_schema(settings.json_schema)}
    opening = [] if system is None else [{"role": "system", "content": system}]
    with open_model(loading) as model:
        if model.codec.template is None:
            raise UsageError("this model has no chat template: use edgespec run --raw")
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
        return show_answer(model, chunks).text
    finally:
        signal.signal(signal.SIGINT, previous)
