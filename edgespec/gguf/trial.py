"""Tries a GGUF file in another process first: llama.cpp aborts on many a damaged header."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from edgespec.cache import file_states, shelf, short_hash
from edgespec.device import can_start_python
from edgespec.errors import EdgespecError
from edgespec.gguf.llama_library import describe_build

_SECONDS, _BYTES_A_SECOND = 30, 5e6  # allows for a very slow disk
_VERSION = 1


def try_once(parts: Sequence[Path]) -> None:
    """A file that has passed is not tried again until it, or llama.cpp, changes."""
    path, states = parts[0], [file_states(part) for part in parts]
    mark = f"{short_hash(str(path.resolve()), states, describe_build())}.v{_VERSION}"
    with contextlib.suppress(EdgespecError, OSError):
        if (shelf("trials") / mark).exists():
            return
    if not can_start_python():
        return
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "edgespec.backends.llamacpp.opening", path.absolute()],
            env=os.environ | {"GGML_NO_BACKTRACE": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS + sum(part.stat().st_size for part in parts) / _BYTES_A_SECOND,
        )
    except subprocess.TimeoutExpired:
        raise EdgespecError(f"{path} is damaged: llama.cpp does not finish loading it") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][-200:]
        raise EdgespecError(
            f"{path} is damaged, or too large for this device: llama.cpp crashes on it "
            f"({cause or f'status {done.returncode}'})"
        )
    with contextlib.suppress(EdgespecError, OSError):  # it will only be tried again
        (shelf("trials") / mark).touch()
