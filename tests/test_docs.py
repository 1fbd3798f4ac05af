"""The manual's examples run, with a tiny model in place of the published ones."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "android_demo/README.md"]


def examples(page, language, model):
    text = re.sub(r"HuggingFaceTB/[\w.-]+", str(model), (ROOT / page).read_text())
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_python_examples_run(page, tiny_source, tmp_path):
    blocks = examples(page, "python", tiny_source)
    assert blocks
    run(tmp_path, "-c", "\n".join(blocks))


def test_stock_onnx_runtime_runs_the_documented_example(drafted_bundle, tmp_path):
    (tmp_path / "bundle").symlink_to(drafted_bundle)
    (block,) = examples("docs/bundle-format.md", "python", "")
    run(tmp_path, "-c", block + "assert logits.shape == (1, 320)")


@pytest.mark.parametrize("name", ["../README", "python", "export", "reports", "early-exit", "gguf"])
def test_commands_run(name, tiny_source, tmp_path):
    if name == "gguf":
        pytest.importorskip("llama_cpp")
    page = f"docs/{name}.md"
    text = "".join(examples(page, "sh", tiny_source)).replace("\\\n", "")
    text = re.sub(r"speedup=[\d.]+", "speedup=1.02", text)  # a tiny model has little to skip
    commands = re.findall(r"(?:^|&& )(edgespec .*)", text, re.MULTILINE)
    assert commands
    for command in commands:
        run(tmp_path, "-m", *shlex.split(command))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
