"""llama.cpp's library as a peer, through llama-cpp-python: plain decoding, and single passes."""

import time
from collections.abc import Sequence

from edgespec.errors import UsageError
from edgespec.report.peers.contract import (
    Choice,
    Menu,
    PeerAbsent,
    PeerSetup,
    Timing,
    wait_until_idle,
)
from edgespec.report.peers.gguf_files import KINDS, gguf_file
from edgespec.report.peers.llama_api import Attention, Context, Weights, describe_build

# A quantised value cache needs flash attention.
_ATTENTIONS = {
    str(each): each
    for each in (Attention(True, "f16"), Attention(False, "f16"), Attention(True, "q8_0"))
}
_SMALLEST_CACHE = Attention(True, "q4_0")  # can only pay at long context, as in a timed pass
_TRIAL_ROWS, _TRIALS = 4, 5
_PASS_ROOM = 64  # rows, so that passes of every size share one cache


class LlamaPeer:
    name = "llama.cpp"

    def __init__(self, setup: PeerSetup) -> None:
        self.description = self.build = describe_build()
        self.remarks = [
            "Its speculation was not measured: that needs --against llama.cpp=PATH, "
            "with the path of a llama-server program."
        ]
        self.menu = Menu(KINDS[setup.precision], list(_ATTENTIONS))
        self._setup = setup
        self._weights: dict[str, Weights] = {}  # by kind
        self._warm: set[Choice] = set()
        self._best_for_pass: dict[tuple[int, int], Attention] = {}

    def answer(
        self, choice: Choice, prompt: Sequence[int], max_tokens: int, stops: bool = True
    ) -> Timing:
        room = self._setup.answer_room(prompt, max_tokens)
        ends = frozenset(self._setup.stop_tokens if stops else ())
        context = self._context(choice.weights, _ATTENTIONS[choice.attention], self._setup.context)
        if choice not in self._warm:
            self._warm.add(choice)
            context.truncate(0)
            context.run(self._setup.warm_up_prompt())
        context.truncate(0)

        start = time.perf_counter()
        tokens = [int(context.run(prompt).argmax())]
        prefilled = time.perf_counter()
        while len(tokens) < room and tokens[-1] not in ends:
            tokens.append(int(context.run(tokens[-1:]).argmax()))
        end = time.perf_counter()

        wait_until_idle()
        return Timing(tokens, prefilled - start, end - prefilled, len(tokens) - 1)

    def pass_seconds(self, rows: int, context_tokens: int) -> float:
        if rows < 1 or not 0 <= context_tokens <= self._setup.context - rows:
            raise UsageError(
                f"no pass of {rows} rows after {context_tokens} tokens "
                f"fits a context of {self._setup.context}"
            )
        trial = min(rows, _TRIAL_ROWS), context_tokens
        if trial not in self._best_for_pass:
            self._best_for_pass[trial] = self._fastest(*trial)
        seconds = self._time_pass(self._best_for_pass[trial], rows, context_tokens)
        wait_until_idle()
        return seconds

    def unload(self) -> None:
        self._warm.clear()
        while self._weights:
            self._weights.popitem()[1].close()

    def _fastest(self, rows: int, context_tokens: int) -> Attention:
        trials = []
        for attention in (*_ATTENTIONS.values(), _SMALLEST_CACHE) * _TRIALS:
            try:
                trials.append((self._time_pass(attention, rows, context_tokens), attention))
            except PeerAbsent:
                if attention.kv == "f16":  # the others need a head size that is a multiple of 32
                    raise
        return min(trials, key=lambda trial: trial[0])[1]

    def _time_pass(self, attention: Attention, rows: int, context_tokens: int) -> float:
        kind, size = self.menu.weights[0], context_tokens + max(rows, _PASS_ROOM)
        context = self._context(kind, attention, size)
        # Which tokens the cache holds makes no difference to the time.
        vocabulary = self._weights[kind].vocabulary
        filler = [position % vocabulary for position in range(context_tokens + rows)]
        context.truncate(context_tokens)
        if len(context.tokens) < context_tokens:
            context.run(filler[len(context.tokens) : context_tokens])
        # An untimed pass builds the graph and wakes the threads, as the last round would have.
        context.run(filler[context_tokens:], rows)
        context.truncate(context_tokens)
        start = time.perf_counter()
        context.run(filler[context_tokens:], rows)
        return time.perf_counter() - start

    def _context(self, kind: str, attention: Attention, size: int) -> Context:
        setup = self._setup
        if kind not in self._weights:
            self._weights[kind] = Weights(gguf_file(setup.checkpoint(setup.target), kind, setup))
        return self._weights[kind].context(attention, size, setup.threads)
