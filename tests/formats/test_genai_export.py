"""`--format genai`, in stock onnxruntime-genai."""

import json

import numpy as np
import pytest
import tiny_hybrids
from tiny_hybrids import TOKENS, divergence
from tiny_models import FEW_PROMPTS, transformers_logits, write_tiny_checkpoint

import edgespec
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import open_checkpoint

genai = pytest.importorskip("onnxruntime_genai")

FLOATS = {"format": "genai", "weights": "f16", "effort": "none"}


def generator(model, **search):
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(**search)
    return genai.Generator(model, parameters)


def logits(folder, tokens):
    """A prompt, a further turn, and then a token at a time."""
    running, rows = generator(genai.Model(str(folder))), []
    for part in (tokens[:90], tokens[90:-5], *([token] for token in tokens[-5:])):
        running.append_tokens(np.array(part, np.int32))
        rows.append(running.get_output("logits")[0])
    return np.concatenate(rows)


def answers(model, prompts, count, pad):
    longest = max(map(len, prompts))
    running = generator(model, batch_size=len(prompts), max_length=longest + count)
    padded = [[*each, *[pad] * (longest - len(each))] for each in prompts]
    running.append_tokens(np.array(padded, np.int32))
    while not running.is_done():
        running.generate_next_token()
    return [running.get_sequence(i)[longest:].tolist() for i in range(len(prompts))]


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "smollm3", "granite", "ministral3"],
)
def test_it_gives_the_logits_of_transformers(family, tmp_path):
    if family in tiny_hybrids.NAMES:
        source = tiny_hybrids.write(tmp_path / "in", family)
    else:
        source = write_tiny_checkpoint(tmp_path / "in", family=family)
    folder, tokens = edgespec.export_model(source, tmp_path / "out", **FLOATS), TOKENS[:120]
    assert divergence(transformers_logits(source, tokens), logits(folder, tokens)) < 1e-5


def test_a_padded_batch_gives_each_prompts_own_answer(tiny_source, tmp_path):
    folder = edgespec.export_model(tiny_source, tmp_path / "out", **FLOATS)
    model = genai.Model(str(folder))
    pad = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]
    prompts = [TOKENS[:30], TOKENS[40:51]]
    assert answers(model, prompts, 6, pad) == [
        answers(model, [each], 6, pad)[0] for each in prompts
    ]


def test_it_holds_the_calibrated_weights_and_can_be_replaced(tmp_path):
    source = write_tiny_checkpoint(tmp_path / "in", family="smollm2")  # whose head is tied
    flags = {"calibration": FEW_PROMPTS, "tables_from_calibration": True}
    folder = edgespec.export_model(source, tmp_path / "out", format="genai", **flags)
    bundle = edgespec.export_model(source, tmp_path / "bundle", **flags)
    assert (folder / "model.onnx.data").read_bytes() == (bundle / "target.data").read_bytes()
    with edgespec.load(bundle, kv="f16") as model:
        assert divergence(model.logits(TOKENS), logits(folder, TOKENS)) < 0.01
    with pytest.raises(EdgespecError, match="a folder for onnxruntime-genai"):
        edgespec.load(folder)
    edgespec.export_model(source, folder, force=True, **FLOATS)
    (folder / "genai_config.json").write_text("{}")
    with pytest.raises(EdgespecError, match=r"genai_config\.json"):
        edgespec.export_model(source, folder, force=True, **FLOATS)


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("lfm2", {}, "recurrent"),
        ("gemma4", {}, "differ in shape"),
        ("granite", {"kv": "int8"}, "--kv"),
    ],
)
def test_what_it_cannot_hold_is_refused(family, flags, cause, tmp_path):
    with pytest.raises(EdgespecError, match=cause):
        edgespec.export_model(
            tiny_hybrids.write(tmp_path / "in", family), tmp_path / "out", **FLOATS, **flags
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.real_model
def test_its_own_tokenizer_and_template_lead_to_a_real_answer(tmp_path):
    name, chat = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "In 2024, what was the capital of France?"}],
    )
    folder = edgespec.export_model(name, tmp_path / "out", format="genai", effort="none")
    tokenizer = genai.Tokenizer(model := genai.Model(str(folder)))
    prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(chat))).tolist()
    assert prompt == open_checkpoint(name).codec.encode_prompt(chat)
    (running := generator(model, max_length=len(prompt) + 24)).append_tokens(
        np.array(prompt, np.int32)
    )
    while not running.is_done():
        running.generate_next_token()
    assert "Paris" in tokenizer.decode(running.get_sequence(0)[len(prompt) :])
