"""Starts llama-cpp-python's bindings of llama.cpp, and loads models through them."""

import ctypes
import os
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

from edgespec.errors import EdgespecError, how_to_get

_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_errors: deque[str] = deque(maxlen=2)


def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(" ".join(text.decode(errors="replace").split())[:300])


# llama.cpp calls it for as long as the process lives.
_LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(_keep_errors)


def reason() -> str:
    """For the call that has just failed."""
    text = "; ".join(_errors) or "it gave no reason"
    _errors.clear()
    return text


def library() -> Any:
    """The bindings, with llama.cpp's log kept off the terminal."""
    try:
        import llama_cpp
    except (ImportError, OSError, RuntimeError) as error:  # the last two: a broken shared library
        raise EdgespecError(
            f"llama-cpp-python is not installed ({error}); {how_to_get('gguf', 'llama_cpp')}"
        ) from error
    _start(llama_cpp)
    return llama_cpp


@cache
def _start(llama: Any) -> None:
    llama.llama_log_set(_LOG, None)
    llama.llama_backend_init()


def load_model(
    path: Path,
    *,
    gpu_layers: int = 0,
    architecture: str | None = None,
    only_tokens: bool = False,
    maps: bool = True,
) -> Any:
    """`architecture` overrides the file's own. The caller frees the model."""
    llama = library()
    parameters = llama.llama_model_default_params()
    parameters.n_gpu_layers, parameters.vocab_only = gpu_layers, only_tokens
    parameters.use_extra_bufts = True  # repack the weights for this CPU
    if not maps:  # a mapped file that is overwritten changes answers, or kills the process
        parameters.load_mode = llama.LLAMA_LOAD_MODE_NONE
    overrides = (llama.llama_model_kv_override * 2)()  # an empty key ends the list
    if architecture:
        overrides[0].tag, overrides[0].key = (
            llama.LLAMA_KV_OVERRIDE_TYPE_STR,
            b"general.architecture",
        )
        overrides[0].value.val_str = architecture.encode()[:127]
        parameters.kv_overrides = overrides
    _errors.clear()
    if not (model := llama.llama_model_load_from_file(os.fsencode(path), parameters)):
        raise EdgespecError(f"llama.cpp cannot load {path}: {reason()}")
    return model


def describe_build() -> str:
    llama = library()
    # Reads "CPU : SSE3 = 1 | AVX = 1 | ...", with a section for each backend.
    entries = llama.llama_print_system_info().decode().split("|")
    features = " ".join(entry.strip().removesuffix(" = 1") for entry in entries).strip()
    return (
        f"llama.cpp {llama.llama_version().decode()} in llama-cpp-python {llama.__version__}, "
        f"built for {features.replace(' : ', ': ')}"
    )
