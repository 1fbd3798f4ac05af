"""The Arm kernel sets, cross-compiled and run under qemu, give this machine's bits."""

import pytest

pytestmark = [pytest.mark.arm, pytest.mark.slow]


@pytest.fixture(scope="module")
def program(build):
    options = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_EXE_LINKER_FLAGS=-static"]
    return build("aarch64-linux-gnu-g++", *options, needs=("qemu-aarch64",))


@pytest.mark.parametrize(
    ("cpu", "sets"),
    [("max", ["scalar", "dotprod", "i8mm"]), ("cortex-a76", ["scalar", "dotprod"])],
)
def test_a_cpu_is_offered_its_sets_and_they_give_the_same_bits(program, check, host, cpu, sets):
    emulated = check("qemu-aarch64", "-cpu", cpu, program, "--emulated")
    assert emulated.sets == sets
    assert emulated.digest == host.digest
