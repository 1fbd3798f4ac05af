"""The exports and the progress that are kept in the cache."""

import errno
import os
import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from commands import on_a_terminal
from tiny_models import quick_recipe, write_tiny_checkpoint

import edgespec
from edgespec.errors import EdgespecError
from edgespec.export.calibrate import calibration
from edgespec.export.pipeline import export_bundle
from edgespec.export.recipe import Recipe
from edgespec.loading import Loading

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "_MAX_SAMPLES", 32)  # for speed
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its one model is the folder `latest`, named for its revision. With None, it is offline."""
    hub = SimpleNamespace(latest=write_tiny_checkpoint(tmp_path / "snapshots/1111"))

    def listing(hub_id, timeout):
        if hub.latest is None:
            raise ConnectionError("no route")
        files = [SimpleNamespace(rfilename=path.name) for path in hub.latest.iterdir()]
        return SimpleNamespace(sha=hub.latest.name, siblings=files)

    monkeypatch.setattr(huggingface_hub, "model_info", listing)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: hub.latest / name)
    return hub


def load(*sources, **options):
    """The model's answer, and the stages that loading it went through."""
    stages = set()
    with Loading(*sources, **options).open(lambda stage, _: stages.add(stage)) as model:
        return model.generate("Hi", max_tokens=12).tokens, stages


def test_a_new_revision_is_exported_and_then_works_offline(hub, tmp_path, cache):
    first, _ = load("someone/tiny")
    assert load("someone/tiny") == (first, set())
    hub.latest = write_tiny_checkpoint(tmp_path / "snapshots/2222", seed=1)
    second, _ = load("someone/tiny")
    assert second != first
    hub.latest = None
    assert load("someone/tiny") == (second, set())
    assert len(list((cache / "bundles").iterdir())) == 1


def test_a_new_exporter_exports_again(hub, monkeypatch):
    load("someone/tiny")
    monkeypatch.setattr("edgespec.export.cached.EXPORTER_VERSION", 1000)
    assert "Rounding the target" in load("someone/tiny")[1]


def test_a_mistyped_name_leaves_nothing(hub, cache):
    hub.latest = None
    with pytest.raises(EdgespecError, match="someone/tinny"):
        edgespec.load("someone/tinny")
    assert not cache.exists()


def test_adding_a_draft_does_not_export_the_target_again(tiny_source):
    alone, _ = load(tiny_source, effort="quick")
    drafted, stages = load(tiny_source, tiny_source, effort="quick")
    assert drafted == alone
    assert stages == {"Calibrating the draft", "Trimming the draft's head"}


def test_a_damaged_export_is_made_again(tiny_source, cache):
    answer, _ = load(tiny_source)
    (weights,) = cache.glob("bundles/*/target.data")
    weights.write_bytes(bytes(weights.stat().st_size))
    assert load(tiny_source)[0] == answer


def test_progress_that_was_damaged_is_done_again(tmp_path, cache):
    source = str(write_tiny_checkpoint(tmp_path / "model", num_hidden_layers=3))
    recipe = quick_recipe(source, source, lora_drop=True)

    def stop(stage, share):
        if stage == "Measuring early exit's loss":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_bundle(recipe, tmp_path / "out", progress=stop)
    saved = shutil.copytree(cache / "unfinished", tmp_path / "saved")
    expected = export_bundle(recipe, tmp_path / "out").manifest
    files = sorted(path.relative_to(saved) for path in saved.rglob("*") if path.is_file())
    assert len(files) > 12
    for first in range(3):
        shutil.copytree(saved, cache / "unfinished", dirs_exist_ok=True)
        for name in files[first::3]:
            whole = (saved / name).read_bytes()
            spoilt = [b"", whole[: len(whole) // 2], whole[:200] + b"\xa5" * 8 + whole[208:]][first]
            (cache / "unfinished" / name).write_bytes(spoilt)
        assert export_bundle(recipe, tmp_path / "out", force=True).manifest == expected


def test_a_full_cache_is_not_blamed_on_the_output(tiny_source, tmp_path, cache, monkeypatch):
    replace = os.replace

    def full(source, destination):
        if str(destination).startswith(str(cache)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, destination)

    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(EdgespecError, match=r"^cannot use the cache .*EDGESPEC_CACHE.*No space"):
        export_bundle(Recipe(str(tiny_source)), tmp_path / "out")


def test_load_shows_a_first_exports_progress_only_on_a_terminal(tiny_source, cache, capfd):
    script = f"import edgespec; edgespec.load({str(tiny_source)!r})"
    with on_a_terminal(sys.executable, "-P", "-c", script) as terminal:
        assert "Rounding the target" in terminal.wait_for()
    shutil.rmtree(cache)
    edgespec.load(tiny_source).close()
    assert capfd.readouterr() == ("", "")
