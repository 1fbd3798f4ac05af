"""edgespec doctor"""

import dataclasses
import json

from rich.console import Console

from edgespec.cli import options
from edgespec.report.machine import OPTIONAL_PACKAGES, Machine, examine_machine
from edgespec.report.printing import Facts, print_facts
from edgespec.report.wording import size


def doctor(as_json: options.AsJson = False) -> None:
    """Show this machine's kernels, threads, memory bandwidth and providers."""
    machine = examine_machine()
    if as_json:
        print(json.dumps(dataclasses.asdict(machine), indent=2))
        return
    runtime = [("Version", machine.onnxruntime or "not installed")]
    if machine.onnxruntime:
        runtime += [(name, "installed") for name in machine.providers]
        runtime += [(name, f"needs {source}") for name, source in machine.absent_providers.items()]
    packages = [
        (name, version or f"not installed; needed for {OPTIONAL_PACKAGES[name]}")
        for name, version in machine.packages.items()
    ]
    console = Console()
    print_facts(console, "Machine", _machine_facts(machine))
    print_facts(console, "ONNX Runtime and its providers", runtime)
    print_facts(console, "Optional packages", packages)
    print_facts(console, "Problems", [("-", problem) for problem in machine.problems])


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
