"""edgespec chat"""

import signal
import threading

from edgespec.cli import options
from edgespec.cli.inputs import read_schema
from edgespec.cli.messages import at_terminal, is_command, user_messages
from edgespec.cli.terminal import open_model, say, show_answer
from edgespec.errors import UsageError
from edgespec.loading import Loading
from edgespec.runtime.model import Model
from edgespec.runtime.settings import Keywords, Settings
from edgespec.text.codec import Messages, latest_turns

_HELP = "/new starts again, /exit leaves, /help shows this, and Ctrl-C stops an answer."


def chat(
    source: options.Source,
    system: options.System = None,
    draft: options.Draft = None,
    backend: options.Backend = "auto",
    provider: options.Provider = None,
    draft_provider: options.DraftProvider = None,
    threads: options.Threads = None,
    context: options.Context = None,
    kv: options.Kv = None,
    max_tokens: options.AnswerLimit = None,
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


def _show_answer(model: Model, messages: Messages, keywords: Keywords) -> str:
    cancel = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: cancel.set())
    try:
        chunks = model.stream(messages, **(keywords | Keywords(cancel=cancel)))
        return show_answer(model, chunks).text
    finally:
        signal.signal(signal.SIGINT, previous)
