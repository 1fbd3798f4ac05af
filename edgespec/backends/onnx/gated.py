"""Runs the gated graph, in which each sublayer is a branch that a pass may leave out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Logits, Step
from edgespec.backends.onnx.passes import FusedPass, HostCache, Rows
from edgespec.bundle import graph_names as names
from edgespec.bundle.architecture import Architecture


class GatedPass(FusedPass):
    """Its callers number slots as if nothing were skipped. Each layer's own lie close together."""

    def __init__(
        self, session: Any, cache: HostCache, architecture: Architecture, adapted: Sequence[int]
    ) -> None:
        """`adapted` are the sublayers that have adapters, in the graph's order."""
        super().__init__(session, cache)
        self._windows = [layer.window for layer in architecture.layers]
        self._adapted, self._hidden = list(adapted), architecture.hidden
        self._ran = np.ones((2 * len(self._windows), 0), bool)  # [sublayers, slots]
        self._misses: dict[int, NDArray[np.float32]] = {}  # slot -> [adapters, hidden]

    def run(self, rows: Rows, logits: Logits) -> None:
        count = len(rows.tokens)
        steps = np.zeros(len(self._ran), np.uint8) if rows.steps is None else rows.steps
        runs = steps < Step.SKIP
        self._ran = np.hstack([self._ran_before(rows.first_slot), runs[:, None].repeat(count, 1)])
        stored = self._ran[::2].sum(axis=1).tolist()
        self._reserve([max(slots, 1) for slots in stored])
        inputs = rows.inputs(len(logits)) | {names.RUNS: runs}
        for layer, window in enumerate(self._windows):
            mask = rows.masks[window]
            compacts = runs[2 * layer] and stored[layer] < mask.shape[1]
            if (name := names.slot_positions(layer)) in self._input_names:
                inputs[name] = rows.slot_positions()[self._ran[2 * layer] if compacts else ...]
            if compacts:
                mask = np.ascontiguousarray(mask[:, self._ran[2 * layer]])
            inputs[names.layer_mask(layer)] = mask[None, None]
        if not self._adapted:
            self._execute(inputs, {names.LOGITS: logits})
            return

        own = steps[self._adapted]
        carried = np.zeros((len(own), count, self._hidden), np.float32)
        carries, refreshes = own == Step.CARRY, own == Step.REFRESH
        for row, parent in enumerate(rows.parent_slots):
            # Rows that share their steps pass a miss on unchanged.
            if parent >= rows.first_slot:
                carried[:, row] = carried[:, parent - rows.first_slot]
            elif parent in self._misses:
                carried[carries, row] = self._misses[parent][carries]
        misses = np.empty_like(carried)
        inputs[names.ADAPTS] = (steps != Step.RUN) & (steps != Step.SKIP)
        inputs[names.CARRIED] = carried
        self._execute(inputs, {names.LOGITS: logits, names.MISSES: misses})
        if carries.any() or refreshes.any():
            carried[refreshes] = misses[refreshes]
            self._misses.update(enumerate(carried.transpose(1, 0, 2), rows.first_slot))

    def keep(self, start: int, slots: Sequence[int]) -> None:
        last = slots[-1] if slots else start - 1
        ran = self._ran_before(last + 1)
        if last >= start + len(slots):
            places = (ran[::2].cumsum(axis=1) - 1)[:, slots]
            for layer, stored in enumerate(ran[::2]):
                moved = places[layer][stored[slots]].tolist()
                self.cache.gather(layer, int(stored[:start].sum()), moved)
        self._ran = np.hstack([ran[:, :start], ran[:, slots]])
        miss = self._misses.get(last)
        self._misses = {} if miss is None else {start + len(slots) - 1: miss}

    def reachable(self, length: int) -> int:
        whole = self._ran_before(length).all(axis=0)
        return length if whole.all() else int(whole.argmin())

    def kv_bytes(self, length: int) -> int:
        return int(self._ran_before(length)[::2].sum(axis=1) @ self.cache.entry_bytes)

    def _ran_before(self, slot: int) -> NDArray[np.bool_]:
        """Tokens from before this graph took over ran everything."""
        if (unknown := slot - self._ran.shape[1]) > 0:
            self._ran = np.pad(self._ran, ((0, 0), (0, unknown)), constant_values=True)
        return self._ran[:, :slot]
