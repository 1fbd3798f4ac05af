import functools

import pytest
import tiny_hybrids
from filelock import FileLock

import edgespec


@pytest.fixture(scope="session")
def checkpoint(shared_folder):
    """By a name in `tiny_hybrids.SETTINGS`."""

    @functools.cache
    def of(name):
        folder = shared_folder / "families" / name / "checkpoint"
        with FileLock(folder.parent / "lock"):
            return folder if folder.exists() else tiny_hybrids.write(folder, name)

    return of


@pytest.fixture(scope="session")
def bundle(checkpoint):
    def of(name, weights="f16"):
        source = checkpoint(name)
        with FileLock(source.parent / "lock"):
            if not (folder := source.with_name(weights)).exists():
                edgespec.export_model(source, folder, weights=weights, effort="none")
        return folder

    return of
