"""The checkpoint in float32 numpy, a layer at a time, to see what each matrix is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import cast

import numpy as np

from edgespec.bundle.architecture import Architecture, Attention, Experts
from edgespec.bundle.layout import LAYER_EMBEDDING, is_routed
from edgespec.export.calibrate.float_model.attention import Cache, keys_and_values, run_attention
from edgespec.export.calibrate.float_model.dense import run_dense
from edgespec.export.calibrate.float_model.experts import run_experts
from edgespec.export.calibrate.float_model.operators import (
    LayerTensors,
    Observer,
    activate,
    norm,
    normalized,
    project,
    rms,
    unobserved,
)
from edgespec.export.calibrate.float_model.recurrent import run_recurrent
from edgespec.export.weight_file import WeightSource
from edgespec.quant.search import Floats

# The matrices that share an input, by the name of that input.
INPUTS = {
    "qkv": ("q", "k", "v", "conv_in", "delta_qkv", "delta_z"),
    "o": ("o",),
    "gate_up": ("gate", "up"),
    "down": ("down",),
    "embedding_gate": ("embedding_gate",),
    "embedding_out": ("embedding_out",),
}
_PART_TOKENS = 4096  # run at once, which bounds the activations' memory


@dataclass(frozen=True)
class _Unread:
    """All of a layer's experts may not fit in memory, so each is read when it is needed."""

    source: WeightSource
    name: str

    def __getitem__(self, rows: slice) -> Floats:
        return self.source.read(self.name, rows)


class FloatModel:
    """On its way through some sequences. `carried` is all that one layer hands to the next."""

    def __init__(self, source: WeightSource, sequences: Sequence[Sequence[int]]) -> None:
        self._source, self._architecture = source, source.architecture
        self._tokens, self.lengths = list(chain(*sequences)), list(map(len, sequences))
        self.carried = {"stream": self._embedded()}

    @property
    def stream(self) -> Floats:
        """[tokens, hidden], one sequence after another."""
        return self.carried["stream"]

    def read_layer(self, index: int) -> dict[str, Floats]:
        """Its tensors, and beside them what else it reads than the stream."""
        a, source, prefix = self._architecture, self._source, f"layers.{index}."
        tensors = {
            name.removeprefix(prefix): cast(Floats, _Unread(source, name))
            if is_routed(name)
            else source.read(name)
            for name in source.tensor_names
            if name.startswith(prefix)
        }
        if (lower := a.layers[index].kv_source) is not None:
            tensors["shared"] = self.carried[f"shared.{lower}"]
        if a.layer_embedding:
            tensors["layer_inputs"] = self._layer_inputs[:, index]
        return tensors

    def advance(
        self,
        index: int,
        tensors: LayerTensors,
        observe: Observer = unobserved,
        cache: Cache = lambda keys, values: (keys, values),
    ) -> None:
        """`observe` is shown each input a part at a time."""
        a = self._architecture
        if any(layer.kv_source == index for layer in a.layers):
            x = norm(a, tensors, "attention_norm", self.stream)
            self.carried[f"shared.{index}"] = np.stack(
                keys_and_values(a, a.attention[index], tensors, x)
            )
        stream, first, left = np.empty_like(self.stream), 0, self.lengths
        while left:
            lengths = leading(left, _PART_TOKENS)
            rows, part = slice(first, first + sum(lengths)), dict(tensors)
            if "shared" in part:
                part["shared"] = part["shared"][:, rows]
            if "layer_inputs" in part:
                part["layer_inputs"] = part["layer_inputs"][rows]
            stream[rows] = run_layer(a, index, part, self.stream[rows], lengths, observe, cache)
            first, left = rows.stop, left[len(lengths) :]
        self.carried["stream"] = stream

    def _looked_up(self, table: str) -> Floats:
        rows = {t: self._source.read(table, slice(t, t + 1))[0] for t in set(self._tokens)}
        return np.stack([rows[token] for token in self._tokens])

    def _embedded(self) -> Floats:
        return self._looked_up("embedding") * np.float32(self._architecture.embedding_scale)

    @cached_property
    def _layer_inputs(self) -> Floats:
        a, read = self._architecture, self._source.read
        shape = len(self._tokens), len(a.layers), a.layer_embedding
        projected = (self._embedded() @ read("layer_projection").T * a.hidden**-0.5).reshape(shape)
        inputs: Floats = normalized(a, projected) * read("layer_projection_norm")
        inputs += self._looked_up(LAYER_EMBEDDING).reshape(shape) * a.layer_embedding**0.5
        return inputs * np.float32(0.5**0.5)


def final_states(source: WeightSource, sequences: Sequence[Sequence[int]]) -> Floats:
    """What the head is given: one sequence's rows after another's."""
    a, model = source.architecture, FloatModel(source, sequences)
    for index in range(len(a.layers)):
        model.advance(index, model.read_layer(index))
    return normalized(a, model.stream) * source.read("norm")


def run_layer(
    architecture: Architecture,
    index: int,
    tensors: LayerTensors,
    stream: Floats,
    lengths: Sequence[int],
    observe: Observer = unobserved,
    cache: Cache = lambda keys, values: (keys, values),
) -> Floats:
    a, mixer, ffn = architecture, architecture.mixers[index], architecture.ffns[index]
    if isinstance(mixer, Attention):
        stream = run_attention(a, index, tensors, stream, lengths, observe, cache)
    else:
        stream = run_recurrent(a, mixer, tensors, stream, lengths, observe)
    if isinstance(ffn, Experts):
        stream = run_experts(a, ffn, tensors, stream, observe)
    else:
        stream = run_dense(a, tensors, stream, observe)
    if a.layer_embedding:
        observe("embedding_gate", stream, rms(a, stream))
        inner = activate("gelu_tanh", project(tensors, "embedding_gate", stream))
        observe("embedding_out", inner := inner * tensors["layer_inputs"][: len(stream)], 1)
        stream = stream + norm(
            a, tensors, "embedding_norm", project(tensors, "embedding_out", inner)
        )
    return stream * tensors["output_scale"] if "output_scale" in tensors else stream


def relative_error(found: Floats, exact: Floats) -> float:
    """The mean over tokens, each against its own size, as the next norm will see it."""
    errors = np.square(found - exact).sum(axis=1) / (np.square(exact).sum(axis=1) + 1e-30)
    return float(errors.mean())


def leading(lengths: Sequence[int], tokens: int) -> list[int]:
    """The lengths of as many sequences as hold this many tokens."""
    return list(lengths[: 1 + int(np.searchsorted(np.cumsum(lengths), tokens))])
