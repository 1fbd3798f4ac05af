"""Runs any source's tensors through our own kernels. Results do not depend on batching."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

import edgespec._native as _native
from edgespec.backends.contract import Logits, Segment
from edgespec.backends.native.shape import key_biases, native_shape
from edgespec.backends.native.sizes import checkpoint_bytes, loaded_tensors, prompt_rows
from edgespec.bundle.layout import LAYER_EMBEDDING
from edgespec.bundle.manifest import StoredModel, Tensor
from edgespec.bundle.reading import Tensors
from edgespec.bundle.traffic import pass_bytes, routed_bytes
from edgespec.errors import EdgespecError

_PANEL_ROWS = 32
_SLAB_BYTES = 2 << 20  # read and packed at a time, so that the weights are in memory only once


class NativeBackend:
    name = "native"
    trees = batch_invariant = True
    row_counts: tuple[int, ...] = ()
    max_sequences, step_rows, aligns_prompts = 8, 0, False
    expert_costs: Sequence[float]
    model: _native.Model

    def __init__(
        self,
        tensors: Tensors,
        *,
        pool: _native.Pool,
        kernels: str,
        context: int,
        target: "NativeBackend | None" = None,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        """A draft head may borrow its target's cache or head."""
        self.context, self.pool, self.pages = context, pool, _native.PagePool()
        self._tensors, stored = tensors, tensors.description
        self._unloaded = tensors.adapters.tensors if tensors.adapters else {}
        try:
            small, self._large_biases = key_biases(tensors)
            self.shape = native_shape(tensors, context, self._large_biases)
            self.model = (
                _native.Model(self.shape, target.model) if target else _native.Model(self.shape)
            )
            loaded = loaded_tensors(stored)
            done, total = 0, sum(tensor.nbytes for tensor in loaded.values())
            for name, tensor in loaded.items():
                if name in small:
                    self.model.set_vector(name, small[name])
                else:
                    self._load(name, tensor)
                progress(done := done + tensor.nbytes, total)
        except ValueError as error:
            raise EdgespecError(f"cannot run {stored.source}: {error}") from error
        except MemoryError as error:
            raise EdgespecError(f"{stored.source} does not fit in this device's memory") from error
        self._batch = _native.Batch(self.model, pool, kernels)
        a = stored.architecture
        self.is_recurrent, self.expert_costs = a.is_recurrent, _expert_costs(stored)
        self.prompt_rows, self.checkpoint_bytes = prompt_rows(a), checkpoint_bytes(stored)

    @property
    def cache_bytes(self) -> int:
        return self.pages.bytes_in_use

    def new_cache(self) -> _native.Sequence:
        return _native.Sequence(self.model, self.pages, self.pool)

    def run(self, batch: Sequence[Segment]) -> list[Logits]:
        parts = list(map(self._part, batch))
        self._batch.forward(parts)
        return [part[3] for part in parts]

    def adopt(self, segment: Segment, entries: Sequence[NDArray[np.floating]]) -> None:
        """Add a chain from the committed tokens on, whose cache another engine has computed.

        That has, for each layer, [key or value, kv_heads, tokens, head_dim].
        """
        positions, own = segment.cache.length + np.arange(len(segment.tokens)), []
        for index, a in self._tensors.description.architecture.cached.items():
            own.append(pair := entries[index].astype(np.float32))
            if a.rope and index in self._large_biases:  # which this cache leaves out
                bias = np.reshape(self._large_biases[index], (a.kv_heads, 1, -1))
                rotated = bias[..., : a.pairs] + 1j * bias[..., a.pairs : 2 * a.pairs]
                rotated = (
                    rotated * a.rope.scale * np.exp(1j * np.outer(positions, a.rope.frequencies))
                )
                pair[0, ..., : 2 * a.pairs] -= np.concatenate([rotated.real, rotated.imag], axis=-1)
        self._batch.adopt(self._part(segment), np.concatenate(own, axis=None))

    def run_to_choose(self, batch: Sequence[Segment]) -> list[Logits]:
        return self.run(batch)

    def embeddings(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """What enters the first layer."""
        architecture = self._tensors.description.architecture
        rows = np.empty((len(tokens), architecture.hidden), np.float32)
        self.model.embeddings(tokens, rows)
        return rows * np.float32(architecture.embedding_scale)

    def fuse(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        """What enters a draft head's layer, from the target's tapped states."""
        stream = np.empty((len(states), self._tensors.description.architecture.hidden), np.float32)
        self._batch.fuse(states, stream, False)
        return stream

    def unfuse(self, finals: NDArray[np.float32]) -> NDArray[np.float32]:
        """A draft head's last states, as wide as the target's."""
        width = self._tensors.description.tensors["unfuse"].shape[0]
        self._batch.fuse(finals, states := np.empty((len(finals), width), np.float32), True)
        return states

    def prepare_skipping(self) -> None:
        for name, tensor in self._unloaded.items():
            self._load(name, tensor)
        self._unloaded = {}

    def trim_head(self, tokens: Sequence[int]) -> None:
        self.model.trim_head(tokens)

    def close(self) -> None:
        for name in ("model", "pages", "_batch"):
            vars(self).pop(name, None)

    def _part(self, s: Segment) -> "_native._Segment":
        sequence = cast(_native.Sequence, s.cache)
        logits = np.empty((s.outputs, sequence.head_rows), np.float32)
        if s.taps:
            hidden = self._tensors.description.architecture.hidden
            s.tapped = np.empty((len(s.taps), len(s.tokens), hidden), np.float32)
        tokens, parents = list(map(int, s.tokens)), list(map(int, s.parents))
        inputs = self._layer_embeddings(tokens) if s.inputs is None else s.inputs
        lender = cast(_native.Sequence | None, s.lender)
        extras = s.steps, s.stream, s.taps, s.tapped, inputs, s.settled, lender
        return sequence, tokens, parents, logits, *extras

    def _layer_embeddings(self, tokens: Sequence[int]) -> NDArray[np.float32] | None:
        """The table is as large as the rest of the model, so it stays in its file."""
        stored = self._tensors.description
        if not (table := stored.tensors.get(LAYER_EMBEDDING)):
            return None
        rows = np.empty((len(tokens), table.shape[1]), np.float32)
        for row, token in enumerate(tokens):
            if 0 <= token < table.shape[0]:  # or the pass refuses it
                values, scales = self._tensors.read(LAYER_EMBEDDING, slice(token, token + 1))
                _native.dequantize(
                    table.format,
                    values.ravel().view(np.uint8),
                    _halves(scales),
                    rows[row : row + 1],
                )
        return rows

    def _load(self, name: str, tensor: Tensor) -> None:
        if len(tensor.shape) == 1:
            self.model.set_vector(name, self._tensors.read(name, slice(0, tensor.shape[0]))[0])
            return
        count = tensor.shape[0]
        step = max(1, _SLAB_BYTES * count // (tensor.nbytes * _PANEL_ROWS)) * _PANEL_ROWS
        for first in range(0, count, step):
            values, scales = self._tensors.read(name, slice(first, min(first + step, count)))
            stored = values.ravel().view(np.uint8)
            if not self.model.set_rows(self.pool, name, first, stored, _halves(scales)):
                source = self._tensors.description.source
                raise EdgespecError(f"{source} is damaged: {name} holds NaN or infinite weights")


def _halves(scales: NDArray[np.float16] | None) -> NDArray[np.uint16]:
    return np.empty(0, np.uint16) if scales is None else scales.ravel().view(np.uint16)


def _expert_costs(stored: StoredModel) -> list[float]:
    if not (experts := stored.architecture.experts) or "fuse" in stored.tensors:
        return []
    share, used = routed_bytes(stored) / pass_bytes(stored), experts.used / experts.count
    return [share * ((1 - (1 - used) ** rows) / used - 1) for rows in range(1, 65)]
