"""What the protocols' replies share."""

import dataclasses
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from edgespec.runtime.model import Model
from edgespec.runtime.results import Chunk, Result, TokenLogprob
from edgespec.server.bodies import Body, field
from edgespec.server.jobs import Job
from edgespec.text.tool_calls import Call

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


class Reply(ABC):
    """Writes a job's answers, streamed or whole."""

    ending = b""  # of a stream that went well

    def __init__(self, model: Model, job: Job) -> None:
        self.model, self.job, self.created = model, job, int(time.time())
        self._calls = [0] * job.choices  # that have been sent

    @abstractmethod
    def events(self, choice: int, chunk: Chunk) -> list[Body]:
        """What a streaming client gets for this chunk."""

    @abstractmethod
    def whole(self, results: Sequence[Result]) -> Body:
        """The response to a request that does not stream."""

    def framed(self, event: Body) -> bytes:
        return f"data: {json.dumps(event)}\n\n".encode()

    def _new_calls(self, choice: int, chunk: Chunk) -> list[Call]:
        calls = chunk.tool_calls[
            : None if self.job.parallel_tool_calls else 1 - self._calls[choice]
        ]
        self._calls[choice] += len(calls)
        return calls

    def _reasoning_tokens(self, result: Result) -> int:
        counted = len(self.model.codec.tokenizer.encode(result.reasoning, False))
        return min(counted, len(result.tokens))


class ChoicesReply(Reply):
    """Of OpenAI's two protocols that have choices."""

    id_prefix: str
    whole_kind: str
    event_kind: str
    ending = b"data: [DONE]\n\n"

    def __init__(self, model: Model, job: Job, body: Body) -> None:
        super().__init__(model, job)
        self._options = field(body, "stream_options", dict, {})
        self._include_usage = field(self._options, "include_usage", bool)
        self._header = {"id": new_id(f"{self.id_prefix}-"), "created": self.created}
        self._header["model"], self._results = model.name, list[Result]()

    def events(self, choice: int, chunk: Chunk) -> list[Body]:
        header = self._header | {"object": self.event_kind}
        event = header | {"choices": [{"index": choice, **self._event_choice(choice, chunk)}]}
        if chunk.result is None:
            return [event]
        self._results.append(chunk.result)
        events = [event | {"stats": stats(chunk.result)}]
        if self._include_usage and len(self._results) == self.job.choices:
            events.append(header | {"choices": [], "usage": self._usage(self._results)})
        return events

    def whole(self, results: Sequence[Result]) -> Body:
        chunks = enumerate(map(as_one_chunk, results))
        return self._header | {
            "object": self.whole_kind,
            "choices": [{"index": i, **self._whole_choice(i, chunk)} for i, chunk in chunks],
            "usage": self._usage(results),
            "stats": stats(results[0]),
        }

    @abstractmethod
    def _event_choice(self, choice: int, chunk: Chunk) -> Body: ...

    def _whole_choice(self, choice: int, chunk: Chunk) -> Body:
        return self._event_choice(choice, chunk)

    def _without_end(self, logprobs: list[TokenLogprob]) -> list[TokenLogprob]:
        return [entry for entry in logprobs if entry.token not in self.model.codec.stop_tokens]

    def _spelling(self, token: int) -> str:
        return self.model.codec.tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def _usage(self, results: Sequence[Result]) -> Body:
        prompt, written = results[0].stats.prompt_tokens, sum(len(r.tokens) for r in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": min(r.stats.cached_tokens for r in results)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(map(self._reasoning_tokens, results))
            },
        }


@dataclasses.dataclass
class Block:
    kind: str  # reasoning, answer or call
    index: int
    text: str = ""  # of a call, its arguments
    call: Call = dataclasses.field(default_factory=dict)
    id: str = dataclasses.field(default_factory=lambda: new_id(""))


class BlocksReply(Reply):
    """Of the protocols whose answer is a list of blocks, each of which opens, grows and closes."""

    def __init__(self, model: Model, job: Job) -> None:
        super().__init__(model, job)
        self._blocks: list[Block] = []
        self._has_begun = self._is_open = False

    def events(self, choice: int, chunk: Chunk) -> list[Body]:
        return list(self._events(chunk))

    def whole(self, results: Sequence[Result]) -> Body:
        self.events(0, as_one_chunk(results[0]))
        return self._finished(results[0])

    def framed(self, event: Body) -> bytes:
        return f"event: {event['type']}\n".encode() + super().framed(event)

    def _events(self, chunk: Chunk) -> Iterator[Body]:
        if not self._has_begun:
            self._has_begun = True
            yield from self._beginning()
        pieces: list[tuple[str, str, Call]] = [
            (kind, getattr(chunk, kind), {})
            for kind in ("reasoning", "answer")
            if getattr(chunk, kind)
        ]
        pieces += [("call", c["function"]["arguments"], c) for c in self._new_calls(0, chunk)]
        if chunk.result and not pieces and not self._blocks:
            pieces = [("answer", "", {})]
        for kind, text, call in pieces:
            if call or not self._is_open or self._blocks[-1].kind != kind:
                yield from self._close()
                self._blocks.append(Block(kind, len(self._blocks), call=call))
                self._is_open = True
                yield from self._opened(self._blocks[-1])
            self._blocks[-1].text += text
            yield self._grown(self._blocks[-1], text)
            if call:
                yield from self._close()
        if chunk.result:
            yield from self._close()
            yield from self._end(chunk.result)

    def _close(self) -> Iterator[Body]:
        if self._is_open:
            self._is_open = False
            yield from self._closed(self._blocks[-1])

    @abstractmethod
    def _beginning(self) -> Iterator[Body]: ...

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Body]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Body: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Body]: ...

    @abstractmethod
    def _end(self, result: Result) -> Iterator[Body]: ...

    @abstractmethod
    def _finished(self, result: Result) -> Body: ...


def as_one_chunk(result: Result) -> Chunk:
    parts = result.reasoning, result.answer, result.tool_calls
    return Chunk(result.text, result.tokens, [], result.logprobs, result, *parts)


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def finite(logprob: float) -> float:
    return max(_IMPOSSIBLE, float(logprob))


def stats(result: Result) -> dict[str, Any]:
    names = ("prefill_seconds", "decode_seconds", "tokens_per_second")
    counts = ("target_passes", "drafted", "accepted", "near_ties")
    return {name: getattr(result.stats, name) for name in names + counts}
