import subprocess
import sys

import gguf
import numpy as np
import pytest
from backend_checks import TOKENS

import edgespec
from edgespec.bundle.reading import open_bundle, read_tensor
from edgespec.errors import EdgespecError, UsageError
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.pipeline import export_bundle, export_gguf
from edgespec.export.recipe import Recipe
from edgespec.gguf.convert.model import write_stored
from edgespec.gguf.names import gguf_name
from edgespec.quant.grid import Quantized, dequantize

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = (
    "def f(x):\n\tif x >= 10:\n        return x**2  # done\r\n\n\n",
    "Nice 👍🏽 👨‍👩‍👧 🇯🇵!",
    "東京は日本の首都です。한국어, 中文",
    "a  b   c" + " " * 37 + "d \u00a0 ",
    "It's 3.14159, they'RE 2024-12-31 <|im_start|>user\nhi<|im_end|>",
)


def stock_logits(llama, path, tokens):
    model = llama.Llama(str(path), n_ctx=256, n_threads=2, logits_all=True, verbose=False)
    model.eval(tokens)
    return model.scores[: len(tokens)].copy()


@pytest.fixture(scope="module")
def bundle(recipe, tmp_path_factory):
    return export_bundle(recipe, tmp_path_factory.mktemp("bundles") / "twin")


def test_the_file_holds_the_very_values_of_the_bundle(exported, bundle):
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(exported / "target.gguf").tensors}
    target = bundle.manifest.target
    assert len(stored) == len(target.tensors)
    assert stored["blk.0.ffn_up.weight"].tensor_type.name == "Q4_0"
    for name in target.tensors:
        values, scales = read_tensor(bundle, target, name)
        wanted = values if scales is None else dequantize(Quantized(values, scales))
        tensor = stored[gguf_name("llama", name, target.architecture)]
        found = gguf.dequantize(tensor.data, tensor.tensor_type)
        if name.endswith((".q", ".k")):  # llama.cpp turns neighbours, where a bundle turns halves
            found = found.reshape(-1, 16, 2, 64).swapaxes(1, 2).reshape(wanted.shape)
        assert np.array_equal(found, wanted), name


def test_stock_llama_cpp_runs_target_and_draft_and_refuses_the_trimmed_head(
    llama, exported, bundle
):
    with edgespec.load(bundle.folder, backend="onnx") as model:
        expected = model.logits(TOKENS[:50])
    error = stock_logits(llama, exported / "target.gguf", TOKENS[:50]) - expected
    assert error.std() < 0.05 * expected.std()
    assert stock_logits(llama, exported / "draft.gguf", TOKENS[:5]).shape == (5, 320)
    with pytest.raises(ValueError, match="Failed to load"):
        stock_logits(llama, exported / "draft-trimmed.gguf", [5])


def test_what_gguf_cannot_hold_is_refused_before_the_work(source, tmp_path):
    with pytest.raises(UsageError, match="--lora-drop needs --format onnx"):
        export_gguf(Recipe(str(source), lora_drop=True), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_commands_export_inspect_and_run(llama, source, few_prompts, tmp_path):
    def command(*arguments):
        line = [sys.executable, "-m", "edgespec", *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, check=True)

    folder = tmp_path / "out"
    command("export", source, "--format", "gguf", "--calibration", few_prompts, "-o", folder)
    shown = command("inspect", folder).stdout
    assert "mostly int4" in shown and "native, because" in shown
    stderr = command("run", folder / "target.gguf", "Hi", "--max-tokens", 9).stderr
    assert "\n9 tokens" in stderr and stderr.endswith("native backend\n")
    with pytest.raises(EdgespecError, match="pass --force"):
        export_gguf(Recipe(str(source)), folder)


@pytest.mark.real_model
def test_stock_llama_cpp_reads_smollm2_as_the_original_does(llama, smol_bundle, tmp_path):
    bundle, checkpoint, path = open_bundle(smol_bundle), open_checkpoint(SMOL), tmp_path / "a.gguf"
    write_stored(path, checkpoint, bundle, bundle.manifest.target, {})
    stock = llama.Llama(str(path), vocab_only=True, verbose=False)
    assert stock.metadata["tokenizer.chat_template"] == checkpoint.chat_template
    with edgespec.load(smol_bundle, backend="onnx", kv="f16") as model:
        for text in TEXTS:
            ids = model.codec.tokenizer.encode(text, True)
            assert stock.tokenize(text.encode(), special=True) == ids
        tokens = model.codec.encode_prompt("Why is the sky blue?")
        answer = model.generate("Why is the sky blue?", max_tokens=40).tokens
        expected = model.logits(tokens + answer)[len(tokens) :]
    found = stock_logits(llama, path, tokens + answer)[len(tokens) :]
    # Both round their activations to 8 bits, each in its own way.
    assert (found - expected).std(axis=1).mean() < 0.1 * expected.std(axis=1).mean()
    assert np.mean(found.argmax(axis=1) == expected.argmax(axis=1)) >= 0.9
    for backend in ("native", "gguf"):
        with edgespec.load(path, backend=backend) as model:
            assert model.codec.encode_prompt("Why is the sky blue?") == tokens
            assert "Paris" in model.generate("What is the capital of France?", max_tokens=12).text
