"""A backend, and the tokens that its cache holds."""

from collections.abc import Callable, Sequence

from edgespec.runtime.backends.contract import Backend, Logits


class CachedSequence:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.tokens: list[int] = []

    def rewind(self, wanted: Sequence[int]) -> int:
        """Keep as much of the cache as `wanted` begins with, and return its length."""
        pairs = enumerate(zip(self.tokens, wanted, strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(self.tokens), len(wanted)))
        del self.tokens[self.backend.truncate(shared) :]
        return len(self.tokens)

    def append(self, tokens: Sequence[int], outputs: int) -> Logits:
        """Run and commit one pass of tokens."""
        logits = self.backend.forward(tokens, range(-1, len(tokens) - 1), outputs)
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
