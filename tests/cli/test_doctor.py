import json
import re
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from edgespec.backends.native.extension import kernel_sets
from edgespec.cli.doctor import doctor
from edgespec.report import bandwidth

# A fresh process, so that an import at the top of any module would be noticed.
WITHOUT_MODULES = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
from edgespec.cli.doctor import doctor
from edgespec.report import bandwidth
bandwidth.buffer_mebibytes = lambda: 8
doctor(as_json=True)
"""


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(bandwidth, "buffer_mebibytes", lambda: 8)
    monkeypatch.delenv("EDGESPEC_ISA", raising=False)
    app = typer.Typer()
    app.command()(doctor)
    return lambda *flags: CliRunner().invoke(app, flags, catch_exceptions=False).stdout


def test_a_whole_installation_has_no_problems(run):
    found = json.loads(run("--json"))
    assert (found["backend"], found["kernels"]) == ("native", kernel_sets()[-1])
    assert "cpu" in found["providers"]
    assert "cpu" not in found["absent_providers"]
    assert found["packages"]["tokenizers"]
    assert found["problems"] == []
    assert re.search(r"Memory bandwidth +[\d.]+ [GM]B/s", run())


def test_forced_kernels_are_shown_and_wrong_ones_explained(run, monkeypatch):
    monkeypatch.setenv("EDGESPEC_ISA", "scalar")
    assert re.search("Chosen kernels +scalar", run())
    monkeypatch.setenv("EDGESPEC_ISA", "[/abacus]")
    assert re.search(r"(?s)none can run.*Problems.*EDGESPEC_ISA is '\[/abacus]'", run())


@pytest.mark.parametrize(
    ("absent", "backend", "problems"),
    [
        (["edgespec._native"], "onnx", [r"C\+\+ extension"]),
        (["onnxruntime"], "native", ["needs onnxruntime"]),
        (["edgespec._native", "onnxruntime"], None, ["extension", "onnxruntime"]),
    ],
)
def test_absent_parts_are_reported(absent, backend, problems):
    command = [sys.executable, "-c", WITHOUT_MODULES, *absent]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert found["backend"] == backend
    assert found["bandwidth"] > 0
    assert all(re.search(*pair) for pair in zip(problems, found["problems"], strict=True))
