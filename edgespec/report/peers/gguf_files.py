"""The GGUF files that llama.cpp and its fork read, made by llama.cpp's own quantiser."""

import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

from edgespec.cache import file_states
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.recipe import EXPORTER_VERSION
from edgespec.gguf.convert.model import GgufUnsupported, write_gguf
from edgespec.progress import Progress
from edgespec.report.peers import llama_api
from edgespec.report.peers.cache import converted
from edgespec.report.peers.contract import PeerAbsent, PeerSetup
from edgespec.report.peers.importance import importance_matrix

KINDS = {"int4": ("Q4_0", "Q4_K_M"), "int8": ("Q8_0",), "f16": ("F16",)}  # by precision
_UNWEIGHTED = ("F16", "Q8_0")

Quantiser = Callable[[Path, Path, str, int], None]  # (source, destination, kind, threads)


def gguf_file(
    checkpoint: Checkpoint, kind: str, setup: PeerSetup, server: Path | None = None
) -> Path:
    """Without llama-cpp-python, the `llama-quantize` beside `server` is used."""
    return _converted(checkpoint, kind, setup, f"gguf-{kind}", *_quantiser(server))


def calibrated_gguf_file(
    checkpoint: Checkpoint, kind: str, setup: PeerSetup, progress: Progress
) -> Path:
    """With an importance matrix, for the kinds that use one."""
    if kind in _UNWEIGHTED:
        return gguf_file(checkpoint, kind, setup)

    def quantise(source: Path, destination: Path, kind: str, threads: int) -> None:
        importance = importance_matrix(checkpoint, setup.cache, progress)
        llama_api.quantise(source, destination, kind, threads, importance)

    recipe = f"{_quantiser(None)[0]} {EXPORTER_VERSION}"  # the calibration text follows the latter
    return _converted(checkpoint, kind, setup, f"gguf-{kind}-imatrix", recipe, quantise)


def _converted(
    checkpoint: Checkpoint,
    kind: str,
    setup: PeerSetup,
    label: str,
    recipe: str,
    quantise: Quantiser,
) -> Path:
    def convert(folder: Path) -> None:
        setup.notify(f"llama.cpp: converting {checkpoint.name} to {kind}")
        unquantised = folder / "F16.gguf"
        try:
            write_gguf(checkpoint, unquantised, needs_tokenizer=False)  # peers are given token ids
        except GgufUnsupported as error:
            raise PeerAbsent(str(error)) from error
        if kind != "F16":
            quantise(unquantised, folder / f"{kind}.gguf", kind, setup.threads)
            unquantised.unlink()

    return converted(setup.cache, checkpoint, label, recipe, convert) / f"{kind}.gguf"


def _quantiser(server: Path | None) -> tuple[str, Quantiser]:
    try:
        llama_api.library()
    except PeerAbsent as error:
        if server is None:
            raise
        if not (program := shutil.which("llama-quantize", path=server.parent)):
            raise PeerAbsent(
                f"converting a model needs llama-quantize in {server.parent}, or llama-cpp-python"
            ) from error
        return f"{program} {file_states(Path(program))}", partial(_run_quantiser, program)
    return version("llama-cpp-python"), llama_api.quantise


def _run_quantiser(program: str, source: Path, destination: Path, kind: str, threads: int) -> None:
    done = subprocess.run(
        [program, source, destination, kind, str(threads)],
        cwd=destination.parent.parent,  # where it may leave a log
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode != 0:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise PeerAbsent(f"llama-quantize cannot make {kind}: {last_line[-300:]}")
