"""The commands of examples/README.md give the right answers with a real model."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
COMMANDS = re.findall(r"^python (examples/(\w+)\.py.*)", (EXAMPLES / "README.md").read_text(), re.M)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """On a copy of the samples, as Windows would save them."""
    monkeypatch.chdir(tmp_path)
    for path in shutil.copytree(EXAMPLES, tmp_path / "examples").glob("samples/**/*.*"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")

    def run(name, model):
        words = shlex.split(next(line for line, program in COMMANDS if program == name))
        monkeypatch.setattr(sys, "argv", [str(model) if w == "model" else w for w in words])
        runpy.run_path(words[0], run_name="__main__")
        return capsys.readouterr()

    return run


def test_the_readme_runs_every_program():
    assert {name for _, name in COMMANDS} == {path.stem for path in EXAMPLES.glob("*.py")}


@pytest.mark.real_model
def test_a_question_is_answered_from_the_right_note(run, smol_bundle):
    answer, _, sources = run("ask_notes", smol_bundle).out.partition("From: ")
    assert "watering can" in answer and sources.startswith("garden.md")


@pytest.mark.real_model
def test_each_line_becomes_its_record(run, smol_bundle):
    records = map(json.loads, run("extract", smol_bundle).out.splitlines())
    assert [(each["city"], each["age"]) for each in records] == [("London", 36), ("Vienna", 35)]


@pytest.mark.real_model
def test_the_right_topic_comes_first(run, smol_bundle):
    shares, topics = zip(
        *map(str.split, run("classify", smol_bundle).out.splitlines()), strict=True
    )
    assert topics[0] == "football" and sum(int(share[:-1]) for share in shares) in (99, 100, 101)


@pytest.mark.real_model
def test_a_summary_is_written_once_beside_its_file(run, smol_bundle):
    assert "100%" in run("summarise", smol_bundle).err
    summary = Path("examples/samples/notes/bread.summary.txt").read_text(encoding="utf-8")
    assert re.search("bread|loaf|flour", summary)
    with pytest.raises(SystemExit, match="already exists"):
        run("summarise", smol_bundle)


@pytest.mark.parametrize("name", [name for _, name in COMMANDS])
def test_a_missing_model_ends_with_a_message(run, name):
    with pytest.raises(SystemExit, match="absent"):
        run(name, "absent")


@pytest.mark.parametrize("name", ["ask_notes", "extract", "summarise"])
def test_a_file_that_is_not_text_is_named(run, drafted_bundle, name):
    for path in Path("examples/samples").rglob("*.txt"):
        path.write_bytes(b"\xff\xd8\xff")
    with pytest.raises(SystemExit, match=r"\.txt is not UTF-8"):
        run(name, drafted_bundle)
