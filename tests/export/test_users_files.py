"""An export loses none of a user's files, and gives away none of their text."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from commands import command
from tiny_models import quick_recipe, write_tiny_checkpoint

import edgespec
from edgespec.bundle.reading import open_bundle
from edgespec.bundle.tables import read_tables
from edgespec.errors import EdgespecError
from edgespec.export.pipeline import export_bundle, export_gguf
from edgespec.export.recipe import Recipe

SECRET = "QZ7XJ9KV3WQ8ZX5JK2"


@pytest.fixture(scope="module", params=[export_bundle, export_gguf])
def earlier(request, tiny_source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier") / "out"
    request.param(quick_recipe(tiny_source, tiny_source, trim_vocab=200), folder)
    return folder


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "name",
    [
        "notes.txt",
        ".env",
        "licences/target/NOTICE-mine.txt",
        "licences/target/LICENSE",
        "speculation.bin",
        "own/model.safetensors",
    ],
)
def test_force_refuses_a_folder_that_also_holds_the_users_files(
    earlier, tiny_source, tmp_path, name
):
    folder = shutil.copytree(earlier, tmp_path / "out")
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(EdgespecError, match=name):
        export_bundle(quick_recipe(tiny_source), folder, force=True)
    assert snapshot(tmp_path) == before


def test_force_replaces_an_export_of_either_format(earlier, tiny_source, tmp_path):
    folder = shutil.copytree(earlier, tmp_path / "out")
    bundle = export_bundle(quick_recipe(tiny_source, weights="f16"), folder, force=True)
    assert bundle.manifest.draft is None and not list(folder.glob("draft*"))


@pytest.mark.parametrize("name", ["target.gguf", "edgespec.json"])
def test_a_name_alone_does_not_make_a_file_ours(tiny_source, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(EdgespecError, match=name):
        export_bundle(quick_recipe(tiny_source), tmp_path, force=True)


def test_force_spares_a_template_that_the_user_edited(drafted_bundle, tiny_source, tmp_path):
    folder = shutil.copytree(drafted_bundle, tmp_path / "out")
    (folder / "chat_template.jinja").write_text("an evening's work")
    with pytest.raises(EdgespecError, match="chat_template"):
        export_bundle(quick_recipe(tiny_source), folder, force=True)


def test_force_spares_the_exports_own_source(tiny_source, tmp_path):
    export_gguf(quick_recipe(tiny_source), tmp_path / "out")
    with pytest.raises(EdgespecError, match="own source"):
        export_bundle(quick_recipe(tmp_path / "out/target.gguf"), tmp_path / "out", force=True)


@pytest.fixture
def diary(tmp_path):
    (path := tmp_path / "diary.txt").write_text(f"My safe opens with {SECRET}.\n\n" * 20)
    return path


def tables_of(source, folder, *flags):
    assert command("export", source, "--draft", source, "-o", folder, *flags)[0] == 0
    return (folder / "speculation.bin").read_bytes()


@pytest.mark.slow
def test_the_tables_hold_calibration_text_only_when_asked_to(tiny_source, diary, tmp_path):
    private = tables_of(tiny_source, tmp_path / "a", "--calibration", diary)
    assert private == tables_of(tiny_source, tmp_path / "b")
    assert not any(b"diary" in content for content in snapshot(tmp_path / "a").values() if content)
    assert (tmp_path / "a/target.data").read_bytes() != (tmp_path / "b/target.data").read_bytes()

    tables_of(tiny_source, tmp_path / "c", "--calibration", diary, "--tables-from-calibration")
    with edgespec.load(tmp_path / "c") as model:
        tokens = model.codec.encode_prompt(SECRET, raw=True)
    assert tokens[4:7] in read_tables(open_bundle(tmp_path / "c")).keys.tolist()


def readable_by_others(folder):
    if not folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
        return []
    return [
        p
        for each in folder.iterdir()
        for p in (readable_by_others(each) if each.is_dir() else [each])
    ]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.slow
def test_the_cache_is_private(tiny_source, diary, tmp_path, monkeypatch, shared):
    cache = tmp_path / "cache"
    (cache / "eval").mkdir(0o755, parents=True)  # as an earlier release left it
    (cache / "eval/old.logits").touch()
    others = [cache / "not ours"] * shared
    for path in others:
        path.touch()
    monkeypatch.setenv("EDGESPEC_CACHE", str(cache))

    def stop(stage, share):
        if stage == "Calibrating the target":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_bundle(Recipe(str(tiny_source), calibration=diary), tmp_path / "out", progress=stop)
    assert list(cache.glob("unfinished/*/*"))
    assert readable_by_others(cache) == others


@pytest.mark.parametrize(
    "name", [Path("models/smol"), Path("./models/smol"), "./models/smol", "smol", "a/b/c"]
)
def test_a_path_is_never_sent_to_the_hub(name, tmp_path, monkeypatch):
    asked = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EDGESPEC_CACHE", "cache")
    monkeypatch.setattr(huggingface_hub, "model_info", lambda name, **_: asked.append(name))
    with pytest.raises(EdgespecError, match=Path(name).name):
        edgespec.load(name)
    assert not asked
    assert not any(snapshot(tmp_path).values()) and not list(tmp_path.rglob("*.lock"))


TELEMETRY = """
import os, sys
class Watch:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print("started with", os.environ.get("ORT_DISABLE_TELEMETRY"), file=sys.stderr)
            os._exit(0)  # before it can send anything
sys.meta_path.insert(0, Watch())
from edgespec.cli import main
main()
"""


@pytest.mark.parametrize(("given", "seen"), [(None, "1"), ("0", "0")])
@pytest.mark.parametrize(
    "arguments", [["inspect"], ["run", "--backend", "onnx", "--max-tokens", "1"]]
)
def test_telemetry_is_off_unless_the_user_turned_it_on(drafted_bundle, arguments, given, seen):
    env = os.environ | {"ORT_DISABLE_TELEMETRY": given}
    done = subprocess.run(
        [sys.executable, "-P", "-c", TELEMETRY, *arguments, drafted_bundle],
        env={name: value for name, value in env.items() if value},
        input="Hi",
        capture_output=True,
        text=True,
    )
    assert f"started with {seen}" in done.stderr


@pytest.mark.slow
def test_eval_knows_a_source_by_its_weights_and_not_its_name(tmp_path):
    for seed, place in enumerate(("here", "there")):
        write_tiny_checkpoint(tmp_path / place / "model", seed=seed)
    export_bundle(quick_recipe(tmp_path / "here/model", weights="f16"), tmp_path / "out")
    flags = ["--limit", 1, "--max-tokens", 4, "--recall-tokens", 0, "--early-exit", "off"]
    assert command("eval", tmp_path / "out", *flags, cwd=tmp_path / "here")[0] == 0
    status, _, log = command("eval", tmp_path / "out", *flags, cwd=tmp_path / "there")
    assert status == 1 and "--reference" in log and "other weights" in log
