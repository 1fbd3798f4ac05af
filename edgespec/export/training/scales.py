"""Freezes the integers, and distils the scales and norms towards the float model.

After EfficientQAT's second phase (Chen et al., 2024).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from edgespec.bundle.layout import head_name
from edgespec.bundle.manifest import Bundle
from edgespec.bundle.reading import StoredRows, tensors_of
from edgespec.export.calibrate.answers import Sample
from edgespec.export.calibrate.excerpts import novel_start
from edgespec.export.calibrate.float_model import final_states
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.training.lessons import Lessons
from edgespec.export.training.loop import train
from edgespec.export.training.network import Network, divergence
from edgespec.export.weight_file import write_weights
from edgespec.progress import Progress
from edgespec.quant.grid import Quantized
from edgespec.quant.search import LARGEST_SCALE, Floats

_STAGE = "Distilling the scales"
_MOST_TOKENS = 256
_HELD_OUT = 4
_BATCH = 8  # for which the float model's weights are read once


def fit_scales(
    bundle: Bundle,
    source: Checkpoint,
    lessons: Lessons,
    minutes: float,
    work: Path,
    path: Path,
    progress: Progress,
) -> None:
    """Writes the target's weight file anew at `path`."""

    def announce(seconds: float, score: float) -> None:
        progress(f"After {seconds / 60:.1f} minutes, the held-out KL is {-score:.4f}", 1)

    progress(_STAGE, 0)
    tensors = tensors_of(bundle, target := bundle.manifest.target)
    task = _Distillation(network := Network(tensors), source, lessons)
    train(task, 60 * minutes, work / "state.npz", partial(progress, _STAGE), announce)

    def read(name: str, rows: slice) -> StoredRows:
        stored = tensors.read(name, rows)
        if name not in network.gains:
            return stored
        factors = 1 + network.gains[name][rows].detach().cpu().numpy()
        if name not in network.rounded:
            return stored[0] * factors, None
        rounded = Quantized.of(target.tensors[name].precision, stored)
        scales = (rounded.scales * factors).clip(-LARGEST_SCALE, LARGEST_SCALE)
        return replace(rounded, scales=scales.astype(np.float16)).stored

    write_weights(path, target.tensors, read)


class _Distillation:
    learning_rate = 3e-4

    def __init__(self, network: Network, source: Checkpoint, lessons: Lessons) -> None:
        self._network, self._source, self._lessons = network, source, lessons
        norms = [name for name in network.factors if name.endswith("norm")]
        for name in (*network.rounded, *norms):
            network.gains[name] = torch.zeros_like(network.factors[name], requires_grad=True)
        self.parameters = network.gains
        self._head = network.tensor(source.read(head_name(source.tensor_names)))
        self._held_out, self._ready = self._taught(lessons.held_out[:_HELD_OUT]), self._taught([])
        self._expired: Callable[[], bool] = lambda: False

    def gather(self, seconds: float, clock: Callable[[], float]) -> None:
        end = clock() + seconds
        self._expired = lambda: clock() > end

    def loss(self) -> torch.Tensor | None:
        self._ready = self._ready or self._taught(self._lessons.unread(_BATCH, self._expired))
        return self._divergence(*self._ready.pop()) if self._ready else None

    def score(self) -> float:
        with torch.no_grad(), self._network.in_float32():  # bfloat16 would hide a small gain
            return -float(np.mean([float(self._divergence(*each)) for each in self._held_out]))

    def _taught(self, samples: Sequence[Sample]) -> list[tuple[list[int], Floats]]:
        """Each one's first token and its end, and what the float model's head is given for them.

        A preamble that many share is not scored: it would be learnt by heart.
        """
        if not samples:
            return []
        texts = [each.tokens[:1] + each.tokens[1:][1 - _MOST_TOKENS :] for each in samples]
        states = np.split(final_states(self._source, texts), np.cumsum(list(map(len, texts)))[:-1])
        taught = []
        for sample, text, rows in zip(samples, texts, states, strict=True):
            others = [each for each in self._lessons.held_out if each is not sample]
            novel = max(len(sample.tokens) - novel_start(sample, others), 1)
            taught.append((text, rows[-novel:]))
        return taught

    def _divergence(self, tokens: list[int], states: Floats) -> torch.Tensor:
        wanted = self._network.capped(self._network.tensor(states) @ self._head.T)
        return divergence(self._network.logits(tokens, len(states)), wanted)
