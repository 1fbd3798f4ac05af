"""Teacher forcing: a model's logits for given tokens, a pass at a time."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from edgespec.backends.contract import Logits
from edgespec.report.quality.cases import Case

_PASS_ROWS = 32  # 33 MB of logits with a vocabulary of 260,000


class Reader(Protocol):
    def rewind(self, wanted: Sequence[int]) -> int:
        """Keep no more of the cache than `wanted` begins with, and return its length."""

    def append(self, tokens: Sequence[int], outputs: int) -> Logits:
        """Run tokens, and return [outputs, vocabulary] for the last of them."""

    def end_prompt(self) -> None: ...


def prompt_logits(reader: Reader, case: Case) -> Iterator[Logits]:
    """A row for each scored token, and one for the answer's first token if the case has one."""
    prompt = case.prompt
    scored = case.scored or range(len(prompt), len(prompt))
    catch_up(reader, prompt[: scored.start - 1])  # the only rewind: ZipCache's loses everything
    yield from _passes(reader, prompt[scored.start - 1 : scored.stop - 1])
    if case.max_tokens:
        yield reader.append(prompt[scored.stop - 1 :], 1)


def answer_logits(reader: Reader, answer: Sequence[int]) -> Iterator[Logits]:
    """A row for each token of the answer but the first. The cache must hold just the prompt."""
    if answer:
        reader.end_prompt()
        yield from _passes(reader, answer[:-1])


def catch_up(reader: Reader, tokens: Sequence[int]) -> None:
    """Leave the cache holding exactly these tokens."""
    for start in range(reader.rewind(tokens), len(tokens), _PASS_ROWS):
        reader.append(tokens[start : start + _PASS_ROWS], 0)


def _passes(reader: Reader, tokens: Sequence[int]) -> Iterator[Logits]:
    for start in range(0, len(tokens), _PASS_ROWS):
        part = tokens[start : start + _PASS_ROWS]
        yield reader.append(part, len(part))
