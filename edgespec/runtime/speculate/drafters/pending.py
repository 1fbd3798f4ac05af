"""The tree of pieces that a draft model holds during one round. Each has a slot."""

from collections.abc import Sequence

from edgespec.backends.contract import Scores
from edgespec.runtime.sequence import CachedSequence

ROOT = -1  # the end of the committed pieces
NOWHERE = -2  # past the draft's context


class PendingPieces:
    def __init__(self, sequence: CachedSequence) -> None:
        self.top: dict[int, tuple[list[int], list[float]]] = {}  # by slot: what may follow
        self._sequence, self._ran, self._unscored = sequence, 0, 0
        self._pieces: list[int] = []
        self._parents: list[int] = []
        self._depths = {ROOT: 0}
        self._slots: dict[tuple[int, int], int] = {}

    def add(self, slot: int, pieces: Sequence[int], *, scored: bool = False) -> int:
        """The slot that these pieces lead to. Those that are not `scored` must come first."""
        room = self._sequence.backend.context - len(self._sequence.tokens)
        if slot == NOWHERE or self._depths[slot] + len(pieces) > room:
            return NOWHERE
        for piece in pieces:
            if (slot, piece) not in self._slots:
                self._slots[slot, piece] = len(self._pieces)
                self._depths[len(self._pieces)] = self._depths[slot] + 1
                self._pieces.append(piece)
                self._parents.append(slot)
            slot = self._slots[slot, piece]
        if not scored:
            self._unscored = len(self._pieces)
        return slot

    def after(self, slot: int, piece: int) -> int:
        return self._slots.get((slot, piece), NOWHERE)

    def run(self) -> tuple[range, Scores] | None:
        """One pass over the new pieces. Returns the slots that it scored, and their logits."""
        first, scored = self._ran, range(max(self._ran, self._unscored), len(self._pieces))
        if not scored:
            return None
        self._ran = scored.stop
        segment = self._sequence.segment(self._pieces[first:], self._parents[first:], len(scored))
        return scored, self._sequence.backend.run_to_choose([segment])[0]

    def commit(self, slot: int) -> None:
        """Keep the pieces that lead to this slot."""
        path = []
        while slot >= 0:
            path.append(slot)
            slot = self._parents[slot]
        self._sequence.commit(path[::-1], [self._pieces[each] for each in path[::-1]])
