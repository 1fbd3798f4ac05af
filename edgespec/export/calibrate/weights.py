"""Calibrates a model's weights a layer at a time, saving each, so that the job can resume."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.layout import MTP, TRIMMED_HEAD, head_name, part_of
from edgespec.bundle.manifest import GGUF_UNITS, Precision
from edgespec.device import default_threads
from edgespec.errors import EdgespecError
from edgespec.export.calibrate import float_model, refinement
from edgespec.export.calibrate.refinement import Arrays
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.resuming import load_arrays, save_arrays
from edgespec.export.weight_file import round_to_nearest
from edgespec.quant.grid import Quantized
from edgespec.quant.search import Floats, quantize_weighted


class CalibratedWeights:
    """The source with its channels rescaled, which computes the same, and its rounding."""

    def __init__(
        self,
        source: Checkpoint,
        work: Path,
        *,
        rounds_head: bool = True,
        kept: Collection[str] = (),
        precisions: Mapping[str, Precision] | None = None,
    ) -> None:
        """The matrices in `kept` are not calibrated: a quantised source has settled them.

        `precisions` has those that are to get another than int4.
        """
        self._kept, self._precisions = kept, precisions or {}
        self.name, self.architecture = source.name, source.architecture
        self.tensor_names = source.tensor_names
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
        weigh: bool = False,
    ) -> None:
        """Does whatever the work folder does not hold yet.

        `measure` gives `harms` those of the cache, and `weigh` those of the matrices. Only a final
        rounding with no compensation is fitted to the first token: moving scales would undo that.
        """
        layers = len(self.architecture.layers)
        steps = [*(f"layers.{index}" for index in range(layers)), "head"]
        missing = [i for i, step in enumerate(steps) if load_arrays(self._path(step)) is None]
        if not missing:
            return
        saved = load_arrays(self._path(f"stream.{missing[0]}"))
        model = float_model.FloatModel(self._source, sequences)
        model.carried |= saved or {}
        moments: dict[str, Floats] = {}
        sinks: dict[str, Floats] = {}

        def observe(name: str, rows: Floats, sizes: Floats | float) -> None:
            rows = rows / sizes  # so that each counts as much as its error would matter
            if name not in moments and not (compensate or weigh):
                sinks[name] = rows[0].copy()
            sums = rows.T @ rows if compensate else np.einsum("ti,ti->i", rows, rows)
            moments[name] = np.add(sums, moments.get(name, 0), out=sums)

        for index in range(missing[0] if saved else 0, layers):
            progress(index / (layers + 1))
            tensors = model.read_layer(index)
            if index not in missing:
                model.advance(index, tensors)
                continue
            layer = self.architecture, index, tensors, model.stream, model.lengths
            attends = index in self.architecture.attention
            cache = refinement.CachePeaks(self.architecture, index) if attends else None
            moments.clear()
            with np.errstate(all="ignore"):
                model.advance(index, tensors, observe, *filter(None, [cache]))
                sums = np.square(model.stream), *moments.values()
                if not all(np.isfinite(x).all() for x in sums):
                    raise EdgespecError(f"{self.name}: the activations of layer {index} overflow")
            kept = [part for part in tensors if f"layers.{index}.{part}" in self._kept]
            exact = [p for p in kept if self._source.read_exactly(f"layers.{index}.{p}", slice(1))]
            grids = {p: self._precisions.get(f"layers.{index}.{p}", "int4") for p in tensors}
            arrays = refinement.round_layer(
                tensors, moments, sinks, len(model.stream), kept, exact, default_threads(), grids
            )
            arrays["cache.peaks"] = cache.peaks if cache else np.empty(0, np.float32)
            if measure and cache:
                arrays |= refinement.cache_harms(*layer, cache.peaks)
            if weigh:
                arrays |= refinement.matrix_harms(*layer, arrays)
            self._save(f"stream.{index + 1}", model.carried)
            self._save(f"layers.{index}", arrays)
            self._path(f"stream.{index}").unlink(missing_ok=True)
        precision = self._precisions.get(head_name(self.tensor_names), "int4")
        rounds = self._rounds_head and precision != "int8"
        self._save(
            "head", refinement.round_head(self._source, model.stream, precision) if rounds else {}
        )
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
        values = self._source.read(name, rows)
        return refinement.rescaled(values, self._arrays_of(name), part_of(name), rows)

    def read_blocks(self, name: str, rows: slice) -> NDArray[np.uint8]:
        return self._source.read_blocks(name, rows)

    def quantize(self, name: str, rows: slice, weights: Floats, precision: Precision) -> Quantized:
        if name in self._kept:
            return self._source.round(name, rows, weights, precision)
        if precision == "int8":
            return round_to_nearest(name, rows, weights, precision)
        is_head = name in (TRIMMED_HEAD, head_name(self.tensor_names))
        saved, part = self._arrays_of(name), "head" if is_head else part_of(name)
        if f"{part}.codes" not in saved:
            importance = saved.get(f"{part}.importance", np.ones(weights.shape[1], np.float32))
            return quantize_weighted(weights, importance, default_threads(), precision)
        chosen = list(self.trimmed_ids[rows]) if name == TRIMMED_HEAD else rows
        codes, scales = saved[f"{part}.codes"][chosen], saved[f"{part}.scales"][chosen]
        return Quantized(codes, scales, precision if precision in GGUF_UNITS else None)

    def _arrays_of(self, name: str) -> Arrays:
        if name.startswith(MTP):
            return {}
        return self._saved(name.rpartition(".")[0] or "head")

    def _path(self, name: str) -> Path:
        return self._work / f"{name}.npz"

    def _load(self, name: str) -> Arrays:
        if (arrays := load_arrays(self._path(name))) is None:
            raise EdgespecError(f"{self._path(name)} was lost or damaged: run the export again")
        return arrays

    def _save(self, name: str, arrays: Arrays) -> None:
        save_arrays(self._path(name), arrays)
