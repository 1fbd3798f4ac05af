"""What training learns from: the target's answers. Each batch is saved as it is written."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from edgespec.backends.choice import Hardware
from edgespec.backends.contract import Backend
from edgespec.bundle.manifest import Bundle
from edgespec.errors import UsageError
from edgespec.export.calibrate.answers import BATCH, Manner, Sample, encode_prompts, write_answers
from edgespec.export.calibrate.calibration import Calibration, load_samples, save_samples
from edgespec.prompts import Prompt
from edgespec.sources import Bundled

_MOST_HELD_OUT = 16
_QUESTION = Manner(48, 1.0)


class Lessons:
    def __init__(self, target: Bundle, calibration: Calibration, folder: Path) -> None:
        self._target, self._folder = Bundled(target), folder
        share = max(len(calibration.samples) // 4, 1)
        self.held_out = calibration.answered[-min(share, _MOST_HELD_OUT) :]
        self._apart = set(map(_question, self.held_out))
        self._given = [each for each in calibration.samples if _question(each) not in self._apart]
        self.samples, self._batches = [each for each in self._given if each.top], 0
        while saved := load_samples(self._path()):
            self.samples += saved
            self._batches += 1
        # A resumed run has read those that were saved.
        self._read = len(self.samples) if self._batches else 0

    def unread(self, count: int, expired: Callable[[], bool]) -> list[Sample]:
        """Up to so many, newly written if need be."""
        if self._read == len(self.samples) and not expired():
            self.write(expired)
        chosen = self.samples[self._read : self._read + count]
        self._read += len(chosen)
        return chosen

    def write(self, expired: Callable[[], bool]) -> bool:
        """A batch, for the prompts that were given. Later, for those again and invented ones."""
        done, seed = set(map(_question, self.samples)), (1 + self._batches) << 16
        batch = [each for each in self._given if _question(each) not in done][:BATCH]
        if not batch:
            asked = [each for each in self._given if not each.is_text]
            first = self._batches * BATCH // 2
            batch = [asked[(first + i) % len(asked)] for i in range(BATCH // 2) if asked]
            batch += self._encoded(self._invented(BATCH - len(batch), expired, seed + BATCH))
        fresh = [Sample(list(_question(each)), each.start, each.is_text) for each in batch]
        stops = self._target.codec.stop_tokens
        if written := list(write_answers(self._backend, fresh, stops, expired, seed)):
            save_samples(written, self._path())
            self.samples += written
            self._batches += 1
        return bool(written)

    def close(self) -> None:
        if "_backend" in vars(self):
            self._backend.close()

    @cached_property
    def _backend(self) -> Backend:
        return Hardware().open(self._target)

    def _invented(self, count: int, expired: Callable[[], bool], seed: int) -> list[str]:
        """The target writes the user's turn itself, as in Magpie (Xu et al., 2024)."""
        codec = self._target.codec.undated
        frame = codec.chat.frames.get(("", "user"), "") if codec.chat else ""
        opening = codec.tokenizer.encode(frame, False)
        if not opening or len(opening) + _QUESTION.tokens > self._target.facts.context:
            return []
        turns = [Sample(list(opening), len(opening)) for _ in range(count)]
        written = write_answers(self._backend, turns, codec.stop_tokens, expired, seed, _QUESTION)
        questions = (codec.tokenizer.decode(each.tokens[each.start :]).strip() for each in written)
        return list(filter(None, questions))

    def _encoded(self, questions: Sequence[str]) -> list[Sample]:
        prompts = [Prompt(messages=({"role": "user", "content": each},)) for each in questions]
        samples: list[Sample] = []
        for number, prompt in enumerate(prompts):
            with contextlib.suppress(UsageError):  # only this one is lost
                samples += encode_prompts(
                    self._target.codec, [prompt], self._target.facts.context, number
                )
        return [each for each in samples if _question(each) not in self._apart]

    def _path(self) -> Path:
        return self._folder / f"{self._batches}.npz"


def _question(sample: Sample) -> tuple[int, ...]:
    return tuple(sample.tokens if sample.is_text else sample.tokens[: sample.start])
