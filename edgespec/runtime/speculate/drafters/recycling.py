"""Drafts what the target thought likely the last time that it saw the same one or two tokens.

After Token Recycling (Luo et al., 2024), with longer keys and a second table filled at export.
"""

from collections.abc import Sequence

from edgespec.bundle.tables import KEY_TOKENS, Tables
from edgespec.runtime.speculate.drafters.contract import CANDIDATES, Drafter, Verdict, from_logprobs
from edgespec.runtime.speculate.tree import Context, Features, Node

_STORED_KINDS = {length: f"stored {length}" for length in range(KEY_TOKENS, 0, -1)}
_LIVE_KINDS = {2: "recycled 2", 1: "recycled 1"}
_MAX_LIVE_ENTRIES = 40000  # about 15 MB


class RecyclingDrafter(Drafter):
    def __init__(self, tables: Tables | None) -> None:
        self._tables = tables
        self._stored_rows = tables.rows_by_key() if tables else {}
        self.live: dict[Context, tuple[list[int], list[float]]] = {}

    def propose(self, history: Sequence[int], nodes: Sequence[Node]) -> list[list[Features]]:
        return [self._look_up(node.context) for node in nodes]

    def _look_up(self, context: Context) -> list[Features]:
        features = []
        for length, kind in _LIVE_KINDS.items():
            if successors := self.live.get(context[-length:]):
                features.append(from_logprobs(kind, *successors))
                break
        if tables := self._tables:
            for length, kind in _STORED_KINDS.items():
                row = self._stored_rows.get(hash(context[-length:]))
                if row is not None:
                    tokens, logprobs = tables.successors[row], tables.logprobs[row]
                    features.append(from_logprobs(kind, tokens.tolist(), logprobs.tolist()))
                    break
        return features

    def observe(self, verdict: Verdict) -> None:
        live = self.live
        if len(live) > _MAX_LIVE_ENTRIES:
            live.clear()
        # Last to first, so that where two rows share a key the likelier one stays.
        for node, tokens, logprobs in [*zip(verdict.nodes, *verdict.top, strict=False)][::-1]:
            context = node.context
            live[context[-1:]] = live[context[-2:]] = tokens[:CANDIDATES], logprobs[:CANDIDATES]

    def reset(self) -> None:
        self.live.clear()
