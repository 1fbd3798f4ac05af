"""The Arm kernel sets, cross-compiled and run under qemu, give this machine's bits."""

import pytest

pytestmark = [pytest.mark.arm, pytest.mark.slow]


@pytest.fixture(scope="module")
def program(build):
    options = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
        "-DEDGESPEC_QUICK_BUILD=ON",
    ]
    return build("aarch64-linux-gnu-g++", *options, needs=("qemu-aarch64",))


def test_every_set_gives_the_same_bits(program, check, host):
    emulated = check("qemu-aarch64", "-cpu", "max", program, "--emulated")
    assert emulated.sets == ["scalar", "dotprod", "i8mm"]
    assert emulated.digest == host.digest


def test_an_older_cpu_is_offered_only_the_sets_that_it_can_run(program, check):
    emulated = check("qemu-aarch64", "-cpu", "cortex-a76", program, "--emulated", "capped")
    assert emulated.sets == ["scalar", "dotprod"]
