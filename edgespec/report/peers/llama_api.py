"""The parts of llama.cpp's C API that the peer uses, through llama-cpp-python's bindings."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError
from edgespec.gguf import llama_library
from edgespec.report.peers.contract import PeerAbsent


def library() -> Any:
    try:
        return llama_library.library()
    except EdgespecError as error:
        raise PeerAbsent(str(error)) from error


def describe_build() -> str:
    library()
    return llama_library.describe_build()


def quantise(
    source: Path,
    destination: Path,
    kind: str,
    threads: int,
    importance: Mapping[str, NDArray[np.float32]] | None = None,
) -> None:
    """What `llama-quantize [--imatrix FILE] SOURCE DESTINATION KIND` does."""
    llama = library()
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    parameters.nthread = threads
    if importance:
        entry, floats = llama.llama_model_imatrix_data, ctypes.POINTER(ctypes.c_float)
        entries = [
            entry(name.encode(), squares.ctypes.data_as(floats), squares.size)
            for name, squares in importance.items()
        ]
        parameters.imatrix = (entry * (len(entries) + 1))(*entries)  # a nameless one ends the list
    if llama.llama_model_quantize(bytes(source), bytes(destination), ctypes.byref(parameters)):
        raise PeerAbsent(f"it cannot quantise the model to {kind}: {llama_library.reason()}")


@dataclass(frozen=True)
class Attention:
    flash: bool
    kv: str  # "f16" or "q8_0"

    def __str__(self) -> str:
        return f"flash attention {'on' if self.flash else 'off'}, KV {self.kv}"


class Weights:
    """A loaded GGUF file. Closing it closes its contexts."""

    def __init__(self, path: Path) -> None:
        self._llama = library()
        try:
            self.handle = llama_library.load_model(path)
        except EdgespecError as error:
            raise PeerAbsent(str(error)) from error
        vocabulary = self._llama.llama_model_get_vocab(self.handle)
        self.vocabulary: int = self._llama.llama_vocab_n_tokens(vocabulary)
        self._contexts: dict[tuple[Attention, int, int], Context] = {}

    def context(self, attention: Attention, size: int, threads: int) -> "Context":
        """The same settings give the same context, so that methods share its memory."""
        key = (attention, size, threads)
        if key not in self._contexts:
            self._contexts[key] = Context(self, *key)
        return self._contexts[key]

    def close(self) -> None:
        while self._contexts:
            self._contexts.popitem()[1].close()
        if self.handle:
            self._llama.llama_model_free(self.handle)
            self.handle = None


class Context:
    """One sequence and its KV cache."""

    def __init__(self, weights: Weights, attention: Attention, size: int, threads: int) -> None:
        if not weights.handle:
            raise EdgespecError("llama.cpp was used after closing")
        llama = self._llama = library()
        parameters = llama.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = size  # it cuts a batch into micro-batches itself
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.flash_attn_type = int(attention.flash)
        parameters.type_k = parameters.type_v = getattr(llama, f"GGML_TYPE_{attention.kv.upper()}")
        parameters.offload_kqv = parameters.op_offload = False
        self._handle = llama.llama_init_from_model(weights.handle, parameters)
        if not self._handle:
            raise PeerAbsent(f"it cannot run the model with {attention}: {llama_library.reason()}")
        self._vocabulary = weights.vocabulary
        self._memory = llama.llama_get_memory(self._handle)
        # With no positions or sequence ids, a batch continues sequence 0.
        self._ids = np.zeros(size, np.int32)
        self._wanted = np.zeros(size, np.int8)
        self._batch = llama.llama_batch(
            token=self._ids.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)),
            logits=self._wanted.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )
        self.tokens: list[int] = []  # what the cache holds

    def run(self, tokens: Sequence[int], rows: int = 1) -> NDArray[np.float32]:
        """Append tokens. Returns the last logits, [rows, vocabulary], valid until the next run."""
        count = self._batch.n_tokens = len(tokens)
        self._ids[:count] = tokens
        self._wanted[: count - rows] = 0
        self._wanted[count - rows : count] = 1
        if self._llama.llama_decode(self._open_handle(), self._batch):
            raise EdgespecError(
                f"llama.cpp failed on a pass of {count} tokens: {llama_library.reason()}"
            )
        self.tokens += tokens
        logits = self._llama.llama_get_logits(self._handle)
        return np.ctypeslib.as_array(logits, (rows, self._vocabulary))

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            self._open_handle()
            self._llama.llama_memory_seq_rm(self._memory, 0, length, -1)
            del self.tokens[length:]

    def close(self) -> None:
        self._llama.llama_free(self._handle)
        self._handle = None

    def _open_handle(self) -> Any:
        if not self._handle:
            raise EdgespecError("llama.cpp was used after closing")
        return self._handle
