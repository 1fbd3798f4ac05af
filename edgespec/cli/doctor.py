"""edgespec doctor"""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from edgespec.backends.fastest import Speeds, fastest
from edgespec.backends.onnx.placement import Placement
from edgespec.bundle.kinds import gguf_path
from edgespec.bundle.reading import verified
from edgespec.cli.flags import AsJson
from edgespec.cli.terminal import progress_display
from edgespec.errors import UsageError
from edgespec.finding import find_bundle
from edgespec.gguf.source import GgufFile
from edgespec.names import locate
from edgespec.progress import Progress
from edgespec.report.machine import OPTIONAL_PACKAGES, Machine, examine_machine
from edgespec.report.provider_checks import ProviderCheck
from edgespec.report.render.printing import Facts, print_facts
from edgespec.report.render.wording import size
from edgespec.sources import Bundled, Source


def doctor(
    file: Annotated[
        Path | None,
        Argument(metavar="FILE", help="With --json, write there: a profile for estimate --device."),
    ] = None,
    as_json: AsJson = False,
    model: Annotated[
        str | None,
        Option(metavar="MODEL", help="Time the backends on it. Try the providers on it too."),
    ] = None,
    provider: Annotated[
        list[str] | None, Option(help="Try only this one, with its options. Repeatable.")
    ] = None,
) -> None:
    """Show this machine's kernels, threads and memory bandwidth, and try its providers."""
    if file and not as_json:
        raise UsageError(f"to write {file}, add --json")
    with progress_display() as progress:
        source = _source(model, progress, bool(provider)) if model else None
        machine = examine_machine(source, provider or (), with_speeds=as_json)
    if as_json:
        text = json.dumps(dataclasses.asdict(machine), indent=2)
        if file:
            file.write_text(text + "\n", "utf-8")
        else:
            print(text)
        return
    runtime = [("Version", machine.onnxruntime or "not installed")]
    if machine.onnxruntime:
        states = dict.fromkeys(machine.providers, "installed")
        states |= {name: f"needs {source}" for name, source in machine.absent_providers.items()}
        states |= {name: _verdict(check) for name, check in machine.provider_checks.items()}
        runtime += states.items()
    packages = [
        (name, version or f"not installed; needed for {OPTIONAL_PACKAGES[name]}")
        for name, version in machine.packages.items()
    ]
    if machine.llama_cpp:
        packages.append(("llama.cpp's build", machine.llama_cpp))
    console = Console()
    print_facts(console, "Machine", _machine_facts(machine))
    print_facts(console, "ONNX Runtime and its providers", runtime)
    print_facts(console, "Plain decoding", _speed_facts(machine.backend_speeds or {}))
    print_facts(console, "Optional packages", packages)
    print_facts(console, "Problems", [("-", problem) for problem in machine.problems])


def _source(model: str, progress: Progress, for_providers: bool) -> Source:
    """A GGUF file is timed as it is, and converted only to try ONNX Runtime's providers."""
    if (path := gguf_path(name := locate(model, progress))) and not for_providers:
        return GgufFile(path)
    return Bundled(verified(find_bundle(name, progress)))


def _speed_facts(speeds: Speeds) -> Facts:
    default = fastest(speeds)
    return [
        (name, f"not chosen: {speed}")
        if isinstance(speed, str)
        else (name, f"{speed:.1f} tokens a second" + ", the default" * (name == default))
        for name, speed in speeds.items()
    ]


def _verdict(check: ProviderCheck) -> str:
    if check.logit_error is None:
        return f"refused: {check.refusal}"
    placed = Placement(check.placement, check.weight_share or 0).describe()
    return (
        f"the {check.graph} graph, in steps of {check.step_rows} rows: {placed}; logits within "
        f"{check.logit_error:.2%} of the CPU's; speculation "
        + ("changes no bit" if check.is_exact else "can change tokens")
    )


def _machine_facts(machine: Machine) -> Facts:
    cpus = f", of {machine.logical_cpus} logical CPUs" if machine.logical_cpus else ""
    bandwidth = f"{size(machine.bandwidth)}/s" if machine.bandwidth else "not measured"
    return [
        ("CPU", machine.cpu),
        ("System", f"{machine.system}, Python {machine.python}"),
        ("Threads", f"{machine.threads}{cpus}"),
        ("Memory bandwidth", bandwidth),
        ("Kernel sets", ", ".join(machine.kernel_sets) or "none"),
        ("Chosen kernels", machine.kernels or "none"),
        ("Default backend", machine.backend or "none can run: see the problems below"),
    ]
