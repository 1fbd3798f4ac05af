"""A GGUF file's ids and end tokens are llama.cpp's, in both directions."""

import json
import sys

import pytest
from tiny_models import edit_json, write_tiny_checkpoint
from tiny_tokenizers import write_byte_level, write_sentencepiece

from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.pipeline import open_source
from edgespec.gguf import keys, vocabulary
from edgespec.gguf.convert import model as gguf_model
from edgespec.gguf.header import GgufHeader, read_header
from edgespec.text.tokenizer import load_tokenizer

PHI = ["<unk>", "<|endoftext|>", "<|user|>", "<|end|>"]
TEMPLATE = "{% for m in messages %}<|user|>\n{{ m.content }}<|end|>\n{% endfor %}"
TEXT = "<|user|>\nab a<|end|>\n<|endoftext|> a"


def checkpoint(folder, write, markers, stripping=(), template=TEMPLATE, **stages):
    write_tiny_checkpoint(folder, eos_token_id=1)
    (folder / "generation_config.json").unlink()
    write(folder).replace(path := folder / "tokenizer.json")
    saved = json.loads(path.read_text())
    added, first = saved["added_tokens"], len(saved["model"]["vocab"])
    added += [added[0] | {"id": id, "content": text} for id, text in enumerate(markers, first)]
    added = [token | {"rstrip": token["content"] in stripping} for token in added]
    edit_json(path, added_tokens=added, **stages)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return open_checkpoint(str(folder))


def stock(path):
    from edgespec.gguf.tokenizer import LlamaTokenizer

    return LlamaTokenizer(path)


@pytest.mark.parametrize("strips", [True, False])
@pytest.mark.parametrize("name", ["Phi-3-mini", "my-model"])
def test_markers_strip_spaces_as_in_the_checkpoint(llama, tmp_path, name, strips):
    source = checkpoint(tmp_path / name, write_sentencepiece, PHI, PHI[2:] * strips)
    gguf_model.write_gguf(source, path := tmp_path / "model.gguf")
    expected = load_tokenizer(source.tokenizer_file).encode(TEXT, False)
    assert stock(path).encode(TEXT, False) == expected
    assert load_tokenizer(open_source(str(path)).tokenizer_file).encode(TEXT, False) == expected


def test_a_space_that_only_opens_a_text_is_refused(tmp_path):
    first = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    source = checkpoint(tmp_path, write_sentencepiece, PHI, normalizer=None, pre_tokenizer=first)
    with pytest.raises(EdgespecError, match="Metaspace"):
        gguf_model.check_writable(source)


def test_every_end_token_of_llama_cpps_is_kept(llama, tmp_path):
    markers = [
        *PHI,
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end_of_text|>",
        "<|fim_pad|>",
        "<|file_sep|>",
        "<|x|>",
    ]
    gguf_model.write_gguf(
        checkpoint(tmp_path, write_byte_level, markers), path := tmp_path / "m.gguf"
    )
    assert sorted(open_source(str(path)).stop_tokens) == stock(path).stop_tokens
    assert len(stock(path).stop_tokens) == 8


def test_more_end_tokens_than_llama_cpp_has_keys_for_are_kept(llama, tmp_path):
    import edgespec

    folder = write_tiny_checkpoint(tmp_path / "model", eos_token_id=[2, 0, 50, 60, 70])
    gguf_model.write_gguf(open_checkpoint(str(folder)), path := tmp_path / "model.gguf")
    assert set(open_source(str(path)).stop_tokens) == {0, 2, 50, 60, 70}
    with edgespec.load(path) as model:
        assert set(model.codec.stop_tokens) == {0, 2, 50, 60, 70}


HARMONY = ["<|end|>", "<|return|>", "<|call|>", "<|channel|>", "<|message|>"]
GEMMA = ["<|turn>", "<turn|>", "<|tool_response>", '<|"|>']
MARKING = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def names(source, ids):
    return {source.codec.tokenizer.token_bytes(id).decode() for id in ids}


def test_the_end_of_a_harmony_message_ends_no_answer(tmp_path):
    last = "{{ '<|return|>' if not add_generation_prompt }}{# <|call|> #}"
    template = TEMPLATE.replace("<|end|>", "<|end|>" + last)
    source = checkpoint(tmp_path, write_byte_level, HARMONY, template=template)
    assert names(source, source.stop_tokens) == {"</s>", "<|call|>"}
    gguf_model.write_gguf(source, path := tmp_path / "model.gguf")
    ends = vocabulary.end_tokens(read_header(path))
    assert names(source, ends) == {"</s>", "<|call|>", "<|return|>"}


@pytest.fixture
def gemma(tmp_path):
    template = TEMPLATE.replace("<|user|>", "<|turn>").replace("<|end|>", "<turn|>")
    template += "{# <|tool_response> #}"
    source = checkpoint(tmp_path, write_sentencepiece, GEMMA, template=template, normalizer=MARKING)
    gguf_model.write_gguf(source, path := tmp_path / "model.gguf")
    return source, path, 'ab  ab\n\né<|turn> a<|"|>'


def test_gemma_4s_file_can_be_written_again(gemma, tmp_path):
    gguf_model.write_gguf(open_source(gemma[1]), again := tmp_path / "again.gguf")
    for key in ("tokenizer.ggml.model", "tokenizer.ggml.merges"):
        assert read_header(again).metadata[key] == read_header(gemma[1]).metadata[key]


@pytest.mark.parametrize("has_library", [True, False])
def test_gemma_4s_tokenizer_comes_back_from_its_file(gemma, monkeypatch, has_library):
    source, path, text = gemma
    expected, header = source.codec.tokenizer.encode(text, True), read_header(path)
    assert header.metadata["tokenizer.ggml.model"] == "gemma4"
    assert names(source, source.stop_tokens) == {"</s>", "<turn|>", "<|tool_response>"}
    if not has_library:
        monkeypatch.setitem(sys.modules, "tokenizers", None)
    rebuilt = load_tokenizer(vocabulary.tokenizer_file(header))
    assert rebuilt.encode(text, True) == expected
    assert rebuilt.decode(expected) == text.replace("<|turn>", "")


def test_llama_cpp_reads_gemma_4s_tokenizer_and_shows_its_quotes(llama, gemma):
    source, path, text = gemma
    assert stock(path).encode(text, True) == (ids := source.codec.tokenizer.encode(text, True))
    assert not stock(path).added[ids[-1]].special


def test_html_is_text_in_gemma_4(gemma):
    metadata = dict(read_header(gemma[1]).metadata)
    del metadata[keys.STOP_TOKENS], metadata["tokenizer.ggml.eos_token_id"]
    metadata["tokenizer.ggml.token_type"][1] = vocabulary.TokenType.NORMAL.value
    header = GgufHeader(gemma[1], metadata, {})
    assert names(gemma[0], vocabulary.end_tokens(header)) == {"<turn|>", "<|tool_response>"}
    assert load_tokenizer(vocabulary.tokenizer_file(header)).decode([1]) == "</s>"
