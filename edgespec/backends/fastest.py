"""The default backend: whichever of those installed decodes a model fastest on this device."""

import contextlib
import importlib.metadata
import logging
import re

from edgespec.backends.choice import Hardware
from edgespec.backends.onnx.padded import PaddedBackend
from edgespec.backends.onnx.placement import FULL_SHARE
from edgespec.backends.onnx.providers import PROVIDERS
from edgespec.backends.records import Record
from edgespec.backends.timing import step_seconds
from edgespec.bundle.kinds import Kind
from edgespec.errors import EdgespecError
from edgespec.sources import Source

CPU, LLAMA_ON_GPU = "cpu", "gpu"
# Over the CPU, where speculation gains more and answers share passes.
LEAST_LEAD = 1.3
_GPU_LIBRARY = re.compile(r"ggml-(cuda|hip|metal|sycl|vulkan)\b.*\.(so|dylib|dll)")
_CRASHED = "its trial did not end"

Speeds = dict[str, float | str]  # by provider: plain tokens a second, or why it is not chosen

_log = logging.getLogger("edgespec")


def accelerators(kind: Kind) -> dict[str, str]:
    """The providers that are worth a trial, and their versions. It imports none of them."""
    found = {}
    if kind == "gguf":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            package = importlib.metadata.distribution("llama-cpp-python")
            if _GPU_LIBRARY.search(package.read_text("RECORD") or ""):
                found[LLAMA_ON_GPU] = package.version
    for name, provider in PROVIDERS.items() if kind in ("bundle", "checkpoint") else ():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if provider.package:
                found[name] = importlib.metadata.version(provider.package)
    return found


def measured_speeds(
    source: Source, threads: int, context: int | None = None, *, afresh: bool = False
) -> Speeds:
    """They are remembered for the model, until the threads or the packages change."""
    installed = accelerators(source.kind)
    record = Record("speeds", source.facts, threads, installed)
    known = None if afresh else record.read()
    speeds: Speeds = known if isinstance(known, dict) else {}
    for name in (name for name in (CPU, *installed) if name not in speeds):
        record.write(speeds | {name: _CRASHED})  # so that a driver kills only one run
        try:
            speeds[name] = _speed(source, name, threads, context)
        except EdgespecError as error:
            speeds[name] = str(error)
        finally:
            record.write(speeds)
        _log.info("%s on %s: %s", source.facts.source, name, speeds[name])
    return speeds


def fastest(speeds: Speeds) -> str:
    ranks = {name: speed for name, speed in speeds.items() if isinstance(speed, float)}
    ranks[CPU] = LEAST_LEAD * ranks.get(CPU, 0)
    return max([CPU, *ranks], key=ranks.__getitem__)


def _speed(source: Source, name: str, threads: int, context: int | None) -> float | str:
    with contextlib.closing(Hardware("auto", name, threads).open(source, context)) as backend:
        if isinstance(backend, PaddedBackend) and (share := backend.weight_share) < FULL_SHARE:
            return f"it took only {share:.0%} of the weights"
        return 1 / step_seconds(backend)
