"""Scores an answer's text against what was expected."""

import re
from decimal import Decimal

_DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{_DIGITS})")  # the dash of 5-3 is no sign
_MARKED = re.compile(rf"(?:####\s*|\\boxed\{{)(?:\\?\$)?({_NUMBER.pattern})(?!\d|\.\s+\w)")
# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def expected_number(reference: str) -> Decimal | None:
    """The number of a reference that is one, or that ends in `#### number` as in GSM8K."""
    found = _NUMBER.fullmatch(reference.rpartition("####")[2].strip().removeprefix("$"))
    return _value(found[0]) if found else None


def final_number(answer: str) -> Decimal | None:
    """The last number that is marked as the result, or else the last number."""
    found = _MARKED.findall(answer) or _NUMBER.findall(answer)
    return _value(found[-1]) if found else None


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def holds_phrase(answer: str, phrase: str) -> bool:
    return f" {' '.join(words(phrase))} " in f" {' '.join(words(answer))} "


def rouge_l(answer: str, reference: str) -> float:
    """The F1 of the longest common subsequence of words (Lin, 2004), with no stemming."""
    ours, theirs = words(answer), words(reference)
    if not ours or not theirs:
        return float(ours == theirs)
    longest = [0] * (len(theirs) + 1)  # for each prefix of theirs
    for word in ours:
        before = longest.copy()
        for i, other in enumerate(theirs):
            longest[i + 1] = before[i] + 1 if word == other else max(before[i + 1], longest[i])
    return 2 * longest[-1] / (len(ours) + len(theirs))


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[,$]", "", number))
