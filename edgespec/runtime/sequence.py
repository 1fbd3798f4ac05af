"""A backend, and the tokens that its cache holds."""

from collections.abc import Callable, Sequence
from typing import cast

from edgespec.backends.contract import Backend, Logits, SkipsLayers
from edgespec.runtime.early_exit import Schedule


class CachedSequence:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.tokens: list[int] = []
        self._schedule: Schedule | None = None

    def rewind(self, wanted: Sequence[int], schedule: Schedule | None = None) -> int:
        """Keep as much of the cache as `wanted` begins with, and return its length.

        The tokens that follow run under the schedule, until the next rewind.
        """
        self._schedule = schedule
        if schedule:
            cast(SkipsLayers, self.backend).prepare_skipping()
            wanted = wanted[: schedule.start]
        pairs = enumerate(zip(self.tokens, wanted, strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(self.tokens), len(wanted)))
        del self.tokens[self.backend.truncate(shared) :]
        return len(self.tokens)

    def forward(self, tokens: Sequence[int], parents: Sequence[int], outputs: int) -> Logits:
        """Run a whole tree of pending tokens."""
        if self._schedule:
            positions: list[int] = []
            for parent in parents:
                positions.append(len(self.tokens) if parent < 0 else positions[parent] + 1)
            if max(positions) >= self._schedule.start:
                steps = self._schedule.steps(positions)
                return cast(SkipsLayers, self.backend).forward(tokens, parents, outputs, steps)
        return self.backend.forward(tokens, parents, outputs)

    def append(self, tokens: Sequence[int], outputs: int) -> Logits:
        """Run and commit one pass of tokens."""
        logits = self.forward(tokens, range(-1, len(tokens) - 1), outputs)
        self.commit(range(len(tokens)), tokens)
        return logits

    def extend(
        self, tokens: Sequence[int], outputs: int, stop: Callable[[], bool]
    ) -> Logits | None:
        """Run any number of tokens. Returns the last pass's logits, or None if stopped."""
        logits, passes = None, -(-len(tokens) // self.backend.prompt_rows)
        for i in range(passes):  # of even size, since a last short one would wait for memory
            if stop():
                return None
            part = tokens[len(tokens) * i // passes : len(tokens) * (i + 1) // passes]
            logits = self.append(part, outputs if i == passes - 1 else 0)
        return logits

    def commit(self, path: Sequence[int], tokens: Sequence[int]) -> None:
        self.backend.commit(path)
        self.tokens += tokens
