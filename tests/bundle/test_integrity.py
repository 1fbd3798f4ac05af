"""Damage is refused, and a loaded model keeps what it opened."""

import json
import os
import random
import shutil
import subprocess
import sys
import time

import pytest
from tiny_models import quick_recipe, write_tiny_checkpoint

import edgespec
from edgespec.export.pipeline import export_bundle, export_gguf


@pytest.fixture
def folder(drafted_bundle, tmp_path):
    return shutil.copytree(drafted_bundle, tmp_path / "bundle")


def flipped(path, place):
    """In place, and with the file's time put back, as a failing disk would leave it."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def check_every_flip_is_refused(folder, paths, flips):
    chance = random.Random(0)
    time.sleep(0.1)  # so that the files' hashes are remembered
    for path in paths:
        for _ in range(flips):
            edgespec.load(folder).close()
            flipped(path, place := chance.randrange(path.stat().st_size))
            with pytest.raises(edgespec.EdgespecError):
                edgespec.load(folder)
            flipped(path, place)


def test_a_flipped_bit_in_any_file_of_a_bundle_is_refused(folder):
    paths = [p for p in folder.rglob("*") if p.is_file() and p != folder / "README.md"]
    check_every_flip_is_refused(folder, paths, 2)
    check_every_flip_is_refused(folder, [folder / "edgespec.json"], 40)


def test_a_flipped_bit_in_any_file_of_a_gguf_export_is_refused(tiny_source, tmp_path):
    pytest.importorskip("llama_cpp")
    export_gguf(quick_recipe(tiny_source, tiny_source, trim_vocab=200), tmp_path / "out")
    paths = [path for path in (tmp_path / "out").iterdir() if path.suffix in (".gguf", ".bin")]
    assert len(paths) == 4
    check_every_flip_is_refused(tmp_path / "out", paths, 5)


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_an_unfinished_copy_is_named(folder, backend):
    weights = (folder / "target.data").read_bytes()
    (folder / "target.data").write_bytes(weights[: len(weights) // 2].ljust(len(weights), b"\0"))
    with pytest.raises(edgespec.EdgespecError, match=r"target\.data is damaged"):
        edgespec.load(folder, backend=backend)


def test_only_files_that_changed_are_hashed_again(folder, monkeypatch):
    from edgespec import integrity

    time.sleep(0.1)
    edgespec.load(folder).close()
    hashed, hash_file = [], integrity._hash
    monkeypatch.setattr(integrity, "_hash", lambda f, *a: hashed.append(f.name) or hash_file(f, *a))
    (folder / "draft.data").touch()
    edgespec.load(folder).close()
    assert hashed == [str(folder / "draft.data")]


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_it_loads_where_there_can_be_no_cache(folder, backend, monkeypatch):
    monkeypatch.setenv("EDGESPEC_CACHE", str(folder / "edgespec.json" / "cache"))
    with edgespec.load(folder, backend=backend) as model:
        assert model.generate("Hi", max_tokens=3).tokens


def test_a_manifest_that_was_saved_anew_still_opens(folder):
    manifest = folder / "edgespec.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text())), "utf-8-sig", newline="\r\n")
    edgespec.load(folder).close()


SPOILING = """
import pathlib, sys, edgespec
folder, backend, how = pathlib.Path(sys.argv[1]), *sys.argv[2:]
model = edgespec.load(folder, backend=backend)
before = model.generate("Tell me about rain.", max_tokens=12).tokens
for path in [*folder.glob("*.data"), *folder.glob("*.gguf")]:
    with path.open("r+b") as file:
        file.truncate(0) if how == "cut" else file.write(bytes(path.stat().st_size))
model.reset()
assert model.generate("Tell me about rain.", max_tokens=12).tokens == before
"""


@pytest.mark.parametrize("how", ["cut", "overwritten"])
@pytest.mark.parametrize("backend", ["native", "onnx", "gguf"])
def test_spoiling_the_files_of_a_loaded_model_changes_no_answer(folder, tiny_source, backend, how):
    if backend == "gguf":
        pytest.importorskip("llama_cpp")
        export_gguf(quick_recipe(tiny_source), folder, force=True)
    done = subprocess.run([sys.executable, "-P", "-c", SPOILING, folder, backend, how])
    assert done.returncode == 0


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_what_is_read_late_comes_from_the_bundle_that_was_opened(tmp_path, backend):
    def export(seed):
        source = write_tiny_checkpoint(tmp_path / str(seed), seed=seed, num_hidden_layers=4)
        export_bundle(quick_recipe(source, lora_drop=True), tmp_path / "out", force=True)

    def answer(model):
        return model.generate("Hi", max_tokens=24, early_exit="lora-drop").tokens

    export(0)
    with edgespec.load(tmp_path / "out", backend=backend) as model:
        expected = answer(model)
    with edgespec.load(tmp_path / "out", backend=backend) as model:
        export(1)
        assert answer(model) == expected


def test_a_file_that_is_overwritten_before_it_is_read_is_an_error(folder):
    with edgespec.load(folder) as model:
        tokenizer = folder / "tokenizer.json"
        tokenizer.write_bytes(tokenizer.read_bytes().replace(b"user", b"resu"))
        with pytest.raises(edgespec.EdgespecError, match="changed since it was loaded"):
            model.generate("Hi", json_schema={"type": "null"})
