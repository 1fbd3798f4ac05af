"""One answer: its prefill, its rounds, and the text, stops, limits and timing around them."""

import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from edgespec.backends.contract import Row, Scores, Segment
from edgespec.backends.top import log_softmax, whole
from edgespec.errors import EdgespecError
from edgespec.runtime.early_exit import Schedule
from edgespec.runtime.request import Request
from edgespec.runtime.results import Chunk, FinishReason, Result, Stats, TokenLogprob
from edgespec.runtime.sampling import Sampler
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.costs import PassTime
from edgespec.runtime.speculate.planner import Planner
from edgespec.runtime.speculate.speculation import Speculation
from edgespec.runtime.speculate.tree import Tree, root_of
from edgespec.text.codec import TextCodec
from edgespec.text.reading import Reader
from edgespec.text.stream import TextStream

_PATIENCE_SECONDS = 2.0  # with a stream that goes unread, while its place is needed


@dataclass(eq=False)
class Caller:
    """One call of `stream`, `astream` or `generate_many`."""

    lead: float  # how many unread chunks an answer may have, when others' steps carry it along
    thread: int = 0
    asked_at: float = 0.0
    has_left: bool = False
    is_attended: bool = False  # by a thread that steps for it, whatever its reader does
    news: queue.SimpleQueue[None] = field(default_factory=queue.SimpleQueue)

    def ask(self) -> None:
        self.thread, self.asked_at = threading.get_ident(), time.monotonic()

    def gives_way_to(self, other: "Caller") -> bool:
        """A thread that asks for something else is not reading its earlier stream."""
        if self.is_attended:
            return False
        if self.thread == other.thread:
            return self is not other and other.asked_at >= self.asked_at
        return other.asked_at - self.asked_at > _PATIENCE_SECONDS


class Answer:
    """Only its chunks count. All else is made again from them whenever it enters a sequence."""

    def __init__(
        self,
        caller: Caller,
        request: Request,
        codec: TextCodec,
        speculation: Speculation,
        schedule: Schedule | None,
    ) -> None:
        prompt, settings = request.prompt, request.settings
        self.caller, self.prompt, self._settings = caller, prompt, settings
        self._request, self._codec, self._speculation = request, codec, speculation
        self._schedule = schedule
        self._stop_tokens = frozenset(codec.stop_tokens)
        self._end = speculation.target.context
        if settings.max_tokens is not None:
            self._end = min(len(prompt) + settings.max_tokens, self._end)
        self.chunks: list[Chunk] = []
        self.read = 0  # of the chunks
        self.error: EdgespecError | None = None
        self.sequence: CachedSequence | None = None
        self._text, self._reader = self._replayed_text()  # which refuses a bad stop at once
        self._publishing = threading.RLock()
        self._planner: Planner | None = None
        self._prefill: deque[Sequence[int]] = deque()
        self._cached_tokens = self._kv_bytes = self._draft_passes = self._drafted = 0
        self._near_ties = 0
        self._prefill_seconds = self._decode_seconds = 0.0
        self._prefilled = 0  # of the prompt
        self._told: dict[str, int] = {}  # to `progress`, by stage
        self._depths: list[tuple[int, int]] = []  # by round: deepest drafted, deepest accepted

    @property
    def result(self) -> Result | None:
        return self.chunks[-1].result if self.chunks else None

    @property
    def is_wanted(self) -> bool:
        return len(self.chunks) - self.read < self.caller.lead

    @property
    def is_prefilling(self) -> bool:
        return bool(self._prefill)

    @property
    def least_rows(self) -> int:
        return len(self._prefill[0]) if self._prefill else 1

    def tell_progress(self) -> None:
        """For its caller's thread, so that a listener can hold up or fail no other answer."""
        if (listener := self._settings.progress) is None:
            return
        size, written = len(self.prompt), sum(len(chunk.tokens) for chunk in self.chunks)
        stages = [("Reading the prompt", self._prefilled, size)]
        stages += [("Writing the answer", written, self._end - size)] if written else []
        for stage, done, total in stages:
            if done > self._told.get(stage, -1):
                self._told[stage] = done
                listener(stage, done, total)

    def is_over(self) -> bool:
        """Its caller may ask this while another thread takes a step."""
        if self.result or self.error or self.caller.has_left:
            return True
        if (full := self._end == len(self.prompt)) or self._settings.cancelled:
            with self._publishing:
                last = Chunk("", [], [], None if self._settings.logprobs is None else [])
                self._finish("length" if full else "cancelled", last, *self._replayed_text())
        return self.result is not None

    def enter(
        self, sequence: CachedSequence, on_prompt: Callable[[CachedSequence, int], None]
    ) -> None:
        """`on_prompt` is called at the prompt's end, with the tokens that were cached."""
        self._on_prompt = on_prompt
        tokens = [token for chunk in self.chunks for token in chunk.tokens]
        self._history, (self._text, self._reader) = self.prompt + tokens, self._replayed_text()
        self._sampler = Sampler(self._settings, self.prompt, self._request.guide())
        for token in tokens:
            self._sampler.advance(token)
        try:
            self._known = known = sequence.rewind(self._history[:-1], self._schedule)
        except EdgespecError as error:  # this backend cannot skip layers
            self.error = error
            return
        if not self.chunks:
            self._cached_tokens = known
        written = self._history[max(known, len(self.prompt)) :]
        self._prefill = deque(sequence.passes(self.prompt[known:]) + sequence.passes(written))
        self.sequence = sequence

    def leave(self) -> CachedSequence | None:
        sequence, self.sequence, self._planner = self.sequence, None, None
        return sequence

    def propose(self, company: int) -> Segment | None:
        """`company` is the other answers' rows. None if this step went to the draft's prefill."""
        assert self.sequence
        if self._prefill:
            part, is_last = self._prefill[0], len(self._prefill) == 1
            return self.sequence.chain(part, int(is_last))
        tree: Tree | None = Tree([root_of(self._history)])
        if planner := self._planner:
            tree = planner.propose(
                self._history, self._end - len(self._history), company, self.sequence.step_room()
            )
            self._draft_passes += planner.draft_passes
        if tree is None:
            return None
        self._tree = tree
        return self.sequence.segment(tree.tokens, tree.parents, len(tree.tokens))

    def accept(self, logits: Scores | None, timing: PassTime, started: float) -> None:
        assert self.sequence
        chunk, prefilling, clock = None, self.is_prefilling, self._speculation.clock
        try:
            if logits is not None and prefilling:
                chunk = self._accept_prefill(self.sequence, logits, clock() - started)
            elif logits is not None:
                chunk = self._accept_tree(self.sequence, logits, timing)
        except EdgespecError as error:  # as from its grammar. The other answers go on
            self.error, self.sequence = error, None
            return
        if prefilling:
            self._prefill_seconds += clock() - started
        else:
            self._decode_seconds += clock() - started
        if chunk:
            stopped = self._text.stopped or chunk.tokens[-1] in self._stop_tokens
            if stopped or len(self._history) == self._end:
                self._kv_bytes = self.sequence.cache.kv_bytes
                self._finish("stop" if stopped else "length", chunk, self._text, self._reader)
            else:
                self._publish(replace(chunk, **vars(self._reader.push(chunk.text))))

    def _accept_tree(self, sequence: CachedSequence, logits: Scores, timing: PassTime) -> Chunk:
        """Each token is chosen as plain decoding would. Drafts only decide how far a pass goes."""
        tree, history, path = self._tree, self._history, list[int]()
        row: int | None = 0
        ties, is_lenient = [], self._settings.near_ties
        while row is not None:
            path.append(row)
            drafted = tree.tokens_after(row) if is_lenient else ()
            history.append(token := self._sampler.choose(logits[row], drafted, self._stop_tokens))
            ties.append(self._sampler.took_near_tie)
            row = None if token in self._stop_tokens else tree.row_after(row, token)
        sequence.commit(path, [tree.tokens[row] for row in path])
        if self._planner:
            self._planner.learn(history, tree, path, logits, timing)
        self._drafted += len(tree.nodes) - 1
        self._depths.append((max(node.depth for node in tree.nodes), len(path) - 1))
        chunk = self._chunk(history[-len(path) :], [logits[row] for row in path])
        self._near_ties += sum(ties[: len(chunk.tokens)])
        return chunk

    def _accept_prefill(
        self, sequence: CachedSequence, logits: Scores, seconds: float
    ) -> Chunk | None:
        part = self._prefill.popleft()
        sequence.commit(range(len(part)), part)
        self._prefilled = min(len(sequence.tokens), len(self.prompt))
        if len(sequence.tokens) == len(self.prompt):
            sequence.end_prompt()
            self._on_prompt(sequence, self._known)
        if self._prefill:
            return None
        self._history.append(token := self._sampler.choose(logits[0]))
        self._planner = self._speculation.plan(
            sequence,
            self._settings,
            self._sampler,
            self._stop_tokens,
            self._history,
            known=self._known,
            prefill_seconds=self._prefill_seconds + seconds,
        )
        return self._chunk([token], [logits[0]])

    def _replayed_text(self) -> tuple[TextStream, Reader]:
        stops = () if self._settings.stop is None else self._settings.stop
        text = TextStream(self._codec.tokenizer, stops, continuation=self._settings.raw)
        for token in (token for chunk in self.chunks for token in chunk.tokens):
            text.push(token)
        (reader := self._request.reader()).push("".join(chunk.text for chunk in self.chunks))
        return text, reader

    def _chunk(self, tokens: list[int], logits: list[Row]) -> Chunk:
        text, kept = "", 0
        while kept < len(tokens) and not self._text.stopped:
            if tokens[kept] not in self._stop_tokens:
                text += self._text.push(tokens[kept])
            kept += 1
        top, logprobs = self._settings.logprobs, None
        if top is not None:
            logprobs = [_logprob(tokens[i], logits[i], top) for i in range(kept)]
        return Chunk(text, tokens[:kept], [i + 1 < len(tokens) for i in range(kept)], logprobs)

    def _finish(
        self, reason: FinishReason, last: Chunk, stream: TextStream, reader: Reader
    ) -> None:
        text = last.text + stream.flush()
        last = replace(last, text=text, **vars(reader.push(text, last=True)))
        chunks = [*self.chunks, last]
        tokens = [token for chunk in chunks for token in chunk.tokens]
        logprobs = [each for chunk in chunks for each in chunk.logprobs or ()]
        result = Result(
            text="".join(chunk.text for chunk in chunks),
            tokens=tokens,
            finish_reason="stop" if stream.stopped else reason,
            stats=self._stats(len(tokens)),
            logprobs=None if last.logprobs is None else logprobs,
            reasoning="".join(chunk.reasoning for chunk in chunks),
            answer="".join(chunk.answer for chunk in chunks),
            tool_calls=[call for chunk in chunks for call in chunk.tool_calls],
            stop_string=stream.stopped_by,
        )
        self._publish(replace(last, result=result))

    def _publish(self, chunk: Chunk) -> None:
        with self._publishing:
            if not self.result:
                self.chunks.append(chunk)
        if self.caller.news.empty():
            self.caller.news.put(None)

    def _stats(self, generated: int) -> Stats:
        drafted = Counter(d for deepest, _ in self._depths for d in range(deepest))
        accepted = Counter(d for _, deepest in self._depths for d in range(deepest))
        return Stats(
            prompt_tokens=len(self.prompt),
            cached_tokens=self._cached_tokens,
            generated_tokens=generated,
            prefill_seconds=self._prefill_seconds,
            decode_seconds=self._decode_seconds,
            target_passes=len(self._depths),
            draft_passes=self._draft_passes,
            drafted=self._drafted,
            accepted=accepted.total(),
            drafted_by_depth=tuple(drafted[depth] for depth in range(len(drafted))),
            accepted_by_depth=tuple(accepted[depth] for depth in range(len(drafted))),
            kv_bytes=self._kv_bytes,
            near_ties=self._near_ties,
        )


def _logprob(token: int, row: Row, count: int) -> TokenLogprob:
    if not isinstance(row, np.ndarray) and count <= len(row.tokens) and token in row.tokens:
        listed = dict(zip(row.tokens.tolist(), row.logprobs.tolist(), strict=True))
        return TokenLogprob(token, listed[token], list(listed.items())[:count])
    logprobs = log_softmax(logits := whole(row))
    best = np.argpartition(-logprobs, min(count, len(logits) - 1))[:count].tolist()
    best.sort(key=lambda other: (-logprobs[other], other))
    return TokenLogprob(token, float(logprobs[token]), [(t, float(logprobs[t])) for t in best])
