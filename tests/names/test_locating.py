"""From a name to its files, with a made-up hub and Ollama folder."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from model_stores import add_to_ollama, opened

import edgespec
from edgespec.bundle.reading import open_bundle
from edgespec.errors import EdgespecError
from edgespec.export.cached import CachedExport
from edgespec.names import locate
from edgespec.progress import silent

PARTS = ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
GGUFS = ["config.json", "m-Q4_K_M.gguf", *(f"Q8_0/{part}" for part in PARTS)]


def test_all_parts_arrive_once_and_open_offline(hub):
    hub.publish("a/b", GGUFS)
    first = locate("hf.co/a/b:q8_0")
    assert sorted(path.name for path in first.parent.iterdir()) == PARTS
    assert first.name == PARTS[0] and hub.asked() == (1, PARTS)
    assert locate("a/b:Q8_0") == locate(first) == first and hub.asked() == (1, [])
    hub.is_down = True
    assert locate("a/b:Q8_0") == first
    first.with_name(PARTS[1]).unlink()
    with pytest.raises(EdgespecError, match="did not give it"):
        locate("a/b:Q8_0")


@pytest.mark.parametrize(("tag", "head"), [("Q4_K_M", "Q8_0"), ("F16", "F16")])
def test_a_gguf_model_comes_with_one_of_its_own_draft_heads(hub, tag, head):
    heads = [f"mtp-m-{kind}.gguf" for kind in ("BF16", "F16", "Q8_0")]
    hub.publish("a/b", [*GGUFS, "m-F16.gguf", *heads])
    names = sorted(path.name for path in locate(f"a/b:{tag}").parent.iterdir())
    assert names == [f"m-{tag}.gguf", f"mtp-m-{head}.gguf"]


def test_no_tag_is_q4_k_m_or_lists_the_tags(hub):
    hub.publish("a/b", GGUFS)
    hub.publish("a/c", ["m-f16.gguf", "m-q8_0.gguf"])
    assert locate("a/b").name == "m-Q4_K_M.gguf"
    with pytest.raises(EdgespecError, match="Its tags are F16, Q8_0"):
        locate("a/c")


def test_a_tag_opens_offline_after_another_has_moved_the_branch(hub):
    hub.publish("a/b", GGUFS)
    older = locate("a/b")
    hub.publish("a/b", [*GGUFS, "README.md"])
    locate("a/b:Q8_0")
    hub.is_down = True
    assert locate("a/b") == older


@pytest.mark.parametrize("form", ["a/b@v1:Q4_K_M", "a/b:Q4_K_M@refs/pr/1", "a/b@{commit}"])
def test_a_revision_has_its_own_files(hub, form):
    hub.publish("a/b", GGUFS)
    for revision in ("v1", "refs/pr/1"):
        commit = hub.publish("a/b", {"m-Q4_K_M.gguf": b"older"}, revision)
    locate("a/b")
    for hub.is_down in (False, True):
        assert locate(form.format(commit=commit)).read_bytes() == b"older"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a/b@v9", "no branch, tag or commit v9"),
        ("a/x:Q8_0", "nor a model"),
        ("a/x", "nor a model"),
    ],
)
def test_what_the_hub_lacks_is_named_after_one_request(hub, name, message):
    hub.publish("a/b", GGUFS)
    with pytest.raises(EdgespecError, match=message):
        edgespec.load(name)
    assert hub.asked() == (1, [])


def test_a_bundle_loads_from_the_hub_and_from_its_cache(hub, released):
    (folder := released("bundle-v2")).joinpath("notes.txt").write_text("not the bundle's")
    hub.publish("a/b", folder)
    with edgespec.load(folder) as model:
        expected = model.generate("Hi", max_tokens=4, raw=True).tokens
    for hub.is_down in (False, True):
        with edgespec.load("a/b") as model:
            assert model.generate("Hi", max_tokens=4, raw=True).tokens == expected
    listings, files = hub.asked()
    assert listings == 2 and "notes.txt" not in files


def test_a_snapshot_may_link_only_to_the_hubs_blobs(hub, released):
    hub.publish("a/b", folder := released("bundle-v2"))
    link = locate("a/b") / "target.data"
    blob, shared = link.resolve(), hub.cache / "blobs/ab/abcd"
    shared.parent.mkdir(parents=True)
    blob.rename(shared)
    blob.symlink_to(shared)
    open_bundle(link.parent)
    blob.unlink()
    blob.symlink_to(folder / "target.data")
    with pytest.raises(EdgespecError, match="leaves the bundle"):
        open_bundle(link.parent)


def test_a_gguf_export_comes_with_the_files_that_it_names(hub, released):
    hub.publish("a/b", folder := released("gguf-v1"))
    names = {path.name for path in locate("a/b").iterdir()}
    assert names >= {path.name for path in folder.iterdir() if path.suffix in (".gguf", ".bin")}


def test_a_checkpoint_costs_one_listing_and_no_weights_once_exported(hub, tiny_source):
    hub.publish("a/b", ["model.safetensors", "m-Q4_K_M.gguf"])
    hub.publish("a/b", tiny_source, "v1")
    assert locate("hf.co/a/b@main") == "a/b" and hub.asked() == (1, [])

    def export():
        name = locate(locate("a/b@v1"))
        return CachedExport([name], silent)._entry("bundles", opened, lambda _: None)

    folder = export()
    listings, files = hub.asked()
    assert listings == 1 and "model.safetensors" in files
    shutil.rmtree(hub.cache)
    for hub.is_down in (False, True):
        assert export() == folder and hub.asked() == (1, [])


@pytest.mark.parametrize(
    "name",
    [
        *(Path("a/b"), "./a/b:Q8_0", "a/b/c:Q8_0", "a/b:", "a/b@", "a/b@../x", "a/b:../x.gguf"),
        *("a/b@x@y", "a/b:x y", "a/absent.gguf", "b:Q8_0", "", "a/b\0", "own/folder"),
    ],
)
def test_a_path_or_a_malformed_name_is_not_sent(hub, name):
    Path("own/folder").mkdir(parents=True)
    assert locate(name) is name
    with pytest.raises(EdgespecError):
        edgespec.load(name)
    assert not hub.requests


def test_the_host_tells_a_repository_from_a_folder(hub, tiny_source):
    Path("a/b").mkdir(parents=True)
    hub.publish("a/b", tiny_source)
    assert locate("hf.co/a/b") == "hf.co/a/b"


def test_local_names_do_not_import_the_hubs_library(tmp_path):
    add_to_ollama(tmp_path, "registry.ollama.ai/library/m/latest", ("model", b"GGUF"))
    script = "import sys, edgespec.names as n; n.locate('.'); n.locate('ollama:m')\n"
    script += "assert 'huggingface_hub' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("ollama:m", "registry.ollama.ai/library/m/latest"),
        ("ollama:M3.2:1b-q4_k_m", "registry.ollama.ai/library/m3.2/1b-q4_K_M"),
        ("ollama:library/m:1b", "registry.ollama.ai/library/m/1b"),
        ("ollama:me/m", "registry.ollama.ai/me/m/latest"),
        ("ollama:hf.co/a/b:Q8_0", "hf.co/a/b/Q8_0"),
    ],
)
def test_an_ollama_name_gives_its_blob(hub, tmp_path, name, place):
    blob = add_to_ollama(tmp_path, place, ("model", b"GGUF"), ("template", b"{{ .Prompt }}"))
    assert locate(name) == blob and not hub.requests


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ollama:m:tuned", "has an adapter"),
        ("ollama:m:tensors", "as one GGUF file"),
        ("ollama:m:broken", "not an Ollama manifest"),
        ("ollama:m:lost", "missing"),
        ("ollama:m", "There is ollama:m:broken, ollama:m:lost"),
        ("ollama:other", "OLLAMA_MODELS"),
        ("ollama:../m", "not of the form"),
        ("ollama:", "not of the form"),
    ],
)
def test_an_ollama_model_that_would_run_wrongly_is_refused(tmp_path, name, message):
    place = "registry.ollama.ai/library/m"
    add_to_ollama(tmp_path, f"{place}/tuned", ("model", b"GGUF"), ("adapter", b"lora"))
    add_to_ollama(tmp_path, f"{place}/tensors", ("tensor", b"one"))
    add_to_ollama(tmp_path, f"{place}/lost", ("model", b"GGUF lost")).unlink()
    (tmp_path / "ollama/manifests" / place / "broken").write_text('{"layers": [7]}')
    with pytest.raises(EdgespecError, match=message):
        locate(name)
