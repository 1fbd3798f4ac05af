"""The manual's examples run, with a tiny model in place of the published ones."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from assistants import write_assistant

from edgespec.prompts.files import read_prompts

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
PAGES += [ROOT / "android_demo/README.md", ROOT / "examples/README.md"]
GUIDES = [
    "README.md",
    "docs/quick-start.md",
    "docs/install.md",
    "docs/run.md",
    "docs/speculation.md",
    "docs/python.md",
    "docs/prompt-cache.md",
    "docs/export.md",
    "docs/llama-cpp.md",
    "docs/early-exit.md",
    "docs/measure.md",
    "docs/applications.md",
    "docs/memory.md",
]


def examples(page, language, model):
    text = re.sub(r"HuggingFaceTB/[\w.-]+", str(model), (ROOT / page).read_text())
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def commands(page, model):
    """The page's edgespec commands, as arguments for Python."""
    text = examples(page, "sh", model).replace("\\\n", "")
    text = re.sub(r"speedup=[\d.]+", "speedup=1.02", text)  # a tiny model has little to skip
    text = text.replace("0.0.0.0", "127.0.0.1")  # a test lets no other device in
    lines = re.findall(r"(?:^|&& |\| )(edgespec .*)", text, re.MULTILINE)
    return [["-m", *shlex.split(with_few_prompts(line))] for line in lines]


def with_few_prompts(command):
    """The built-in prompts take long to answer, and some outgrow a tiny model's context."""
    if command.startswith("edgespec export") and "--calibration" not in command:
        command += " --calibration prompts.jsonl"
    if command.startswith("edgespec export"):
        command += " --tables-from-calibration"
    if command.startswith("edgespec eval"):  # of a repeated flag, the last counts
        command += " --prompts prompts.jsonl --limit 2 --max-tokens 8 --threads 1"
    return command


def run(folder, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, input="Hello.\n", capture_output=True, text=True
    )
    assert done.returncode == 0, f"{arguments}\n{done.stderr}"


@pytest.fixture
def folder(tmp_path, tiny_source, drafted_bundle, few_prompts):
    """Holds the files that the guides expect their reader to have."""
    (tmp_path / "prompts.jsonl").symlink_to(few_prompts)
    (tmp_path / "my-bundle").symlink_to(drafted_bundle)
    (tmp_path / tiny_source.name).symlink_to(tiny_source)  # where eval looks for its reference
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES)
def test_examples_run(page, tiny_source, folder):
    if page == "docs/llama-cpp.md":
        pytest.importorskip("llama_cpp")
    steps = commands(page, tiny_source)
    if script := examples(page, "python", tiny_source):
        steps.append(["-c", script])
    assert steps
    for step in steps:
        run(folder, *step)


@pytest.mark.slow
def test_the_assistants_examples_run(tmp_path):
    run(
        tmp_path,
        "-c",
        examples("docs/assistants.md", "python", write_assistant(tmp_path / "model")),
    )


@pytest.mark.slow
def test_server_examples_run(tiny_source, tmp_path):
    script, starts = (
        examples("docs/server.md", "python", ""),
        commands("docs/server.md", tiny_source),
    )
    assert script and starts
    for start in starts:
        command = [sys.executable, *start, "--port", "0"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as server:
            try:
                urls = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stdout)
                url = next(filter(None, urls))[0]
                run(tmp_path, "-c", script.replace("http://127.0.0.1:8000", url))
            finally:
                server.kill()


@pytest.mark.slow
def test_stock_onnx_runtime_runs_the_documented_example(drafted_bundle, tmp_path):
    (tmp_path / "bundle").symlink_to(drafted_bundle)
    script = examples("docs/bundle-format.md", "python", "")
    run(tmp_path, "-c", script + "assert logits.shape == (1, 320)")


def test_the_documented_prompt_file_is_read(tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text(rows := examples("docs/export.md", "json", ""))
    assert len(read_prompts(file)) == len(rows.splitlines())


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text())
    assert {page.name for page in ROOT.glob("docs/*.md")} <= set(listed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_is_what_the_code_says():
    for name, text in runpy.run_path(str(ROOT / "tools/reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "run python tools/reference.py"
