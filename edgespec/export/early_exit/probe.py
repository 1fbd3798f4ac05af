"""Runs calibration answers through the native backend, one sublayer at a time."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Backend, Logits, Segment, Step, Steps
from edgespec.bundle.architecture import Architecture
from edgespec.export.calibrate.answers import Sample
from edgespec.quant.search import Floats
from edgespec.runtime.sequence import CachedSequence

if TYPE_CHECKING:
    from edgespec.backends.native.backend import NativeBackend

Rows = NDArray[np.bool_]
_PASS_ROWS = 256


class Probe:
    """A stream is [rows, hidden]: one sample after another, less the opening that all share."""

    def __init__(
        self, backend: Backend, architecture: Architecture, samples: Sequence[Sample]
    ) -> None:
        self._backend, self.architecture = backend, architecture
        self.sublayers = 2 * len(self.architecture.layers)
        columns = zip(*(sample.tokens[: sample.start - 1] for sample in samples), strict=False)
        differing = (i for i, column in enumerate(columns) if len(set(column)) > 1)
        shared = next(differing, min(sample.start for sample in samples) - 1)
        opening = CachedSequence(backend)
        opening.prefill(samples[0].tokens[:shared])
        self._cache = opening.cache
        self._tokens = [token for sample in samples for token in sample.tokens[shared:]]
        ends = accumulate((len(sample.tokens) - shared for sample in samples), initial=0)
        self._spans = [slice(*span) for span in pairwise(ends)]
        self.answers: Rows = np.concatenate(
            [np.arange(shared, len(sample.tokens)) >= sample.start for sample in samples]
        )

    def embeddings(self) -> Floats:
        return cast("NativeBackend", self._backend).embeddings(self._tokens)

    def run(self, sublayer: int, stream: Floats, running: Rows) -> Floats:
        """The stream after these rows have run the sublayer. Attention sees no other row."""
        stream = stream.copy()
        steps = np.full((len(stream), self.sublayers), Step.SKIP, np.uint8)
        steps[running, sublayer] = Step.RUN
        if sublayer % 2:
            stream[running] = self._alone(stream[running], steps[running], 0)[0]
            return stream
        for span in self._spans:
            self._pass(range(-1, span.stop - span.start - 1), 0, steps[span], stream[span])
        return stream

    def logits(self, stream: Floats) -> Logits:
        steps = np.full((len(stream), self.sublayers), Step.SKIP, np.uint8)
        return np.concatenate(self._alone(stream.copy(), steps, 1)[1])

    def _alone(
        self, stream: Floats, steps: Steps, outputs_a_row: int
    ) -> tuple[Floats, list[Logits]]:
        logits = []
        for first in range(0, len(stream), _PASS_ROWS):
            count = len(rows := stream[first : first + _PASS_ROWS])
            own = steps[first : first + count]
            logits.append(self._pass([-1] * count, count * outputs_a_row, own, rows))
        return stream, logits

    def _pass(self, parents: Sequence[int], outputs: int, steps: Steps, stream: Floats) -> Logits:
        segment = Segment(self._cache, [0] * len(stream), parents, outputs, steps, stream)
        (logits,) = self._backend.run([segment])
        self._cache.commit([])
        return logits
