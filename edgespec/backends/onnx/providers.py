"""ONNX Runtime's execution providers: their names, their options, and sessions on them."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import io
import os
import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from edgespec.bundle import graph_names as names
from edgespec.cache import shelf
from edgespec.errors import EdgespecError, UsageError

_FATAL_ONLY = 4  # ONNX Runtime's log level; what goes wrong is raised as well
_TACTICS = "ep.cuda.gemm_tactic_cache_dir"
_TELEMETRY_OFF = "ORT_DISABLE_TELEMETRY"


@dataclass(frozen=True)
class Provider:
    name: str  # ONNX Runtime's own
    source: str  # what to install
    plugin: str | None = None  # the module of a package that adds it to any ONNX Runtime
    options: Mapping[str, str] = field(default_factory=dict)
    graphs: tuple[str, ...] = (names.HALF, names.PLAIN)  # to try, the best first
    prompt_rows: tuple[int, ...] = (64,)  # to try, likewise
    fixed_rows: int | None = None  # it compiles for fixed shapes, so every pass has this many rows
    device: str | None = None  # IO binding's name for its memory, where that is not the host's
    capture_option: str | None = None  # it can record a pass's kernels, and replay them at once
    settings: Mapping[str, str] = field(default_factory=dict)  # of its sessions
    memory_patterns: bool = True
    writes_in_place: bool = True  # an output may be bound to the memory of an input
    wants_original_graph: bool = False  # it has its own optimiser, which our fusions would hinder
    package: str | None = None  # with which it is tried as the default backend
    threads_option: str | None = None  # it has its own thread pool


CPU = Provider("CPUExecutionProvider", "onnxruntime", graphs=(names.CHAIN, names.PLAIN))
# Away from a Snapdragon, the HTP library simulates one and must be told which.
_SIMULATED_HTP = {"soc_model": "60", "htp_arch": "73"} if platform.machine() == "x86_64" else {}

PROVIDERS: Mapping[str, Provider] = {
    "cpu": CPU,
    "cuda": Provider(
        "CUDAExecutionProvider",
        "onnxruntime-gpu[cuda,cudnn]",
        graphs=(names.HALF_CHAIN, names.SCATTER, names.PLAIN),
        prompt_rows=(256,),
        device="cuda",
        package="onnxruntime-gpu",
        capture_option="enable_cuda_graph",
        settings={"ep.cuda.fpa_intb_gemm": "1"},  # products on tensor cores, even of a few rows
    ),
    "directml": Provider(
        "DmlExecutionProvider",
        "onnxruntime-directml",
        graphs=(names.SCATTER, names.PLAIN),
        prompt_rows=(128,),
        device="dml",
        package="onnxruntime-directml",
        memory_patterns=False,
        writes_in_place=False,
    ),
    "coreml": Provider(
        "CoreMLExecutionProvider",
        "onnxruntime on macOS",
        options={"ModelFormat": "MLProgram"},
        graphs=(names.DENSE,),
        fixed_rows=16,
    ),
    "webgpu": Provider(
        "WebGpuExecutionProvider",
        "onnxruntime-ep-webgpu",
        "onnxruntime_ep_webgpu",
        graphs=(*names.CHAINS, names.PLAIN),
        prompt_rows=(128, 16),  # with some drivers, its attention is wrong from 32 rows up
        device="webgpu",
        package="onnxruntime-ep-webgpu",
    ),
    "openvino": Provider(
        "OpenVINOExecutionProvider",
        "onnxruntime-openvino",
        wants_original_graph=True,
        package="onnxruntime-openvino",
    ),
    "qnn": Provider(
        "QNNExecutionProvider",
        "onnxruntime-qnn",
        "onnxruntime_qnn",
        {"backend_type": "htp", **_SIMULATED_HTP},
        fixed_rows=16,
        package=None if _SIMULATED_HTP else "onnxruntime-qnn",
    ),
    "nnapi": Provider("NnapiExecutionProvider", "an Android build of onnxruntime", fixed_rows=16),
    "xnnpack": Provider(
        "XnnpackExecutionProvider",
        "a build of onnxruntime with XNNPACK",
        threads_option="intra_op_num_threads",
    ),
}


def silence_telemetry() -> bool:
    """ONNX Runtime reads this variable as it starts. False if the user has set it to 0."""
    if not os.environ.get(_TELEMETRY_OFF):
        os.environ[_TELEMETRY_OFF] = "1"
    return os.environ[_TELEMETRY_OFF].lower() not in ("0", "false", "no", "off")


def onnxruntime() -> Any:
    silenced = silence_telemetry()
    try:
        runtime = importlib.import_module("onnxruntime")
    except ImportError as error:
        remedy = _how_to_install(error)
        raise EdgespecError(f"the onnx backend needs onnxruntime: {error}. {remedy}") from error
    if silenced:  # for Windows, and for an application that started it before us
        runtime.disable_telemetry_events()
    return runtime


def _how_to_install(error: ImportError) -> str:
    system = platform.system()
    if system == "Windows" and not isinstance(error, ModuleNotFoundError):
        return "It needs the latest Microsoft Visual C++ Redistributable"
    limit = "; on an Intel Mac or macOS 13, that needs Python 3.11 to 3.13" * (system == "Darwin")
    return f"Run `pip install onnxruntime`{limit}"


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """ONNX Runtime's errors share no base class but Exception."""
    try:
        yield
    except EdgespecError:
        raise
    except Exception as error:
        text = " ".join(str(error).split())
        if len(text) > 500:  # the cause comes last, after the places in its source
            text = f"{text[:100]} ... {text[-400:]}"
        raise EdgespecError(f"{action}: {text}") from error


def available_providers() -> list[str]:
    """The short names of those that are installed. A plugin may still find no device."""
    built_in = onnxruntime().get_available_providers()
    return [name for name, p in PROVIDERS.items() if p.name in built_in or _has_plugin(p)]


def find_provider(request: str | None) -> Provider:
    """`request` is a short name or ONNX Runtime's own, then perhaps `:option=value,...`."""
    if request is None:
        return CPU
    name, _, listed = request.partition(":")
    runtime = onnxruntime()
    every = [*runtime.get_all_providers(), *runtime.get_available_providers()]
    known = {own.lower(): Provider(own, "a build of onnxruntime that has it") for own in every}
    known |= {provider.name.lower(): provider for provider in PROVIDERS.values()} | dict(PROVIDERS)
    provider = known.get(name.lower())
    if provider is None:
        raise UsageError(f"unknown provider {name!r}; choose from {', '.join(PROVIDERS)}")
    options = [option.partition("=") for option in listed.split(",") if listed]
    if not all(key and value for key, _, value in options):
        raise UsageError(
            f"provider options are written {name}:option=value,... and not {request!r}"
        )
    if provider.name not in runtime.get_available_providers() and not _has_plugin(provider):
        raise EdgespecError(
            f"provider {name} is not installed: it needs {provider.source}. "
            f"Installed: {', '.join(available_providers())}"
        )
    return replace(provider, options={**provider.options, **{k: v for k, _, v in options}})


def open_session(
    graph: Path, provider: Provider, threads: int, dimensions: Mapping[str, int] | None = None
) -> Any:
    """A session that never falls back silently. `dimensions` fixes the graph's named sizes."""
    runtime = onnxruntime()
    settings, options = runtime.SessionOptions(), dict(provider.options)
    settings.log_severity_level = _FATAL_ONLY
    settings.intra_op_num_threads = threads
    settings.enable_mem_pattern = provider.memory_patterns
    # Otherwise the draft's threads spin while the target's work.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for key, value in provider.settings.items():
        settings.add_session_config_entry(key, value)
    if provider.device == "cuda":
        _load_cuda_libraries()
        # It picks kernels by timing them. Kept, they start sooner and round as they did before.
        with contextlib.suppress(EdgespecError):
            settings.add_session_config_entry(_TACTICS, str(shelf("providers") / "cuda"))
    if provider.wants_original_graph:
        settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if provider.threads_option:
        options.setdefault(provider.threads_option, str(threads))
        settings.intra_op_num_threads = 1
    for name, size in (dimensions or {}).items():
        settings.add_free_dimension_override_by_name(name, size)

    with explained(f"{provider.name} cannot load {graph}"):
        built_in = None
        if _has_plugin(provider):
            settings.add_provider_for_devices([_plugin_device(provider)], options)
        else:
            built_in = [(provider.name, options)]
        session = runtime.InferenceSession(graph, settings, built_in, enable_fallback=False)
    if provider.name not in session.get_providers():
        raise EdgespecError(f"{provider.name} did not start: its driver or libraries are missing")
    return session


def identity(provider: Provider) -> object:
    """What a check of its results holds for."""
    plugin = importlib.metadata.version(provider.source) if _has_plugin(provider) else None
    return provider, plugin, onnxruntime().__version__


@cache
def _load_cuda_libraries() -> None:
    """Those that pip installs are on no search path. It prints the ones that it misses."""
    with contextlib.redirect_stdout(io.StringIO()):
        onnxruntime().preload_dlls()


def _has_plugin(provider: Provider) -> bool:
    return provider.plugin is not None and importlib.util.find_spec(provider.plugin) is not None


def _plugin_device(provider: Provider) -> Any:
    runtime = onnxruntime()

    def devices() -> list[Any]:
        return [device for device in runtime.get_ep_devices() if device.ep_name == provider.name]

    if not devices() and provider.plugin:
        library = importlib.import_module(provider.plugin).get_library_path()
        runtime.register_execution_provider_library(provider.name, library)
        if not devices():
            runtime.unregister_execution_provider_library(provider.name)
            raise EdgespecError(f"{provider.name} is installed, but found no device")
    return devices()[0]
