"""What the float blocks share."""

from collections.abc import Callable, Mapping

import numpy as np

from edgespec.bundle.manifest import Architecture
from edgespec.quant.search import Floats

LayerTensors = Mapping[str, Floats]  # by name, without the layer's prefix
Observer = Callable[[str, Floats], None]  # an input's name, and its rows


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
