"""Where pending tokens lie in the cache, and the attention masks that follow from it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.graph_names import HIDDEN


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    start, most = 0, min(len(one), len(other))
    while start < most and one[start : start + 256] == other[start : start + 256]:  # far quicker
        start += 256
    return next((i for i in range(start, most) if one[i] != other[i]), most)


class PendingTree:
    """Committed token i is in slot i, and pending node n in slot `committed + n`."""

    def __init__(self, committed: int) -> None:
        self.committed = committed
        self.parents: list[int] = []
        self.positions: list[int] = []
        self._lineages: list[int] = []  # bit m is set if node m is this one or an ancestor of it

    def __len__(self) -> int:
        return len(self.parents)

    def extend(self, parents: Sequence[int], context: int) -> None:
        """Add all of these nodes, or raise and add none."""
        start = len(self)
        for node, parent in enumerate(map(int, parents), start):
            if not -1 <= parent < node:
                self.shorten(start)
                raise ValueError(f"node {node} cannot have {parent} as its parent")
            self.parents.append(parent)
            self.positions.append(self.committed if parent < 0 else self.positions[parent] + 1)
            self._lineages.append((0 if parent < 0 else self._lineages[parent]) | 1 << node)
        if max(self.positions[start:], default=0) >= context:
            self.shorten(start)
            raise ValueError(f"a path runs past the context of {context}")

    def shorten(self, nodes: int) -> None:
        del self.parents[nodes:], self.positions[nodes:], self._lineages[nodes:]

    def is_chain(self, path: Sequence[int]) -> bool:
        """Whether the path descends from the committed tokens, a parent at a time."""
        steps = zip([-1, *path], path, strict=False)
        return all(0 <= node < len(self) and self.parents[node] == above for above, node in steps)

    def slot_positions(self, nodes: int) -> NDArray[np.int64]:
        return np.concatenate([np.arange(self.committed), self.positions[:nodes]], dtype=np.int64)

    def mask(self, start: int, stop: int, window: int) -> NDArray[np.float32]:
        """What nodes `start` to `stop` add to their scores: [stop - start, committed + stop]."""
        width = (stop + 7) // 8
        packed = b"".join(bits.to_bytes(width, "little") for bits in self._lineages[start:stop])
        lineages = np.frombuffer(packed, np.uint8).reshape(-1, width)
        hidden = np.zeros((stop - start, self.committed + stop), bool)
        hidden[:, self.committed :] = np.unpackbits(~lineages, 1, stop, "little")
        if window:
            positions = self.slot_positions(stop)
            hidden |= positions <= positions[self.committed + start :, None] - window
        return np.where(hidden, np.float32(HIDDEN), np.float32(0))
