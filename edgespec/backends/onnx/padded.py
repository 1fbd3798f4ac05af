"""The backend for providers. Every pass has a fixed shape, so speculation changes no token.

A pass covers one aligned block of positions. The block's earlier tokens run again, and padding
fills the rest. So a token always has the same row, shapes and cache, whatever follows it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.chained import Chained
from edgespec.backends.contract import Logits, Scores, Segment, Shortlist
from edgespec.backends.onnx import providers
from edgespec.backends.onnx.blocks import Blocks, HostBlocks
from edgespec.backends.onnx.device import DeviceBlocks
from edgespec.backends.onnx.graphs import Graphs, fixed_shapes
from edgespec.backends.pending import shared_length
from edgespec.bundle import graph_names as names
from edgespec.errors import EdgespecError


@dataclass(frozen=True)
class Shapes:
    graph: str
    step_rows: int
    prompt_rows: int


class _BlockLine:
    def __init__(self, graphs: Graphs, shapes: Shapes, context: int) -> None:
        self.prompt_rows, self.head_rows = shapes.prompt_rows, graphs.head_rows
        self.rows, self.is_prefill = shapes.prompt_rows, True  # of the passes to come
        self.failure = f"{graphs.provider.name} failed to run {graphs.model.source}"
        self._tokens: list[int] = []
        self._blocks: Blocks | None
        with providers.explained(self.failure):
            if shapes.graph in names.CHAINS:
                self._blocks = DeviceBlocks(graphs, shapes.graph, context, shapes.prompt_rows)
            else:
                self._blocks = HostBlocks(graphs, shapes.graph, shapes.prompt_rows)

    @property
    def blocks(self) -> Blocks:
        if self._blocks is None:
            raise EdgespecError("the model is closed")
        return self._blocks

    def run(self, tokens: Sequence[int], start: int, logits: Logits) -> None:
        rows = self.append(tokens, start, len(logits))
        if len(logits):
            logits[...] = self.blocks.logits(rows)

    def append(self, tokens: Sequence[int], start: int, outputs: int) -> slice:
        """They lie in one block. Returns where the last ones are among its outputs."""
        self._tokens[start:] = tokens
        first = start - start % self.rows
        block = self._tokens[first:]
        end = len(block)
        # The head too has one shape in every step. Some providers cannot make an empty tensor.
        wanted = range(end - max(outputs, 1), end) if self.is_prefill else range(self.rows)
        self.blocks.run(block + [0] * (self.rows - end), first, wanted)
        return slice(end - outputs - wanted.start, end - wanted.start)

    def rewind(self, length: int) -> int:
        return length

    def cache_bytes(self, length: int) -> int:
        return length * self._blocks.entry_bytes if self._blocks else 0

    def close(self) -> None:
        self._blocks = None


class PaddedBackend(Chained):
    aligns_prompts = True
    weight_share = 1.0  # that the provider took
    _line: _BlockLine

    def __init__(self, graphs: Graphs, shapes: Shapes, context: int) -> None:
        if shapes.graph == names.FIXED:
            context = min(context, fixed_shapes(graphs.model)[1] - names.FIXED_SPARE_SLOTS)
        line, vocabulary = _BlockLine(graphs, shapes, context), graphs.model.architecture.vocabulary
        super().__init__(line, "onnx", vocabulary, context)
        self.provider, self.graph = graphs.provider.name, shapes.graph
        self._first_stepped = context  # from there on, the cache has a step's bits
        self.set_step_rows(shapes.step_rows)

    @property
    def session(self) -> Any:
        return self._line.blocks.session

    def set_step_rows(self, rows: int) -> None:
        self.step_rows, self.row_counts = rows, (rows,)

    def run_to_choose(self, batch: Sequence[Segment]) -> Sequence[Scores]:
        (segment,), line = batch, self._line
        lists: list[Shortlist] = []
        arrays = [np.empty((0, line.head_rows), np.float32)]
        with providers.explained(line.failure):
            for tokens, start, outputs in self._passes(self._checked(segment)):
                for earlier in lists:  # the next pass takes their place on the device
                    earlier.whole()
                rows = line.append(tokens, start, outputs)
                if outputs and isinstance(scores := line.blocks.scores(rows), list):
                    lists += scores
                elif outputs:
                    arrays.append(np.asarray(scores))
        return [lists or np.concatenate(arrays)]

    def truncate(self, length: int) -> int:
        """A prompt takes over nothing from steps, so earlier answers change none of its bits."""
        length = self._keep(min(length, self._first_stepped))
        del self._held[length:]
        self._first_stepped = self.context
        return length

    def prefill(self, tokens: Sequence[int], outputs: int) -> Logits:
        """Leave the cache holding exactly these tokens."""
        known = self.truncate(min(self.shared_length(tokens), len(tokens) - outputs))
        rest = tokens[known:]
        logits = self.run(
            [Segment(self, rest, range(-1, len(rest) - 1), outputs, prefix=tokens[:known])]
        )
        self.commit(range(len(rest)))
        return logits[0]

    def shared_length(self, tokens: Sequence[int]) -> int:
        return shared_length(self._committed, tokens)

    def entries(self, start: int, stop: int) -> list[NDArray[Any]]:
        with providers.explained(self._line.failure):
            return self._line.blocks.entries(start, stop)

    def prepare_skipping(self) -> None:
        raise EdgespecError(
            f"{self.provider} cannot skip layers in padded steps: use the native backend, "
            "or the cpu provider with no step_rows"
        )

    def _forward(self, segment: Segment) -> Logits:
        with providers.explained(self._line.failure):
            return super()._forward(segment)

    def _passes(self, segment: Segment) -> Iterator[tuple[list[int], int, int]]:
        line = self._line
        line.is_prefill = segment.prefix is not None
        line.rows = self.prompt_rows if line.is_prefill else self.step_rows
        for tokens, start, outputs in super()._passes(segment):
            if line.rows != self.prompt_rows:
                self._first_stepped = min(self._first_stepped, start - start % line.rows)
            yield tokens, start, outputs

    def _pass_end(self, start: int) -> int:
        return start - start % self._line.rows + self._line.rows
