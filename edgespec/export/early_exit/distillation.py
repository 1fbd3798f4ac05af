"""Distils early exit's adapters end to end, towards the same model at its full depth."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from edgespec.backends.contract import Backend, Step, Steps
from edgespec.bundle.reading import Tensors
from edgespec.export.calibrate.answers import Sample
from edgespec.export.early_exit.losses import answer_logits
from edgespec.export.training.lessons import Lessons
from edgespec.export.training.loop import Curve, train
from edgespec.export.training.network import Network, divergence
from edgespec.progress import Progress
from edgespec.quant.search import Floats
from edgespec.runtime.early_exit import Depths, EarlyExitSetting, LoRADrop, SkipDecode
from edgespec.runtime.sequence import CachedSequence

_STAGE = "Distilling the adapters"
_SPEEDUPS = 1.1, 1.5  # the range that is trained for
_SCORED = LoRADrop(speedup=1.35), SkipDecode(1.35)
_PROMPT_TOKENS = 96
_HELD_OUT = 8
_RATE = 0.35  # over the root of the width, since a step moves a wider product further


def distil_adapters(
    tensors: Tensors,
    teacher: Backend,
    depths: Depths,
    adapters: Mapping[str, Floats],
    lessons: Lessons,
    minutes: float,
    work: Path,
    progress: Progress,
) -> tuple[dict[str, Floats], Curve]:
    """The best adapters, which may be those given, and their held-out agreement by seconds."""

    def announce(seconds: float, agreement: float) -> None:
        progress(f"After {seconds / 60:.1f} minutes, held-out agreement is {agreement:.1%}", 1)

    progress(_STAGE, 0)
    task = _Distillation(Skipping(Network(tensors), adapters), teacher, depths, lessons)
    curve = train(task, 60 * minutes, work / "state.npz", partial(progress, _STAGE), announce)
    return {name: task.student.tensor(name).detach().cpu().numpy() for name in adapters}, curve


class Skipping:
    """The network under a schedule's steps, as the native backend runs them."""

    def __init__(self, network: Network, adapters: Mapping[str, Floats]) -> None:
        self.network = network
        self._first = {name: network.tensor(x.astype(np.float32)) for name, x in adapters.items()}
        # A change counts in its tensor's usual size, so that one learning rate suits them all.
        self._sizes = {name: float(np.abs(x).mean()) for name, x in adapters.items()}
        self.changes = {n: torch.zeros_like(x, requires_grad=True) for n, x in self._first.items()}

    def tensor(self, name: str) -> torch.Tensor:
        return self._first[name] + self._sizes[name] * self.changes[name]

    def logits(self, tokens: Sequence[int], outputs: int, steps: Steps) -> torch.Tensor:
        route = partial(self._route, self.network.tensor(steps))
        return self.network.logits(tokens, outputs, route)

    def _route(
        self,
        steps: torch.Tensor,
        sublayer: int,
        stream: torch.Tensor,
        update_of: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        steps = steps[:, sublayer]
        rows = torch.arange(len(steps), device=steps.device)
        running = rows[steps < Step.SKIP]
        update = torch.zeros_like(stream).index_copy(0, running, update_of(running))
        if not (adapted := steps > Step.SKIP).any():
            return update
        norm, inward, outward, bias, carry = (
            self.tensor(f"adapters.{sublayer}.{part}")
            for part in ("norm", "in", "out", "bias", "carry")
        )
        estimate = self.network.normalized(stream) * norm @ inward.T @ outward.T + bias
        refreshed = (rows * (steps == Step.REFRESH)).cummax(dim=0).values
        carried = (steps == Step.CARRY)[:, None] * carry * (update - estimate)[refreshed]
        return torch.where(adapted[:, None], estimate + carried, update)


class _Distillation:
    def __init__(
        self, student: Skipping, teacher: Backend, depths: Depths, lessons: Lessons
    ) -> None:
        self.student, self.parameters = student, student.changes
        self.learning_rate: float = _RATE * student.network.architecture.hidden**-0.5
        self._teacher, self._depths, self._lessons = CachedSequence(teacher), depths, lessons
        self._random = random.Random(len(lessons.samples))
        self._held_out = list(filter(None, map(self._taught, lessons.held_out[:_HELD_OUT])))
        self._expired: Callable[[], bool] = lambda: False

    def gather(self, seconds: float, clock: Callable[[], float]) -> None:
        end = clock() + seconds
        self._expired = lambda: clock() > end

    def loss(self) -> torch.Tensor | None:
        while not self._expired() and (samples := self._lessons.unread(1, self._expired)):
            if taught := self._taught(samples[0]):
                method = self._random.choice((LoRADrop, SkipDecode))
                logits = self._logits(*taught, method(speedup=self._random.uniform(*_SPEEDUPS)))
                if logits.requires_grad:
                    return divergence(logits, taught[1])
        return None

    def score(self) -> float:
        hits = positions = 0
        with torch.no_grad():
            for index, (tokens, wanted) in enumerate(self._held_out):
                logits = self._logits(tokens, wanted, _SCORED[index % len(_SCORED)])
                hits += int((logits.argmax(dim=1) == wanted.argmax(dim=1)).sum())
                positions += len(wanted)
        return hits / max(positions, 1)

    def _taught(self, sample: Sample) -> tuple[list[int], torch.Tensor] | None:
        """Its tokens, with a long prompt's middle left out, and the logits after its answer's."""
        sample = sample.as_answer()
        prompt, answer = sample.tokens[: sample.start], sample.tokens[sample.start :]
        if not answer:
            return None
        prompt = prompt[:1] + prompt[1:][1 - _PROMPT_TOKENS :]
        wanted = answer_logits(self._teacher, prompt + answer, len(prompt), None)
        return prompt + answer, self.student.network.tensor(wanted)

    def _logits(
        self, tokens: list[int], wanted: torch.Tensor, setting: EarlyExitSetting
    ) -> torch.Tensor:
        schedule = self._depths.schedule(
            self._depths.within_reach(setting), len(tokens) - len(wanted)
        )
        if schedule is None:
            return wanted
        return self.student.logits(tokens, len(wanted), schedule.steps(range(len(tokens))))
