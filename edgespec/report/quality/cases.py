"""Turns prompts into tokens, and says which of them are scored and how answers are graded."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.backends.pending import shared_length
from edgespec.errors import UsageError
from edgespec.prompts import Prompt
from edgespec.report.quality.grading import expected_number, words
from edgespec.text.codec import TextCodec

NUMBER, PHRASE, RECALL = "exact match", "holds the phrase", "recall"
ROUGE, ROUGE_TO_FLOAT = "ROUGE-L against the row's reference", "ROUGE-L against the float summary"

_LONGEST_PHRASE = 5  # words; a longer reference is one of many right wordings


@dataclass(frozen=True)
class Case:
    prompt: list[int]
    scored: range  # the prompt's tokens whose prediction counts
    max_tokens: int  # 0 for text that is only read
    category: str
    measure: str | None = None
    expected: str = ""


def prompt_cases(
    prompts: Sequence[Prompt], codec: TextCodec, context: int, max_tokens: int
) -> list[Case]:
    cases = []
    for number, prompt in enumerate(prompts, 1):
        tokens = encode(codec, prompt)
        room = context - len(tokens)
        if room < (0 if prompt.messages is None else 1):
            raise UsageError(
                f"prompt {number} has {len(tokens)} tokens, but the context holds {context}"
            )
        if prompt.messages is None:
            cases.append(Case(tokens, range(1, len(tokens)), 0, prompt.category))
        else:
            own, limit = own_text(codec, tokens), min(max_tokens, room)
            expected = prompt.reference or ""
            cases.append(Case(tokens, own, limit, prompt.category, _measure(prompt), expected))
    if not any(case.scored or case.max_tokens for case in cases):
        raise UsageError("the prompts are too short: a text needs at least two tokens")
    return cases


def encode(codec: TextCodec, prompt: Prompt) -> list[int]:
    if prompt.messages is not None and codec.template:
        return codec.encode_prompt(prompt.messages)
    text = prompt.text or "\n\n".join(str(m.get("content") or "") for m in prompt.messages or ())
    return codec.encode_prompt(text, raw=True)


def own_text(codec: TextCodec, tokens: Sequence[int]) -> range:
    """What is left of a chat prompt without the opening and ending that the template gives all."""
    if not codec.template:
        return range(1, len(tokens))
    probes = [codec.encode_prompt(text) for text in ("A", "7")]
    start = min(shared_length(tokens, probe) for probe in probes)
    ending = min(shared_length(tokens[::-1], probe[::-1]) for probe in probes)
    return range(max(start, 1), len(tokens) - ending)


def _measure(prompt: Prompt) -> str | None:
    if prompt.category.casefold().startswith("summar"):
        return ROUGE if prompt.reference else ROUGE_TO_FLOAT
    if not prompt.reference:
        return None
    if expected_number(prompt.reference) is not None:
        return NUMBER
    return PHRASE if 0 < len(words(prompt.reference)) <= _LONGEST_PHRASE else None
