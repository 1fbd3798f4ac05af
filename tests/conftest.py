"""Bundles that many tests share, and a cache of their own."""

import os

import own_cores  # noqa: F401 - before numpy counts the cores
import pytest
from filelock import FileLock
from tiny_models import FEW_PROMPTS, quick_recipe, write_tiny_checkpoint

import edgespec
from edgespec.export.pipeline import export_bundle

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGESPEC_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("EDGESPEC_ISA", raising=False)
        yield


@pytest.fixture(scope="session")
def few_prompts():
    return FEW_PROMPTS


@pytest.fixture(scope="session")
def tiny_source(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("source") / "tiny")


@pytest.fixture(scope="session")
def drafted_bundle(tmp_path_factory, tiny_source):
    """A tiny model that is its own draft, with a trimmed head."""
    folder = tmp_path_factory.mktemp("bundles") / "drafted"
    recipe = quick_recipe(
        tiny_source,
        tiny_source,
        trim_vocab=200,
    )
    return export_bundle(recipe, folder).folder


@pytest.fixture
def tiny(drafted_bundle):
    with edgespec.load(drafted_bundle, threads=2) as model:
        yield model


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all of `pytest -n`'s workers, for what is slow to make."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def smol_bundle(shared_folder):
    folder = shared_folder / "smol"
    with FileLock(folder.with_suffix(".lock")):
        return folder if folder.exists() else export_bundle(quick_recipe(SMOL), folder).folder
