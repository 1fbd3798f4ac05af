"""The Termux script, with stand-ins that record the commands that it runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
STAND_IN = """#!/bin/sh
name=$(basename "$0")
echo "$name $*" >> "$HOME/commands"
case "$name $*" in
  "python -m venv"*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" ;;
  *--no-deps*) cp "$0" "$(dirname "$0")/edgespec" ;;
  "edgespec serve"*damaged*) echo "it is damaged" >&2; exit 1 ;;
  "edgespec serve"*) echo "Chat at http://127.0.0.1:8000 and call the API" >&2 ;;
esac
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")


@pytest.fixture
def termux(tmp_path):
    for name in ("pkg", "python", "termux-open-url", "termux-wake-lock", "termux-wake-unlock"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    for name in ("my bundle", "damaged"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "edgespec.json").touch()

    def run(*arguments):
        (tmp_path / "commands").write_text("")
        done = subprocess.run(
            ["bash", REPOSITORY / "android_demo/termux.sh", *arguments],
            env={"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.defpath}"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        return done, (tmp_path / "commands").read_text()

    return run


def test_the_first_run_installs_this_checkout_and_each_opens_the_page(termux):
    (first, installing), (second, serving) = termux("my bundle"), termux("my bundle")
    assert first.returncode == second.returncode == 0
    assert f"--no-deps --force-reinstall {REPOSITORY}\n" in installing
    assert "install" not in serving
    assert "edgespec serve my bundle --backend native" in serving
    assert serving.endswith("termux-open-url http://127.0.0.1:8000\ntermux-wake-unlock \n")


def test_a_url_is_installed_through_git(termux):
    assert " git+file:///edgespec.git\n" in termux("my bundle", "file:///edgespec.git")[1]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((), 2, "usage"),
        (("absent",), 1, "not a readable bundle"),
        (("my bundle", "edgespec"), 2, "neither a checkout"),
        (("damaged",), 1, "it is damaged"),
    ],
)
def test_a_failure_is_told_and_opens_no_page(termux, arguments, status, message):
    done, commands = termux(*arguments)
    assert done.returncode == status and message in done.stderr
    assert "termux-open-url" not in commands
