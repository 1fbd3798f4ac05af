import ctypes
import dataclasses
import random
import shutil
import struct

import numpy as np
import pytest
from backend_checks import TOKENS
from gguf_files import GGUF_FAMILIES, rewrite, wide_file
from tiny_models import quick_recipe, write_tiny_checkpoint
from tiny_tokenizers import write_sentencepiece
from tokenizers import Tokenizer

import edgespec
from edgespec.bundle.reading import read_tensor
from edgespec.errors import EdgespecError
from edgespec.export.calibrate.conversion import float_logits
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.pipeline import export_bundle, open_source
from edgespec.export.recipe import Recipe
from edgespec.gguf.convert.model import write_gguf
from edgespec.gguf.header import read_header
from edgespec.gguf.tokenizer import LlamaTokenizer
from edgespec.quant.grid import Quantized, dequantize


def quantised(llama, path, kind):
    parameters, result = llama.llama_model_quantize_default_params(), path.with_stem(kind)
    parameters.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert not llama.llama_model_quantize(bytes(path), bytes(result), ctypes.byref(parameters))
    return result


@pytest.mark.parametrize(("family", "overrides"), GGUF_FAMILIES)
def test_a_file_reads_back_as_the_checkpoint_that_it_came_from(family, overrides, tmp_path):
    written = open_checkpoint(str(write_tiny_checkpoint(tmp_path, family=family, **overrides)))
    write_gguf(written, tmp_path / "model.gguf")
    read = open_source(str(tmp_path / "model.gguf"))
    for ours, theirs in zip(read.architecture.rotaries, written.architecture.rotaries, strict=True):
        np.testing.assert_allclose(ours.frequencies, theirs.frequencies, rtol=1e-5)
    for field in dataclasses.fields(read.architecture):
        ours, theirs = (getattr(each.architecture, field.name) for each in (read, written))
        assert field.name == "rotaries" or ours == (
            pytest.approx(theirs) if isinstance(theirs, float) else theirs
        )
    assert sorted(read.tensor_names) == sorted(written.tensor_names)
    assert all(np.array_equal(read.read(name), written.read(name)) for name in read.tensor_names)
    assert (read.chat_template, read.stop_tokens) == (written.chat_template, written.stop_tokens)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "Q4_K_M"])
@pytest.mark.slow
def test_a_quantised_file_comes_over_exactly_or_with_its_loss(llama, kind, tmp_path):
    write_tiny_checkpoint(tmp_path, hidden_size=256, intermediate_size=256)
    write_gguf(open_checkpoint(str(tmp_path)), tmp_path / "model.gguf")
    path = quantised(llama, tmp_path / "model.gguf", kind)
    bundle = export_bundle(quick_recipe(path), tmp_path / "bundle")
    source, target = open_source(str(path)), bundle.manifest.target
    for name in (name for name in target.tensors if len(source.shape(name)) == 2):
        same = np.array_equal(
            dequantize(Quantized(*read_tensor(bundle, target, name))), source.read(name)
        )
        assert same == (source.quantized_as(name)[0] in ("Q4_0", "Q8_0")), name
    report = bundle.manifest.settings["conversion"]
    assert ("Q4_K converted to int8" if kind == "Q4_K_M" else f"{kind} exactly") in report
    assert ("KL" in report) == (kind != "Q8_0")  # a Q4_0 file's head is Q6_K
    with edgespec.load(bundle.folder) as ours, edgespec.load(path, backend="gguf") as theirs:
        assert ours.backend == "native"
        assert ours.codec.encode_prompt("Hi  you") == theirs.codec.encode_prompt("Hi  you")
        found, expected = ours.logits(TOKENS[:40]), theirs.logits(TOKENS[:40])
    assert (found - expected).std() < (0.1 if kind == "Q4_K_M" else 0.05) * expected.std()
    if kind == "Q4_K_M":
        asked = export_bundle(Recipe(str(path), weights="int4"), tmp_path / "smaller")
        assert "Q4_K converted to int4" in asked.manifest.settings["conversion"]


def test_a_sentencepiece_tokenizer_goes_there_and_back(llama, tmp_path):
    folder = write_tiny_checkpoint(tmp_path / "model", bos_token_id=0, eos_token_id=1)
    shutil.copy(write_sentencepiece(tmp_path), folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    write_gguf(open_checkpoint(str(folder)), path := tmp_path / "model.gguf")
    original, rebuilt = (
        Tokenizer.from_buffer(open_source(str(each)).tokenizer_file.read())
        for each in (folder, path)
    )
    stock, chance = LlamaTokenizer(path), random.Random(0)
    for _ in range(200):
        text = "".join(chance.choices("aabbc  é👍\n", k=chance.randint(1, 12)))
        ids = original.encode(text).ids
        assert rebuilt.encode(text).ids == stock.encode(text, True) == ids
        assert rebuilt.decode(ids) == stock.decode(ids) == text


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "kind"), [("onnx", "F16"), ("native", "Q3_K")])
def test_what_a_backend_cannot_read_goes_by_way_of_the_cache(backend, kind, tmp_path):
    path = rewrite(wide_file(tmp_path), tmp_path / "model.gguf", [kind])
    with edgespec.load(path, backend=backend, effort="none") as model:
        assert (model.backend, model.source.kind) == (backend, "bundle")
        expected = float_logits(open_source(str(path)), [TOKENS[:30]])
        assert (model.logits(TOKENS[:30]) - expected).std() < 0.5 * expected.std()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs", "Git LFS pointer"),
        (lambda data: data[:4] + struct.pack("<I", 9) + data[8:], "GGUF version 9"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "entries"),
        (lambda data: data[:2000], "ends in the key 'tokenizer"),
        (lambda data: data[:-100], "truncated"),
        (
            lambda data: data.replace(b"llama.context_length", b"other.context_length"),
            "lacks llama",
        ),
    ],
)
def test_damage_is_named_by_both_readers(float_file, tmp_path, damage, message):
    (path := tmp_path / "damaged.gguf").write_bytes(damage(float_file.read_bytes()))
    for read in (open_source, edgespec.load):
        with pytest.raises(EdgespecError, match=message):
            read(str(path))


def test_an_unknown_architecture_lists_the_known_ones(float_file, tmp_path):
    (path := tmp_path / "odd.gguf").write_bytes(float_file.read_bytes().replace(b"llama", b"llamb"))
    with pytest.raises(EdgespecError, match="'llamb', and edgespec's own are llama, qwen2"):
        open_source(str(path))


def test_a_scrambled_header_is_read_or_refused(float_file, tmp_path):
    data, chance, refused = float_file.read_bytes(), random.Random(0), 0
    end = min(tensor.offset for tensor in read_header(float_file).tensors.values())
    for _ in range(300):
        changed = bytearray(data)
        place = chance.choice((chance.randrange(900), end - 1 - chance.randrange(1800)))
        changed[place] = chance.choice((0, 1, 255, chance.randrange(256)))
        (tmp_path / "a.gguf").write_bytes(changed)
        try:
            source = open_source(str(tmp_path / "a.gguf"))
            for name in source.tensor_names:
                source.read(name)
        except EdgespecError:
            refused += 1
    assert refused > 100
