"""Has the target answer the calibration prompts, and notes what it thought at each token."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgespec.backends.contract import Backend, Logits
from edgespec.backends.top import Top, top_tokens
from edgespec.errors import UsageError
from edgespec.prompts import Prompt
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.drafters.contract import NOTED_TOKENS
from edgespec.text.codec import TextCodec

BATCH = 16  # answers written side by side, as branches of one tree
ANSWER_TOKENS = 176
_PROMPT_TOKENS = 512


class Manner(NamedTuple):
    tokens: int  # at most
    temperature: float


_ANSWER = Manner(ANSWER_TOKENS, 0.6)  # greedy answers would repeat themselves


@dataclass
class Sample:
    """Row i of `top` and `logprobs` is the target's view of `tokens[start + i]`."""

    tokens: list[int]
    start: int
    is_text: bool = False  # written by someone else, and only read by the target
    top: list[list[int]] = field(default_factory=list)
    logprobs: list[list[float]] = field(default_factory=list)

    def as_answer(self) -> "Sample":
        """Text that was only read has no prompt, so its opening stands in for one."""
        start = max(len(self.tokens) // 4, 1) if self.is_text else self.start
        return Sample(self.tokens[:-1], start)


def encode_prompts(
    codec: TextCodec, prompts: Sequence[Prompt], context: int, first_number: int = 0
) -> Iterator[Sample]:
    """Long texts are cut into pieces, and long prompts keep their end.

    A model that can think does so for every other prompt, since it writes otherwise when it does.
    """
    codec, longest = codec.undated, max(2, min(_PROMPT_TOKENS, context // 2))
    for number, prompt in enumerate(prompts, first_number):
        if prompt.messages is None:
            tokens = codec.encode_prompt(prompt.text or "", raw=True)
            for start in range(0, len(tokens) - 1, longest):
                yield Sample(tokens[start : start + longest], 1, is_text=True)
            continue
        try:
            tokens = codec.encode_prompt(prompt.messages, thinking=False if number % 2 else None)
        except UsageError:  # no template, or one that refuses these roles
            text = "\n\n".join(str(message["content"]) for message in prompt.messages)
            tokens = codec.encode_prompt(text + "\n\n", raw=True)
        yield Sample(tokens[-longest:], min(len(tokens), longest))


def write_answers(
    backend: Backend,
    samples: Sequence[Sample],
    stop_tokens: Collection[int],
    expired: Callable[[], bool],
    seed: int = 0,
    manner: Manner = _ANSWER,
) -> Iterator[Sample]:
    """Fill in the samples, a batch at a time, until time has expired."""
    sequence = CachedSequence(backend)
    for first in range(0, len(samples), BATCH):
        batch = samples[first : first + BATCH]
        for text in (sample for sample in batch if sample.is_text):
            if not expired():
                text.top, text.logprobs = read_through(
                    sequence, text.tokens, text.start, NOTED_TOKENS
                )
        prompts = [sample for sample in batch if not sample.is_text]
        if prompts and not expired():
            _answer_together(sequence, prompts, stop_tokens, expired, seed + first, manner)
        yield from (sample for sample in batch if sample.top)


def read_through(sequence: CachedSequence, tokens: list[int], start: int, k: int) -> Top:
    """A model's k likeliest tokens at each position from `start` on."""
    sequence.prefill(tokens[: start - 1])
    top: Top = [], []
    for first in range(start - 1, len(tokens) - 1, sequence.backend.prompt_rows):
        part = tokens[first : min(first + sequence.backend.prompt_rows, len(tokens) - 1)]
        columns, logprobs = top_tokens(sequence.append(part, len(part)), k)
        top[0].extend(columns)
        top[1].extend(logprobs)
    return top


def _answer_together(
    sequence: CachedSequence,
    samples: list[Sample],
    stop_tokens: Collection[int],
    expired: Callable[[], bool],
    seed: int,
    manner: Manner,
) -> None:
    backend, random = sequence.backend, np.random.default_rng(seed)
    columns = zip(*(sample.tokens[:-1] for sample in samples), strict=False)
    shared = next((i for i, column in enumerate(columns) if len(set(column)) > 1), 0)
    sequence.prefill(samples[0].tokens[:shared])

    branches = (_Forks if backend.is_recurrent else _Tree)(sequence)
    if not branches.open([sample.tokens[shared:-1] for sample in samples], expired):
        return
    open_answers = list(enumerate(samples))
    while open_answers and not expired():
        logits = branches.extend({branch: sample.tokens[-1] for branch, sample in open_answers})
        top, logprobs = top_tokens(logits, NOTED_TOKENS)
        scores = np.array(logprobs) / manner.temperature + random.gumbel(size=np.shape(logprobs))
        going_on = []
        for row, (branch, sample) in enumerate(open_answers):
            sample.tokens.append(top[row][scores[row].argmax()])
            sample.top.append(top[row])
            sample.logprobs.append(logprobs[row])
            full = len(sample.top) == manner.tokens or len(sample.tokens) == backend.context
            if not full and sample.tokens[-1] not in stop_tokens:
                going_on.append((branch, sample))
        open_answers = going_on


class _Tree:
    """Answers as branches of one pending tree, which any backend can hold."""

    def __init__(self, sequence: CachedSequence) -> None:
        self._sequence = sequence
        self._tips: list[int] = []

    def open(self, prompts: Sequence[Sequence[int]], expired: Callable[[], bool]) -> bool:
        slots: dict[tuple[int, int], int] = {}  # by parent and token: prompts share their openings
        for prompt in prompts:
            parent = -1
            for token in prompt:
                parent = slots.setdefault((parent, token), len(slots))
            self._tips.append(parent)
        parents, tokens = [parent for parent, _ in slots], [token for _, token in slots]
        self._nodes, step = len(tokens), self._sequence.backend.prompt_rows
        for first in range(0, len(tokens), step):
            if expired():
                return False
            self._sequence.forward(tokens[first : first + step], parents[first : first + step], 0)
        return True

    def extend(self, tokens: dict[int, int]) -> Logits:
        """A token for each of some branches."""
        parents = [self._tips[branch] for branch in tokens]
        for branch in tokens:
            self._tips[branch], self._nodes = self._nodes, self._nodes + 1
        return self._sequence.forward(list(tokens.values()), parents, len(tokens))


class _Forks:
    """The same as sequences of their own: a recurrent layer walks its whole tree in every pass."""

    def __init__(self, sequence: CachedSequence) -> None:
        self._sequence = sequence
        self._forks: list[CachedSequence] = []

    def open(self, prompts: Sequence[Sequence[int]], expired: Callable[[], bool]) -> bool:
        for prompt in prompts:
            self._forks.append(fork := self._sequence.fork())
            for part in fork.passes(prompt):
                if expired():
                    return False
                fork.append(part, 0)
        return True

    def extend(self, tokens: dict[int, int]) -> Logits:
        batch = [self._forks[branch].segment([token], [-1], 1) for branch, token in tokens.items()]
        logits = self._sequence.backend.run(batch)
        for branch, token in tokens.items():
            self._forks[branch].commit([0], [token])
        return np.concatenate(logits)
