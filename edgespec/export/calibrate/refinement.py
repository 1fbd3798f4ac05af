"""Calibrated rounding of one layer, or of the head, from the inputs that it really gets."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Architecture
from edgespec.bundle.layout import head_name
from edgespec.bundle.manifest import Precision
from edgespec.export.calibrate import float_model
from edgespec.export.calibrate.float_model import INPUTS, relative_error
from edgespec.export.calibrate.float_model.attention import run_attention
from edgespec.export.calibrate.float_model.operators import LayerTensors, normalized
from edgespec.export.weight_file import WeightSource
from edgespec.quant.cache import through_eight_bits, through_fixed, through_four_bits
from edgespec.quant.compensation import feedback_of, quantize_compensated, shrink
from edgespec.quant.grid import Quantized, dequantize
from edgespec.quant.search import Floats, channel_scales, quantize_weighted
from edgespec.quant.sink import fit_to_sink

# By "<tensor>.<what>": `rows` and `columns` are factors that leave the model's function as it is,
# `codes` and `scales` round the tensor so rescaled, and `harm` is the error that this causes.
Arrays = dict[str, NDArray[Any]]

# Where each input's channel scaling is undone. `down` comes first, as it changes the rows of `up`.
_UNDONE_IN = {"down": "up", "gate_up": "ffn_norm", "o": None, "qkv": "attention_norm"}
_UNDONE_IN |= dict.fromkeys(("embedding_gate", "embedding_out"))
# Later tokens read only the first one's keys and values, and `down` writes most of its stream.
_FITTED_TO_SINK = ("k", "v", "down")
_HARM_TOKENS = 320
_SINK_TOKENS = 4  # these draw attention out of all proportion, and the cache keeps them precise
_HEAD_SLAB = 8192


def rescaled(values: Floats, arrays: Arrays, name: str, rows: slice | None = None) -> Floats:
    if (factors := arrays.get(f"{name}.rows")) is not None:
        values = (values.T * factors[rows or slice(None)]).T
    if (factors := arrays.get(f"{name}.columns")) is not None:
        values = values * factors
    return values


def round_layer(
    tensors: LayerTensors,
    moments: dict[str, Floats],
    sinks: Mapping[str, Floats],
    tokens: int,
    kept: Collection[str],
    exact: Collection[str],
    threads: int,
    precisions: Mapping[str, Precision],
) -> Arrays:
    """Whole matrices of second moments allow error compensation; their diagonals, only scales.

    The int4 matrices whose input `sinks` has, from the first token, are fitted to that too.
    The `kept` matrices need no rounding here, and the `exact` among them may not be rescaled.
    """
    arrays = Arrays()
    if (squares := moments.pop("experts", None)) is not None:  # rounded as they are written
        importance = squares.diagonal() if squares.ndim == 2 else squares
        arrays["expert_gate.importance"] = arrays["expert_up.importance"] = importance
    for name, undone_in in _UNDONE_IN.items():
        matrices = [matrix for matrix in INPUTS[name] if matrix in tensors]
        if all(matrix in kept for matrix in matrices):
            continue
        squares = moments.pop(name)
        if name == "gate_up" and "router" in tensors:  # the experts read that norm too
            undone_in = None
        feedback = None
        if squares.ndim == 2:
            shrink(squares, tokens)
            feedback = feedback_of(squares)
        importance = feedback.importance if feedback else squares
        weights = np.concatenate([rescaled(tensors[m], arrays, m) for m in matrices])
        beside = ["delta_a", "delta_b"] if "delta_qkv" in matrices else []
        scaling = np.ones(weights.shape[1], np.float32)
        if undone_in and not any(part in exact for part in (undone_in, *matrices, *beside)):
            scaling = channel_scales(weights, importance)
            arrays[f"{undone_in}.rows"] = 1 / scaling
        arrays |= {f"{matrix}.columns": scaling for matrix in (*beside, *matrices)}
        ends = np.cumsum([len(tensors[matrix]) for matrix in matrices])
        parts = dict(zip(matrices, np.split(weights, ends[:-1]), strict=True))
        for precision in {precisions[matrix] for matrix in matrices} - {"int8"}:
            alike = [matrix for matrix in matrices if precisions[matrix] == precision]
            joined = weights if alike == matrices else np.concatenate([parts[m] for m in alike])
            if feedback:
                quantized = quantize_compensated(joined, feedback, scaling, precision)
            else:
                scaled = joined * scaling, importance / scaling**2
                quantized = quantize_weighted(*scaled, threads, precision)
            first = 0
            for matrix in alike:
                rows = slice(first, first := first + len(tensors[matrix]))
                own = Quantized(quantized.codes[rows], quantized.scales[rows])
                if precision == "int4" and matrix in _FITTED_TO_SINK and name in sinks:
                    means = np.asarray(importance / tokens / scaling**2, np.float32)
                    own = fit_to_sink(own, parts[matrix] * scaling, sinks[name] / scaling, means)
                arrays[f"{matrix}.codes"], arrays[f"{matrix}.scales"] = own.codes, own.scales
    return arrays


def round_head(source: WeightSource, stream: Floats, precision: Precision) -> Arrays:
    """Always compensated: the head's errors reach the logits undiluted.

    A tied head is also looked up, so its columns cannot be rescaled.
    """
    final = normalized(source.architecture, stream) * source.read("norm")
    moments, head = final.T @ final, head_name(source.tensor_names)
    # Compensation would otherwise heap errors on columns that other text, or a lookup, needs.
    moments[np.diag_indices(len(moments))] += np.median(moments.diagonal())
    feedback, scaling = feedback_of(moments), np.ones(len(moments), np.float32)
    if not (head == "embedding" or source.architecture.has_published_head):
        scaling = channel_scales(source.read(head, slice(0, _HEAD_SLAB)), feedback.importance)
    slabs = [
        quantize_compensated(
            source.read(head, slice(first, first + _HEAD_SLAB)), feedback, scaling, precision
        )
        for first in range(0, source.architecture.vocabulary, _HEAD_SLAB)
    ]
    return {
        "norm.rows": 1 / scaling,
        "head.columns": scaling,
        "head.codes": np.concatenate([slab.codes for slab in slabs]),
        "head.scales": np.concatenate([slab.scales for slab in slabs]),
    }


def matrix_harms(
    architecture: Architecture,
    index: int,
    tensors: LayerTensors,
    stream: Floats,
    lengths: Sequence[int],
    arrays: Arrays,
) -> Arrays:
    """What each rounded matrix, alone, does to the layer's output."""
    lengths = float_model.leading(lengths, _HARM_TOKENS)
    tensors = {name: rescaled(values, arrays, name) for name, values in tensors.items()}

    def run(changed: LayerTensors) -> Floats:
        layer = {**tensors, **changed}
        return float_model.run_layer(architecture, index, layer, stream[: sum(lengths)], lengths)

    exact, harms = run({}), Arrays()
    for matrix in (matrix for matrices in INPUTS.values() for matrix in matrices):
        if f"{matrix}.codes" not in arrays:
            continue
        rounded = dequantize(Quantized(arrays[f"{matrix}.codes"], arrays[f"{matrix}.scales"]))
        harms[f"{matrix}.harm"] = np.array(relative_error(run({matrix: rounded}), exact))
    return harms


def cache_harms(
    architecture: Architecture,
    index: int,
    tensors: LayerTensors,
    stream: Floats,
    lengths: Sequence[int],
    peaks: Floats,
) -> Arrays:
    """What 4-bit keys, 4-bit values, and 8 bits for both do to the stream after attention."""

    def rounded(entries: Floats) -> Floats:
        return np.concatenate([entries[:_SINK_TOKENS], through_four_bits(entries[_SINK_TOKENS:])])

    lengths = float_model.leading(lengths, _HARM_TOKENS)
    run = partial(run_attention, architecture, index, tensors, stream[: sum(lengths)], lengths)
    exact = run()
    on_native = run(cache=lambda k, v: (through_eight_bits(k), through_eight_bits(v)))
    on_onnx = run(cache=lambda k, v: (through_fixed(k, peaks[0]), through_fixed(v, peaks[1])))
    return {
        "cache.harm": np.array(max(relative_error(x, exact) for x in (on_native, on_onnx))),
        "keys.harm": np.array(relative_error(run(cache=lambda k, v: (rounded(k), v)), exact)),
        "values.harm": np.array(relative_error(run(cache=lambda k, v: (k, rounded(v))), exact)),
    }


class CachePeaks:
    """A cache that changes nothing, and notes the largest size of each key and value channel."""

    def __init__(self, architecture: Architecture, index: int) -> None:
        self._pairs = (mixer := architecture.attention[index]).pairs
        self.peaks = np.zeros((2, mixer.kv_heads, mixer.head_dim), np.float32)

    def __call__(self, keys: Floats, values: Floats) -> tuple[Floats, Floats]:
        sizes, pairs = np.abs(keys), self._pairs
        # At some later position, a pair will have rotated wholly into either of its channels.
        lengths = np.hypot(keys[..., :pairs], keys[..., pairs : 2 * pairs])
        sizes[..., : 2 * pairs] = np.tile(lengths, 2)
        self.peaks = np.maximum(self.peaks, [sizes.max(axis=0), np.abs(values).max(axis=0)])
        return keys, values
