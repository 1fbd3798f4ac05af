import gc
import stat

import pytest
from scripted import make_speculation_cheap
from tiny_models import write_respelt_checkpoint

import edgespec


def accepted(bundle, path, speculate="suffix"):
    with make_speculation_cheap(edgespec.load(bundle, keep_tables=path)) as model:
        model.reset()  # which goes back to the file
        fast = model.generate("Hello", max_tokens=60, speculate=speculate)
        assert fast.tokens == model.generate("Hello", max_tokens=60, speculate="off").tokens
        return fast.stats.accepted


@pytest.mark.parametrize("speculate", ["suffix", "recycle"])
def test_a_later_run_drafts_from_what_an_earlier_one_saw(drafted_bundle, tmp_path, speculate):
    first, second = (accepted(drafted_bundle, tmp_path / "kept", speculate) for _ in range(2))
    assert second > first + 5
    assert stat.S_IMODE((tmp_path / "kept").stat().st_mode) == 0o600
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_a_model_that_is_never_closed_saves_too(drafted_bundle, tmp_path):
    edgespec.load(drafted_bundle, keep_tables=tmp_path / "kept").generate("Hello", max_tokens=60)
    gc.collect()
    assert accepted(drafted_bundle, tmp_path / "kept") > 40


@pytest.mark.parametrize("damage", [lambda x: x[:20], lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_file_starts_afresh(drafted_bundle, tmp_path, caplog, damage):
    first = accepted(drafted_bundle, path := tmp_path / "kept")
    path.write_bytes(damage(path.read_bytes()))
    assert accepted(drafted_bundle, path) < first + 15 < accepted(drafted_bundle, path)
    assert caplog.text.count("is damaged") == 1


def test_a_file_that_saving_would_destroy_is_refused(drafted_bundle, tiny_source, tmp_path):
    accepted(drafted_bundle, tmp_path / "kept")
    content = (tmp_path / "kept").read_bytes()
    (tmp_path / "newer").write_bytes(content[:8] + b"\2" + content[9:])
    (tmp_path / "notes").write_text("mine")
    other = write_respelt_checkpoint(tmp_path / "other", tiny_source)
    causes = {"kept": "other tokens", "newer": "upgrade", "notes": "something other"}
    for name, cause in (causes | {"other": "not a file", "no/kept": "folder is missing"}).items():
        with pytest.raises(edgespec.EdgespecError, match=cause):
            edgespec.load(other, keep_tables=tmp_path / name)
    gc.collect()
    assert ((tmp_path / "kept").read_bytes(), (tmp_path / "notes").read_text()) == (content, "mine")
