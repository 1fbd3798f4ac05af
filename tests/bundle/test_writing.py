import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from edgespec.bundle.architecture import Architecture
from edgespec.bundle.manifest import Manifest, StoredModel, Text
from edgespec.bundle.parsing import format_manifest
from edgespec.bundle.reading import read_manifest
from edgespec.bundle.writing import staged_folder
from edgespec.errors import EdgespecError


def fill(folder, content):
    """The least that counts as an export."""
    shape = Architecture(32, 32, 1, 1, 32, 1, 1, 1.0, 1.0, (), ())
    model = StoredModel(content, shape, "target.data", {}, {}, ())
    manifest = Manifest(model, Text("tokenizer.json", None, {}, ()))
    (folder / "edgespec.json").write_bytes(format_manifest(manifest))


def publish(destination, content, force=False):
    with staged_folder(destination, force) as folder:
        fill(folder, content)


def contents(parent):
    return {path.name: read_manifest(path).target.source for path in parent.iterdir()}


@pytest.fixture
def old(tmp_path):
    publish(tmp_path / "bundle", "old")
    return tmp_path / "bundle"


def test_replacing_needs_force_and_is_refused_before_any_work(old):
    with pytest.raises(EdgespecError, match="--force"):
        staged_folder(old, False).__enter__()
    publish(old, "new", force=True)
    assert contents(old.parent) == {"bundle": "new"}


def test_force_spares_what_is_not_a_bundle(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(EdgespecError, match="thesis"):
        publish(tmp_path, "new", force=True)
    with pytest.raises(EdgespecError, match="not a folder"):
        publish(tmp_path / "thesis.tex", "new", force=True)
    assert (tmp_path / "thesis.tex").read_text() == "mine"


def test_the_current_folder_is_not_replaced(old, monkeypatch):
    monkeypatch.chdir(old)
    with pytest.raises(EdgespecError, match="current folder"):
        publish(Path(), "new", force=True)


def test_of_two_exports_to_one_place_the_first_to_finish_stays(tmp_path):
    with pytest.raises(EdgespecError, match="exists"), staged_folder(tmp_path / "b", False) as slow:
        publish(tmp_path / "b", "quick")
        fill(slow, "slow")
    assert contents(tmp_path) == {"b": "quick"}


def test_a_full_disk_leaves_the_old_bundle(old, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(EdgespecError, match=r"cannot write .*bundle.*No space"):
        publish(old, "new", force=True)
    assert contents(old.parent) == {"bundle": "old"}


def test_an_interrupt_between_the_two_renames_puts_the_old_bundle_back(old, monkeypatch):
    rename = Path.replace

    def interrupted(path, target):
        if path.name == "new":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        publish(old, "new", force=True)
    assert contents(old.parent) == {"bundle": "old"}


def test_what_a_killed_export_left_is_cleaned_by_the_next(old):
    script = f"""
import os, pathlib
from edgespec.bundle.writing import staged_folder
with staged_folder(pathlib.Path({str(old)!r}), True) as folder:
    (folder / "edgespec.json").write_text("half")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert len(list(old.parent.iterdir())) == 2
    publish(old.parent / "other", "new")
    assert contents(old.parent) == {"bundle": "old", "other": "new"}
