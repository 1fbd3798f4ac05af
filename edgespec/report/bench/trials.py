"""Runs edgespec's methods for a benchmark, each answer from a clean start."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.report.peers.contract import Timing
from edgespec.runtime.model import Model
from edgespec.runtime.results import Stats


@dataclass(frozen=True)
class Trial(Timing):
    """An answer of ours, about which we know more than about a peer's."""

    stats: Stats | None = None
    target_bytes: float = 0.0  # weights and cache read by the target's passes
    draft_bytes: float = 0.0  # weights read by the draft's
    backend_seconds: float | None = None  # of the decoding time


class Runner:
    def __init__(self, model: Model) -> None:
        self.model, self.draft = model, model.speculation.draft
        self.own_head_rows = self.draft.base_rows if self.draft else 0
        self.can_trim = bool(self.draft and self.draft.ranking and self.draft.can_trim)

    def use_head(self, rows: int) -> None:
        if self.draft and self.can_trim and rows != self.draft.base_rows:
            self.draft.trim_head(rows)
        self.model.reset()

    def answer(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        *,
        speculate: str = "auto",
        temperature: float = 0.0,
        head_rows: int | None = None,
    ) -> Trial:
        model = self.model
        self.use_head(self.own_head_rows if head_rows is None else head_rows)
        chunks = self.model.stream(
            prompt,
            raw=True,
            max_tokens=max_tokens,
            speculate=speculate,
            temperature=temperature,
            seed=len(prompt),
        )
        first = next(chunks)
        busy_before = self._busy_seconds()
        result = first.result or next(chunk.result for chunk in chunks if chunk.result)
        busy, stats = self._busy_seconds(), result.stats
        # The cache grows evenly, so its mean size is that half way through the answer.
        length = max(len(prompt) + len(result.tokens) - 1, 1)
        cache = stats.kv_bytes * (1 - len(result.tokens) / 2 / length)
        draft_bytes = 0
        if model.draft_source and self.draft:  # with the rows that this answer added to its head
            draft = model.scheduler.idle_sequence().drafters.get("draft", self.draft)
            draft_bytes = model.draft_source.facts.pass_bytes(draft.head_rows)
        return Trial(
            result.tokens,
            stats.prefill_seconds,
            stats.decode_seconds,
            stats.target_passes,
            stats,
            stats.target_passes * (model.source.facts.pass_bytes() + cache),
            stats.draft_passes * draft_bytes,
            busy - busy_before if busy else None,
        )

    def _busy_seconds(self) -> float:
        backends = [self.model.target, *([self.draft.backend] if self.draft else [])]
        pools = {getattr(backend, "pool", None) for backend in backends}
        return math.fsum(pool.busy_seconds for pool in pools if pool)
