"""The Android app's bridge, driven as its buttons drive it."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from assistants import speak, write_assistant
from gguf_files import rewrite, wide_file
from tiny_models import write_bundle, write_tiny_checkpoint

import edgespec

REPOSITORY = Path(__file__).parents[2]
MAIN = REPOSITORY / "android_demo/app/src/main"
CHECKS = REPOSITORY / "android_demo/checks"
TOKENS = 24


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phone")
    checkpoint = write_tiny_checkpoint(folder / "tiny", max_position_embeddings=2048)
    return write_bundle(checkpoint, folder / "bundle", "int4").folder


@pytest.fixture(scope="module")
def expected(original):
    with edgespec.load(original, backend="native") as model:
        return model.generate("Hello é🙂", max_tokens=TOKENS, speculate="off")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Made here, since the app's tests cannot import the gguf package."""
    folder = tmp_path_factory.mktemp("files")
    wide = wide_file(folder / "wide", max_position_embeddings=2048)
    good = rewrite(wide, folder / "good.gguf", ("Q4_K", "Q8_0"))
    (folder / "cut.gguf").write_bytes(good.read_bytes()[:-1000])
    (folder / "photo.gguf").write_bytes(b"JFIF")
    rewrite(wide, folder / "rare.gguf", ("TQ2_0",))
    rewrite(wide, folder / "split.gguf", part_tensors=16)
    write_bundle(write_assistant(folder / "assistant"), folder / "thinker")
    with edgespec.load(good) as model:
        answer = model.generate("Hello", max_tokens=TOKENS)
    return SimpleNamespace(folder=folder, good=good, answer=answer)


@pytest.fixture
def app(original, expected, files, tmp_path, monkeypatch):
    for folder in (MAIN / "python", CHECKS):
        monkeypatch.syspath_prepend(folder)
    from desk_phone import ABSENT_ON_ANDROID, DeskPhone
    from edgespec_app.bridge import Bridge

    for name in ABSENT_ON_ANDROID:
        monkeypatch.setitem(sys.modules, name, None)
    phone, home = DeskPhone(shutil.copytree(original, tmp_path / "picked")), tmp_path / "home"
    bridge = Bridge(str(home), phone, TOKENS)
    yield SimpleNamespace(bridge=bridge, phone=phone, home=home)
    bridge.close()


def test_a_chat_streams_the_desktop_answer_and_shows_both_speeds(app, expected):
    assert app.bridge.import_bundle()
    assert app.bridge.send("Hello é🙂", True)
    assert app.bridge.conversation.last.tokens == expected.tokens
    assert len(app.phone.chat) > 1 and "".join(app.phone.chat) == expected.text
    assert re.fullmatch(r"Speculation on: [\d.]+ tokens/s · off: not measured", app.phone.speed)
    assert app.bridge.compare()
    assert app.phone.speed.count("tokens/s") == 2 and "the same tokens" in app.phone.status


def test_the_switch_turns_speculation_off(app):
    app.bridge.import_bundle()
    assert app.bridge.send("ab " * 30, False)
    assert app.bridge.conversation.last.stats.drafted == 0
    assert app.phone.speed.startswith("Speculation on: not measured")


def test_a_chat_remembers_until_the_context_is_full(app):
    app.bridge.import_bundle()
    lengths = []
    for _ in range(4):
        assert app.bridge.send("x" * 600, True)
        lengths.append(app.bridge.conversation.last.stats.prompt_tokens)
    assert lengths[1] > 2 * lengths[0] and lengths[3] < 2048
    assert not app.bridge.send("x" * 3000, True)
    assert "context" in app.phone.status
    assert app.bridge.send("x", True)


def test_stop_ends_an_answer_but_not_the_next(app, monkeypatch):
    app.bridge.import_bundle()
    with monkeypatch.context() as pressed:
        pressed.setattr(app.phone, "appendChat", lambda _: app.bridge.stop())
        app.bridge.send("Hello é🙂", False)
    assert app.bridge.conversation.last.finish_reason == "cancelled"
    app.bridge.send("Go on", False)
    assert app.bridge.conversation.last.finish_reason != "cancelled"


def test_stop_ends_an_import_and_leaves_nothing(app, monkeypatch):
    monkeypatch.setattr(app.phone, "showStatus", lambda _: app.bridge.stop())
    assert not app.bridge.import_bundle()
    assert not list(app.home.iterdir())


def test_buttons_say_what_is_missing(app):
    for press in (app.bridge.start, app.bridge.compare, app.bridge.write_report):
        assert not press()
        assert app.phone.status == "Import a bundle or a GGUF file to begin."
    app.bridge.import_bundle()
    assert not app.bridge.compare()
    assert app.phone.status == "Ask something first."


def flip_a_weight(folder):
    content = bytearray((folder / "target.data").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "target.data").write_bytes(content)


def list_a_file_outside(folder):
    manifest = json.loads((folder / "edgespec.json").read_text())
    manifest["files"]["../outside"] = manifest["files"]["tokenizer.json"]
    shutil.copy(folder / "tokenizer.json", folder.parent / "outside")
    (folder / "edgespec.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_weight, "target.data is damaged"),
        (lambda folder: os.truncate(folder / "target.data", 100), "target.data is damaged"),
        (lambda folder: os.truncate(folder / "target.data", 10**7), "target.data is damaged"),
        (lambda folder: os.truncate(folder / "edgespec.json", 100), "edgespec.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda folder: (folder / "edgespec.json").unlink(), "has no edgespec.json"),
        (list_a_file_outside, "not a file name inside"),
    ],
)
def test_a_damaged_bundle_gets_a_message_and_the_old_one_stays(app, expected, damage, message):
    app.bridge.import_bundle()
    damage(app.phone.picked)
    assert not app.bridge.import_bundle()
    assert message in app.phone.status and "Unexpected" not in app.phone.status
    assert [path.name for path in app.home.iterdir()] == ["bundle"]
    assert app.bridge.send("Hello é🙂", True)
    assert "".join(app.phone.chat) == expected.text


def test_a_gguf_file_takes_a_bundles_place(app, files, expected):
    bundle, app.phone.picked = app.phone.picked, files.good
    assert app.bridge.import_gguf() and app.bridge.send("Hello", True), app.phone.status
    assert app.bridge.conversation.last.tokens == files.answer.tokens
    assert app.bridge.compare() and "the same tokens" in app.phone.status
    assert app.bridge.write_report(1, 4), app.phone.status
    app.phone.memory = files.good.stat().st_size - 1
    assert not app.bridge.import_gguf() and app.phone.status.startswith("That model needs")
    assert not app.bridge.start() and "of memory" in app.phone.status
    app.phone.picked, app.phone.memory = bundle, 10**10
    assert app.bridge.import_bundle() and app.bridge.send("Hello é🙂", True)
    assert app.bridge.conversation.last.tokens == expected.tokens


def test_a_gguf_file_may_come_through_a_pipe(app, files, monkeypatch):
    reading, writing = os.pipe()

    def download():
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(files.good.read_bytes())

    threading.Thread(target=download, daemon=True).start()
    monkeypatch.setattr(app.phone, "openPickedFile", lambda: reading)
    assert app.bridge.import_gguf(), app.phone.status


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cut", "truncated"),
        ("photo", "not a GGUF file"),
        ("rare", "no llama.cpp"),
        ("split-00001-of-00002", "one of 2 parts"),
        ("absent", "cannot be opened"),
    ],
)
def test_an_unusable_gguf_file_gets_a_message_and_the_old_model_stays(app, files, name, message):
    app.bridge.import_bundle()
    app.phone.picked = files.folder / f"{name}.gguf"
    assert not app.bridge.import_gguf()
    assert message in app.phone.status and "Unexpected" not in app.phone.status
    assert [path.name for path in app.home.iterdir()] == ["bundle"]
    assert app.bridge.send("Hello", True)


def test_a_thought_is_shown_apart_and_is_not_sent_back(app, files, monkeypatch):
    app.phone.picked = files.folder / "thinker"
    app.bridge.import_bundle()
    with edgespec.load(app.phone.picked) as model:
        replies = iter(["<think>Hmm</think>Yes", "No", "<think>" + "z" * 99])
        prompts = speak(monkeypatch, model, lambda _: next(replies))
    assert app.bridge.send("Well?", True, True)
    assert ("".join(app.phone.thought), "".join(app.phone.chat)) == ("Hmm", "Yes")
    assert app.bridge.send("And?", True, False)
    assert "Yes" in prompts[1] and "Hmm" not in prompts[1] and prompts[1].endswith("</think>")
    assert app.bridge.send("Why?", True, True)
    assert "</think>" in app.bridge.conversation.last.text  # closed while an answer has room


def test_too_large_a_bundle_is_refused_before_it_is_copied(app, monkeypatch):
    (app.phone.picked / "target.data").unlink()
    app.phone.memory = 50 * 10**6
    assert not app.bridge.import_bundle()
    assert "of memory, and the phone has 50 MB free" in app.phone.status
    app.phone.memory = 10**10
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert not app.bridge.import_bundle()
    assert "of storage" in app.phone.status


def test_memory_is_checked_again_at_each_load_and_for_the_report(app):
    app.bridge.import_bundle()
    app.phone.memory = 150 * 10**6
    assert not app.bridge.write_report()
    assert app.phone.status.startswith("The report needs")
    app.phone.memory = 10**6
    assert not app.bridge.start()
    assert "of memory" in app.phone.status


def test_a_fresh_python_writes_the_report_with_only_the_packages_of_a_phone(original, tmp_path):
    script = """
import pathlib, sys, desk_phone
desk_phone.imitate_android()
from edgespec_app.bridge import Bridge
phone = desk_phone.DeskPhone(pathlib.Path(sys.argv[1]))
bridge = Bridge(sys.argv[2], phone, 8)
assert bridge.import_bundle() and bridge.write_report(2, 8), phone.status
assert bridge.send("Hello", True), phone.status
"""
    paths = os.pathsep.join(map(str, (MAIN / "python", CHECKS, Path(edgespec.__file__).parents[1])))
    command = [sys.executable, "-P", "-c", script, original, tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
    provider = next(MAIN.rglob("ReportProvider.java")).read_text()
    page = (tmp_path / re.search(r'NAME = "(.+)"', provider)[1]).read_text(encoding="utf-8")
    assert "speculative" in page and "</html>" in page


def test_java_and_python_agree_on_names(app):
    from edgespec_app.phone import Phone

    java = {path.stem: path.read_text() for path in MAIN.rglob("*.java")}
    declared = set(re.findall(r"(\w+)\(.*\);", java["Phone"]))
    assert declared == {name for name in vars(Phone) if not name.startswith("_")}
    called = set(re.findall(r'\bcall\("(\w+)"', java["ChatActivity"])) | {"stop"}
    assert called == {name for name in vars(type(app.bridge)) if not name.startswith("_")}
