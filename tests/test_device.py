import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgespec import device
from edgespec.device import default_threads, fastest_windows_cores, starting_on_performance_cpus

CPU = "sys/devices/system/cpu/cpu"


def capacities(*values):
    return {f"{CPU}{i}/cpu_capacity": str(value) for i, value in enumerate(values)}


MACHINES = {
    "nothing known": ({}, 8),
    "two threads a core": (
        {f"{CPU}{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)},
        4,
    ),
    "efficiency cores": ({"sys/devices/cpu_core/cpus": "0-1,4"}, 3),
    "a phone": (capacities(*[325] * 4, *[828] * 3, 1024), 4),
    # As Linux scales its device tree's 250, 620 and 1024 by clocks of 1.80, 2.25 and 2.80 GHz.
    "a Pixel 6": (capacities(*[160] * 4, 498, 498, 1024, 1024), 4),
    "two kinds of little core": (capacities(*[200] * 4, 400, 400, 1024, 1024), 2),
    "big and little": (capacities(*[414] * 6, 1024, 1024), 2),
    "no little cores": (capacities(*[700] * 4, *[900] * 3, 1024), 8),
    "a quota": ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
    "no quota": ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
    "a parent's quota": (
        {"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/cpu.max": "50000 100000"},
        1,
    ),
    "an old quota": (
        {
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
        3,
    ),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_default_threads(tmp_path, machine):
    files, expected = MACHINES[machine]
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert default_threads(tmp_path, set(range(8))) == expected


def test_affinity_limits_the_threads(tmp_path):
    assert default_threads(tmp_path, {3}) == 1


@pytest.mark.parametrize(("affinity", "expected"), [(None, 3), (0b1011, 2), (0b11 << 6, 2)])
def test_windows_gets_a_thread_for_each_performance_core(affinity, expected):
    cores = [(1, 0b11 << 2 * i) for i in range(3)] + [(0, 1 << i) for i in range(6, 14)]
    records = b"".join(
        struct.pack("<IIBB20xHQH6x", 0, 48, rank, rank, 1, mask, 0) for rank, mask in cores
    )
    assert fastest_windows_cores(records, affinity) == expected


@pytest.mark.parametrize(
    ("levels", "expected"), [({"hw.perflevel0.physicalcpu": "6"}, 6), ({}, 10)]
)
def test_a_mac_gets_a_thread_for_each_performance_core(monkeypatch, levels, expected):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(device, "_sysctl", ({"hw.physicalcpu": "10"} | levels).get)
    assert default_threads() == expected


def test_new_threads_keep_to_the_performance_cores(tmp_path):
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two processors")
    (tmp_path / "sys/devices/cpu_core").mkdir(parents=True)
    (tmp_path / "sys/devices/cpu_core/cpus").write_text(str(max(allowed)))
    for threads, wanted in ((1, {max(allowed)}), (2, allowed)):
        with starting_on_performance_cpus(threads, tmp_path), ThreadPoolExecutor() as pool:
            assert pool.submit(os.sched_getaffinity, 0).result() == wanted
        assert os.sched_getaffinity(0) == allowed
