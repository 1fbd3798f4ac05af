"""The texts that peers are tuned on, and the one that long contexts are measured on."""

from dataclasses import dataclass

from edgespec.errors import UsageError
from edgespec.prompts import builtin_prompts, even_sample
from edgespec.report.quality.cases import encode
from edgespec.text.codec import TextCodec

_TRIAL_TOKENS = 256
_SHORT_QUESTIONS = 2


@dataclass(frozen=True)
class TuningTexts:
    """All from the calibration prompts, which are never measured."""

    trials: list[list[int]]  # two of one length, for weights and attention
    questions: list[list[int]]  # for speculation; the first one's answer can copy from it
    running: list[int]  # for attention at a longer context


def tuning_texts(codec: TextCodec, context: int) -> TuningTexts:
    prompts, room = builtin_prompts("calibration"), context // 2
    by_length = sorted(prompts, key=lambda prompt: -len(str(prompt.messages)))
    joined = "\n\n".join(str(m["content"]) for p in by_length for m in p.messages or ())
    running, size = codec.tokenizer.encode(joined, True), min(_TRIAL_TOKENS, room)
    questions = [by_length[0], *even_sample(by_length[len(prompts) // 4 :], _SHORT_QUESTIONS)]
    return TuningTexts(
        [running[:size], running[size : 2 * size]],
        [encode(codec, prompt)[-room:] for prompt in questions],
        running,
    )


def long_prompt(codec: TextCodec, tokens: int) -> list[int]:
    """The start of Python's language reference, which comes with Python. No paragraph recurs."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise UsageError("this Python has no pydoc_data: pass --long-context off") from error
    parts = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    paragraphs = list(dict.fromkeys(part for part in parts if "***" not in part))
    # Few paragraphs have under four tokens, and a phone tokenises slowly.
    ids = codec.tokenizer.encode("\n\n".join(paragraphs[: tokens // 4 + 8]), True)
    if len(ids) < tokens:
        raise UsageError(f"--long-context {tokens} is too long: its text has {len(ids)} tokens")
    return ids[:tokens]
