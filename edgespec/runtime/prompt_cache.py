"""The sequences of finished answers, kept so that later prompts need not run their openings."""

from collections.abc import Callable, Sequence

from edgespec.backends.contract import Backend
from edgespec.device import memory_bytes
from edgespec.runtime.prompt_folder import PromptFolder
from edgespec.runtime.sequence import CachedSequence

MAX_CONVERSATIONS = 64
_MOST_BYTES, _SHARE_OF_MEMORY = 2 << 30, 1 / 8
_WORTH_READING = 32  # tokens that the folder must have beyond those in memory


class PromptCache:
    """Conversations share the pages of their common openings. The least recent goes first."""

    def __init__(
        self,
        backends: Sequence[Backend],
        new_sequence: Callable[[], CachedSequence],
        budget: int | None = None,
        folder: PromptFolder | None = None,
        most: int = MAX_CONVERSATIONS,
    ) -> None:
        """The budget, in bytes, and the `most` sequences both count those of live answers."""
        self._most = most
        self._backends, self._new_sequence, self.folder = backends, new_sequence, folder
        usual = min(_MOST_BYTES, _SHARE_OF_MEMORY * memory_bytes())
        self.budget = usual if budget is None else budget
        self._can_fork = all(backend.max_sequences > 1 for backend in backends)
        self._idle: list[CachedSequence] = []  # the latest last

    def latest(self) -> CachedSequence:
        if not self._idle:
            self.keep(self._new_sequence())
        return self._idle[-1]

    def take(self, prompt: Sequence[int], live: Sequence[CachedSequence]) -> CachedSequence:
        """A sequence that has as much of the prompt as any, for the caller to rewind."""
        room = self._most - len(live) - 1
        sequence = self._from_folder(prompt, live, room) or self._from_memory(prompt, live)
        self._keep_latest(room)
        return sequence

    def _from_folder(
        self, prompt: Sequence[int], live: Sequence[CachedSequence], room: int
    ) -> CachedSequence | None:
        if not self.folder:
            return None
        reused = max((each.reusable_length(prompt) for each in (*self._idle, *live)), default=0)
        if len(prompt) <= (least := reused + _WORTH_READING):
            return None
        restored = self._new_sequence()
        if not (blocks := self.folder.find(restored, prompt[:-1], least)):
            return None
        self._keep_latest(room)
        return restored if self.folder.restore(restored, prompt[:-1], blocks) >= least else None

    def _from_memory(self, prompt: Sequence[int], live: Sequence[CachedSequence]) -> CachedSequence:
        known = [*self._idle[::-1], *live]
        best = max(known, key=lambda each: each.reusable_length(prompt), default=None)
        if not self._can_fork:
            return self._idle.pop() if self._idle else self._new_sequence()
        if best is None:
            return self._new_sequence()
        if best not in self._idle:
            return best.fork()
        # The drafters' state goes with the new prompt. A fork keeps the other conversation.
        place = self._idle.index(best)
        is_continued = best.shared_length(prompt) >= min(best.prompt_length, len(best.tokens))
        is_spent = is_continued or not best.reusable_length(best.tokens)  # as under ZipCache
        self._idle[place : place + 1] = [] if is_spent else [best.fork()]
        return best

    def on_prompt(self, sequence: CachedSequence, known: int) -> None:
        if self.folder:
            self.folder.save(sequence, known)

    def keep(self, sequence: CachedSequence) -> None:
        self._idle.append(sequence)
        self._keep_latest(self._most if self._can_fork else 1)
        self.make_room(spared=1)

    def make_room(self, spared: int = 0) -> None:
        while len(self._idle) > spared and self._held_bytes() > self.budget:
            del self._idle[0]

    def clear(self) -> None:
        self._idle.clear()

    def _keep_latest(self, count: int) -> None:
        del self._idle[: max(len(self._idle) - count, 0)]

    def _held_bytes(self) -> int:
        return sum(backend.cache_bytes for backend in self._backends)
