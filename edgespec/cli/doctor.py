"""edgespec doctor"""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from edgespec.backends.onnx.placement import Placement
from edgespec.bundle.reading import verified
from edgespec.cli.flags import AsJson
from edgespec.cli.terminal import progress_display
from edgespec.errors import UsageError
from edgespec.finding import find_bundle
from edgespec.report.machine import OPTIONAL_PACKAGES, Machine, examine_machine
from edgespec.report.provider_checks import ProviderCheck
from edgespec.report.render.printing import Facts, print_facts
from edgespec.report.render.wording import size


def doctor(
    file: Annotated[
        Path | None,
        Argument(metavar="FILE", help="With --json, write there: a profile for estimate --device."),
    ] = None,
    as_json: AsJson = False,
    model: Annotated[
        str | None,
        Option(metavar="MODEL", help="Try the providers on it, not on a small random model."),
    ] = None,
    provider: Annotated[
        list[str] | None, Option(help="Try only this one, with its options. Repeatable.")
    ] = None,
) -> None:
    """Show this machine's kernels, threads and memory bandwidth, and try its providers."""
    if file and not as_json:
        raise UsageError(f"to write {file}, add --json")
    with progress_display() as progress:
        bundle = verified(find_bundle(model, progress)) if model else None
        machine = examine_machine(bundle, provider or (), with_speeds=as_json)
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
    print_facts(console, "Optional packages", packages)
    print_facts(console, "Problems", [("-", problem) for problem in machine.problems])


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
