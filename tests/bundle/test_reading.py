import json
import shutil

import numpy as np
import pytest
import tiny_models

from edgespec.bundle.reading import open_bundle, read_tensor, verify_hashes
from edgespec.errors import EdgespecError

ABSENT = object()
Q = ("target", "tensors", "layers.0.q")
ARCHITECTURE = ("target", "architecture")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    checkpoint = tiny_models.write_tiny_checkpoint(tmp_path_factory.mktemp("checkpoint"))
    return tiny_models.write_bundle(checkpoint, tmp_path_factory.mktemp("bundle"), "int4")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original.folder, tmp_path / "copy")


def edit(folder, keys, value):
    document = holder = json.loads((folder / "edgespec.json").read_text())
    for key in keys[:-1]:
        holder = holder[key]
    if value is ABSENT:
        del holder[keys[-1]]
    else:
        holder[keys[-1]] = value
    (folder / "edgespec.json").write_text(json.dumps(document))


def test_a_manifest_saved_by_a_windows_editor_opens(original, folder):
    path = folder / "edgespec.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert open_bundle(folder).manifest == original.manifest


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("version",), 4, "version 4.*upgrade"),
        (("version",), ABSENT, "version must be from 1 to 3"),
        (("surprise",), 1, "unknown field, 'surprise'"),
        (("text",), ABSENT, "text is missing"),
        (("text",), [], "text must be an object"),
        (("text", "tokenizer"), "other.json", "other.json.*not among its files"),
        (("text", "tokenizer"), "\ud800", "must be text"),
        (("text", "stop_tokens"), [320], "stop_tokens"),
        (("speculation",), {"tables": "tokenizer.json", "draft_agreement": 2}, "draft_agreement"),
        (("files", "target.data", "sha256"), "00", "sha256"),
        (("target", "kv_bits"), [[8, 8]], "kv_bits"),
        (("target", "kv_bits"), [[8, 8], [8, 3]], "kv_bits"),
        (("target", "kv_bits"), [[8, 8], [8]], "must have 2 entries"),
        ((*ARCHITECTURE, "hidden"), 64.0, "hidden must be a whole number"),
        ((*ARCHITECTURE, "hidden"), 96, "embedding has shape"),
        ((*ARCHITECTURE, "heads"), True, "heads must be a whole number"),
        ((*ARCHITECTURE, "kv_heads"), 0, "kv_heads is 0"),
        ((*ARCHITECTURE, "kv_heads"), 3, "cannot share"),
        ((*ARCHITECTURE, "context"), 2**40, "context"),
        ((*ARCHITECTURE, "norm_epsilon"), float("nan"), "finite"),
        ((*ARCHITECTURE, "norm_epsilon"), 10**400, "finite"),
        ((*ARCHITECTURE, "attention_scale"), 1e300, "attention_scale"),
        ((*ARCHITECTURE, "logit_softcap"), -1, "logit_softcap"),
        ((*ARCHITECTURE, "activation"), "relu", "silu, gelu_tanh"),
        ((*ARCHITECTURE, "layers", 0, "rotary"), 1, "rotary is 1"),
        ((*ARCHITECTURE, "rotaries", 0, "frequencies"), [1.0] * 9, "frequencies"),
        (Q, ABSENT, "layers.0.q is missing"),
        ((*Q, "offset"), -64, "whole number"),
        ((*Q, "offset"), 2**40, "past the end"),
        ((*Q, "offset"), 0, "overlap"),
        ((*Q, "offset"), 8, "aligned"),
        ((*Q, "scales_offset"), 2**40, "past the end"),
        ((*Q, "scales_offset"), None, "scales"),
        ((*Q, "precision"), "f32", "is f32"),
        (("target", "tensors", "norm", "precision"), "f16", "is f16"),
        ((*Q[:2], "layers.2.q"), {"precision": "f16", "shape": [], "offset": 0}, "unknown"),
        ((*Q[:2], "trimmed_head"), {"precision": "f16", "shape": [], "offset": 0}, "only a draft"),
    ],
)
def test_a_wrong_field_is_named(folder, keys, value, message):
    edit(folder, keys, value)
    with pytest.raises(EdgespecError, match=message):
        open_bundle(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"", "not JSON", id="empty"),
        pytest.param(b"\xff\xfe", "not JSON", id="binary"),
        pytest.param(b"[]", "version", id="list"),
        pytest.param(b'{"version": 1, "version": 1}', "twice", id="repeated"),
        pytest.param(b"[" * 200_000, "nested", id="deep"),
        pytest.param(b" " * (9 << 20), "larger than 8 MB", id="huge"),
    ],
)
def test_what_is_not_a_manifest_is_refused(folder, content, message):
    (folder / "edgespec.json").write_bytes(content)
    with pytest.raises(EdgespecError, match=message):
        open_bundle(folder)


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "..\\outside", "C:x", "", "{}"])
def test_a_name_cannot_leave_the_folder(folder, name):
    outside = folder.parent / "outside"
    outside.touch()
    edit(folder, ("files", name.format(outside)), {"size": 0, "sha256": "0" * 64})
    with pytest.raises(EdgespecError, match="not a file name inside"):
        open_bundle(folder)


def test_a_link_cannot_leave_the_folder_but_may_lead_to_it(folder):
    (folder.parent / "link").symlink_to(folder)
    open_bundle(folder.parent / "link")
    moved = (folder / "tokenizer.json").rename(folder.parent / "tokenizer.json")
    (folder / "tokenizer.json").symlink_to(moved)
    with pytest.raises(EdgespecError, match="leaves the bundle"):
        open_bundle(folder)


def test_damage_is_found_by_hash_and_then_by_size(folder):
    bundle, path = open_bundle(folder), folder / "target.data"
    assert verify_hashes(bundle) == []
    content = path.read_bytes()
    path.write_bytes(content[::-1])
    assert verify_hashes(open_bundle(folder)) == ["target.data"]
    path.write_bytes(content[:-1])
    for use in (
        lambda: open_bundle(folder),
        lambda: read_tensor(bundle, bundle.manifest.target, "head"),
    ):
        with pytest.raises(EdgespecError, match=r"target\.data is truncated"):
            use()
    path.unlink()
    assert verify_hashes(bundle) == ["target.data"]
    with pytest.raises(EdgespecError, match=r"target\.data is missing"):
        open_bundle(folder)


def test_some_rows_of_a_tensor(original):
    target = original.manifest.target
    values, scales = read_tensor(original, target, "layers.1.down")
    assert (values.shape, scales.shape) == ((64, 48), (64, 3))
    some_values, some_scales = read_tensor(original, target, "layers.1.down", slice(60, 99))
    np.testing.assert_array_equal(some_values, values[60:])
    np.testing.assert_array_equal(some_scales, scales[60:])
