"""The checkpoint in float32 numpy, a layer at a time, to see what each matrix is given."""

from collections.abc import Sequence

import numpy as np

from edgespec.bundle.manifest import Architecture
from edgespec.export.calibrate.float_model.attention import Cache, run_attention
from edgespec.export.calibrate.float_model.dense import run_dense
from edgespec.export.calibrate.float_model.operators import LayerTensors, Observer
from edgespec.export.weight_file import WeightSource
from edgespec.quant.search import Floats

# The matrices that share an input, by the name of that input.
INPUTS = {"qkv": ("q", "k", "v"), "o": ("o",), "gate_up": ("gate", "up"), "down": ("down",)}


def embed(source: WeightSource, sequences: Sequence[Sequence[int]]) -> Floats:
    """[tokens, hidden], one sequence after another."""
    tokens = [token for sequence in sequences for token in sequence]
    rows = {token: source.read("embedding", slice(token, token + 1))[0] for token in set(tokens)}
    stream: Floats = np.stack([rows[token] for token in tokens])
    return stream * np.float32(source.architecture.embedding_scale)


def read_layer(source: WeightSource, index: int) -> dict[str, Floats]:
    prefix = f"layers.{index}."
    return {
        name.removeprefix(prefix): source.read(name)
        for name in source.tensor_names
        if name.startswith(prefix)
    }


def run_layer(
    architecture: Architecture,
    index: int,
    tensors: LayerTensors,
    stream: Floats,
    lengths: Sequence[int],
    observe: Observer = lambda name, rows: None,
    cache: Cache = lambda keys, values: (keys, values),
) -> Floats:
    """An observed row is scaled by how much its error would matter in the residual stream."""
    stream = run_attention(architecture, index, tensors, stream, lengths, observe, cache)
    return run_dense(architecture, index, tensors, stream, observe)


def relative_error(found: Floats, exact: Floats) -> float:
    """The mean over tokens, each against its own size, as the next norm will see it."""
    errors = np.square(found - exact).sum(axis=1) / (np.square(exact).sum(axis=1) + 1e-30)
    return float(errors.mean())


def leading(lengths: Sequence[int], tokens: int) -> list[int]:
    """The lengths of as many sequences as hold this many tokens."""
    return list(lengths[: 1 + int(np.searchsorted(np.cumsum(lengths), tokens))])
