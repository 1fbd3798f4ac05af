"""One answer: its prompt, its rounds, and the text, stops, limits and timing around them."""

from collections import Counter
from time import perf_counter

import numpy as np

from edgespec.backends.contract import Logits
from edgespec.backends.top import log_softmax
from edgespec.runtime.early_exit import Schedule
from edgespec.runtime.results import Chunk, FinishReason, Result, Stats, TokenLogprob
from edgespec.runtime.round import decode_round
from edgespec.runtime.sampling import Sampler
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.settings import Settings
from edgespec.runtime.speculate.planner import Planner
from edgespec.runtime.speculate.speculation import Speculation
from edgespec.text.codec import TextCodec
from edgespec.text.grammar import Grammar
from edgespec.text.stream import TextStream


class Answer:
    def __init__(
        self,
        target: CachedSequence,
        speculation: Speculation,
        codec: TextCodec,
        prompt: list[int],
        settings: Settings,
        grammar: Grammar | None,
        schedule: Schedule | None,
    ) -> None:
        self._schedule = schedule
        self._target, self._speculation, self._settings = target, speculation, settings
        self._stop_tokens = frozenset(codec.stop_tokens)
        stops = () if settings.stop is None else settings.stop
        self._text = TextStream(codec.tokenizer, stops, continuation=settings.raw)
        self._sampler = Sampler(settings, prompt, grammar)
        self._planner: Planner | None = None
        self._history, self._prompt_tokens = list(prompt), len(prompt)
        self._end = target.backend.context
        if settings.max_tokens is not None:
            self._end = min(len(prompt) + settings.max_tokens, self._end)
        self._chunks: list[Chunk] = []
        self._cached_tokens = self._kv_bytes = self._draft_passes = self._guesses = 0
        self._prefill_seconds = self._decode_seconds = 0.0
        self._depths: list[tuple[int, int]] = []  # by round: deepest guess, deepest accepted

    def step(self, cache_is_ours: bool) -> Chunk:
        """Run the prompt or one round. The last chunk carries the result."""
        room, started = self._end - len(self._history), perf_counter()
        if self._settings.cancelled or room == 0:
            return self.finish("cancelled" if room else "length")
        if cache_is_ours:
            done = decode_round(
                self._target, self._history, room, self._sampler, self._planner, self._stop_tokens
            )
            self._guesses += done.guesses
            self._depths.append((done.depth, len(done.tokens) - 1))
            chunk = self._emit(done.tokens, done.logits)
            self._decode_seconds += perf_counter() - started
        else:
            logits = self._run_history()
            if logits is None:
                return self.finish("cancelled")
            chunk = self._emit(self._history[-1:], [logits])
            self._prefill_seconds += perf_counter() - started
        stopped = self._text.stopped or chunk.tokens[-1] in self._stop_tokens
        if stopped or len(self._history) == self._end:
            self._kv_bytes = self._target.backend.kv_bytes
            return self.finish("stop" if stopped else "length", chunk)
        self._chunks.append(chunk)
        return chunk

    def finish(self, reason: FinishReason, last: Chunk | None = None) -> Chunk:
        wanted = self._settings.logprobs is not None
        last = last or Chunk("", [], [], [] if wanted else None)
        text = last.text + self._text.flush()
        chunks = [*self._chunks, last]
        tokens = [token for chunk in chunks for token in chunk.tokens]
        result = Result(
            text="".join(chunk.text for chunk in self._chunks) + text,
            tokens=tokens,
            finish_reason="stop" if self._text.stopped else reason,
            stats=self._stats(len(tokens)),
            logprobs=[x for chunk in chunks for x in chunk.logprobs or ()] if wanted else None,
        )
        return Chunk(text, last.tokens, last.guessed, last.logprobs, result)

    def _run_history(self) -> Logits | None:
        """Bring the cache up to date, and choose the next token. None if cancelled meanwhile."""
        history, settings, started = self._history, self._settings, perf_counter()
        known = self._target.rewind(history[:-1], self._schedule)
        if not self._chunks:
            self._cached_tokens = known
        logits = None
        # An answer that lost its turn has tokens of its own to run again, after the prompt's.
        for end in (self._prompt_tokens, len(history)):
            if missing := history[len(self._target.tokens) : end]:
                logits = self._target.extend(missing, 1, lambda: settings.cancelled)
                if logits is None:
                    return None
            self._target.backend.end_prompt()
        assert logits is not None
        history.append(self._sampler.choose(logits[0]))
        self._draft_passes += self._planner.draft_passes if self._planner else 0
        self._planner = self._speculation.plan(
            settings,
            self._sampler,
            self._stop_tokens,
            history,
            known=known,
            prompt_seconds=perf_counter() - started,
        )
        return logits.ravel()

    def _emit(self, tokens: list[int], logits: list[Logits]) -> Chunk:
        text, kept = "", 0
        while kept < len(tokens) and not self._text.stopped:
            if tokens[kept] not in self._stop_tokens:
                text += self._text.push(tokens[kept])
            kept += 1
        top, logprobs = self._settings.logprobs, None
        if top is not None:
            logprobs = [_logprob(tokens[i], logits[i], top) for i in range(kept)]
        return Chunk(text, tokens[:kept], [i + 1 < len(tokens) for i in range(kept)], logprobs)

    def _stats(self, generated: int) -> Stats:
        drafted = Counter(d for deepest, _ in self._depths for d in range(deepest))
        accepted = Counter(d for _, deepest in self._depths for d in range(deepest))
        return Stats(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=generated,
            prefill_seconds=self._prefill_seconds,
            decode_seconds=self._decode_seconds,
            target_passes=len(self._depths),
            draft_passes=self._draft_passes + (self._planner.draft_passes if self._planner else 0),
            drafted=self._guesses,
            accepted=accepted.total(),
            drafted_by_depth=tuple(drafted[depth] for depth in range(len(drafted))),
            accepted_by_depth=tuple(accepted[depth] for depth in range(len(drafted))),
            kv_bytes=self._kv_bytes,
        )


def _logprob(token: int, logits: Logits, count: int) -> TokenLogprob:
    logprobs = log_softmax(logits)
    best = np.argpartition(-logprobs, min(count, len(logits) - 1))[:count].tolist()
    best.sort(key=lambda other: (-logprobs[other], other))
    return TokenLogprob(token, float(logprobs[token]), [(t, float(logprobs[t])) for t in best])
