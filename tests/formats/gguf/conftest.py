import pytest
from tiny_models import quick_recipe, write_tiny_checkpoint

from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.pipeline import export_gguf
from edgespec.gguf.convert.model import write_gguf


@pytest.fixture(scope="session")
def llama():
    return pytest.importorskip("llama_cpp")


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Heads of 32, which is the least that llama.cpp's quantised caches take."""
    folder = tmp_path_factory.mktemp("source") / "wide"
    return write_tiny_checkpoint(folder, head_dim=32, max_position_embeddings=4096)


@pytest.fixture(scope="session")
def recipe(source):
    return quick_recipe(source, source, trim_vocab=200)


@pytest.fixture(scope="session")
def exported(tmp_path_factory, recipe):
    folder = tmp_path_factory.mktemp("gguf") / "exported"
    export_gguf(recipe, folder)
    return folder


@pytest.fixture(scope="session")
def float_file(tmp_path_factory, source):
    path = tmp_path_factory.mktemp("gguf") / "float.gguf"
    write_gguf(open_checkpoint(str(source)), path)
    return path
