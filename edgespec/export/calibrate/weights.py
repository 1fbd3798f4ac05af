"""Calibrates a model's weights a layer at a time, saving each, so that the job can resume."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from edgespec.bundle.layout import TRIMMED_HEAD, head_name
from edgespec.bundle.manifest import Precision
from edgespec.device import default_threads
from edgespec.errors import EdgespecError
from edgespec.export.calibrate import float_model, refinement
from edgespec.export.calibrate.refinement import Arrays
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.resuming import load_arrays, save_arrays
from edgespec.export.weight_file import round_to_nearest
from edgespec.quant.grid import Quantized
from edgespec.quant.search import Floats


class CalibratedWeights:
    """The source with its channels rescaled, which computes the same, and its 4-bit rounding.

    A rounded head is always a matrix of its own. A table that is only looked up costs no time, so
    the embedding can then have more bits, while the head is rounded for the inputs that it meets.
    """

    def __init__(
        self,
        source: Checkpoint,
        work: Path,
        *,
        rounds_head: bool = True,
        kept: Collection[str] = (),
    ) -> None:
        """The matrices in `kept` are not calibrated: a quantised source has settled them."""
        self._kept = kept
        self.name, self.architecture = source.name, source.architecture
        self.tensor_names = source.tensor_names
        if rounds_head:
            self.tensor_names = tuple(dict.fromkeys([*source.tensor_names, "head"]))
        self._rounds_head = rounds_head
        self.trimmed_ids: Sequence[int] = ()
        self._source, self._work = source, work
        self._saved = lru_cache(maxsize=1)(self._load)

    def calibrate(
        self,
        sequences: Sequence[Sequence[int]],
        progress: Callable[[float], None],
        *,
        compensate: bool,
        measure: bool,
    ) -> None:
        """Does whatever the work folder does not hold yet. `measure` makes `harms` available."""
        layers, lengths = len(self.architecture.layers), [len(s) for s in sequences]
        steps = [*(f"layers.{index}" for index in range(layers)), "head"]
        missing = [i for i, step in enumerate(steps) if load_arrays(self._path(step)) is None]
        if not missing:
            return
        saved = load_arrays(self._path(f"stream.{missing[0]}"))
        stream = saved["stream"] if saved else float_model.embed(self._source, sequences)
        moments: dict[str, Floats] = {}

        def observe(name: str, rows: Floats) -> None:
            moments[name] = rows.T @ rows if compensate else np.einsum("ti,ti->i", rows, rows)

        for index in range(missing[0] if saved else 0, layers):
            progress(index / (layers + 1))
            tensors = float_model.read_layer(self._source, index)
            layer = self.architecture, index, tensors, stream, lengths
            if index not in missing:
                stream = float_model.run_layer(*layer)
                continue
            cache = refinement.CachePeaks(self.architecture, index)
            with np.errstate(all="ignore"):
                stream = float_model.run_layer(*layer, observe, cache)
                if not all(np.isfinite(x).all() for x in (np.square(stream), *moments.values())):
                    raise EdgespecError(f"{self.name}: the activations of layer {index} overflow")
            kept = [part for part in tensors if f"layers.{index}.{part}" in self._kept]
            exact = [p for p in kept if self._source.read_exactly(f"layers.{index}.{p}", slice(1))]
            arrays = refinement.round_layer(tensors, moments, kept, exact, default_threads())
            arrays["cache.peaks"] = cache.peaks
            if measure:
                arrays |= refinement.cache_harms(*layer, cache.peaks)
            if measure and compensate:
                arrays |= refinement.matrix_harms(*layer, arrays)
            self._save(f"stream.{index + 1}", {"stream": stream})
            self._save(f"layers.{index}", arrays)
            self._path(f"stream.{index}").unlink(missing_ok=True)
        self._save("head", refinement.round_head(self._source, stream) if self._rounds_head else {})
        progress(1)

    def harms(self) -> dict[str, float]:
        """By `layers.i.` and a matrix's name, `keys` or `values`: the error from 4 bits.

        That of `cache` is from keys and values of 8 bits.
        """
        harms = {}
        for index in range(len(self.architecture.layers)):
            with np.load(self._path(f"layers.{index}")) as saved:
                for name in (name for name in saved.files if name.endswith(".harm")):
                    harms[f"layers.{index}.{name.removesuffix('.harm')}"] = float(saved[name])
        return harms

    def cache_peaks(self) -> list[Floats]:
        """By layer, [key or value, kv_heads, head_dim]."""
        peaks = []
        for index in range(len(self.architecture.layers)):
            with np.load(self._path(f"layers.{index}")) as saved:
                peaks.append(saved["cache.peaks"])
        return peaks

    def read(self, name: str, rows: slice | None = None) -> Floats:
        group, _, part = name.rpartition(".")
        stored = head_name(self._source.tensor_names) if name == "head" else name
        values = self._source.read(stored, rows)
        return refinement.rescaled(values, self._saved(group or "head"), part, rows)

    def quantize(self, name: str, rows: slice, weights: Floats, precision: Precision) -> Quantized:
        if name in self._kept:
            return self._source.round(name, rows, weights, precision)
        if precision != "int4" or name == "embedding":
            return round_to_nearest(name, rows, weights, precision)
        group, _, part = name.rpartition(".")
        saved, part = (self._saved(group), part) if group else (self._saved("head"), "head")
        chosen = list(self.trimmed_ids[rows]) if name == TRIMMED_HEAD else rows
        return Quantized(saved[f"{part}.codes"][chosen], saved[f"{part}.scales"][chosen])

    def _path(self, name: str) -> Path:
        return self._work / f"{name}.npz"

    def _load(self, name: str) -> Arrays:
        if (arrays := load_arrays(self._path(name))) is None:
            raise EdgespecError(f"{self._path(name)} was lost or damaged: run the export again")
        return arrays

    def _save(self, name: str, arrays: Arrays) -> None:
        save_arrays(self._path(name), arrays)
