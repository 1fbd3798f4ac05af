"""The long-range recall task: codes hidden at even depths of one generated log."""

import bisect
import random

from edgespec.errors import UsageError
from edgespec.prompts import Prompt
from edgespec.report.quality.cases import RECALL, Case, encode, own_text
from edgespec.text.codec import TextCodec

DEFAULT_TOKENS = 2048
ANSWER_TOKENS = 32

_SEED = 0
_LOCKS = ("safe", "gate", "attic", "garage", "cellar", "locker", "shed", "office")
_PEOPLE = ("Ada", "Boris", "Chen", "Dalia", "Emeka", "Freya", "Goran", "Hana", "Ivo", "Juno")
_DEEDS = ("mended", "painted", "sold", "borrowed", "cleaned", "found", "weighed", "delivered")
_KINDS = ("a green", "an old", "a heavy", "a small", "a wooden", "a cracked", "a spare", "a new")
_THINGS = ("ladder", "kettle", "bicycle", "lantern", "basket", "chair", "clock", "barrel", "map")
_PLACES = ("harbour", "mill", "market", "bridge", "station", "orchard", "school", "bakery")
_TIMES = ("On Monday", "At dawn", "After lunch", "That evening", "In the rain", "Later", "At noon")


def recall_cases(codec: TextCodec, context: int, tokens: int | None) -> list[Case]:
    """A case for each code, with prompts of at most `tokens`. None is as many as fit, if any do."""
    if tokens == 0:
        return []
    room = context - ANSWER_TOKENS
    if tokens is not None and tokens > room:
        raise UsageError(
            f"--recall-tokens {tokens} and an answer of {ANSWER_TOKENS} "
            f"do not fit a context of {context}"
        )
    limit = tokens or min(DEFAULT_TOKENS, room)
    chance = random.Random(_SEED)
    codes = dict(zip(_LOCKS, chance.sample(range(10_000, 100_000), len(_LOCKS)), strict=True))
    filler = [_sentence(chance) for _ in range(max(limit, 0) // 8)]  # each has over 8 tokens

    def questions(sentences: int) -> list[list[int]]:
        log = _log(filler[:sentences], codes)
        return [_question(codec, log, lock) for lock in codes]

    def longest(sentences: int) -> int:
        return max(map(len, questions(sentences)))

    fitting = bisect.bisect_right(range(len(filler) + 1), limit, key=longest)
    if not fitting:
        if tokens is None:
            return []
        raise UsageError(f"--recall-tokens must be 0, or at least {longest(0)} for this model")
    cases: list[Case] = []
    for prompt, code in zip(questions(fitting - 1), codes.values(), strict=True):
        scored = range(0) if cases else own_text(codec, prompt)  # the log counts once
        cases.append(Case(prompt, scored, ANSWER_TOKENS, "long text", RECALL, str(code)))
    return cases


def _sentence(chance: random.Random) -> str:
    lists = (_TIMES, _PEOPLE, _DEEDS, _KINDS, _THINGS, _PLACES)
    return "{}, {} {} {} {} near the {}.".format(*(chance.choice(each) for each in lists))


def _log(filler: list[str], codes: dict[str, int]) -> str:
    sentences = filler.copy()
    for index, (lock, code) in enumerate(codes.items()):
        depth = (2 * index + 1) * len(filler) // (2 * len(codes))
        sentences.insert(depth + index, f"The code for the {lock} is {code}.")
    return " ".join(sentences)


def _question(codec: TextCodec, log: str, lock: str) -> list[int]:
    text = f"Read this log.\n\n{log}\n\nAccording to the log, what is the code for the {lock}?"
    if not codec.template:
        text += f"\nThe code for the {lock} is"
    return encode(codec, Prompt(({"role": "user", "content": text},)))
