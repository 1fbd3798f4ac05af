"""The model card that an export writes."""

import shutil

import pytest
from gguf_files import rewrite, wide_file
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from model_stores import private_stores
from tiny_models import write_tiny_checkpoint

import edgespec
from edgespec import EdgespecError

FORMATS = pytest.mark.parametrize("format", ["onnx", "gguf"])
SOURCE_CARD = """---
license: other
license_name: tiny-1.0
license_link: https://example.org/terms
base_model: its/parent
---
# Tiny
"""


@pytest.fixture
def source(tiny_source, tmp_path):
    (folder := shutil.copytree(tiny_source, tmp_path / "tiny")).joinpath("README.md").write_text(
        SOURCE_CARD
    )
    return folder


def export(source, output, **flags):
    return edgespec.export_model(source, output, **{"effort": "none"} | flags)


def card_of(folder):
    return ModelCard((folder / "README.md").read_text(encoding="utf-8"))


def first_tokens(name):
    with edgespec.load(name, threads=1) as model:
        return model.generate("Hi", max_tokens=4).tokens


@FORMATS
def test_an_export_goes_to_the_hub_as_it_is(source, tmp_path, monkeypatch, format):
    with private_stores(tmp_path, monkeypatch) as hub:
        hub.publish("maker/tiny", source, "v1")
        folder = export("maker/tiny@v1", tmp_path / "out", format=format)
        front = card_of(folder).data
        assert (front.base_model, front.library_name) == ("maker/tiny", "edgespec")
        assert (front.license, front.license_name) == ("other", "tiny-1.0")
        assert front.license_link == "https://example.org/terms" and format in front.tags
        expected = first_tokens(folder)
        hub.publish("me/shared", folder)
        assert first_tokens("me/shared") == expected
        (folder / "README.md").write_text("Edited on the hub.")
        hub.publish("me/shared", folder)
        for hub.is_down in (False, True):
            assert first_tokens("me/shared") == expected


@FORMATS
def test_force_replaces_a_card_only_if_it_is_unedited(source, tmp_path, format):
    card = export(source, tmp_path / "out", format=format) / "README.md"
    written = card.read_bytes()
    card.write_bytes(b"\xef\xbb\xbf" + written.replace(b"\n", b"\r\n"))
    export(source, card.parent, format=format, force=True)
    assert card.read_bytes() == written
    for edited in (written + b"Mine.", written.replace(b"lossy", b"lousy"), b"", b"\xff"):
        card.write_bytes(edited)
        with pytest.raises(EdgespecError, match=r"README\.md"):
            export(source, card.parent, format=format, force=True)
        assert card.read_bytes() == edited and first_tokens(card.parent)
    card.unlink()
    assert first_tokens(card.parent)
    export(source, card.parent, format=format, force=True)


@pytest.mark.parametrize(
    ("content", "licence"),
    [
        (b"\xef\xbb\xbf---\r\nlicense: MIT\r\n---\r\n", "mit"),
        ("---\nlicense:\n- mit\n---".encode("utf-16"), "mit"),
        (b"---\nlicense: /home/me/terms\nlicense_link: /home/me/terms\n---\n", None),
        (b"---\nlicense: [\n---\n", None),
        (b"---\n- license\n---\n", None),
        (b"license: mit \xff", None),
    ],
)
def test_the_licence_comes_from_any_readable_card(source, tmp_path, content, licence):
    (source / "README.md").write_bytes(content)
    card = card_of(export(source, tmp_path / "out"))
    assert card.data.license == licence and "/home" not in card.content


def test_names_stay_text_and_nothing_private_is_told(tmp_path):
    source = write_tiny_checkpoint(tmp_path / "<b>`[x](y)\n# *z* {{ a }}")
    (text := tmp_path / "ledger.txt").write_text("Pelican account 4417 is overdue. " * 30)
    flags = {"draft": source, "calibration": text, "tables_from_calibration": True}
    card = card_of(export(source, tmp_path / "out", effort="quick", **flags))
    assert card.data.base_model is None
    assert not any(word in card.content for word in (tmp_path.name, "ledger", "Pelican"))
    assert "lossy" in card.text and "can be read back" in card.text
    page = MarkdownIt().render(card.text)
    assert page.count("<code>&lt;b&gt;") == 3 and page.count("<h1>") == 1
    assert not any(tag in page for tag in ("<b>", "<a ", "<em>"))


def test_a_gguf_source_gives_its_licence_and_not_its_path(tmp_path):
    metadata = {"general.name": "C:\\Users\\me\\wide", "general.license": "apache-2.0"}
    source = rewrite(wide_file(tmp_path / "wide"), tmp_path / "m.gguf", metadata=metadata)
    card = card_of(export(source, tmp_path / "out"))
    assert card.data.license == "apache-2.0" and "`wide`" in card.text
    assert "Users" not in card.content and "KL" in card.text


def test_float_weights_are_not_called_lossy(source, tmp_path):
    text = card_of(export(source, tmp_path / "out", weights="f16")).text
    assert "in f16" in text and "lossy" not in text and "not calibrated" in text
