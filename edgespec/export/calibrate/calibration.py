"""The text that everything in an export is fitted to: prompts, and the target's own answers."""

import contextlib
import json
import math
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgespec.backends.choice import Hardware
from edgespec.bundle.manifest import Bundle
from edgespec.errors import UsageError
from edgespec.export.calibrate.answers import ANSWER_TOKENS, Sample, encode_prompts, write_answers
from edgespec.export.calibrate.excerpts import excerpts, novel_start
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.resuming import load_arrays, save_arrays
from edgespec.progress import Progress
from edgespec.prompts import builtin_prompts, read_prompts
from edgespec.sources import Bundled

_LEAST_TOKENS = 256
_MAX_SAMPLES = 192
_ANSWER_SECONDS = 80.0


@dataclass(frozen=True)
class Calibration:
    samples: list[Sample]
    special_tokens: frozenset[int]  # which a trimmed head always keeps
    stage: str  # what progress calls the answering

    @property
    def answered(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.top]

    def without(self, answers: Sequence[Sample]) -> "Calibration":
        """All but the samples that `as_answer` made these from."""
        gone = {tuple(each.tokens) for each in answers}
        kept = [each for each in self.samples if tuple(each.as_answer().tokens) not in gone]
        return replace(self, samples=kept)

    def sequences(self, tokens: int) -> list[list[int]]:
        return excerpts(self.answered, tokens)


def prepare(target: Checkpoint, origin: Path | None) -> Calibration:
    """From a file of the user's, or else from the built-in prompts."""
    codec, prompts = (
        target.codec,
        read_prompts(origin) if origin else builtin_prompts("calibration"),
    )
    samples = list(encode_prompts(codec, prompts, target.architecture.context))
    tokens = sum(len(s.tokens) + (0 if s.is_text else ANSWER_TOKENS) for s in samples)
    if tokens < _LEAST_TOKENS:
        raise UsageError(
            f"{origin} is too small to calibrate on: it gives about {tokens} tokens, "
            f"and at least {_LEAST_TOKENS} are needed"
        )
    stage = f"Answering the {'calibration' if origin else 'built-in'} prompts"
    return Calibration(samples, codec.control_tokens, stage)


def answer(
    calibration: Calibration,
    bundle: Bundle,
    needed_tokens: int,
    progress: Progress,
    *,
    only_needed: bool = False,
) -> None:
    """A slow device answers fewer prompts, but always those that the weights are fitted to."""
    samples, started = calibration.samples, time.monotonic()
    chosen = samples[:: -(-len(samples) // _MAX_SAMPLES)]
    answered: list[Sample] = []
    tokens = 0

    def expired() -> bool:
        spent = math.inf if only_needed else (time.monotonic() - started) / _ANSWER_SECONDS
        progress(
            calibration.stage,
            max(len(answered) / len(chosen), min(spent, (tokens + 1) / (needed_tokens + 1))),
        )
        return tokens >= needed_tokens and spent > 1

    progress(calibration.stage, 0)
    backend = Hardware().open(Bundled(bundle))
    with contextlib.closing(backend):
        for sample in write_answers(backend, chosen, bundle.manifest.text.stop_tokens, expired):
            tokens += len(sample.tokens) - novel_start(sample, answered)
            answered.append(sample)
    progress(calibration.stage, 1)


def save_samples(samples: list[Sample], path: Path) -> None:
    rows = [(s.tokens, s.start, s.is_text, s.top, s.logprobs) for s in samples]
    save_arrays(path, {"samples": np.frombuffer(zlib.compress(json.dumps(rows).encode(), 1), "u1")})


def load_samples(path: Path) -> list[Sample] | None:
    if not (saved := load_arrays(path)):
        return None
    return [Sample(*fields) for fields in json.loads(zlib.decompress(saved["samples"].tobytes()))]


def restore(calibration: Calibration, path: Path) -> bool:
    if samples := load_samples(path):
        calibration.samples[:] = samples
    return bool(samples)
