"""The Windows build, cross-compiled and run under Wine, gives this machine's bits."""

import os
import shutil
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
from commands import on_a_terminal

import edgespec

pytestmark = [pytest.mark.wine, pytest.mark.slow]

LOGITS = Path(__file__).with_name("print_logits.py")


@pytest.fixture
def wine(tmp_path, monkeypatch):
    if not shutil.which("wine"):
        pytest.skip("wine is not installed")
    monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
    monkeypatch.setenv("WINEDEBUG", "-all")
    monkeypatch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml,winedbg.exe=")  # nothing is downloaded
    yield "wine"
    subprocess.run(["wineserver", "--kill"], check=False)  # only this prefix's
    shutil.rmtree(tmp_path / "wine", ignore_errors=True)


@pytest.fixture
def python():
    if not (path := os.environ.get("EDGESPEC_WINDOWS_PYTHON")):
        pytest.skip("tools/wine.sh makes the Windows Python that this needs")
    return ["wine", path]


def test_every_set_gives_the_same_bits(wine, build, check, host):
    options = ["-DCMAKE_SYSTEM_NAME=Windows", "-DEDGESPEC_QUICK_BUILD=ON"]
    program = build("x86_64-w64-mingw32-g++-posix", *options)
    assert check(wine, program.with_suffix(".exe")) == host


def test_python_gives_the_same_logits(python, tiny_source, drafted_bundle, tmp_path):
    edgespec.export_model(tiny_source, tmp_path / "gguf", format="gguf", effort="none")
    models = [drafted_bundle, *(tmp_path / "gguf").glob("*.gguf")]
    models += os.environ.get("EDGESPEC_WINDOWS_MODELS", "").split()
    windows, linux = (
        subprocess.run([*each, LOGITS, *models], input=b"", capture_output=True, timeout=900)
        for each in (python, [sys.executable])
    )
    assert windows.returncode == linux.returncode == 0, windows.stderr + linux.stderr
    assert len(linux.stdout.split()) == len(models) > 1
    assert windows.stdout.split() == linux.stdout.split()


def test_a_chat_works_at_the_console(python, drafted_bundle):
    chat = ["-m", "edgespec", "chat", drafted_bundle, "--max-tokens", "4"]
    with on_a_terminal(*python, *chat) as terminal:
        terminal.wait_for(">")
        for _ in range(200):  # Wine takes the terminal over only when the program first reads
            if termios.tcgetattr(terminal._descriptor)[0] & termios.ICRNL:
                time.sleep(0.05)
        terminal.type("Grüße\r")
        terminal.wait_for("backend")
        terminal.type("/exit\r")
        assert "Traceback" not in terminal.wait_for()
