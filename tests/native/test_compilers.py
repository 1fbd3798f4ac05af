"""The C++ core builds with the compilers of the other platforms, and under sanitizers."""

import subprocess

import pytest

pytestmark = pytest.mark.slow


def test_clang_gives_the_same_bits(build, check, host):
    assert check(build("clang++")) == host


def test_the_pools_have_no_race_under_thread_sanitizer(build):
    program = build("c++", target="pool_check")
    done = subprocess.run([program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
