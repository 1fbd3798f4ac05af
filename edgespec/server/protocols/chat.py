"""OpenAI's chat completions."""

import itertools
from collections import deque
from typing import Annotated, Any

from msgspec import Meta

from edgespec.errors import UsageError
from edgespec.runtime.model import Model
from edgespec.runtime.results import Chunk
from edgespec.runtime.settings import MAX_LOGPROBS
from edgespec.server import jobs
from edgespec.server.bodies import Body, field, objects
from edgespec.server.replies import ChoicesReply, finite
from edgespec.text.stream import TextStream

TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Choices = Annotated[int, Meta(ge=1, le=jobs.MAX_CHOICES)]


def read_job(body: Body, model: Model) -> jobs.Job:
    if not (messages := objects(body, "messages")):
        raise UsageError("messages must be a list of at least one message")
    keywords = jobs.sampling_keywords(body, model) | jobs.thinking_keywords(body) | _tools(body)
    top_count = field(body, "top_logprobs", TopCount, 0)
    if field(body, "logprobs", bool):
        keywords["logprobs"] = top_count
    elif top_count:
        raise UsageError("top_logprobs needs logprobs to be true")
    return jobs.Job(
        list(map(_message, messages)),
        jobs.for_agents(keywords, model),
        field(body, "stream", bool, False),
        field(body, "n", Choices, 1),
        field(body, "parallel_tool_calls", bool, True),
    )


def _message(message: Body) -> Body:
    thought = message.get("reasoning_content") or field(message, "reasoning", str)
    return message | {"role": jobs.chat_role(message), "reasoning_content": thought}


def _tools(body: Body) -> dict[str, Any]:
    functions = list(map(_function, objects(body, "tools")))
    match choice := body.get("tool_choice"):
        case {"type": "allowed_tools", "allowed_tools": dict(allowed)}:
            names = [_function(tool)["name"] for tool in objects(allowed, "tools")]
            return jobs.tool_keywords(functions, field(allowed, "mode", str), names)
        case {"function": function}:
            return jobs.tool_keywords(functions, function)
    return jobs.tool_keywords(functions, choice)


def _function(tool: Body) -> Body:
    match tool:
        case {"type": "function", "function": {"name": str()} as function}:
            return dict(function)
    raise UsageError('a tool must be {"type": "function", "function": {"name": ...}}')


class ChatReply(ChoicesReply):
    id_prefix, whole_kind, event_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: Model, body: Body) -> None:
        super().__init__(model, read_job(body, model), body)
        self._begun: set[int] = set()
        is_marked = field(self._options, "include_guesses", bool)
        self._marks = [_Marks(model) for _ in range(self.job.choices) if is_marked]

    def _event_choice(self, choice: int, chunk: Chunk) -> Body:
        # The role comes in the first delta only: clients concatenate them.
        delta: Body = {} if choice in self._begun else {"role": "assistant"}
        self._begun.add(choice)
        delta["content"], first = chunk.answer, self._calls[choice]
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if calls := self._new_calls(choice, chunk):
            delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls, first)]
        marked = {"spans": self._marks[choice].spans(chunk)} if self._marks else {}
        return {"delta": delta, **self._ending(chunk), **marked}

    def _whole_choice(self, choice: int, chunk: Chunk) -> Body:
        message: Body = {"role": "assistant", "content": chunk.answer}
        if chunk.reasoning:
            message["reasoning_content"] = chunk.reasoning
        if calls := self._new_calls(choice, chunk):
            message.update(content=chunk.answer or None, tool_calls=calls)
        return {"message": message, **self._ending(chunk)}

    def _ending(self, chunk: Chunk) -> Body:
        reason: str | None = chunk.result.finish_reason if chunk.result else None
        if chunk.result and chunk.result.tool_calls and reason == "stop":
            reason = "tool_calls"
        return {"logprobs": self._logprobs(chunk), "finish_reason": reason}

    def _logprobs(self, chunk: Chunk) -> Body | None:
        if chunk.logprobs is None:
            return None
        content = [
            self._scored(entry.token, entry.logprob)
            | {"top_logprobs": [self._scored(*alternative) for alternative in entry.top]}
            for entry in self._without_end(chunk.logprobs)
        ]
        return {"content": content}

    def _scored(self, token: int, logprob: float) -> Body:
        spelt = list(self.model.codec.tokenizer.token_bytes(token))
        return {"token": self._spelling(token), "logprob": finite(logprob), "bytes": spelt}


class _Marks:
    """Which letters were drafted. An answer can lag its tokens, so the marks wait in a queue."""

    def __init__(self, model: Model) -> None:
        self._speller = TextStream(model.codec.tokenizer)
        self._waiting: deque[tuple[str, bool]] = deque()

    def spans(self, chunk: Chunk) -> list[Body]:
        waiting = self._waiting
        for token, drafted in zip(chunk.tokens, chunk.guessed, strict=True):
            waiting.extend((letter, drafted) for letter in self._speller.push(token))
        self._take(chunk.reasoning)
        runs = itertools.groupby(self._take(chunk.answer), lambda marked: marked[1])
        return [{"text": "".join(x for x, _ in run), "guessed": drafted} for drafted, run in runs]

    def _take(self, text: str) -> list[tuple[str, bool]]:
        """What lies before the text, such as a tag, is passed over."""
        waiting = self._waiting
        for _ in range("".join(letter for letter, _ in waiting).find(text)):
            waiting.popleft()
        return [(letter, bool(waiting) and waiting.popleft()[1]) for letter in text]
