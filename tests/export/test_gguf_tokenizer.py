import ctypes
import json
from contextlib import closing

import gguf
import pytest
from tiny_models import CHAT_TEMPLATE, VOCABULARY, write_tiny_checkpoint
from tokenizers import Regex, Tokenizer, pre_tokenizers, processors

from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.gguf.convert.model import GgufUnsupported, write_gguf
from edgespec.report.peers.llama_api import Attention, Weights, library
from edgespec.text.fallback import read_tokenizer

TEXTS = (
    "def area(r):\n\tif r <= 0:  # none\n        return None\n    return 3.14159 * r**2\n",
    "It's 2025: we've 1234567 and I'LL do it",
    "family 👨‍👩‍👧, flag 🇯🇵, thumbs 👍🏽!",
    "你好世界。日本語のテキスト、한국어 문장",
    "   runs    of      spaces \n\n\n and   12  ends   ",
    "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n",
)
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35_SPLIT = (
    LLAMA3_SPLIT.replace("{1,3}", "")
    .replace(r"\p{L}+", r"[\p{L}\p{M}]+")
    .replace(r"\s\p{L}", r"\s\p{L}\p{M}")
)


def split_by_case(ending, digits):
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [rf"[^\r\n\p{{L}}\p{{N}}]?{upper}{a}{lower}{b}{ending}" for a, b in ("*+", "+*")]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


def assert_same_tokens(checkpoint, path):
    pytest.importorskip("llama_cpp")
    original = Tokenizer.from_buffer(checkpoint.tokenizer_file.read())
    with closing(Weights(path)) as weights:
        vocabulary = library().llama_model_get_vocab(weights.handle)
        for text in TEXTS:
            data, ids = text.encode(), (ctypes.c_int32 * 256)()
            count = library().llama_tokenize(vocabulary, data, len(data), ids, 256, True, True)
            assert ids[:count] == original.encode(text).ids


def metadata(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def checkpoint_that_splits_at(folder, pattern, ignore_merges=False, adds_bos=False, invert=False):
    path = write_tiny_checkpoint(folder) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "removed" if invert else "isolated", invert),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )
    description = json.loads(tokenizer.to_str())
    description["model"]["ignore_merges"] = ignore_merges
    path.write_text(json.dumps(description))
    return open_checkpoint(str(folder))


@pytest.mark.real_model
def test_llama_cpp_tokenises_as_smollm2_does(tmp_path):
    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    write_gguf(checkpoint, tmp_path / "model.gguf")
    assert_same_tokens(checkpoint, tmp_path / "model.gguf")


RULES = {
    "llama-bpe": (LLAMA3_SPLIT, {"ignore_merges": True, "adds_bos": True}),
    "smaug-bpe": (LLAMA3_SPLIT, {"invert": True}),  # as Granite 4 has it
    "qwen2": (LLAMA3_SPLIT.replace("{1,3}", ""), {}),
    "qwen35": (QWEN35_SPLIT, {}),
    "tekken": (split_by_case("", r"\p{N}"), {"ignore_merges": True}),
    "gpt-4o": (split_by_case(LLAMA3_SPLIT[:28] + "?", r"\p{N}{1,3}"), {"ignore_merges": True}),
}


@pytest.mark.parametrize("name", RULES)
def test_the_pre_tokenizer_is_named_from_its_rules(tmp_path, name):
    checkpoint = checkpoint_that_splits_at(tmp_path, RULES[name][0], **RULES[name][1])
    in_python = read_tokenizer(checkpoint.tokenizer_file)
    for text in TEXTS:
        assert in_python.encode(text, True) == checkpoint.codec.tokenizer.encode(text, True)
    write_gguf(checkpoint, tmp_path / "model.gguf")
    assert metadata(tmp_path / "model.gguf")["tokenizer.ggml.pre"] == name
    assert_same_tokens(checkpoint, tmp_path / "model.gguf")


def test_template_end_tokens_and_padding_rows_are_described(tmp_path):
    folder = write_tiny_checkpoint(tmp_path, vocab_size=VOCABULARY + 5)
    write_gguf(open_checkpoint(str(folder)), tmp_path / "model.gguf")
    fields = metadata(tmp_path / "model.gguf")
    assert fields["tokenizer.chat_template"] == CHAT_TEMPLATE
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (2, 0)
    assert fields["tokenizer.ggml.token_type"][VOCABULARY:] == [gguf.TokenType.UNUSED] * 5


def test_unknown_splitting_is_refused_or_left_out_but_never_guessed(tmp_path):
    checkpoint, path = checkpoint_that_splits_at(tmp_path, r"\w+"), tmp_path / "model.gguf"
    with pytest.raises(GgufUnsupported, match=r"tokenizer\.json"):
        write_gguf(checkpoint, path)
    write_gguf(checkpoint, path, needs_tokenizer=False)
    assert metadata(path)["tokenizer.ggml.model"] == "none"

    pytest.importorskip("llama_cpp")
    with closing(Weights(path)) as weights:
        logits = weights.context(Attention(False, "f16"), size=32, threads=1).run([5, 6])
        assert logits.shape == (1, VOCABULARY)
