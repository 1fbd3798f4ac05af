"""Builds of the C++ core, and runs of its kernel check."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock

NATIVE = Path(__file__).parents[2] / "native"


@dataclass(frozen=True)
class Passed:
    sets: list[str]
    digest: str


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="session")
def build(shared_folder):
    def build_check(compiler: str, *options: str, needs=(), target="kernel_check") -> Path:
        for tool in ("cmake", "ninja", compiler, *needs):
            if not shutil.which(tool):
                pytest.skip(f"{tool} is not installed")
        folder = shared_folder / re.sub(r"\W", "", f"{compiler}{options}{target}")
        settings = ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_CXX_COMPILER={compiler}", *options]
        with FileLock(folder.with_suffix(".lock")):
            run("cmake", "-S", NATIVE, "-B", folder, "-G", "Ninja", *settings)
            run("cmake", "--build", folder, "--target", target)
        return folder / target

    return build_check


@pytest.fixture(scope="session")
def check():
    def run_check(*command: str | Path) -> Passed:
        fields = dict(line.split(": ") for line in run(*command).splitlines())
        return Passed(fields["sets"].split(), fields["hash"])

    return run_check


@pytest.fixture(scope="session")
def host(build, check) -> Passed:
    return check(build("c++"))
