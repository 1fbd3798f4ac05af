"""What this machine offers: its processor's name, and how many threads are worth running."""

import contextlib
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

MAX_THREADS = 256


def cpu_name() -> str:
    fields: dict[str, str] = {}
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        key, _, value = line.partition(":")
        fields.setdefault(key.strip(), value.strip())
    if "model name" in fields and "cpu family" in fields:  # virtual machines blur the name
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return (
        fields.get("model name")
        or fields.get("Hardware")
        or _sysctl("machdep.cpu.brand_string")
        or platform.processor()
        or platform.machine()
    )


def default_threads(root: Path = Path("/"), allowed: set[int] | None = None) -> int:
    """One for each performance core that this process may use, within its container's quota."""
    if allowed is None and hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
    if allowed is None:
        performance_cores = _sysctl("hw.perflevel0.physicalcpu")
        # Where the topology is unknown, assume two hardware threads a core.
        return int(performance_cores or max(1, (os.cpu_count() or 2) // 2))
    cores = {
        _read(_cpu_folder(root, cpu) / "topology/thread_siblings_list") or str(cpu)
        for cpu in performance_cpus(root, allowed)
    }
    return max(1, min(len(cores), _quota(root), MAX_THREADS))


def performance_cpus(root: Path, allowed: set[int]) -> set[int]:
    """`allowed` without its efficiency cores, unless it has nothing else."""
    if intel_performance := _cpu_list(_read(root / "sys/devices/cpu_core/cpus")) & allowed:
        return intel_performance
    capacity = {cpu: int(_read(_cpu_folder(root, cpu) / "cpu_capacity") or 1) for cpu in allowed}
    # A phone's middle cores have well over half of its prime core's capacity, little ones less.
    return {cpu for cpu in allowed if 2 * capacity[cpu] > max(capacity.values())}


@contextlib.contextmanager
def starting_on_performance_cpus(threads: int, root: Path = Path("/")) -> Iterator[None]:
    """Threads started meanwhile stay off the efficiency cores, if the others can hold them all."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    fast = performance_cpus(root, allowed)
    with contextlib.ExitStack() as restoring:
        if threads <= len(fast) < len(allowed):
            with contextlib.suppress(OSError):  # a sandbox may forbid it
                os.sched_setaffinity(0, fast)  # a new thread inherits its starter's affinity
                restoring.callback(os.sched_setaffinity, 0, allowed)
        yield


def memory_bytes() -> float:
    """All that the device has, where the system tells."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def can_start_python() -> bool:
    """Not where Python is embedded, as in an Android app or a frozen program."""
    return Path(sys.executable or "").name.lower().startswith(("python", "pypy"))


def peak_memory_bytes() -> int | None:
    """The most memory that this process has held, where the system tells."""
    for line in _read(Path("/proc/self/status")).splitlines():
        if line.startswith("VmHWM:"):  # unlike ru_maxrss, this is not inherited from the parent
            return int(line.split()[1]) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def _quota(root: Path) -> int:
    groups = root / "sys/fs/cgroup"
    limits = [[_read(groups / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]]
    own = Path(_read(root / "proc/self/cgroup").rpartition("0::/")[2])
    limits += [_read(groups / group / "cpu.max").split() for group in (own, *own.parents)]
    shares = [
        int(limit[0]) / int(limit[1])
        for limit in limits
        if len(limit) == 2 and all(number.isdigit() for number in limit)
    ]
    # Rounded down: spinning threads that overdraw the quota are all stopped together.
    return math.floor(min(shares, default=MAX_THREADS))


def _cpu_folder(root: Path, cpu: int) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


def _cpu_list(text: str) -> set[int]:
    """Reads the kernel's notation, such as 0-3,8."""
    spans = [part.split("-") for part in text.split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    if platform.system() != "Darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
