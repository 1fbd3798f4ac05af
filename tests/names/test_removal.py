"""What is listed, what is removed, and above all what is left."""

import shutil

import huggingface_hub
import pytest
from model_stores import add_to_ollama, opened

import edgespec
from edgespec.cache import entry_name, shelf
from edgespec.errors import EdgespecError
from edgespec.export.cached import CachedExport
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.resuming import resumable_folder, save_arrays
from edgespec.names import locate
from edgespec.names.downloads import note_use
from edgespec.names.inventory import cached_models
from edgespec.names.removal import remove
from edgespec.progress import silent

GGUFS = {"m-Q4_K_M.gguf": b"4" * 400, "sub/m-Q8_0.gguf": b"8" * 800}


@pytest.fixture
def export(monkeypatch):
    """Makes a cache entry of 50 bytes."""
    with monkeypatch.context() as patch:
        patch.setattr("edgespec.export.pipeline.open_source", _open_unless_gguf)
        yield lambda *names, on="bundles": CachedExport(list(map(locate, names)), silent)._entry(
            on, opened, lambda at: (at / "data").write_bytes(bytes(50))
        )


def _open_unless_gguf(source, adapter, progress):
    return open_checkpoint(source) if isinstance(source, str) else None


def listed():
    return {model.name: model.bytes for model in cached_models()}


def test_a_tag_goes_with_its_exports_and_leaves_the_others(hub, export):
    hub.publish("a/b", GGUFS)
    export("hf.co/a/b")
    export("a/b:m-q8_0.gguf", on="skipping")
    assert listed() == {"a/b:Q4_K_M": 450, "a/b:Q8_0": 850}
    hub.asked()
    removal = remove("hf.co/A/b:q4_k_m")
    assert (removal.freed, removal.left, listed()) == (450, [], {"a/b:Q8_0": 850})
    assert not huggingface_hub.scan_cache_dir(hub.cache).warnings
    with pytest.raises(EdgespecError, match=r"nothing for a/b\. It has a/b:Q8_0"):
        remove("a/b")
    assert remove("a/b:m-Q8_0.gguf").freed == 850
    assert not listed() and not list(hub.cache.glob("models--*")) and not hub.requests


def test_what_another_program_downloaded_stays(hub, export):
    hub.publish("a/b", GGUFS)
    huggingface_hub.hf_hub_download("a/b", "m-Q4_K_M.gguf")
    export("a/b")
    theirs = locate("a/b")
    assert [part.read_only for part in cached_models()[0].parts] == [True, False]
    removal = remove("a/b")
    assert removal.freed == 50 and "no record of downloading" in removal.left[0]
    assert theirs.read_bytes() == GGUFS["m-Q4_K_M.gguf"]


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_blob_that_another_programs_revision_shares_stays(hub, tmp_path, ours_first):
    hub.publish("a/b", GGUFS)
    hub.publish("a/b", GGUFS | {"README.md": b"older"}, "v1")
    if ours_first:
        locate("a/b")
    theirs = huggingface_hub.hf_hub_download("a/b", "m-Q4_K_M.gguf", revision="v1")
    locate("a/b")
    assert remove("a/b").freed == 0
    assert (tmp_path / theirs).read_bytes() == GGUFS["m-Q4_K_M.gguf"]
    assert not huggingface_hub.scan_cache_dir(hub.cache).warnings


def test_a_file_that_another_program_downloaded_again_stays(hub):
    hub.publish("a/b", GGUFS)
    path = locate("a/b")
    shutil.rmtree(hub.cache)
    huggingface_hub.hf_hub_download("a/b", path.name)
    assert remove("a/b").freed == 0 and path.exists()


def test_shared_files_go_with_the_last_revision_that_uses_them(hub):
    commit = hub.publish("a/b", GGUFS)
    locate("a/b")
    pinned = locate(f"a/b@{commit}")
    assert remove("a/b").freed == 0 and pinned.exists()
    assert remove(f"a/b@{commit}").freed == 400


def test_a_checkpoint_goes_with_all_that_was_made_from_it(hub, export, tiny_source, tmp_path):
    for repo in ("a/b", "other/b"):
        hub.publish(repo, tiny_source)
        export(repo)
        checkpoint = open_checkpoint(repo)
        with pytest.raises(KeyboardInterrupt), resumable_folder(entry_name(repo), checkpoint) as at:
            save_arrays(at / "step.npz", {})
            raise KeyboardInterrupt
    before = listed()
    export("other/b", "a/b")
    assert remove("a/b").freed == before["a/b"] + 50
    assert listed() == {"other/b": before["other/b"]}
    assert len(list(tmp_path.glob("cache/unfinished/*"))) == 1


def test_a_bundle_goes_with_the_onnx_backends_copy(hub, released, tmp_path):
    hub.publish("a/b", released("bundle-v2"))
    edgespec.load("a/b", backend="onnx").close()
    (model,) = cached_models()
    assert {part.kind for part in model.parts} == {"downloaded bundle", "copy for onnx"}
    assert remove("a/b").freed == model.bytes and not list(tmp_path.glob("cache/copies/*"))


def test_a_users_own_files_stay(export, tmp_path):
    blob = add_to_ollama(tmp_path, "registry.ollama.ai/library/m/latest", ("model", b"GGUF"))
    (own := tmp_path / "own.gguf").write_bytes(b"GGUF")
    (stray := shelf("gguf") / "my-models").mkdir()
    (stray / "m.gguf").write_bytes(b"GGUF")
    export("ollama:m")
    export(own)
    assert listed() == {"ollama:m:latest": 54, str(own): 50}
    for name in ("ollama:m", "own.gguf"):
        removal = remove(name)
        assert removal.freed == 50 and "itself" in removal.left[0]
    for name in ("ollama:m", "own.gguf", "my-models", str(stray), ".", "a/b"):
        with pytest.raises(EdgespecError, match="cached nothing"):
            remove(name)
    assert blob.exists() and own.exists() and (stray / "m.gguf").exists()
    assert [model.read_only for model in cached_models()] == [True]


def test_exports_outlive_their_source_and_can_still_be_removed(export, tmp_path):
    add_to_ollama(tmp_path, "registry.ollama.ai/library/m/latest", ("model", b"GGUF"))
    (own := tmp_path / "own.gguf").write_bytes(b"GGUF")
    export("ollama:m")
    export(own)
    shutil.rmtree(tmp_path / "ollama")
    own.unlink()
    assert remove("ollama:m").freed == remove("own.gguf").freed == 50


@pytest.mark.parametrize("record", [None, "{", '{"version": 1, "names": [7], "places": []}'])
def test_an_entry_with_no_usable_record_is_listed_and_removed(released, tmp_path, record):
    bundle, source = released("bundle-v2"), tmp_path / "source"
    source.mkdir()
    entry = shelf("bundles") / f"{entry_name(str(source), [], 3)}-{'0' * 16}"
    for by_source in (False, True):
        shutil.copytree(bundle, entry)
        if record:
            (shelf("origins") / f"bundles-{entry.name}.json").write_text(record)
        ((name, size),) = listed().items()
        assert remove("source" if by_source else name).freed == size and not entry.exists()


def test_a_cache_with_no_links_is_cleared_too(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda *_: False)
    hub.publish("a/b", GGUFS)
    assert not locate("a/b").is_symlink()
    assert remove("a/b").freed == 400 and not list(hub.cache.glob("models--*"))


def test_bytes_that_two_repositories_share_go_with_the_second(hub):
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    for repo in ("a/b", "a/c"):
        hub.publish(repo, GGUFS)
        link = locate(repo)
        store.publish_blob_to_shared_store(
            blob_path=str(blob := link.resolve()),
            xet_hash="ab" * 32,
            cache_dir=str(hub.cache),
            expected_size=400,
        )
        assert blob.is_symlink()
        note_use(link.parents[2], f"{repo}:Q4_K_M", [link], [blob])  # as after a Xet download
    assert remove("a/b").freed == 0 and link.exists()
    assert remove("a/c").freed == 400
