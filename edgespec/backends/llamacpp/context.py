"""A llama.cpp model and its context, whose cache grows with use."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Logits
from edgespec.device import memory_bytes
from edgespec.errors import EdgespecError
from edgespec.gguf.llama_library import library, load_model, reason

BATCH_ROWS = 256
MAX_SEQUENCES = 96
# Repacked weights take rows in fours, and each row left over reads them again: 2 cost about 4.
REPACKED_ROWS = (1, *range(4, 33, 4))
_PADDING_SEQUENCE = MAX_SEQUENCES
_FIRST_CELLS = 1024
_READ_SHARE = 0.6  # of the device's memory. A larger file can only run mapped, paging as it goes


@dataclass(frozen=True)
class LlamaSettings:
    threads: int
    cache: str  # llama.cpp's name of a type
    gpu_layers: int  # -1 is all
    most_cells: int
    row_counts: tuple[int, ...] = ()  # a shorter pass is padded to the next of them
    precise_keys: bool = False  # 16 bits, whatever the values have
    architecture: str | None = None  # in place of the file's own
    embed: Callable[[Sequence[int]], NDArray[np.float32]] | None = None  # in place of its table


class LlamaContext:
    def __init__(self, path: Path, settings: LlamaSettings) -> None:
        self._llama = llama = library()
        self._settings, self._path = settings, path
        too_large = path.stat().st_size > _READ_SHARE * memory_bytes()
        model = load_model(
            path, gpu_layers=settings.gpu_layers, architecture=settings.architecture, maps=too_large
        )
        self._handles: list[Any] = [model, None]  # the model, and then its context
        self.close = weakref.finalize(self, _free, llama, self._handles)
        if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model):
            raise EdgespecError(f"{path} does not write one token after another")
        # Their state sums up all tokens, so a draft token cannot be taken back.
        self.recurrent = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
        self.row_counts = (1,) if self.recurrent else settings.row_counts
        self.head_rows: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._batch = _Batch(llama)
        self._cells = 0
        self.reserve(1, 0)

    def reserve(self, cells: int, sequence: int) -> bool:
        """llama.cpp fills its whole cache at once, so a larger one takes over when it is needed.

        Only `sequence` lives through that. Returns whether it happened.
        """
        llama, settings, (model, old) = self._llama, self._settings, self._open_handles()
        if min(cells, settings.most_cells) <= self._cells:
            return False
        state = b""
        if old:
            state = bytes(llama.llama_state_seq_get_size(old, sequence))
            buffer = (ctypes.c_uint8 * len(state))()
            llama.llama_state_seq_get_data(old, buffer, len(state), sequence)
        parameters = llama.llama_context_default_params()
        parameters.n_ctx = size = min(
            max(cells, 2 * self._cells, _FIRST_CELLS), settings.most_cells
        )
        parameters.n_batch = parameters.n_ubatch = BATCH_ROWS
        parameters.n_seq_max = 1 if self.recurrent else MAX_SEQUENCES + 1
        parameters.kv_unified = parameters.swa_full = True  # branches share cells, and can rewind
        parameters.n_threads = parameters.n_threads_batch = settings.threads
        parameters.type_v = getattr(llama, f"GGML_TYPE_{settings.cache.upper()}")
        parameters.type_k = llama.GGML_TYPE_F16 if settings.precise_keys else parameters.type_v
        parameters.offload_kqv = parameters.op_offload = settings.gpu_layers != 0
        if not (new := llama.llama_init_from_model(model, parameters)):
            raise EdgespecError(
                f"llama.cpp cannot run {self._path} with {size} {settings.cache} cache entries: "
                f"{reason()}"
            )
        if state and not llama.llama_state_seq_set_data(new, buffer, len(state), sequence):
            llama.llama_free(new)
            raise EdgespecError(f"llama.cpp cannot grow its cache: {reason()}")
        if old:
            llama.llama_free(old)
        self._handles[1], self._cells = new, size
        return True

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        logits: Logits,
    ) -> None:
        """Up to BATCH_ROWS tokens. Fills `logits`, which may be empty, for the last of them."""
        embed, context = self._settings.embed, self._open_handles()[1]
        count, outputs = len(tokens), len(logits)
        if padding := next((rows - count for rows in self.row_counts if rows >= count), 0):
            tokens, positions = [*tokens, *[0] * padding], [*positions, *range(padding)]
            sequences = [*sequences, *[[_PADDING_SEQUENCE]] * padding]
        wanted = slice(count - outputs, count + padding * (outputs == count))  # the head's rows too
        embeddings = embed(tokens) if embed else None
        batch = self._batch.filled(tokens, embeddings, positions, sequences, wanted)
        failed = self._llama.llama_decode(context, batch)
        if padding:
            self.cut(_PADDING_SEQUENCE, 0)
        if failed:
            raise EdgespecError(f"llama.cpp failed on a pass of {count} tokens: {reason()}")
        if len(logits):
            found = self._llama.llama_get_logits(context)
            ctypes.memmove(logits.ctypes.data, found, logits.nbytes)

    def copy(self, source: int, destination: int, end: int) -> None:
        self._llama.llama_memory_seq_cp(self._memory, source, destination, 0, end)

    def keep_only(self, sequence: int) -> None:
        self._llama.llama_memory_seq_keep(self._memory, sequence)

    def cut(self, sequence: int, length: int) -> int:
        """Returns the length reached."""
        if self._llama.llama_memory_seq_rm(self._memory, sequence, length, -1):
            return length
        self._llama.llama_memory_clear(self._memory, True)
        return 0

    def cache_bytes(self, sequence: int) -> int:
        return int(self._llama.llama_state_seq_get_size(self._open_handles()[1], sequence))

    @property
    def _memory(self) -> Any:
        return self._llama.llama_get_memory(self._open_handles()[1])

    def _open_handles(self) -> list[Any]:
        if not self._handles:
            raise EdgespecError("the model is closed")
        return self._handles


def _free(llama: Any, handles: list[Any]) -> None:
    model, context = handles
    handles.clear()
    if context:
        llama.llama_free(context)
    llama.llama_model_free(model)


class _Batch:
    """A llama_batch over numpy arrays."""

    def __init__(self, llama: Any) -> None:
        self._tokens, self._positions, self._counts = np.zeros((3, BATCH_ROWS), np.int32)
        self._sequences = np.zeros((BATCH_ROWS, MAX_SEQUENCES), np.int32)
        self._rows = np.array([row.ctypes.data for row in self._sequences], np.uintp)
        self._wanted = np.zeros(BATCH_ROWS, np.int8)
        integers = ctypes.POINTER(ctypes.c_int32)
        self._token_pointer = self._tokens.ctypes.data_as(integers)
        self._batch = llama.llama_batch(
            pos=self._positions.ctypes.data_as(integers),
            n_seq_id=self._counts.ctypes.data_as(integers),
            seq_id=self._rows.ctypes.data_as(ctypes.POINTER(integers)),
            logits=self._wanted.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def filled(
        self,
        tokens: Sequence[int],
        embeddings: NDArray[np.float32] | None,
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: slice,
    ) -> Any:
        count = self._batch.n_tokens = len(tokens)
        if embeddings is None:
            self._tokens[:count], self._batch.token = tokens, self._token_pointer
        else:
            self._batch.embd = embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        self._positions[:count] = positions
        for row, own in enumerate(sequences):
            self._counts[row], self._sequences[row, : len(own)] = len(own), own
        self._wanted[:count], self._wanted[outputs] = 0, 1
        return self._batch
