"""What this machine can run. `dataclasses.asdict` of it is the JSON of `edgespec doctor`."""

import importlib.metadata
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.backends import fastest
from edgespec.backends.choice import Hardware
from edgespec.backends.native import extension
from edgespec.backends.onnx import providers as onnx_providers
from edgespec.device import cpu_name, default_threads
from edgespec.errors import EdgespecError
from edgespec.gguf.llama_library import describe_build
from edgespec.report.bandwidth import memory_bandwidth
from edgespec.report.estimate.profile import VERSION, known_memory
from edgespec.report.estimate.speeds import Speeds, measure_speeds
from edgespec.report.provider_checks import ProviderCheck, check_providers
from edgespec.sources import Bundled, Source

OPTIONAL_PACKAGES = {  # and what each is for
    "tokenizers": "export, and faster tokenizing",
    "onnx": "export",
    "onnx-ir": "export",
    "huggingface_hub": "Hugging Face ids",
    "gguf": "GGUF files",
    "starlette": "serve",
    "uvicorn": "serve",
    "llguidance": "JSON schemas",
    "llama-cpp-python": "the gguf backend",
    "openvino-genai": "benchmarks against it",
    "onnxruntime-genai": "benchmarks against it",
    "optimum-onnx": "its exports, and benchmarks against it",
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
    provider_checks: dict[str, ProviderCheck]  # of all but the CPU
    llama_cpp: str | None  # its version, and what it was built for
    memory: int | None = None  # bytes
    speeds: Speeds | None = None  # of the native kernels
    backend_speeds: fastest.Speeds | None = None  # of the model that was named
    version: int = VERSION


def examine_machine(
    source: Source | None = None, asked: Sequence[str] = (), with_speeds: bool = False
) -> Machine:
    """Whatever is missing or broken is listed among the problems, and never raised.

    The providers in `asked`, or else all that are installed, are tried on the source.
    """
    threads, kernel_sets = default_threads(), extension.kernel_sets()
    not_native = extension.why_not_native()
    problems = [not_native] if not_native else []
    kernels = version = bandwidth = speeds = None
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
        speeds = measure_speeds(threads) if with_speeds and kernels and not not_native else None
    except EdgespecError as error:
        problems.append(str(error))
    checks: dict[str, ProviderCheck] = {}
    try:
        tried = [name for name in asked or providers if name != "cpu"]
        checks = check_providers(
            tried, source.bundle if isinstance(source, Bundled) else None, threads
        )
    except EdgespecError as error:
        problems.append(str(error))
    packages, llama_cpp = {name: _installed_version(name) for name in OPTIONAL_PACKAGES}, None
    try:
        llama_cpp = describe_build() if packages["llama-cpp-python"] else None
    except EdgespecError as error:
        problems.append(str(error))
    backend = Hardware().choose("bundle").backend
    timed = fastest.measured_speeds(source, threads, afresh=True) if source and not asked else None
    runs = kernels if backend == "native" else providers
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
        packages=packages,
        problems=problems,
        provider_checks=checks,
        llama_cpp=llama_cpp,
        memory=known_memory(),
        speeds=speeds,
        backend_speeds=timed,
    )


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
