import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import quick_recipe, write_bundle, write_tiny_checkpoint

import edgespec
from edgespec.backends.top import log_softmax
from edgespec.bundle.reading import open_bundle, read_tensor, verify_hashes
from edgespec.bundle.tables import read_tables
from edgespec.errors import EdgespecError
from edgespec.export.calibrate import calibration, refinement
from edgespec.export.pipeline import export_bundle
from edgespec.export.recipe import Recipe

EXPORT = [sys.executable, "-P", "-m", "edgespec", "export"]


def weights_hash(bundle):
    return bundle.manifest.files["target.data"].sha256


def logits(folder, tokens, **loading):
    with edgespec.load(folder, **loading) as model:
        return model.logits(tokens)


def divergence(exact, found):
    exact, found = log_softmax(exact), log_softmax(found)
    return float((np.exp(exact) * (exact - found)).sum(axis=1).mean())


def test_target_weights_depend_on_neither_the_draft_nor_the_clock(
    drafted_bundle, tiny_source, tmp_path, monkeypatch
):
    monkeypatch.setattr(calibration, "_ANSWER_SECONDS", 1e-9)
    alone = export_bundle(quick_recipe(tiny_source), tmp_path / "alone")
    assert weights_hash(alone) == weights_hash(open_bundle(drafted_bundle))


@pytest.mark.slow
def test_each_effort_loses_less_than_the_one_before(tiny_source, tmp_path):
    exact = write_bundle(tiny_source, tmp_path / "f16").folder
    with edgespec.load(exact) as model:
        tokens = model.generate([5], raw=True, temperature=1, seed=1, max_tokens=40).tokens
        tokens = (tokens + np.random.default_rng(0).integers(3, 320, 400).tolist())[:400]
    bundles = [write_bundle(tiny_source, tmp_path / "rounded", "int4")]
    for effort in ("quick", "best"):
        bundles.append(export_bundle(Recipe(str(tiny_source), effort=effort), tmp_path / effort))
    rounded, quick, best = (
        divergence(logits(exact, tokens), logits(bundle.folder, tokens)) for bundle in bundles
    )
    assert best < quick < 0.85 * rounded


def test_an_interrupted_export_resumes_and_gives_the_same_weights(
    tiny_source, tmp_path, monkeypatch
):
    recipe = quick_recipe(tiny_source, effort="best")
    unbroken = export_bundle(recipe, tmp_path / "unbroken")
    round_layer, calls = refinement.round_layer, []

    def interrupted_once(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return round_layer(*arguments)

    monkeypatch.setattr(refinement, "round_layer", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        export_bundle(recipe, tmp_path / "resumed")
    assert not (tmp_path / "resumed").exists()
    monkeypatch.setattr(calibration, "answer", None)  # the answers were saved too
    assert weights_hash(export_bundle(recipe, tmp_path / "resumed")) == weights_hash(unbroken)
    assert len(calls) == 3  # the first layer was not done again


def test_a_trimmed_head_holds_the_ranked_rows_and_every_special_token(drafted_bundle):
    bundle = open_bundle(drafted_bundle)
    kept, draft = read_tables(bundle).ranking[:200], bundle.manifest.draft
    assert {0, 1, 2} <= set(kept.tolist())
    for trimmed, whole in zip(
        read_tensor(bundle, draft, "trimmed_head"), read_tensor(bundle, draft, "head"), strict=True
    ):
        np.testing.assert_array_equal(trimmed, whole[kept])
    assert bundle.manifest.speculation.draft_agreement > 0.5


def test_trim_vocab_zero_keeps_the_head_whole(tiny_source, tmp_path):
    recipe = quick_recipe(tiny_source, tiny_source, trim_vocab=0)
    assert "trimmed_head" not in export_bundle(recipe, tmp_path / "out").manifest.draft.tensors


def test_on_onnx_the_packed_cache_is_a_quarter_and_errs_little(drafted_bundle):
    tokens = np.random.default_rng(0).integers(3, 320, 300).tolist()
    sizes, found = {}, {}
    for kv in ("f16", "auto"):
        with edgespec.load(drafted_bundle, backend="onnx", kv=kv) as model:
            found[kv] = model.logits(tokens)
            sizes[kv] = model.generate(tokens, raw=True, max_tokens=1).stats.kv_bytes
    assert sizes == {"f16": 300 * 2 * 2 * 2 * 16 * 4, "auto": 300 * 2 * 2 * 2 * 16}
    assert 0 < divergence(found["f16"], found["auto"]) < 0.01


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "no prompts|empty"), (b"\x89PNG\x00\xff" * 99, "text"), (b"Hello.", "too small")],
)
def test_a_useless_calibration_file_is_refused_before_any_work(
    tiny_source, tmp_path, content, cause
):
    (file := tmp_path / "calibration.txt").write_bytes(content)
    stages = []
    with pytest.raises(EdgespecError, match=f"calibration.txt.*({cause})"):
        export_bundle(
            Recipe(str(tiny_source), calibration=file),
            tmp_path / "out",
            progress=lambda stage, share: stages.append(stage),
        )
    assert not stages
    assert [path.name for path in tmp_path.iterdir()] == ["calibration.txt"]


@pytest.mark.parametrize("role", ["target", "draft"])
def test_nan_is_found_before_calibration(tiny_source, tmp_path, role, monkeypatch):
    damaged = write_tiny_checkpoint(tmp_path / "damaged")
    weights = load_file(damaged / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"][3, 3] = np.nan
    save_file(weights, damaged / "model.safetensors")
    monkeypatch.setattr(calibration, "answer", None)
    models = {"target": str(tiny_source), "draft": str(tiny_source), role: str(damaged)}
    with pytest.raises(EdgespecError, match=r"down_proj.*NaN"):
        export_bundle(Recipe(**models), tmp_path / "out")


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_whole_bundle(tiny_source, few_prompts, tmp_path):
    command = [*EXPORT, tiny_source, "-o", tmp_path / "out", "--calibration", few_prompts]
    command.append("--tables-from-calibration")  # or the built-in prompts are answered too
    started = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    seconds, first = time.monotonic() - started, weights_hash(open_bundle(tmp_path / "out"))
    killed = 0
    for share in (0.5, 0.8, 0.95):
        with subprocess.Popen([*command, "--force"], stderr=subprocess.DEVNULL) as export:
            time.sleep(share * seconds)
            export.kill()
        killed += export.returncode == -signal.SIGKILL
        if (tmp_path / "out").exists():
            assert not verify_hashes(open_bundle(tmp_path / "out"))
    assert killed
    subprocess.run([*command, "--force"], check=True, capture_output=True)
    assert weights_hash(open_bundle(tmp_path / "out")) == first


@pytest.mark.parametrize("largest_file", [10_000, 100_000])
@pytest.mark.slow
def test_a_full_disk_is_told_and_leaves_the_old_bundle(tiny_source, tmp_path, largest_file):
    recipe = quick_recipe(tiny_source, weights="f16")
    old = export_bundle(recipe, tmp_path / "out")
    done = subprocess.run(
        [*EXPORT, tiny_source, "-o", old.folder, "--force"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file,) * 2),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].endswith("File too large")
    assert open_bundle(old.folder) == old
    assert not verify_hashes(old)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.slow
def test_two_first_runs_share_one_export(tiny_source, tmp_path):
    command = [sys.executable, "-P", "-m", "edgespec", "run", tiny_source, "Hi", "--threads", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | {"EDGESPEC_CACHE": str(tmp_path)}
    runs = [subprocess.Popen(command, env=environment, **pipes) for _ in range(2)]
    (first, first_log), (second, second_log) = (run.communicate(timeout=120) for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert first == second != b""
    assert (first_log + second_log).count(b"Rounding the target") == 1
    (bundle,) = (tmp_path / "bundles").iterdir()
    assert not verify_hashes(open_bundle(bundle))
