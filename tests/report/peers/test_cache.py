import pytest
from tiny_models import write_tiny_checkpoint

from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.report.peers.cache import converted


@pytest.fixture
def checkpoint(tmp_path):
    return open_checkpoint(str(write_tiny_checkpoint(tmp_path / "model")))


def test_a_model_is_converted_again_only_when_it_or_the_recipe_changes(tmp_path, checkpoint):
    runs = []
    first = converted(tmp_path / "cache", checkpoint, "int4", "v1", runs.append)
    assert converted(tmp_path / "cache", checkpoint, "int4", "v1", runs.append) == first
    assert len(runs) == 1
    assert converted(tmp_path / "cache", checkpoint, "int4", "v2", runs.append) != first
    write_tiny_checkpoint(checkpoint.folder, num_hidden_layers=3)
    assert converted(tmp_path / "cache", checkpoint, "int4", "v1", runs.append) != first


def test_an_interrupted_conversion_leaves_nothing(tmp_path, checkpoint):
    def convert(folder):
        (folder / "half").write_text("written")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        converted(tmp_path / "cache", checkpoint, "int4", "v1", convert)
    assert list((tmp_path / "cache").iterdir()) == []


def test_the_first_of_two_simultaneous_conversions_is_kept(tmp_path, checkpoint):
    def convert(folder):
        (folder / "slow").touch()
        converted(tmp_path, checkpoint, "int4", "v1", lambda other: (other / "quick").touch())

    folder = converted(tmp_path, checkpoint, "int4", "v1", convert)
    assert [path.name for path in folder.glob("[!.]*")] == ["quick"]
