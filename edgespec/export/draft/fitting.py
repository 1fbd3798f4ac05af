"""Distils a draft towards its target's likeliest tokens. After DistillSpec (Zhou et al., 2024)."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from edgespec.export.calibrate.answers import Sample
from edgespec.export.draft.respelling import Respelling
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.training.lessons import Lessons
from edgespec.export.training.loop import train
from edgespec.export.training.student import Student
from edgespec.progress import Progress
from edgespec.runtime.speculate.drafters.draft_model import OPENING_TOKENS, TAIL_TOKENS

_RANK = 32
# Of a round: when the last batch of answers may start, and when it is cut short.
_WRITING_SHARES = 0.4, 0.75
_MOST_READINGS = 3  # of one answer
_SHARPENING = 0.7  # a temperature: acceptance depends most on the target's first choice


def fit_draft(
    draft: Checkpoint,
    lessons: Lessons,
    respelling: Respelling,
    minutes: float,
    work: Path,
    progress: Progress,
) -> tuple[Checkpoint, tuple[tuple[float, float], ...]]:
    """The best draft, which may be the one given, and its held-out agreement by minutes."""

    def announce(seconds: float, agreement: float) -> None:
        progress(f"After {seconds / 60:.1f} minutes, held-out agreement is {agreement:.1%}", 1)

    progress("Fitting the draft", 0)
    task = _Distillation(draft, lessons, respelling)
    shown = partial(progress, "Fitting the draft")
    curve = train(task, 60 * minutes, work / "state.npz", shown, announce)
    gained = max(score for _, score in curve) > curve[0][1]
    points = tuple((round(seconds / 60, 2), round(score, 4)) for seconds, score in curve)
    return task.student.as_checkpoint() if gained else draft, points


class _Distillation:
    learning_rate = 1e-3

    def __init__(self, draft: Checkpoint, lessons: Lessons, respelling: Respelling) -> None:
        self.student, self._draft = Student(draft, _RANK), draft
        self.parameters = self.student.parameters
        self._lessons, self._respelling = lessons, respelling
        self._readings: list[int] = []  # by lesson
        self._random = random.Random(len(lessons.samples))

    def gather(self, seconds: float, clock: Callable[[], float]) -> None:
        enough, latest = (clock() + share * seconds for share in _WRITING_SHARES)
        while clock() < enough and self._lessons.write(lambda: clock() > latest):
            pass
        self._readings += [0] * (len(self._lessons.samples) - len(self._readings))

    def loss(self) -> torch.Tensor | None:
        readings = self._readings
        while (fewest := min(readings, default=_MOST_READINGS)) < _MOST_READINGS:
            index = self._random.choice([i for i, each in enumerate(readings) if each == fewest])
            readings[index] += 1
            if scored := self._scored(self._lessons.samples[index]):
                logits, top, logprobs = scored
                wanted = (logprobs / _SHARPENING).softmax(dim=1).nan_to_num()
                return -(wanted * logits.log_softmax(dim=1).gather(1, top)).sum(dim=1).mean()
        return None

    def score(self) -> float:
        hits = positions = 0
        with torch.no_grad():
            for logits, top, _ in filter(None, map(self._scored, self._lessons.held_out)):
                hits += int((logits.argmax(dim=1) == top[:, 0]).sum())
                positions += len(top)
        return hits / max(positions, 1)

    def _scored(self, sample: Sample) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
        """The draft's logits, and the target's likeliest tokens with their log-probabilities."""
        sample, shape = self._respelling.of(sample), self._draft.architecture
        rows = min(len(sample.top), shape.context + 1 - sample.start)
        if rows < 1 or not sample.start:
            return None
        tokens = sample.tokens[: sample.start + rows - 1]
        # The draft starts on a long prompt by reading only its ends.
        del tokens[OPENING_TOKENS : max(sample.start - TAIL_TOKENS, 0)]
        tokens = [token if token < shape.vocabulary else 0 for token in tokens]
        top, logprobs = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, each[:rows])), True, padding)
            for each, padding in ((sample.top, 0), (sample.logprobs, -torch.inf))
        )
        unknown, device = top >= shape.vocabulary, self.student.device
        top, logprobs = top.masked_fill(unknown, 0), logprobs.masked_fill(unknown, -torch.inf)
        return self.student.logits(tokens, rows), top.to(device), logprobs.to(device)
