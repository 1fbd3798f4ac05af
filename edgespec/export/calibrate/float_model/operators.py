"""What the float blocks share."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from edgespec.bundle.architecture import Architecture
from edgespec.quant.search import Floats

LayerTensors = Mapping[str, Floats]  # by name, without the layer's prefix
# An input's name, its rows, and the size of what each row's error will be a part of.
Observer = Callable[[str, Floats, Floats | float], None]


def unobserved(name: str, rows: Floats, sizes: Floats | float) -> None:
    pass


def norm(architecture: Architecture, tensors: LayerTensors, name: str, x: Floats) -> Floats:
    return normalized(architecture, x) * tensors[name] if name in tensors else x


def project(tensors: LayerTensors, name: str, x: Floats) -> Floats:
    projected = x @ tensors[name].T
    return projected + tensors[f"{name}_bias"] if f"{name}_bias" in tensors else projected


def normalized(architecture: Architecture, x: Floats) -> Floats:
    return x / rms(architecture, x)


def rms(architecture: Architecture, x: Floats) -> Floats:
    rms: Floats = np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + architecture.norm_epsilon)
    return rms


def spans(lengths: Sequence[int]) -> list[slice]:
    """Each sequence's rows."""
    return [slice(*span) for span in pairwise(accumulate(lengths, initial=0))]


def sigmoid(x: Floats) -> Floats:
    squashed: Floats = (1 + np.tanh(x / 2)) / 2
    return squashed


def activate(activation: str, x: Floats) -> Floats:
    # Both activations are x * (1 + tanh(z)) / 2.
    silu = activation == "silu"
    z: Floats = x * (0.5 if silu else 0.7978845608 * (1 + 0.044715 * x * x))
    np.tanh(z, out=z)
    z += 1
    z *= x
    z *= 0.5
    return z
