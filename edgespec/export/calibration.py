"""The text that everything in an export is fitted to: prompts, and the target's own answers."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgespec.bundle.manifest import Bundle
from edgespec.errors import UsageError
from edgespec.export.answers import ANSWER_TOKENS, Sample, encode_prompts, write_answers
from edgespec.export.checkpoint import Checkpoint
from edgespec.export.progress import Progress
from edgespec.prompts import Prompt
from edgespec.runtime.backends.opening import Hardware
from edgespec.runtime.text.codec import TextCodec
from edgespec.runtime.text.template import ChatTemplate
from edgespec.runtime.text.tokenizer import load_tokenizer

_LEAST_TOKENS = 256
_MAX_SAMPLES = 192
_ANSWER_SECONDS = 80.0
_STAGE = "Answering the calibration prompts"


@dataclass(frozen=True)
class Calibration:
    samples: list[Sample]
    special_tokens: frozenset[int]  # which a trimmed head always keeps

    @property
    def answered(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.top]

    def sequences(self, tokens: int) -> list[list[int]]:
        """The first answered samples that hold this many tokens."""
        sequences: list[list[int]] = []
        for sample in self.answered:
            if sum(map(len, sequences)) < tokens:
                sequences.append(sample.tokens)
        return sequences


def prepare(target: Checkpoint, prompts: Sequence[Prompt], origin: object) -> Calibration:
    template = target.chat_template and ChatTemplate(target.chat_template, target.special_tokens)
    codec = TextCodec(load_tokenizer(target.tokenizer_file), template or None, target.stop_tokens)
    samples = list(encode_prompts(codec, prompts, target.architecture.context))
    tokens = sum(len(s.tokens) + (0 if s.is_text else ANSWER_TOKENS) for s in samples)
    if tokens < _LEAST_TOKENS:
        raise UsageError(
            f"{origin} is too small to calibrate on: it gives about {tokens} tokens, "
            f"and at least {_LEAST_TOKENS} are needed"
        )
    return Calibration(samples, frozenset({*codec.stop_tokens, *codec.tokenizer.special_ids}))


def answer(
    calibration: Calibration, bundle: Bundle, needed_tokens: int, progress: Progress
) -> None:
    """A slow device answers fewer prompts, but always those that the weights are fitted to."""
    samples, target, started = calibration.samples, bundle.manifest.target, time.monotonic()
    chosen = samples[:: -(-len(samples) // _MAX_SAMPLES)]
    answered = tokens = 0

    def expired() -> bool:
        spent = (time.monotonic() - started) / _ANSWER_SECONDS
        progress(
            _STAGE, max(answered / len(chosen), min(spent, (tokens + 1) / (needed_tokens + 1)))
        )
        return tokens >= needed_tokens and spent > 1

    progress(_STAGE, 0)
    backend = Hardware().open(bundle, target, target.architecture.context)
    with contextlib.closing(backend):
        for sample in write_answers(backend, chosen, bundle.manifest.text.stop_tokens, expired):
            answered, tokens = answered + 1, tokens + len(sample.tokens)
    progress(_STAGE, 1)


def save(calibration: Calibration, path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps([dataclasses.astuple(s) for s in calibration.samples]))
    partial.replace(path)


def restore(calibration: Calibration, path: Path) -> bool:
    try:
        calibration.samples[:] = [Sample(*fields) for fields in json.loads(path.read_text())]
    except (OSError, ValueError):
        return False
    return True
