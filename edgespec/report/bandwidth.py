"""Measures how fast this machine reads memory, which is what bounds plain decoding."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from edgespec.backends.native.extension import kernel_sets
from edgespec.device import MAX_THREADS, memory_bytes
from edgespec.errors import EdgespecError
from edgespec.options import check_integer

_MEBIBYTE = 1 << 20
_BUFFER_MEBIBYTES = 512
_READS = 6


def memory_bandwidth(threads: int) -> float:
    """Bytes a second, from the best of several reads of a buffer well past the caches."""
    check_integer("threads", threads, 1, MAX_THREADS)
    mebibytes = buffer_mebibytes()
    # The scalar kernels would time their own arithmetic, not the memory.
    time_reads = _native_reads if set(kernel_sets()) - {"scalar"} else _numpy_reads
    try:
        return mebibytes * _MEBIBYTE / min(time_reads(threads, mebibytes))
    except MemoryError as error:
        raise EdgespecError(f"measuring bandwidth needs {mebibytes} MiB of free memory") from error
    except RuntimeError as error:
        raise EdgespecError(f"cannot start {threads} threads: {error}") from error


def buffer_mebibytes() -> int:
    """512, or an eighth of memory if that is less."""
    return int(min(memory_bytes() / 8 / _MEBIBYTE, _BUFFER_MEBIBYTES))


def _native_reads(threads: int, mebibytes: int) -> list[float]:
    from edgespec import _native

    return _native.time_reads(_native.Pool(threads), mebibytes, _READS)


def _numpy_reads(threads: int, mebibytes: int) -> list[float]:
    # Ones, because untouched pages of zeros all share one frame, which stays in the cache.
    pieces = np.array_split(np.ones(mebibytes * _MEBIBYTE // 4, np.int32), threads)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_READS):
            started = time.perf_counter()
            list(pool.map(np.max, pieces))  # vectorised, and releases the interpreter's lock
            seconds.append(time.perf_counter() - started)
    return seconds
