"""Runs any source's tensors through our own kernels. Results do not depend on batching."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

import edgespec._native as _native
from edgespec.backends.contract import Logits, Segment
from edgespec.bundle.layout import has_separable_key_bias
from edgespec.bundle.manifest import Tensor
from edgespec.bundle.reading import Tensors
from edgespec.errors import EdgespecError

_PANEL_ROWS = 32
_SALIENT_SHARE = 0.1  # gives ZipCache about the bytes of `auto`
_SMALL_BIAS = 1.0  # about a key's own size. Keeping a larger one apart costs a little time
_SLAB_BYTES = 2 << 20  # read and packed at a time, so that the weights are in memory only once
_CHECKPOINT_SHARE, _LEAST_CHECKPOINT_BYTES = 0.25, 64 << 20  # of the weights


class NativeBackend:
    name = "native"
    prompt_rows = 64  # enough to hide the weights' reading. More would keep other answers waiting
    trees = batch_invariant = True
    row_counts: tuple[int, ...] = ()
    max_sequences = 8

    def __init__(self, tensors: Tensors, *, pool: _native.Pool, kernels: str, context: int) -> None:
        self.context, self.pool, self.pages = context, pool, _native.PagePool()
        self._tensors, stored = tensors, tensors.description
        self._unloaded = tensors.adapters.tensors if tensors.adapters else {}
        try:
            small, large = _key_biases(tensors)
            self.shape = _shape(tensors, context, large)
            self.model = _native.Model(self.shape)
            for name, tensor in stored.tensors.items():
                if name in small:
                    self.model.set_vector(name, small[name])
                elif name != "trimmed_head":  # `trim_head` takes its rows from the whole head
                    self._load(name, tensor)
        except ValueError as error:
            raise EdgespecError(f"cannot run {stored.source}: {error}") from error
        except MemoryError as error:
            raise EdgespecError(f"{stored.source} does not fit in this device's memory") from error
        self._batch = _native.Batch(self.model, pool, kernels)
        windows = any(mixer.window for mixer in stored.architecture.mixers)
        gives_pages_back = windows or any(4 in bits for bits in stored.kv_bits)
        allowed = max(int(_CHECKPOINT_SHARE * self.model.packed.size), _LEAST_CHECKPOINT_BYTES)
        self.checkpoint_bytes = allowed if gives_pages_back and not stored.zipcache else 0

    @property
    def cache_bytes(self) -> int:
        return self.pages.bytes_in_use

    def new_cache(self) -> _native.Sequence:
        return _native.Sequence(self.model, self.pages, self.pool)

    def run(self, batch: Sequence[Segment]) -> list[Logits]:
        parts = []
        for s in batch:
            sequence = cast(_native.Sequence, s.cache)
            logits = np.empty((s.outputs, sequence.head_rows), np.float32)
            if s.taps:
                hidden = self._tensors.description.architecture.hidden
                s.tapped = np.empty((len(s.taps), len(s.tokens), hidden), np.float32)
            tokens, parents = list(map(int, s.tokens)), list(map(int, s.parents))
            extras = s.steps, s.stream, s.taps, s.tapped, s.inputs
            parts.append((sequence, tokens, parents, logits, *extras))
        self._batch.forward(parts)
        return [part[3] for part in parts]

    def embeddings(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """What enters the first layer."""
        architecture = self._tensors.description.architecture
        rows = np.empty((len(tokens), architecture.hidden), np.float32)
        self.model.embeddings(tokens, rows)
        return rows * np.float32(architecture.embedding_scale)

    def fuse(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        """What enters a draft head's layer, from the target's tapped states."""
        stream = np.empty((len(states), self._tensors.description.architecture.hidden), np.float32)
        self._batch.fuse(states, stream)
        return stream

    def prepare_skipping(self) -> None:
        for name, tensor in self._unloaded.items():
            self._load(name, tensor)
        self._unloaded = {}

    def trim_head(self, tokens: Sequence[int]) -> None:
        self.model.trim_head(tokens)

    def close(self) -> None:
        for name in ("model", "pages", "_batch"):
            vars(self).pop(name, None)

    def _load(self, name: str, tensor: Tensor) -> None:
        if len(tensor.shape) == 1:
            self.model.set_vector(name, self._tensors.read(name, slice(0, tensor.shape[0]))[0])
            return
        count = tensor.shape[0]
        step = max(1, _SLAB_BYTES * count // (tensor.nbytes * _PANEL_ROWS)) * _PANEL_ROWS
        for first in range(0, count, step):
            values, scales = self._tensors.read(name, slice(first, min(first + step, count)))
            halves = np.empty(0, np.uint16) if scales is None else scales.ravel().view(np.uint16)
            stored = values.ravel().view(np.uint8)
            if not self.model.set_rows(self.pool, name, first, stored, halves):
                source = self._tensors.description.source
                raise EdgespecError(f"{source} is damaged: {name} holds NaN or infinite weights")


def _key_biases(tensors: Tensors) -> tuple[dict[str, NDArray[np.float32]], dict[int, list[float]]]:
    """The parts that are cached with the keys, by tensor, and those kept apart, by layer."""
    small, large = {}, {}
    for index, a in enumerate(tensors.description.architecture.mixers):
        if has_separable_key_bias(tensors.description.tensors, index):
            name, pairs = f"layers.{index}.k_bias", a.pairs
            bias = tensors.read(name, slice(0, a.kv_heads * a.head_dim))[0].reshape(a.kv_heads, -1)
            if not a.softcap:  # what rope leaves alone adds the same to all of a row's scores
                bias = np.where(np.arange(a.head_dim) < 2 * pairs, bias, 0)
            apart = np.zeros(bias.shape, bool)
            sizes = np.hypot(bias[:, :pairs], bias[:, pairs : 2 * pairs])
            apart[:, : 2 * pairs] = np.tile(sizes > _SMALL_BIAS, 2)
            small[name] = np.where(apart, 0, bias).ravel()
            if apart.any():
                large[index] = np.where(apart, bias, 0).ravel().tolist()
    return small, large


def _shape(tensors: Tensors, context: int, key_biases: dict[int, list[float]]) -> _native.Shape:
    stored, adapters = tensors.description, tensors.adapters
    a, layers = stored.architecture, []
    for index, (m, ffn, bits) in enumerate(zip(a.mixers, a.ffns, stored.kv_bits, strict=True)):
        sizes = m.heads, m.kv_heads, m.head_dim, m.scale, m.softcap, m.window
        rope = a.rotaries.index(m.rope) if m.rope else -1
        mixer = _native.AttentionShape(*sizes, rope, *bits, key_biases.get(index, []))
        dense = _native.DenseShape(ffn.intermediate, ffn.activation == "gelu_tanh")
        layers.append(_native.LayerShape(mixer, dense))
    every = stored.tensors | (adapters.tensors if adapters else {})
    return _native.Shape(
        hidden=a.hidden,
        vocabulary=a.vocabulary,
        context=context,
        norm_epsilon=a.norm_epsilon,
        embedding_scale=a.embedding_scale,
        logit_softcap=a.logit_softcap,
        salient_share=_SALIENT_SHARE if stored.zipcache else 0,
        adapter_rank=adapters.rank if adapters else 0,
        layers=layers,
        ropes=[_native.Rope(rope.frequencies, rope.scale) for rope in a.rotaries],
        formats={name: tensor.format for name, tensor in every.items() if len(tensor.shape) == 2},
        fused=every["fuse"].shape[1] if "fuse" in every else 0,
    )
