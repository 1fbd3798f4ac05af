"""Most tools need real models to run. Their imports at least must keep up with the code."""

import runpy
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[1] / "tools"


@pytest.mark.parametrize("path", sorted(TOOLS.glob("*.py")), ids=lambda path: path.name)
def test_a_tool_imports(path, monkeypatch):
    if "genai" in path.name:
        pytest.importorskip("onnxruntime_genai")
    monkeypatch.syspath_prepend(TOOLS)
    assert runpy.run_path(str(path))["__doc__"]
