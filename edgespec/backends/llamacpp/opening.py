"""Opens a GGUF file in llama.cpp. Run as a program, it is the trial of `edgespec.gguf.trial`."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.chained import Chained
from edgespec.backends.contract import SingleSequence
from edgespec.backends.llamacpp.backend import NAME, GgufBackend, LlamaLine
from edgespec.backends.llamacpp.context import REPACKED_ROWS, LlamaContext, LlamaSettings
from edgespec.device import default_threads
from edgespec.errors import EdgespecError, UsageError
from edgespec.gguf import keys
from edgespec.gguf.header import GgufHeader
from edgespec.gguf.llama_library import describe_build, library
from edgespec.gguf.source import EMBEDDING, SPARE_CELLS, GgufFile
from edgespec.integrity import OpenFile

CACHE_TYPES = {"f16": "f16", "auto": "q8_0", "int8": "q8_0", "int4": "q4_0"}
_GPU_NAMES = ("gpu", "cuda", "metal", "vulkan")  # the build decides which it is
_KEY_BIASES = ("attn_k.bias", "attn_qkv.bias")
_REPACKED = ("int4", "Q4_K", "IQ4_NL", "MXFP4")  # by llama.cpp, on both x86 and Arm

_log = logging.getLogger("edgespec")


def open_gguf(
    file: GgufFile, provider: str | None, threads: int, context: int, kv: str | None
) -> SingleSequence:
    cache = CACHE_TYPES.get(kv or file.header.get(keys.CACHE, str, "f16"))
    if cache is None:
        raise UsageError(f"the gguf backend takes kv={', '.join(CACHE_TYPES)}, not {kv}")
    offloaded = gpu_layers(provider)
    file.try_once()
    rows = REPACKED_ROWS if file.facts.precision in _REPACKED and not offloaded else ()
    settings = LlamaSettings(threads, cache, offloaded, context + SPARE_CELLS, rows)
    if cache != "f16" and any(name.endswith(_KEY_BIASES) for name in file.header.tensors):
        _log.warning(
            "llama.cpp would round this model's keys with their bias, so they keep 16 bits"
        )
        settings = dataclasses.replace(settings, precise_keys=True)
    if trimmed := file.trimmed:
        embed = _embedder(file.header, trimmed.get(keys.EMBEDDING_SCALE, float))
        real = trimmed.get(keys.REAL_ARCHITECTURE, str)
        settings = dataclasses.replace(settings, architecture=real, embed=embed)
    llama = LlamaContext(trimmed.path if trimmed else file.location, settings)
    if llama.recurrent:
        return Chained(LlamaLine(llama), NAME, file.facts.vocabulary, context, llama.row_counts)
    return GgufBackend(llama, file.facts.vocabulary, context)


def gpu_layers(provider: str | None) -> int:
    """`provider` is `cpu`, or `gpu`, then perhaps `:layers=N`. -1 is all."""
    name, _, option = (provider or "cpu").lower().partition(":")
    if name == "cpu" and not option:
        return 0
    key, _, count = option.partition("=")
    if name not in _GPU_NAMES or (option and not (key == "layers" and count.isdecimal())):
        raise UsageError(
            f"a GGUF file runs on the provider cpu, gpu or gpu:layers=N, not on {provider!r}"
        )
    if not library().llama_supports_gpu_offload():
        raise EdgespecError(
            f"provider {name} needs a GPU, and llama-cpp-python built for it; "
            f"this is {describe_build()}"
        )
    return min(int(count[:9]), 1 << 16) if option else -1


def _embedder(header: GgufHeader, scale: float) -> Callable[[Sequence[int]], NDArray[np.float32]]:
    table = header.tensors.get(EMBEDDING)
    if not table or table.kind != "Q8_0" or len(table.shape) != 2:
        raise header.damage("a trimmed draft needs a Q8_0 embedding")
    block = np.dtype([("scale", "<f2"), ("levels", "i1", 32)])
    shape = table.shape[0], table.shape[1] // 32
    blocks = np.empty(shape, block)
    OpenFile(header.path).read_into(blocks.view(np.uint8).data, table.offset)

    def embed(tokens: Sequence[int]) -> NDArray[np.float32]:
        rows = blocks[list(tokens)]
        scales = rows["scale"].astype(np.float32)[..., None] * np.float32(scale)
        embeddings: NDArray[np.float32] = rows["levels"] * scales
        return embeddings

    return embed


def _trial(path: Path) -> None:
    """All that llama.cpp does with a file. Only a crash matters: the caller meets any error."""
    file = GgufFile(path)
    file.trusted = True
    with contextlib.suppress(EdgespecError):
        tokenizer = file.codec.tokenizer
        tokenizer.decode(range(tokenizer.size))
        tokenizer.encode("".join(map(chr, range(0x800))) + "\u4e00 \U0001f600", True)
    with contextlib.suppress(EdgespecError):
        backend = open_gguf(file, None, default_threads(), file.facts.context, None)
        for _ in range(min(file.facts.context, 2)):
            backend.forward([0], [-1], 1)
            backend.commit([0])


if __name__ == "__main__":
    _trial(Path(sys.argv[1]))
