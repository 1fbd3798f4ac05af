"""Trains some parameters for a given time, in rounds. It resumes, and ends at its best state."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from edgespec.device import default_threads
from edgespec.export.resuming import load_arrays, save_arrays

Curve = list[tuple[float, float]]  # (seconds, held-out score), from before the first step on

_ROUNDS, _SHORTEST_ROUND = 12, 150.0  # seconds
_WARM_UP_STEPS = 10
_LAST_RATE = 0.1  # of the first
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Task(Protocol):
    learning_rate: float

    @property
    def parameters(self) -> Mapping[str, torch.Tensor]: ...

    def gather(self, seconds: float, clock: Callable[[], float]) -> None:
        """A round of this length starts, a part of which may go to making new examples.

        Reading the clock also shows progress.
        """

    def loss(self) -> torch.Tensor | None:
        """Of the next step, or None if the examples have no more to teach."""

    def score(self) -> float:
        """On held-out examples. More is better."""


def training_device() -> torch.device:
    """Also holds torch to the threads that edgespec uses."""
    torch.set_num_threads(default_threads())
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def train(
    task: Task,
    seconds: float,
    state: Path,
    progress: Callable[[float], None],
    scored: Callable[[float, float], None],
    clock: Callable[[], float] = time.monotonic,
) -> Curve:
    """Leaves the parameters as they were at the best score, which may be before the first step."""
    run = _Run(task)
    run.restore(state)
    started = clock() - (run.curve[-1][0] if run.curve else 0)

    def elapsed() -> float:
        progress(min((spent := clock() - started) / seconds, 1))
        return spent

    def end_round() -> None:
        before, score = elapsed(), task.score()
        run.scoring_seconds = elapsed() - before
        run.note(before + run.scoring_seconds, score)
        run.save(state)
        scored(*run.curve[-1])

    if not run.curve:
        end_round()
    length = max(seconds / _ROUNDS, _SHORTEST_ROUND)
    while run.finished < seconds and (left := seconds - run.scoring_seconds - elapsed()) > 0:
        steps, span = run.steps, left if left < 1.5 * length else length
        end = elapsed() + span
        task.gather(span, elapsed)
        while (now := elapsed()) < end and (loss := task.loss()) is not None:
            run.step(loss, now / seconds)
        if run.steps == steps:
            break
        end_round()
    run.finished = max(run.finished, seconds)
    run.save(state)
    _assign(task.parameters, run.best)
    progress(1)
    return run.curve


class _Run:
    def __init__(self, task: Task) -> None:
        self._parameters, self._rate = task.parameters, task.learning_rate
        self._optimizer = torch.optim.AdamW(self._parameters.values(), betas=(0.9, 0.98))
        self.curve: Curve = []
        self.best: dict[str, Any] = {}
        self.steps, self.scoring_seconds, self.finished = 0, 0.0, 0.0

    def step(self, loss: torch.Tensor, share: float) -> None:
        self.steps += 1
        rate = self._rate * min(self.steps / _WARM_UP_STEPS, 1 - (1 - _LAST_RATE) * share)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.zero_grad()
        loss.backward()
        if torch.nn.utils.clip_grad_norm_(self._parameters.values(), 1).isfinite():
            self._optimizer.step()

    def note(self, seconds: float, score: float) -> None:
        if all(score > earlier for _, earlier in self.curve):
            self.best = {name: _array(value) for name, value in self._parameters.items()}
        self.curve.append((seconds, score))

    def save(self, path: Path) -> None:
        arrays = {"curve": self.curve, "counts": [self.steps, self.scoring_seconds, self.finished]}
        for name, parameter in self._parameters.items():
            arrays |= {f"now {name}": _array(parameter), f"best {name}": self.best[name]}
            moments = self._optimizer.state.get(parameter, {})
            arrays |= {f"{kind} {name}": _array(value) for kind, value in moments.items()}
        save_arrays(path, arrays)

    def restore(self, path: Path) -> None:
        if not (saved := load_arrays(path)):
            return
        self.curve = [(seconds, score) for seconds, score in saved["curve"].tolist()]
        steps, self.scoring_seconds, self.finished = saved["counts"].tolist()
        self.steps, names = int(steps), list(self._parameters)
        self.best = {name: saved[f"best {name}"] for name in names}
        _assign(self._parameters, {name: saved[f"now {name}"] for name in names})
        moments = {
            index: {kind: torch.from_numpy(saved[f"{kind} {name}"]) for kind in _MOMENTS}
            for index, name in enumerate(names)
            if f"step {name}" in saved
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})


def _array(tensor: torch.Tensor) -> Any:
    return np.array(tensor.detach().cpu().numpy())


def _assign(parameters: Mapping[str, torch.Tensor], values: Mapping[str, Any]) -> None:
    for name, parameter in parameters.items():
        parameter.detach().copy_(torch.from_numpy(values[name]))
