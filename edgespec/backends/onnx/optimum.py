"""Runs a decoder as `optimum-cli export onnx` writes it. Its mask cannot describe a tree."""

import contextlib
import glob
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.chained import Chained
from edgespec.backends.contract import Backend, Logits
from edgespec.backends.onnx import providers
from edgespec.backends.onnx.agreement import check_agreement, probe
from edgespec.backends.onnx.copies import private_copy
from edgespec.backends.onnx.placement import placement
from edgespec.backends.records import Record
from edgespec.errors import EdgespecError, UsageError
from edgespec.integrity import OpenFile
from edgespec.sources import OptimumFolder

_PAST = re.compile(r"past_key_values\.(\d+\.(key|value))")
_PLAIN_INPUTS = {"input_ids", "attention_mask", "position_ids"}
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}

_log = logging.getLogger("edgespec")


class OptimumLine:
    prompt_rows = 128  # the graph makes logits for every row

    def __init__(
        self,
        path: Path,
        provider: providers.Provider,
        threads: int,
        head_rows: int,
        head_shape: tuple[int, int],
    ) -> None:
        """`head_shape` is the key heads and their size, for a graph that does not say."""
        self.head_rows, self._path = head_rows, path
        self.session = providers.open_session(path, provider, threads)
        inputs = {each.name: each for each in self.session.get_inputs()}
        self._plain = inputs.keys() & _PLAIN_INPUTS
        self._past: dict[str, NDArray[Any]] = {}
        self._outputs = ["logits"]
        for name in (name for name in inputs if name not in _PLAIN_INPUTS):
            found, shape = _PAST.fullmatch(name), inputs[name].shape
            if not found or len(shape) != 4 or inputs[name].type not in _TYPES:
                raise EdgespecError(
                    f"{path} has the input {name!r:.80}, which edgespec cannot feed"
                )
            pairs = zip(shape[1::2], head_shape, strict=True)
            heads, size = (given if isinstance(given, int) else usual for given, usual in pairs)
            self._past[name] = np.zeros((1, heads, 0, size), _TYPES[inputs[name].type])
            self._outputs.append(f"present.{found[1]}")
        if not self._past or "input_ids" not in inputs:
            raise EdgespecError(
                f"{path} has no KV cache: export it with --task text-generation-with-past"
            )

    def run(self, tokens: Sequence[int], start: int, logits: Logits) -> None:
        if self.session is None:
            raise EdgespecError("the model is closed")
        end = start + len(tokens)
        plain = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end, dtype=np.int64)[None],
        }
        inputs = {name: plain[name] for name in self._plain}
        inputs |= {name: np.ascontiguousarray(x[:, :, :start]) for name, x in self._past.items()}
        with providers.explained(f"cannot run {self._path}"):
            scores, *present = self.session.run(self._outputs, inputs)
            logits[...] = scores[0, len(tokens) - len(logits) :]
        self._past = dict(zip(self._past, present, strict=True))

    def rewind(self, length: int) -> int:
        return length

    def cache_bytes(self, length: int) -> int:
        return length * sum(x.shape[1] * x.shape[3] * x.itemsize for x in self._past.values())

    def close(self) -> None:
        self.session, self._past = None, {}


def open_optimum(
    source: OptimumFolder, name: str | None, threads: int, context: int, kv: str | None
) -> Backend:
    if kv not in (None, "f16"):
        raise UsageError(f"kv={kv} needs a bundle: optimum's graph has a float cache")
    vocabulary, provider = source.facts.vocabulary, providers.find_provider(name)
    graph, files = source.graph, list(source.location.glob(f"{glob.escape(source.graph.name)}*"))
    if len(files) > 1:  # its weights are in a file of their own
        graph = private_copy({path.name: OpenFile(path) for path in files}) / graph.name

    def line_on(provider: providers.Provider) -> OptimumLine:
        return OptimumLine(graph, provider, threads, vocabulary, source.head_shape)

    backend = Chained(line := line_on(provider), "onnx", vocabulary, context)
    stamp = source.graph.resolve(), source.graph.stat().st_mtime_ns
    record = Record(stamp, providers.identity(provider))
    if provider.name != providers.CPU.name and record.read() is None:
        placed = placement(line.session, provider, {}).describe()
        reference = Chained(line_on(providers.CPU), "onnx", vocabulary, context)
        with contextlib.closing(reference):
            expected = probe(reference, vocabulary)
        error = check_agreement(probe(backend, vocabulary), expected, provider.name)
        _log.warning(
            "%s: %s; logits within %.2f%% of the CPU's", source.facts.source, placed, 100 * error
        )
        record.write(error)
    return backend
