"""The native backend runs a GGUF file's own numbers, and needs no llama.cpp."""

import logging
import os
import random
import shutil
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from backend_checks import TOKENS
from commands import command
from gguf_files import GGUF_FAMILIES, rewrite, wide_file
from scripted import script

import edgespec
from edgespec.backends.contract import Segment
from edgespec.backends.native.extension import kernel_sets
from edgespec.errors import EdgespecError
from edgespec.export.calibrate.conversion import float_logits
from edgespec.export.pipeline import open_source
from edgespec.gguf.header import _TYPES, NATIVE_TYPES, read_header
from edgespec.gguf.tokenizer import LlamaTokenizer
from edgespec.gguf.vocabulary import PRE_TOKENIZERS, tokenizer_file
from edgespec.text.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return wide_file(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def mixed(wide):
    return rewrite(wide, wide.with_stem("mixed"), NATIVE_TYPES[::-1])


@pytest.fixture
def no_llama(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)


def test_our_table_of_types_is_the_gguf_packages():
    for number, (name, *sizes) in _TYPES.items():
        kind = gguf.GGMLQuantizationType(number)
        assert (name, *sizes) == (kind.name, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("kind", NATIVE_TYPES)
def test_each_type_keeps_its_very_values(wide, tmp_path, kind, no_llama):
    path = rewrite(wide, tmp_path / "model.gguf", [kind])
    reference = open_source(str(path))
    with edgespec.load(path) as model:
        assert model.backend == "native"
        assert np.array_equal(model.target.embeddings(range(320)), reference.read("embedding"))
        found, expected = model.logits(TOKENS[:20]), float_logits(reference, [TOKENS[:20]])
        most = model.source.facts.file_bytes * (18 / 17 if kind == "MXFP4" else 1)
        assert model.target.model.packed.size <= most
    noise = 0.003 if kind in ("F32", "F16", "BF16") else 0.05  # of int8 activations
    assert (found - expected).std() < noise * expected.std()


@pytest.mark.parametrize(("family", "overrides"), GGUF_FAMILIES)
def test_each_architecture_gives_its_checkpoints_logits(tmp_path, family, overrides):
    with edgespec.load(wide_file(tmp_path, family=family, **overrides)) as model:
        expected = float_logits(open_source(str(tmp_path)), [TOKENS[:30]])
        assert (model.logits(TOKENS[:30]) - expected).std() < 0.005 * expected.std()


def test_every_kernel_set_gives_the_same_bits(mixed, monkeypatch):
    found = set()
    for kernels in kernel_sets():
        monkeypatch.setenv("EDGESPEC_ISA", kernels)
        with edgespec.load(mixed) as model:
            found.add(model.logits(TOKENS[:70]).tobytes())
    assert len(found) == 1


@pytest.mark.parametrize("kv", [None, "auto", "int8", "zipcache"])
def test_speculation_changes_no_token(mixed, kv):
    with edgespec.load(mixed, kv=kv) as model:
        asked = {"raw": True, "max_tokens": 40, "logprobs": 0, "temperature": 0.7, "seed": 1}
        plain = model.generate(TOKENS[:20], speculate="off", **asked)
        script(model, TOKENS[:20], plain.tokens, 0.8)
        model.reset()
        guessed = model.generate(TOKENS[:20], **asked)
    assert 0 < guessed.stats.accepted < guessed.stats.drafted
    assert guessed.logprobs == plain.logprobs


def test_a_gguf_draft_gets_a_trimmed_head(mixed, no_llama):
    with edgespec.load(mixed, mixed) as model:
        draft = model.speculation.draft
        assert (draft.backend.name, draft.head_rows) == ("native", 128)
        cache = draft.backend.new_cache()
        (trimmed,) = draft.backend.run([Segment(cache, [5], [-1], 1)])
        assert np.array_equal(trimmed[0], model.logits([5])[0, draft.ranking[:128]])


def test_an_export_brings_its_draft_and_tables(exported, no_llama):
    with edgespec.load(exported) as model:
        assert (model.backend, model.speculation.draft.head_rows) == ("native", 200)
        assert model.source.tables is not None
        assert model.generate("Hi", max_tokens=9, json_schema={"type": "boolean"}).text in (
            "true",
            "false",
        )


@pytest.mark.slow
def test_running_imports_no_converter(mixed):
    code, _, imports = command("run", mixed, "Hi", "--max-tokens", 2, env=profiled())
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert code == 0 and "numpy" in imported
    assert not imported & {"gguf", "llama_cpp", "onnx", "onnxruntime", "torch", "huggingface_hub"}


def profiled():
    return os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}


def test_a_file_may_go_while_its_model_runs(mixed, tmp_path):
    with edgespec.load(path := shutil.copy(mixed, tmp_path)) as model:
        before = model.logits(TOKENS[:9])
        Path(path).write_bytes(b"")
        assert np.array_equal(model.logits(TOKENS[:9]), before)


RARE = [
    ({"kinds": ["Q4_K", "Q2_K", "Q3_K"]}, "weights of Q2_K and Q3_K"),
    ({"metadata": {"tokenizer.ggml.pre": "falcon"}}, "by the rules 'falcon'"),
    ({"metadata": {"llama.rope.scaling.type": "novel"}}, "rotary scaling 'novel'"),
    ({"metadata": {"llama.attention.clamp_kqv": 3.0}}, "setting 'llama.attention.clamp_kqv'"),
]


@pytest.mark.parametrize(("changes", "reason"), RARE)
def test_what_needs_llama_cpp_says_why(wide, tmp_path, no_llama, changes, reason):
    with pytest.raises(EdgespecError, match=rf"{reason}.*pip install '\.\[gguf\]'"):
        edgespec.load(rewrite(wide, tmp_path / "rare.gguf", **changes))


@pytest.mark.slow
def test_rare_types_go_to_llama_cpp_with_one_line(wide, tmp_path, llama, caplog):
    path = rewrite(wide, tmp_path / "rare.gguf", part_tensors=9, **RARE[0][0])
    with caplog.at_level(logging.WARNING), edgespec.load(path) as model:
        assert model.backend == "gguf" and model.generate("Hi", max_tokens=2).tokens
    (line,) = caplog.messages
    assert line.startswith("running on llama.cpp") and RARE[0][1] in line


def test_parts_run_as_the_whole_file_does(wide, mixed, tmp_path):
    first = rewrite(wide, tmp_path / "model.gguf", NATIVE_TYPES[::-1], part_tensors=8)
    with edgespec.load(first) as parts, edgespec.load(mixed) as whole:
        assert first.name == "model-00001-of-00003.gguf"
        assert np.array_equal(parts.logits(TOKENS[:9]), whole.logits(TOKENS[:9]))
        assert parts.source.facts.file_bytes > whole.source.facts.file_bytes


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda a, b, c: b.unlink(), "00002-of-00003.gguf is missing: it is part 2 of 3"),
        (lambda a, b, c: c.write_bytes(c.read_bytes()[:-99]), "00003.gguf is truncated"),
        (lambda a, b, c: b.write_bytes(c.read_bytes()), "is not part 2 of"),
        (lambda a, b, c: a.rename(a.with_name("renamed.gguf")), "one of 3 parts"),
        (lambda a, b, c: b, "not the first of its parts: name model-00001"),
    ],
)
def test_a_missing_or_wrong_part_is_named(wide, tmp_path, damage, message):
    rewrite(wide, tmp_path / "model.gguf", part_tensors=8)
    named = damage(*(parts := sorted(tmp_path.iterdir())))
    with pytest.raises(EdgespecError, match=message):
        edgespec.load(named if isinstance(named, Path) else parts[0])


@pytest.mark.parametrize(
    ("kind", "shift", "message"),
    [
        (1, -32, "overlaps 'blk.0.attn_k.weight'"),
        (1, 1 << 40, "is truncated.*'blk.0.attn_k.weight' ends at"),
        (1, 1 << 63, "is truncated"),
        (999, 0, "weights of type 999"),
    ],
)
def test_a_tensor_out_of_place_or_of_no_known_type(wide, tmp_path, no_llama, kind, shift, message):
    data, name = bytearray(wide.read_bytes()), b"blk.0.attn_k.weight"
    place = data.index(name) + len(name) + 4 + 2 * 8
    struct.pack_into("<IQ", data, place, kind, struct.unpack_from("<IQ", data, place)[1] + shift)
    (tmp_path / "a.gguf").write_bytes(data)
    with pytest.raises(EdgespecError, match=message):
        edgespec.load(tmp_path / "a.gguf")


def test_an_unknown_architecture_is_named(wide, tmp_path, no_llama):
    (tmp_path / "a.gguf").write_bytes(wide.read_bytes().replace(b"llama", b"llamb"))
    with pytest.raises(EdgespecError, match="architecture 'llamb'"):
        edgespec.load(tmp_path / "a.gguf")


@pytest.mark.parametrize("kind", NATIVE_TYPES)
def test_a_weight_that_is_not_finite_is_refused(wide, tmp_path, kind):
    def spoil(name, data):
        if name == "blk.1.ffn_up.weight":
            data[-1].view(np.uint8)[:] = 255

    with pytest.raises(EdgespecError, match=r"layers\.1\.up holds NaN"):
        edgespec.load(rewrite(wide, tmp_path / "a.gguf", [kind], change=spoil))


@pytest.mark.parametrize("rules", PRE_TOKENIZERS)
def test_text_is_split_as_llama_cpp_splits_it(wide, tmp_path, llama, rules):
    """Every pair of these characters can merge, so any other split shows."""
    letters, chance = "aAsÃ©'12./ĠĊ", random.Random(0)
    tokens = read_header(wide).metadata["tokenizer.ggml.tokens"][:259]
    merges = [f"{a} {b}" for a in letters for b in letters]
    tokens += [merge.replace(" ", "") for merge in merges]
    keys = {"pre": rules, "tokens": tokens, "merges": merges, "token_type": [3] * 3 + [1] * 400}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = rewrite(wide, tmp_path / "a.gguf", metadata=metadata | {"llama.vocab_size": 403})
    ours, theirs = load_tokenizer(tokenizer_file(read_header(path))), LlamaTokenizer(path)
    for _ in range(300):
        text = "".join(chance.choices("aaAAséÉ'112./  \n\u0301", k=chance.randint(1, 14)))
        assert ours.encode(text, True) == theirs.encode(text, True), text


def test_a_list_of_the_layers_that_have_rope_is_followed(wide, tmp_path):
    path = rewrite(
        wide, tmp_path / "a.gguf", metadata={"llama.attention.rope_pattern": [False, True]}
    )
    with edgespec.load(path) as model:
        layers = model.source.tensors.description.architecture.layers
    assert [layer.rotary for layer in layers] == [None, 0]
