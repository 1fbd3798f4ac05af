"""What this machine can run. `dataclasses.asdict` of it is the JSON of `edgespec doctor`."""

import importlib.metadata
import os
import platform
from dataclasses import dataclass

from edgespec.errors import EdgespecError
from edgespec.report.bandwidth import memory_bandwidth
from edgespec.runtime.backends import extension, onnx_providers
from edgespec.runtime.device import cpu_name, default_threads

OPTIONAL_PACKAGES = {  # and what each is for
    "tokenizers": "export, and faster tokenizing",
    "onnx": "export",
    "onnx-ir": "export",
    "safetensors": "export",
    "ml_dtypes": "export",
    "huggingface_hub": "Hugging Face ids",
    "gguf": "GGUF files",
    "starlette": "serve",
    "uvicorn": "serve",
    "llguidance": "JSON schemas",
    "llama-cpp-python": "llama.cpp",
    "onnxruntime-genai": "benchmarks against it",
}


@dataclass(frozen=True)
class Machine:
    cpu: str
    system: str
    python: str
    logical_cpus: int | None
    threads: int
    bandwidth: float | None  # bytes a second
    kernel_sets: list[str]  # those that this CPU runs, slowest first
    kernels: str | None
    backend: str | None  # the default; None if nothing can run
    onnxruntime: str | None  # its version
    providers: list[str]
    absent_providers: dict[str, str]  # and what to install for each
    packages: dict[str, str | None]  # versions
    problems: list[str]


def examine_machine() -> Machine:
    """Whatever is missing or broken is listed among the problems, and never raised."""
    threads, kernel_sets = default_threads(), extension.kernel_sets()
    not_native = extension.why_not_native()
    problems = [not_native] if not_native else []
    kernels = version = bandwidth = None
    providers: list[str] = []
    try:
        kernels = extension.chosen_kernels() if kernel_sets else None
    except EdgespecError as error:
        problems.append(str(error))
    try:
        with onnx_providers.explained("onnxruntime does not work"):
            version = onnx_providers.onnxruntime().__version__
            providers = onnx_providers.available_providers()
    except EdgespecError as error:
        problems.append(str(error))
    try:
        bandwidth = memory_bandwidth(threads)
    except EdgespecError as error:
        problems.append(str(error))
    backend, runs = ("onnx", providers) if not_native else ("native", kernels)
    return Machine(
        cpu=cpu_name(),
        system=f"{platform.system()} on {platform.machine()}",
        python=platform.python_version(),
        logical_cpus=os.cpu_count(),
        threads=threads,
        bandwidth=bandwidth,
        kernel_sets=kernel_sets,
        kernels=kernels,
        backend=backend if runs else None,
        onnxruntime=version,
        providers=providers,
        absent_providers={
            name: provider.source
            for name, provider in onnx_providers.PROVIDERS.items()
            if name not in providers
        },
        packages={name: _installed_version(name) for name in OPTIONAL_PACKAGES},
        problems=problems,
    )


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
