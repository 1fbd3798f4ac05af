import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgespec.device import default_threads, starting_on_performance_cpus

CPU = "sys/devices/system/cpu/cpu"
MACHINES = {
    "nothing known": ({}, 8),
    "two threads a core": (
        {f"{CPU}{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)},
        4,
    ),
    "efficiency cores": ({"sys/devices/cpu_core/cpus": "0-1,4"}, 3),
    "a phone": (
        {f"{CPU}{i}/cpu_capacity": str(c) for i, c in enumerate([325] * 4 + [828] * 3 + [1024])},
        4,
    ),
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
