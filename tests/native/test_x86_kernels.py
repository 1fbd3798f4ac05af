"""Every x86 kernel set gives the scalar set's bits, on this CPU or emulated."""

import platform
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

NEEDED_FLAGS = {
    "scalar": set(),
    "avx2": {"avx2", "fma", "f16c"},
    "avxvnni": {"avx2", "avx_vnni"},
    "avx512vnni": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
}


def test_the_sets_that_this_cpu_has_all_ran(host):
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the CPU's flags are read from x86-64 Linux's /proc/cpuinfo")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert host.sets == [name for name, needed in NEEDED_FLAGS.items() if needed <= flags]


def test_emulated_sets_give_the_same_bits(build, check, host):
    if not Path("/usr/include/simde").is_dir():
        pytest.skip("libsimde-dev is not installed")
    emulated = check(
        build("c++", "-DEDGESPEC_EMULATE_X86=ON", "-DEDGESPEC_QUICK_BUILD=ON"), "--emulated"
    )
    assert emulated.sets == list(NEEDED_FLAGS)
    assert emulated.digest == host.digest
