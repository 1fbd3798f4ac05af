"""Bundles that many tests share, and a cache of their own."""

import pytest
from tiny_models import write_tiny_checkpoint

import edgespec
from edgespec.export.pipeline import export_bundle
from edgespec.export.recipe import Recipe

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGESPEC_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("EDGESPEC_ISA", raising=False)
        yield


@pytest.fixture(scope="session")
def few_prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "few.jsonl"
    topics = ("rain", "bread", "the moon", "a bicycle", "sleep", "the sea", "a library", "salt")
    path.write_text("".join(f'{{"prompt": "Tell me about {topic}."}}\n' for topic in topics))
    return path


@pytest.fixture(scope="session")
def tiny_source(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("source") / "tiny")


@pytest.fixture(scope="session")
def drafted_bundle(tmp_path_factory, tiny_source, few_prompts):
    """A tiny model that is its own draft, with a trimmed head."""
    folder = tmp_path_factory.mktemp("bundles") / "drafted"
    recipe = Recipe(str(tiny_source), str(tiny_source), trim_vocab=200, calibration=few_prompts)
    return export_bundle(recipe, folder).folder


@pytest.fixture
def tiny(drafted_bundle):
    with edgespec.load(drafted_bundle, threads=2) as model:
        yield model


@pytest.fixture(scope="session")
def smol_bundle(tmp_path_factory, few_prompts):
    folder = tmp_path_factory.mktemp("bundles") / "smol"
    return export_bundle(Recipe(SMOL, calibration=few_prompts), folder).folder
