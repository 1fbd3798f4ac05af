"""Runs a bundle's weights through our own kernels. Results do not depend on batching."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

import edgespec._native as _native
from edgespec.backends.contract import Logits, Steps
from edgespec.bundle.layout import has_separable_key_bias
from edgespec.bundle.manifest import BITS, Adapters, Bundle, StoredModel
from edgespec.bundle.reading import read_tensor
from edgespec.errors import EdgespecError

_PANEL_ROWS = 32
_SALIENT_SHARE = 0.1  # gives ZipCache about the bytes of `auto`
_SMALL_BIAS = 1.0  # about a key's own size. Keeping a larger one apart costs a little time
_SLAB_BYTES = 2 << 20  # read and packed at a time, so that the weights are in memory only once


class NativeBackend:
    name = "native"
    prompt_rows = 32  # enough to hide the weights' reading, few enough for the L2 cache
    trees = batch_invariant = True
    row_counts: tuple[int, ...] = ()

    def __init__(
        self, bundle: Bundle, model: StoredModel, *, pool: _native.Pool, kernels: str, context: int
    ) -> None:
        self.context = context
        self.busy_seconds = 0.0  # inside the extension; the rest of a round is Python's
        self._vocabulary = self._head_rows = model.architecture.vocabulary
        adapters = bundle.manifest.adapters_of(model)
        self._unloaded = (bundle, adapters) if adapters else None
        try:
            small, large = _key_biases(bundle, model)
            self._decoder = _native.Decoder(pool, kernels, _shape(model, adapters, context, large))
            for name in model.tensors:
                if name in small:
                    self._decoder.set_vector(name, small[name])
                elif name != "trimmed_head":  # `trim_head` takes its rows from the whole head
                    self._load(bundle, model, name)
        except ValueError as error:
            raise EdgespecError(f"cannot run {model.source}: {error}") from error
        except MemoryError as error:
            raise EdgespecError(f"{model.source} does not fit in this device's memory") from error

    @property
    def length(self) -> int:
        return self._decoder.length

    @property
    def kv_bytes(self) -> int:
        return self._decoder.kv_bytes

    def prepare_skipping(self) -> None:
        if self._unloaded:
            for name in self._unloaded[1].tensors:
                self._load(*self._unloaded, name)
            self._unloaded = None

    def forward(
        self,
        tokens: Sequence[int],
        parents: Sequence[int],
        outputs: int,
        steps: Steps | None = None,
        stream: NDArray[np.float32] | None = None,
    ) -> Logits:
        """A `stream`, [rows, hidden], takes the embeddings' place, and is updated in place."""
        logits = np.empty((outputs, self._head_rows), np.float32)
        silent, started = len(tokens) - outputs, perf_counter()
        for start in range(0, len(tokens), _native.MAX_ROWS):
            end = start + _native.MAX_ROWS
            rows = logits[max(start - silent, 0) : max(end - silent, 0)]
            self._decoder.forward(
                tokens[start:end],
                parents[start:end],
                rows,
                None if steps is None else steps[start:end],
                None if stream is None else stream[start:end],
            )
        self.busy_seconds += perf_counter() - started
        return logits

    def commit(self, path: Sequence[int]) -> None:
        started = perf_counter()
        self._decoder.commit(path)
        self.busy_seconds += perf_counter() - started

    def truncate(self, length: int) -> int:
        return self._decoder.truncate(length)

    def end_prompt(self) -> None:
        self._decoder.end_prompt()

    def trim_head(self, keep: int, tokens: Sequence[int]) -> None:
        self._decoder.trim_head(keep, tokens)
        self._head_rows = keep + len(tokens) or self._vocabulary

    def close(self) -> None:
        vars(self).pop("_decoder", None)

    def _load(self, bundle: Bundle, model: StoredModel | Adapters, name: str) -> None:
        tensor = model.tensors[name]
        if len(tensor.shape) == 1:
            self._decoder.set_vector(name, read_tensor(bundle, model, name)[0])
            return
        panels = max(1, _SLAB_BYTES * tensor.shape[0] // (tensor.nbytes * _PANEL_ROWS))
        for first in range(0, tensor.shape[0], panels * _PANEL_ROWS):
            rows = slice(first, first + panels * _PANEL_ROWS)
            values, scales = read_tensor(bundle, model, name, rows)
            halves = np.empty(0, np.uint16) if scales is None else scales.view(np.uint16)
            self._decoder.set_rows(name, first, values.view(np.uint8).ravel(), halves.ravel())


def _key_biases(
    bundle: Bundle, model: StoredModel
) -> tuple[dict[str, NDArray[np.float32]], dict[int, list[float]]]:
    """The parts that are cached with the keys, by tensor, and those kept apart, by layer."""
    a, small, large = model.architecture, {}, {}
    for index, layer in enumerate(a.layers):
        if has_separable_key_bias(model.tensors, index):
            name = f"layers.{index}.k_bias"
            bias = read_tensor(bundle, model, name)[0].reshape(a.kv_heads, a.head_dim)
            pairs = 0 if layer.rotary is None else len(a.rotaries[layer.rotary].frequencies)
            if not a.attention_softcap:
                bias[:, 2 * pairs :] = (
                    0  # what does not turn adds the same to all of a row's scores
                )
            apart = np.zeros(bias.shape, bool)
            sizes = np.hypot(bias[:, :pairs], bias[:, pairs : 2 * pairs])
            apart[:, : 2 * pairs] = np.tile(sizes > _SMALL_BIAS, 2)
            small[name] = np.where(apart, 0, bias).ravel()
            if apart.any():
                large[index] = np.where(apart, bias, 0).ravel().tolist()
    return small, large


def _shape(
    model: StoredModel, adapters: Adapters | None, context: int, key_biases: dict[int, list[float]]
) -> _native.Shape:
    architecture, shape = model.architecture, _native.Shape()
    for field in (
        *("hidden", "ffn", "heads", "kv_heads", "head_dim", "vocabulary", "norm_epsilon"),
        *("attention_scale", "embedding_scale", "attention_softcap", "logit_softcap"),
    ):
        setattr(shape, field, getattr(architecture, field))
    shape.context = context
    shape.adapter_rank = adapters.rank if adapters else 0
    shape.salient_share = _SALIENT_SHARE if model.zipcache else 0
    shape.gelu = architecture.activation == "gelu_tanh"
    shape.rotaries = [_native.Rotary(r.frequencies, r.scale) for r in architecture.rotaries]
    shape.layers = [
        _native.LayerShape(
            layer.window,
            -1 if layer.rotary is None else layer.rotary,
            *bits,
            key_biases.get(index, []),
        )
        for index, (layer, bits) in enumerate(zip(architecture.layers, model.kv_bits, strict=True))
    ]
    shape.matrix_bits = {
        name: BITS[tensor.precision]
        for name, tensor in (model.tensors | (adapters.tensors if adapters else {})).items()
        if len(tensor.shape) == 2
    }
    return shape
