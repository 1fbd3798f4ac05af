import shutil
from pathlib import Path

import pytest
from model_stores import private_stores


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with private_stores(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.fixture
def released(tmp_path):
    """Unpacks a tiny export, and gives its folder."""

    def unpack(name):
        shutil.unpack_archive(Path(__file__).parents[1] / f"released/{name}.zip", tmp_path / name)
        return next((tmp_path / name).rglob("target.*")).parent

    return unpack
