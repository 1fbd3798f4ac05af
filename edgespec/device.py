"""What this machine offers: its processor's name, and how many threads are worth running."""

import contextlib
import math
import os
import platform
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from edgespec import windows

MAX_THREADS = 256
_WINDOWS_CORE = struct.Struct("<4xIxB22xQ")  # the record's size, efficiency class and mask


def cpu_name() -> str:
    if sys.platform == "win32" and (name := windows.cpu_name()):
        return name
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
        if sys.platform == "win32":
            count = fastest_windows_cores(windows.core_records(), windows.affinity())
        else:
            count = int(_sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 0)
        # Where the topology is unknown, assume two hardware threads a core.
        return min(count or max(1, (os.cpu_count() or 2) // 2), MAX_THREADS)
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
    least, most = min(capacity.values(), default=1), max(capacity.values(), default=1)
    # A phone's middle cores count if they are nearer, by ratio, to its big than its little ones.
    return {cpu for cpu, own in capacity.items() if 2 * own > most or own * own > least * most}


def fastest_windows_cores(records: bytes, affinity: int | None) -> int:
    """How many of the allowed cores have the highest efficiency class, which is the fastest."""
    classes, offset = [], 0
    while offset + _WINDOWS_CORE.size <= len(records):
        size, efficiency_class, mask = _WINDOWS_CORE.unpack_from(records, offset)
        if affinity is None or mask & affinity:
            classes.append(efficiency_class)
        offset += max(size, _WINDOWS_CORE.size)
    count = classes.count(max(classes, default=0))
    return min(count, affinity.bit_count()) if affinity else count


@contextlib.contextmanager
def starting_on_performance_cpus(threads: int, root: Path = Path("/")) -> Iterator[None]:
    """Threads started meanwhile stay off the efficiency cores, if the others can hold them all."""
    if sys.platform == "win32" or sys.platform == "darwin":  # their schedulers see to it
        yield
        return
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
    if sys.platform == "win32":
        return windows.memory_bytes() or math.inf
    with contextlib.suppress(ValueError, OSError):
        if (pages := os.sysconf("SC_PHYS_PAGES")) > 0:
            return pages * os.sysconf("SC_PAGE_SIZE")
    return math.inf


def can_start_python() -> bool:
    """Not where Python is embedded, as in an Android app or a frozen program."""
    is_named_so = Path(sys.executable or "").name.lower().startswith(("python", "pypy"))
    return is_named_so and not getattr(sys, "frozen", False)


def peak_memory_bytes() -> int | None:
    """The most memory that this process has held, where the system tells."""
    if sys.platform == "win32":
        return windows.peak_memory_bytes()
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
        return path.read_text("utf-8", "replace").strip()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    if platform.system() != "Darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    except OSError:  # a sandbox may forbid it
        return ""
