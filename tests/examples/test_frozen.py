"""Examples that PyInstaller froze, by the installed package's hook, run with no Python."""

import json
import runpy
import shutil
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import jsonschema
import pytest
from gguf_files import rewrite, wide_file
from tiny_models import write_bundle

import edgespec

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
HEAVY = {
    *("torch", "transformers", "onnx", "onnx_ir", "onnxruntime", "llama_cpp", "gguf", "openvino"),
    *("huggingface_hub", "tokenizers", "rich", "pygal", "starlette", "typer"),
}
# It runs before the example, so that one build can also try what the example does not.
PROBE = """
import os, sys, edgespec
if code := os.environ.get("PROBE"):
    try:
        exec(code)
    except edgespec.EdgespecError as error:
        print(error)
    sys.exit()
"""


def freeze(folder, *arguments):
    hooks = [each.module for each in entry_points(group="pyinstaller40")]
    assert "edgespec.freezing" in hooks, "install edgespec again, to register its hook"
    command = [sys.executable, "-m", "PyInstaller", "--name", "app", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / "dist/app"


def run(program, *arguments, **variables):
    place = program.parents[2]
    bare = {"PATH": "", "EDGESPEC_CACHE": str(place / "cache"), **variables}
    done = subprocess.run(
        [program, *arguments], cwd=place, env=bare, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


@pytest.fixture
def models(tmp_path):
    wide = wide_file(tmp_path / "source", max_position_embeddings=1024)
    return {
        "model": write_bundle(wide.parent, tmp_path / "model", "int4").folder,
        "model.gguf": rewrite(wide, tmp_path / "model.gguf", ("Q4_K", "Q8_0")),
    }


def test_a_plain_build_is_small_runs_its_model_and_says_what_it_lacks(tmp_path, models):
    (tmp_path / "probe.py").write_text(PROBE)
    folder = freeze(tmp_path, "probe.py", shutil.copy(EXAMPLES / "summarise.py", tmp_path))
    program = folder / "app"
    assert sum(path.lstat().st_size for path in folder.rglob("*")) < 100 << 20

    def probe(code):
        return run(program, PROBE=code)

    found = probe(f"import importlib.util as u; print(*filter(u.find_spec, {[*HEAVY, 'numpy']}))")
    assert found.split() == ["numpy"]

    (note := tmp_path / "note.txt").write_text("Café at noon.", encoding="utf-8")
    for name, path in models.items():
        with edgespec.load(path) as model:
            prompt = "Café at noon.\n\nSummarise the text above in two sentences."
            expected = model.generate(prompt, max_tokens=96).answer
        path.rename(folder / name)
        run(program, note)
        (folder / name).rename(path)
        summary = note.with_suffix(".summary.txt")
        assert expected and summary.read_bytes().decode() == expected + "\n"
        summary.unlink()

    bundle, file, source = (repr(str(each)) for each in (*models.values(), tmp_path / "source"))
    for code, message in {
        f"load({bundle}).generate('Hi', json_schema={{}})": "must add `import llguidance`",
        f"load({bundle}, backend='onnx')": "needs onnxruntime",
        f"load({file}, backend='gguf')": "must add `import llama_cpp`",
        f"load({source})": "is not a bundle",
        f"export_model({source}, 'out', effort='none')": "exporting needs the package",
        "load('owner/repo')": "needs the package huggingface_hub",
        "load('absent')": "neither a folder nor",
    }.items():
        assert message in probe(f"edgespec.{code}")
    # On a terminal, an unfrozen `load` would draw its bars with rich.
    probe(
        "sys.stderr.isatty = lambda: True; from edgespec.progress import on_terminal\n"
        "with on_terminal() as bars: bars('Stage', 1)"
    )


def test_a_program_that_imports_llguidance_gets_schemas(tmp_path, models):
    program = freeze(tmp_path, shutil.copy(EXAMPLES / "extract.py", tmp_path)) / "app"
    assert not any(path.name in HEAVY for path in program.parent.glob("*/*"))
    (tmp_path / "lines.txt").write_text("One line.")
    record = json.loads(run(program, models["model.gguf"], "lines.txt"))
    jsonschema.validate(record, runpy.run_path(str(EXAMPLES / "extract.py"))["SCHEMA"])
