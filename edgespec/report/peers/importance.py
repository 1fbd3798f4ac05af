"""An importance matrix for llama.cpp's quantiser, from the text that an export calibrates on.

It holds what `llama-imatrix` does: the mean square of each input of the layers' matrices.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from edgespec.bundle.layout import is_routed
from edgespec.bundle.manifest import Manifest
from edgespec.bundle.writing import workspace, write_manifest
from edgespec.export.calibrate import calibration
from edgespec.export.calibrate.float_model import INPUTS, FloatModel
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.model_writer import copy_text, round_model, write_model
from edgespec.export.recipe import EXPORTER_VERSION
from edgespec.gguf.convert.settings import gguf_settings
from edgespec.gguf.names import gguf_name, stored_shape
from edgespec.progress import Progress
from edgespec.quant.search import Floats
from edgespec.report.peers.cache import converted
from edgespec.report.peers.contract import PeerAbsent

Importance = dict[str, Floats]  # by llama.cpp's name for a matrix

_FILE_NAME = "importance.npz"
_TOKENS = 6144  # four times as many lower a matrix's error by under 1%
_READERS = {**INPUTS, "experts": ("expert_gate", "expert_up")}


def importance_matrix(checkpoint: Checkpoint, cache: Path, progress: Progress) -> Importance:
    def measure(folder: Path) -> None:
        with workspace(folder) as scratch:
            sequences = _calibration_text(checkpoint, scratch, progress)
        told = partial(progress, "Measuring the importance matrix")
        np.savez(
            folder / _FILE_NAME, allow_pickle=False, **mean_squares(checkpoint, sequences, told)
        )

    folder = converted(cache, checkpoint, "importance", str(EXPORTER_VERSION), measure)
    with np.load(folder / _FILE_NAME) as saved:
        return dict(saved)


def mean_squares(
    checkpoint: Checkpoint, sequences: Sequence[Sequence[int]], progress: Callable[[float], None]
) -> Importance:
    """A layer's experts share one vector, and their last matrix has none."""
    a, kind = checkpoint.architecture, gguf_settings(checkpoint).kind
    model, found = FloatModel(checkpoint, sequences), Importance()

    def observe(index: int, input_name: str, rows: Floats, _: Floats | float) -> None:
        squares = np.einsum("ti,ti->i", rows, rows) / len(model.stream)
        if not np.isfinite(squares).all():
            raise PeerAbsent(f"the activations of layer {index} overflow")
        for name in (f"layers.{index}.{matrix}" for matrix in _READERS[input_name]):
            if name in checkpoint.tensor_names:
                copies = stored_shape(name, checkpoint.shape(name), a)[0] if is_routed(name) else 1
                key = gguf_name(kind, name, a)
                found[key] = found.get(key, 0) + np.tile(squares, copies).astype(np.float32)

    for index in range(len(a.layers)):
        progress(index / len(a.layers))
        with np.errstate(all="ignore"):
            model.advance(index, model.read_layer(index), partial(observe, index))
    progress(1)
    return found


def _calibration_text(checkpoint: Checkpoint, folder: Path, progress: Progress) -> list[list[int]]:
    rounded = write_model(round_model(checkpoint, "target", "int4"), folder)
    bundle = write_manifest(folder, Manifest(rounded, copy_text(checkpoint, folder)))
    text = calibration.prepare(checkpoint, None)
    calibration.answer(text, bundle, _TOKENS, progress, only_needed=True)
    return text.sequences(_TOKENS)
