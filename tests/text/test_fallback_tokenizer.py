"""The pure-Python tokenizer against the `tokenizers` package."""

import json
import random
import time
from pathlib import Path

import pytest
from tiny_tokenizers import write_byte_level
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import decoders as de
from tokenizers import pre_tokenizers as pre

from edgespec.errors import EdgespecError
from edgespec.integrity import OpenFile
from edgespec.prompts import builtin_prompts
from edgespec.text.fallback import read_tokenizer
from edgespec.text.tokenizer import load_tokenizer

FRAGMENTS = [
    *("the", "The", " then", "a", "aaaa", "it's", "WE'LL", "'\u017f", "'re", "e\u0301", "é", "ß"),
    *("def f(x):\n    return x[0] + 1", "{}", "->", "\\", "...", "#!/", "_", "▁", "Ġ", "<0x41>"),
    *(" ", "  ", " " * 9, "\t", "\n", "\r\n", " \n\n", "\xa0", "\u3000", "\u2028", "\x85"),
    *("\x00", "\x04", "\x1c", "\x1f", "\u200b", "\u180e", "\ufeff"),
    *("1", "42", "1234567", "3.14", "²", "½", "Ⅷ", "٣٤", "三"),
    *("日本語", "中文。", "한국어", "हिन्दी", "слово", "𠀀", "🙂", "👩\u200d👩\u200d👧", "🇫🇷", "❤️"),
    *("<s>", "</s>", "<s", "<|im_start|>", "<|im_end|>", "<|im", "<tool_call>", "<left>", "ROBOT"),
]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BEGIN = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
BOTH_ENDS = processors.TemplateProcessing(
    single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
)
MARKS = [de.Replace("▁", " "), de.ByteFallback(), de.Fuse()]
STRIPPED = de.Sequence([*MARKS, de.Strip(" ", 1, 0)])


def split_then_bytes(pattern):
    bytewise = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), bytewise])


BYTE_LEVEL = {
    "smollm2": {"pre_tokenizer": pre.Sequence([pre.Digits(True), pre.ByteLevel(False)])},
    "prefix space": {"pre_tokenizer": pre.Sequence([pre.Digits(False), pre.ByteLevel(True)])},
    "llama3": {
        "pre_tokenizer": split_then_bytes(LLAMA3_WORDS),
        "post_processor": processors.Sequence([processors.ByteLevel(), BEGIN]),
    },
    "qwen": {
        "normalizer": normalizers.NFC(),
        "pre_tokenizer": split_then_bytes(LLAMA3_WORDS.replace("{1,3}", "")),
    },
}
SENTENCEPIECE = {
    "llama2": {
        "normalizer": normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        ),
        "post_processor": BEGIN,
        "decoder": STRIPPED,
    },
    "mistral": {"pre_tokenizer": pre.Metaspace("▁", "first", False), "decoder": STRIPPED},
    "gemma": {
        "normalizer": normalizers.Replace(" ", "▁"),
        "pre_tokenizer": pre.Split(" ", "merged_with_previous"),
        "decoder": de.Sequence(MARKS),
    },
    "no byte fallback": {
        "pre_tokenizer": pre.Metaspace("▁", "always", True),
        "post_processor": BOTH_ENDS,
        "decoder": de.Metaspace(),
    },
}


def random_texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(14))) for _ in range(count)]


@pytest.fixture(scope="module", params=[*BYTE_LEVEL, *SENTENCEPIECE])
def trained(request, tmp_path_factory):
    kind, special = request.param, ["<s>", "</s>", "<unk>"]
    if kind in BYTE_LEVEL:
        tokenizer, stages = Tokenizer(models.BPE()), BYTE_LEVEL[kind] | {"decoder": de.ByteLevel()}
        alphabet = {"initial_alphabet": pre.ByteLevel.alphabet()}
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
        stages, alphabet = SENTENCEPIECE[kind], {"limit_alphabet": 50}
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=special, show_progress=False, **alphabet
    )
    tokenizer.train_from_iterator(random_texts(0, 400), trainer)
    description = json.loads(tokenizer.to_str())
    model = description["model"]
    if kind == "llama3":  # leaves words that no merge reaches
        model |= {"ignore_merges": True, "merges": model["merges"][:-100]}
    if kind in ("llama2", "mistral", "gemma"):
        model["byte_fallback"] = True
        for byte in range(256):
            model["vocab"].setdefault(f"<0x{byte:02X}>", len(model["vocab"]))
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_special_tokens(
        ["<|im_start|>", "<|im", "<tool_call>", AddedToken("<|im_end|>", rstrip=True)]
    )
    tokenizer.add_tokens([AddedToken("<left>", lstrip=True, normalized=False), "ROBOT"])
    path = tmp_path_factory.mktemp("trained") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


def assert_same(path, texts):
    ours, theirs, rng = read_tokenizer(OpenFile(Path(path))), load_tokenizer(path), random.Random(2)
    assert type(ours) is not type(theirs)
    assert (ours.size, ours.special_ids) == (theirs.size, theirs.special_ids)
    for id in range(-1, ours.size + 2):
        assert ours.token_bytes(id) == theirs.token_bytes(id), id
    for number, text in enumerate(texts):
        ids = theirs.encode(text, number % 2 == 0)
        assert ours.encode(text, number % 2 == 0) == ids, text
        for tokens in (ids, rng.choices(range(ours.size + 2), k=4)):
            assert ours.decode(tokens) == theirs.decode(tokens), tokens


def test_ids_and_text_equal_those_of_the_package(trained):
    assert_same(trained, random_texts(1, 600))


@pytest.mark.real_model
def test_smollm2_ids_and_text_equal_those_of_the_package():
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    prompts = [p.text or p.messages[-1]["content"] for p in builtin_prompts("calibration")]
    assert_same(path, [*random_texts(1, 3000), *prompts])


def test_a_long_word_takes_no_quadratic_time(trained):
    ours, theirs = read_tokenizer(OpenFile(Path(trained))), load_tokenizer(trained)
    text = "a" * 40_000 + " " * 20_000 + "<" * 10_000
    started = time.process_time()
    ids = ours.encode(text, False)
    assert time.process_time() - started < 3  # a scan for each merge takes minutes
    assert ids == theirs.encode(text, False)


def split(pattern, **settings):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return {"pre_tokenizer": step | settings}


@pytest.mark.parametrize(
    ("stages", "name"),
    [
        ({"model": {"type": "Unigram"}}, "model Unigram"),
        ({"model": {"type": "BPE", "dropout": 0.1}}, "dropout"),
        ({"normalizer": {"type": "Precompiled"}}, "normalizer Precompiled"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer Whitespace"),
        ({"post_processor": {"type": "BertProcessing"}}, "post-processor BertProcessing"),
        ({"decoder": {"type": "WordPiece"}}, "decoder WordPiece"),
        ({"decoder": None}, "no decoder"),
        (split("a", behavior="Removed"), "Removed"),
        (split("a", invert=True), "invert"),
        (split(r"\p{Han}"), "property Han"),
        (split(r"\w+"), r"\w in the pattern"),
        (split("[a-z&&b]"), "&& in the pattern"),
        ({"added_tokens": [{"content": "x", "normalized": False, "single_word": True}]}, "single_"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, stages, name):
    with pytest.raises(EdgespecError, match="pip install tokenizers") as refusal:
        read_tokenizer(OpenFile(Path(write_byte_level(tmp_path, **stages))))
    assert name in str(refusal.value)
