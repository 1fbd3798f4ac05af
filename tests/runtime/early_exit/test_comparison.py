"""The table and plot of speed against quality, through the commands."""

import json
import subprocess
import sys

import numpy as np
import pytest

import edgespec


def command(*arguments):
    line = [sys.executable, "-m", "edgespec", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["bench", "eval"])
@pytest.mark.slow
def test_both_reports_compare_the_settings(name, adapted, deep_source, drafted_bundle, tmp_path):
    question, setting = "Tell me about snow.", "skipdecode:speedup=1.4,horizon=30"
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": question}))
    done = command(
        *(name, adapted.folder, "--prompts", tmp_path / "prompts.jsonl", "--max-tokens", 31),
        *("--early-exit", setting, "--early-exit", "lora-drop", "--smaller", drafted_bundle),
        *("--json", tmp_path / "a.json", "--html", tmp_path / "a.html"),
        *(("--reference", deep_source, "--recall-tokens", 0) if name == "eval" else ()),
    )
    assert done.returncode == 0, done.stderr
    points = {
        p["name"]: p for p in json.loads((tmp_path / "a.json").read_text())["early_exit"]["points"]
    }
    assert list(points) == ["full model", "lossless default", setting, "lora-drop", "tiny"]
    assert points["full model"]["speedup"] == pytest.approx(1)
    assert points[setting]["predicted_speedup"] == pytest.approx(1.4, rel=0.05)
    assert 0 < points[setting]["kv_saved"] < 1

    with edgespec.load(adapted.folder) as model:
        prompt = model.codec.encode_prompt(question)
        answer = model.generate(question, max_tokens=31).tokens
        lossy = model.logits(prompt + answer[:-1], setting, len(prompt))[len(prompt) :]
    agreement = np.mean(lossy.argmax(axis=1) == answer[1:])
    assert points[setting]["agreement"]["value"] == pytest.approx(agreement)
    assert "paper claims" in done.stdout
    page = (tmp_path / "a.html").read_text()
    assert "Same top token as full model" in page and "smaller model, tiny" in page


def test_a_setting_that_the_bundle_lacks_stops_a_report_at_once(drafted_bundle):
    done = command("bench", drafted_bundle, "--early-exit", "lora-drop")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "export it with --lora-drop" in done.stderr


def test_inspect_shows_the_losses_from_export(adapted):
    shown = command("inspect", adapted.folder).stdout
    assert "of rank 32" in shown and "lora-drop at 1." in shown
