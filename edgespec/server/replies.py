"""Writes a model's chunks as OpenAI-style choices, streamed or whole."""

from __future__ import annotations

import itertools
import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from edgespec.runtime.model import Model
from edgespec.runtime.results import Chunk, Result, TokenLogprob
from edgespec.server.jobs import Body, Job
from edgespec.text.stream import TextStream
from edgespec.text.tool_calls import ToolCallSplitter

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


class Reply(ABC):
    id_prefix: str
    whole_kind: str
    event_kind: str

    def __init__(self, model: Model, job: Job) -> None:
        self.job = job
        self._tokenizer = model.codec.tokenizer
        self._stop_tokens = model.codec.stop_tokens
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model.name,
        }

    def events(self, chunk: Chunk) -> list[Body]:
        """What a streaming client gets for this chunk."""
        header = self._header | {"object": self.event_kind}
        choice = {"index": 0, **self._event_choice(chunk)}
        if chunk.result is None:
            return [header | {"choices": [choice]}]
        events = [header | {"choices": [choice], "stats": _stats(chunk.result)}]
        if self.job.include_usage:
            events.append(header | {"choices": [], "usage": _usage(chunk.result)})
        return events

    def whole(self, result: Result) -> Body:
        """The response to a request that does not stream."""
        chunk = Chunk(result.text, result.tokens, [], result.logprobs, result)
        return self._header | {
            "object": self.whole_kind,
            "choices": [{"index": 0, **self._whole_choice(chunk)}],
            "usage": _usage(result),
            "stats": _stats(result),
        }

    @abstractmethod
    def _event_choice(self, chunk: Chunk) -> Body: ...

    def _whole_choice(self, chunk: Chunk) -> Body:
        return self._event_choice(chunk)

    def _without_end(self, logprobs: list[TokenLogprob]) -> list[TokenLogprob]:
        return [entry for entry in logprobs if entry.token not in self._stop_tokens]

    def _spelling(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


class ChatReply(Reply):
    id_prefix, whole_kind, event_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: Model, job: Job) -> None:
        super().__init__(model, job)
        self._splitter = ToolCallSplitter(job.tool_names)
        self._role = {"role": "assistant"}  # in the first delta only: clients concatenate them
        self._speller = TextStream(self._tokenizer)
        self._letters_drafted: deque[bool] = deque()

    def _event_choice(self, chunk: Chunk) -> Body:
        text, calls, ending = self._read(chunk)
        delta: Body = {**self._role, "content": text}
        self._role = {}
        if calls:
            delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls)]
        if self.job.mark_drafted:
            ending["spans"] = self._spans(chunk, text)
        return {"delta": delta, **ending}

    def _whole_choice(self, chunk: Chunk) -> Body:
        text, calls, ending = self._read(chunk)
        message: Body = {"role": "assistant", "content": text}
        if calls:
            message.update(content=text or None, tool_calls=calls)
        return {"message": message, **ending}

    def _read(self, chunk: Chunk) -> tuple[str, list[Body], Body]:
        text = self._splitter.push(chunk.text)
        calls: list[Body] = []
        reason: str | None = None
        if chunk.result is not None:
            held, calls = self._splitter.finish()
            text += held
            reason = chunk.result.finish_reason
            if calls and reason == "stop":
                reason = "tool_calls"
        if not self.job.parallel_tool_calls:
            del calls[1:]
        return text, calls, {"logprobs": self._logprobs(chunk), "finish_reason": reason}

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
        spelt = list(self._tokenizer.token_bytes(token))
        return {"token": self._spelling(token), "logprob": _finite(logprob), "bytes": spelt}

    def _spans(self, chunk: Chunk, text: str) -> list[Body]:
        """`text` in runs, drafted or not. Text can lag its tokens, so the marks wait in a queue."""
        waiting = self._letters_drafted
        for token, drafted in zip(chunk.tokens, chunk.guessed, strict=True):
            waiting.extend([drafted] * len(self._speller.push(token)))
        runs = itertools.groupby(text, lambda _: bool(waiting and waiting.popleft()))
        return [{"text": "".join(letters), "guessed": drafted} for drafted, letters in runs]


class CompletionReply(Reply):
    id_prefix, whole_kind, event_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: Model, job: Job) -> None:
        super().__init__(model, job)
        self._speller = TextStream(self._tokenizer, continuation=True)
        self._offset = len(job.prompt) if isinstance(job.prompt, str) else 0

    def _event_choice(self, chunk: Chunk) -> Body:
        reason = None if chunk.result is None else chunk.result.finish_reason
        return {"text": chunk.text, "logprobs": self._logprobs(chunk), "finish_reason": reason}

    def _logprobs(self, chunk: Chunk) -> Body | None:
        if chunk.logprobs is None:
            return None
        entries, offsets = self._without_end(chunk.logprobs), []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(self._speller.push(entry.token))
        return {
            "tokens": [self._spelling(entry.token) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": [
                {self._spelling(token): _finite(logprob) for token, logprob in entry.top}
                for entry in entries
            ],
            "text_offset": offsets,
        }


def _finite(logprob: float) -> float:
    return max(_IMPOSSIBLE, float(logprob))


def _usage(result: Result) -> Body:
    return {
        "prompt_tokens": result.stats.prompt_tokens,
        "completion_tokens": len(result.tokens),
        "total_tokens": result.stats.prompt_tokens + len(result.tokens),
        "prompt_tokens_details": {"cached_tokens": result.stats.cached_tokens},
    }


def _stats(result: Result) -> dict[str, Any]:
    names = ("prefill_seconds", "decode_seconds", "tokens_per_second")
    counts = ("target_passes", "drafted", "accepted")
    return {name: getattr(result.stats, name) for name in names + counts}
