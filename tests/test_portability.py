"""What differs between systems. `tools/wine.sh` runs these on a Windows Python too."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from tiny_models import FEW_PROMPTS

import edgespec
from edgespec import device, files
from edgespec.backends.onnx import providers
from edgespec.bundle import writing
from edgespec.integrity import OpenFile, file_digest
from edgespec.terminal import is_terminal

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows refuses")


def test_the_device_is_described():
    size = 128 << 20
    assert len(b"x" * size) <= device.peak_memory_bytes() < device.memory_bytes() < 1e14
    assert 1 <= device.default_threads() <= os.cpu_count()
    assert device.cpu_name().strip()


def test_the_null_device_is_no_terminal():
    with Path(os.devnull).open("w") as stream:
        assert not is_terminal(stream)


@pytest.mark.parametrize(("kind", "backend"), [("onnx", "onnx"), ("gguf", "native")])
def test_paths_may_be_in_any_script(tiny_source, tmp_path, monkeypatch, kind, backend):
    home = tmp_path / "Zoë 模型 [1]"
    monkeypatch.setenv("EDGESPEC_CACHE", str(home / "кэш"))
    edgespec.export_model(tiny_source, home / "出力", format=kind, effort="none")
    kept = {"prompt_cache": home / "プロンプト"} if backend == "native" else {}
    answers = []
    for name in (str(home / "出力"), (home / "出力").as_posix()):
        with edgespec.load(name, backend=backend, **kept) as model:
            answers.append(model.generate("Grüße, 世界! " * 8, max_tokens=4))
    assert answers[0].tokens == answers[1].tokens
    assert bool(answers[1].stats.cached_tokens) == bool(kept)


def test_a_file_is_still_read_after_it_is_moved_and_removed(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"\r\n\x1a1")
    file = OpenFile(path)
    path.rename(tmp_path / "moved").unlink()
    assert file.read() == b"\r\n\x1a1"


def test_a_change_is_seen_though_the_files_time_is_put_back(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    time.sleep(0.1)  # so that its hash is remembered
    state, old = path.stat(), file_digest(path)
    with path.open("r+b") as file:
        file.write(b"new")
    os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert file_digest(path) != old


def test_a_living_export_keeps_its_workspace(tmp_path):
    with writing.workspace(tmp_path) as first, writing.workspace(tmp_path):
        assert (first / "lock").exists()
        assert not writing._is_abandoned(first)


@on_windows
def test_a_file_is_replaced_once_its_reader_lets_go(tmp_path):
    (path := tmp_path / "table").write_bytes(b"old")
    with path.open("rb") as reader:
        with pytest.raises(PermissionError, match="has it open"):
            files.write_whole(path, b"new")
        assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
        threading.Timer(0.05, reader.close).start()
        files.write_whole(path, b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.skipif(sys.platform != "linux", reason="open files are read from /proc")
@pytest.mark.parametrize("kind", ["onnx", "gguf"])
def test_an_export_has_closed_its_files_when_it_moves_them(
    tiny_source, tmp_path, monkeypatch, kind
):
    """Windows cannot move a folder that holds an open file, and Wine does not show that."""
    held = []

    def rename(source, destination):
        names = Path("/proc/self/maps").read_text().split()
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                names.append(str(link.readlink()))
        held.append([name for name in names if Path(name).is_relative_to(source)])
        files.rename(source, destination)

    monkeypatch.setattr(writing, "rename", rename)
    flags = {"draft": tiny_source, "calibration": FEW_PROMPTS, "tables_from_calibration": True}
    edgespec.export_model(tiny_source, tmp_path / "out", format=kind, **flags)
    assert held
    assert not any(held), held


def test_only_the_onnx_backend_needs_onnxruntime(tiny_source, tmp_path):
    script = f"""
import sys
sys.modules["onnxruntime"] = None
import edgespec
flags = dict(calibration={str(FEW_PROMPTS)!r}, tables_from_calibration=True)
path = edgespec.export_model({str(tiny_source)!r}, "out", **flags)
assert edgespec.load(path).generate("Hi", max_tokens=2).tokens
try:
    edgespec.load(path, backend="onnx")
except edgespec.EdgespecError as error:
    print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, input=b"", capture_output=True
    )
    assert b"pip install onnxruntime" in done.stdout, done.stderr


def test_a_mac_is_told_which_python_has_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    with pytest.raises(edgespec.EdgespecError, match="Intel Mac or macOS 13"):
        providers.onnxruntime()
