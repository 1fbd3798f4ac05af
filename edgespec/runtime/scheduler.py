"""Runs all the answers that callers are waiting for, a step at a time, in shared passes.

It has no thread of its own: one of the callers takes each step, for all of them.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial
from typing import TypeVar

from edgespec.backends.contract import Backend
from edgespec.errors import EdgespecError, UsageError
from edgespec.runtime.answer import Answer, Caller
from edgespec.runtime.prompt_cache import MAX_CONVERSATIONS, PromptCache
from edgespec.runtime.prompt_folder import PromptFolder
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.costs import PassTime
from edgespec.runtime.speculate.speculation import Speculation

Outcome = TypeVar("Outcome")

_POLL_SECONDS, _DRAINING_SECONDS = 0.005, 2.0
_OUT_OF_MEMORY = "out of memory: try a shorter prompt, or kv=int4"


class Scheduler:
    def __init__(
        self,
        target: Backend,
        speculation: Speculation,
        control_tokens: Set[int],
        free: Callable[[], None],
        cache_budget: int | None = None,
        folder: PromptFolder | None = None,
        max_sequences: int = MAX_CONVERSATIONS,
    ) -> None:
        """`free` is called once, when it has been closed and no step is running."""
        self._target, self._speculation = target, speculation
        backends = [target, *([speculation.draft.backend] if speculation.draft else [])]
        self.places = min(max_sequences, *(backend.max_sequences for backend in backends))
        self._answers: dict[Answer, None] = {}  # in order of arrival; live if it has a sequence
        taps = speculation.draft.taps if speculation.draft else ()
        new_sequence = partial(CachedSequence, target, control_tokens, taps)
        self.prompts = PromptCache(backends, new_sequence, cache_budget, folder, max_sequences)
        # Taken only by `with`, which Ctrl-C cannot leave half done. A thread that finds itself
        # through the gate and `_busy` held is in a signal handler.
        self._gate, self._busy = threading.RLock(), threading.Lock()
        self._stepper = 0  # the thread that last held them
        self._interrupted = self.closed = False
        self._free = [free]
        self._admits_from = 0.0  # a time, which is put off while someone waits for all to end

    def step(self) -> bool:
        """Each live answer proposes its tokens, one pass runs them all, and each accepts.

        An answer proposes a part of its prompt, or a tree of draft tokens under its last token.
        Plain decoding is the tree that is only its root.
        """
        clock = self._speculation.clock
        started = clock()
        self._retire()
        self._admit()
        answers = [answer for answer in self._live() if answer.is_wanted]
        least_rows = sum(answer.least_rows for answer in answers)
        proposed = [answer.propose(company=least_rows - 1) for answer in answers]
        batch = [segment for segment in proposed if segment]

        before = clock()
        logits = iter(self._target.run_to_choose(batch) if batch else ())
        timing = PassTime(sum(len(segment.tokens) for segment in batch), clock() - before)

        for answer, segment in zip(answers, proposed, strict=True):
            answer.accept(next(logits) if segment else None, timing, started)
            answer.caller.asked_at = time.monotonic()  # a step's own time is not idleness
        self._retire()
        self.prompts.make_room(spared=not self._live())
        return bool(answers)

    def advance(self, caller: Caller, answers: Sequence[Answer]) -> None:
        """Take a step, or wait a moment for the one that another thread is taking."""
        caller.ask()
        self._answers.update(dict.fromkeys(answers))
        is_ours = not self._busy.locked() or self._stepper == caller.thread
        stepped = is_ours and self._exclusively(self._step_or_blame)
        if not stepped and not any(answer.is_over() for answer in answers):
            with contextlib.suppress(queue.Empty):
                caller.news.get(timeout=_POLL_SECONDS)

    def between_answers(self, work: Callable[[], Outcome], places: int = 1) -> Outcome:
        """Do the work once this many places are not held by answers that others are reading."""
        caller, outcome = Caller(lead=0), list[Outcome]()

        def attempt() -> None:
            self._retire()
            reading = [each for each in self._live() if not each.caller.gives_way_to(caller)]
            if len(reading) <= self.places - places:
                self._admits_from = 0.0
                outcome.append(work())
            else:  # longer than a step, which is how long the next attempt may have to wait
                self._admits_from = time.monotonic() + _DRAINING_SECONDS

        while True:
            caller.ask()
            self._exclusively(attempt)
            if outcome:
                return outcome[0]
            time.sleep(_POLL_SECONDS)

    def idle_sequence(self) -> CachedSequence:
        """For work between answers. The next one finds what that leaves in its cache."""
        self._make_place()
        return self.prompts.latest()

    @contextlib.contextmanager
    def lending(self, prompt: Sequence[int]) -> Iterator[CachedSequence]:
        """For work between answers: a sequence that has as much of the prompt as any."""
        self._make_place()
        sequence = self.prompts.take(prompt, self._live_sequences())
        yield sequence
        sequence.is_restored = True
        self.prompts.keep(sequence)

    def forget(self) -> None:
        """Answers that are under way run their tokens again, once their callers ask."""
        self._drop_sequences()
        self._speculation.reset()

    def close(self) -> None:
        """Others' answers end first. In a signal handler, the interrupted step frees the memory."""
        with contextlib.suppress(UsageError):  # it is closed, or this thread is in mid-step
            self.between_answers(lambda: setattr(self, "closed", True), self.places)
        self.closed = True

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("the model is closed")

    def _exclusively(self, work: Callable[[], Outcome]) -> Outcome:
        with self._gate:
            if self._busy.locked():
                raise UsageError("this thread is already running the model")
            self._stepper = threading.get_ident()
            try:
                with self._busy:
                    self.check_open()
                    if self._interrupted:  # in mid-step, so no cache can be trusted
                        self.forget()
                    self._interrupted = True
                    outcome = work()
                    self._interrupted = False
                    return outcome
            except MemoryError as error:
                raise EdgespecError(_OUT_OF_MEMORY) from error
            finally:
                if self.closed and self._free:
                    free = self._free.pop()
                    self._drop_sequences()
                    free()

    def _step_or_blame(self) -> bool:
        """A pass that fails is the longest answer's error. The others run their tokens again."""
        try:
            return self.step()
        except (EdgespecError, MemoryError) as error:
            if isinstance(error, UsageError) or not (live := self._live()):
                raise
            longest = max(live, key=lambda answer: len(answer.prompt) + len(answer.chunks))
            longest.error = (
                EdgespecError(_OUT_OF_MEMORY) if isinstance(error, MemoryError) else error
            )
            self.forget()
            return True

    def _drop_sequences(self) -> None:
        for answer in list(self._answers):
            self._evict(answer)
        self.prompts.clear()

    def _live(self) -> list[Answer]:
        return [answer for answer in list(self._answers) if answer.sequence]

    def _live_sequences(self) -> list[CachedSequence]:
        return [each.sequence for each in self._live() if each.sequence]

    def _make_place(self) -> None:
        self._retire()
        if len(live := self._live()) == self.places:
            self._evict(min(live, key=lambda answer: answer.caller.asked_at))

    def _retire(self) -> None:
        for answer in list(self._answers):
            if answer.is_over():
                self._evict(answer)

    def _evict(self, answer: Answer) -> None:
        if sequence := answer.leave():
            self.prompts.keep(sequence)
        self._answers.pop(answer, None)

    def _admit(self) -> None:
        """One prefill at a time, so that each prompt can share the pages of those before it."""
        waiting = [each for each in list(self._answers) if not each.sequence and each.is_wanted]
        if not waiting or time.monotonic() < self._admits_from:
            return
        if any(each.is_prefilling for each in self._live()):
            return
        for answer in waiting:
            if len(live := self._live()) == self.places:
                unread = (each for each in live if each.caller.gives_way_to(answer.caller))
                if not (oldest := next(unread, None)):
                    continue
                self._evict(oldest)
            sequence = self.prompts.take(answer.prompt, self._live_sequences())
            return answer.enter(sequence, self.prompts.on_prompt)
