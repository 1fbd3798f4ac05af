import pytest
from tiny_models import quick_recipe, write_tiny_checkpoint

from edgespec.export.pipeline import export_bundle


@pytest.fixture(scope="session")
def deep_source(tmp_path_factory):
    """Six layers, of which the upper three have a sliding window."""
    folder = tmp_path_factory.mktemp("source") / "deep"
    return write_tiny_checkpoint(
        folder, family="qwen2", num_hidden_layers=6, intermediate_size=192, max_window_layers=3
    )


@pytest.fixture(scope="session")
def adapted(tmp_path_factory, deep_source):
    recipe = quick_recipe(deep_source, weights="f16", lora_drop=True)
    return export_bundle(recipe, tmp_path_factory.mktemp("bundles") / "adapted")
