"""Adapters that PEFT itself saves, against PEFT's own logits."""

import numpy as np
import pytest
import tiny_hybrids
from tiny_models import FEW_PROMPTS, edit_json, write_tiny_checkpoint

import edgespec
from edgespec.errors import EdgespecError

pytestmark = pytest.mark.slow

TOKENS = list(range(5, 45))
ADAPTERS = {
    "plain": ("llama", {"target_modules": ["q_proj", "v_proj"]}),
    "fused": ("phi3", {"target_modules": "all-linear", "use_rslora": True}),
    "DoRA": ("qwen2", {"target_modules": ["k_proj", "down_proj"], "use_dora": True}),
    "patterns": (
        "gemma2",
        {
            "target_modules": ["o_proj", "up_proj"],
            "rank_pattern": {"up_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.o_proj": 20},
        },
    ),
    "tied embedding": ("smollm2", {"target_modules": ["embed_tokens", "gate_proj"]}),
    "delta rule": ("qwen3.5", {"target_modules": "all-linear"}),
    "convolutions": ("lfm2", {"target_modules": "all-linear"}),
    "layer embeddings": ("gemma4", {"target_modules": "all-linear"}),
    "multipliers": ("granite", {"target_modules": "all-linear"}),
    "whole head": ("smollm2", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
}


def train(folder, kind="plain", seed=0):
    """Returns the base's folder, the adapter's, and PEFT's logits."""
    import peft
    import torch
    import transformers

    family, settings = ADAPTERS[kind]
    base = folder / "base"
    if family in tiny_hybrids.NAMES:
        tiny_hybrids.write(base, family)
    elif not base.exists():
        write_tiny_checkpoint(base, family=family)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter += 0.15 * torch.randn_like(parameter)
        model.save_pretrained(folder / "adapter")
        return base, folder / "adapter", model(torch.tensor([TOKENS])).logits[0].numpy()


def error_of(source, expected, **options):
    with edgespec.load(source, threads=1, **options) as model:
        return np.linalg.norm(model.logits(TOKENS) - expected) / np.linalg.norm(expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_merged_at_export_or_at_load(tmp_path, kind):
    base, adapter, expected = train(tmp_path, kind)
    flags = {"weights": "f16", "effort": "none"}
    merged = edgespec.export_model(base, tmp_path / "merged", lora=adapter, **flags)
    plain = edgespec.export_model(base, tmp_path / "plain", **flags)
    assert error_of(plain, expected) > 0.1
    assert error_of(merged, expected) < 0.01
    if ADAPTERS[kind][0] not in ("qwen3.5", "lfm2"):
        assert error_of(merged, expected, backend="onnx") < 0.01
    assert error_of(plain, expected, lora=adapter) < 0.01


@pytest.mark.parametrize("file_format", ["onnx", "gguf"])
def test_rounded_weights_take_an_adapter_too(tmp_path, file_format):
    base, adapter, expected = train(tmp_path)
    flags = {"weights": "int8", "effort": "none", "format": file_format}
    stored = edgespec.export_model(base, tmp_path / "stored", **flags)
    assert error_of(stored, expected, lora=adapter) < 0.05 < 0.1 < error_of(stored, expected)


def test_caches_tell_adapters_apart(tmp_path):
    answers = []
    for seed in (0, 1, None):
        base, adapter, _ = train(tmp_path, seed=seed or 0)
        options = {"lora": None if seed is None else adapter, "prompt_cache": tmp_path / "prompts"}
        with edgespec.load(base, **options) as model:
            result = model.generate(TOKENS * 3, raw=True, max_tokens=1, logprobs=0)
        assert result.stats.cached_tokens == 0
        answers.append(result.logprobs[0].logprob)
    assert len(set(answers)) == 3


def test_a_calibrated_export_takes_an_adapter_and_tells_its_progress(tmp_path):
    (base, adapter, expected), told = train(tmp_path), []
    flags = {"calibration": str(FEW_PROMPTS), "tables_from_calibration": True, "lora": adapter}
    bundle = edgespec.export_model(
        base, tmp_path / "out", progress=lambda *a: told.append(a), **flags
    )
    assert error_of(bundle, expected) < 0.7 * error_of(base, expected)
    assert len({stage for stage, _, _ in told}) > 2 and all(0 <= a <= b for _, a, b in told)
    with pytest.raises(EdgespecError, match="unknown setting 'colour'"):
        edgespec.export_model(base, tmp_path / "more", colour=1)
    with pytest.raises(EdgespecError, match="only the native backend"):
        edgespec.load(bundle, backend="onnx", lora=adapter)


@pytest.mark.parametrize(
    ("shape", "settings", "cause"),
    [
        ({"hidden_size": 128}, {}, "another model.*has shape"),
        ({"num_hidden_layers": 1}, {}, "another model.*lacks"),
        ({"num_hidden_layers": 3}, {}, "another model.*2 layers"),
        ({}, {"peft_type": "IA3"}, "peft_type"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({}, {"alora_invocation_tokens": [4]}, "alora_invocation_tokens"),
        ({}, {"r": "four"}, "r is"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, shape, settings, cause):
    _, adapter, _ = train(tmp_path)
    edit_json(adapter / "adapter_config.json", **settings)
    with pytest.raises(EdgespecError, match=cause):
        edgespec.load(write_tiny_checkpoint(tmp_path / "other", **shape), lora=adapter)
