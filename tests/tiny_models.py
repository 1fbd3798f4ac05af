"""Tiny random checkpoints of every family, and bundles made from them."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from edgespec.bundle.manifest import Manifest
from edgespec.bundle.writing import write_manifest
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.model_writer import copy_text, round_model, write_model
from edgespec.export.recipe import Recipe

FEW_PROMPTS = Path(__file__).with_name("few_prompts.jsonl")
VOCABULARY = 320
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2
STOP_TOKENS = (2, 0)
WINDOW = 8
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

COMMON = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_ORIGINAL = "original_max_position_embeddings"
_GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "sliding_window": WINDOW,
    "tie_word_embeddings": True,
}
# Spelt as published checkpoints spell them. Between them they use every feature of a bundle.
_FAMILY_SETTINGS = {
    "llama": {"model_type": "llama"},
    "llama2": {
        "model_type": "llama",
        "num_key_value_heads": 4,
        "attention_bias": True,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "llama3": {
        "model_type": "llama",
        "rope_theta": 500.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            _ORIGINAL: 64,
        },
    },
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW, "head_dim": 24},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
        "vocab_size": VOCABULARY + 13,
    },
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 32,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, _ORIGINAL: 128},
    },
    "phi3": {
        "model_type": "phi3",
        "sliding_window": WINDOW,
        "partial_rotary_factor": 0.75,
        "max_position_embeddings": 2048,
        _ORIGINAL: 512,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
            "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
        },
    },
    "gemma2": _GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 3.0, "final_logit_softcapping": 9.0},
    "gemma3": _GEMMA
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "sliding_window_pattern": 2,
        "rope_theta": 5000.0,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "smollm2": {"model_type": "llama", "rope_theta": 100000, "tie_word_embeddings": True},
    "smollm3": {
        "model_type": "smollm3",
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "tie_word_embeddings": True,
    },
}
FAMILIES = tuple(_FAMILY_SETTINGS)

_WORDS = (
    "Ġthe Ġand Ġof Ġto Ġin Ġis Ġit Ġyou Ġthat Ġwas Ġfor Ġon Ġare Ġwith user assistant ing er ed ĠĠ "
    "Ġbe Ġhave Ġnot Ġthis Ġfrom Ġor Ġone Ġby Ġcan Ġwe Ġall Ġmy Ġdo es ly"
)


def write_tiny_checkpoint(folder, *, seed=0, family="llama", **config_overrides) -> Path:
    """A float32 checkpoint, written without torch."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = COMMON | _FAMILY_SETTINGS[family] | config_overrides
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_random_weights(config, seed), folder / "model.safetensors", {"format": "pt"})
    write_text_files(folder)
    return folder


def write_transformers_checkpoint(folder, family, **config_overrides) -> Path:
    """The same model, with its configuration and weights as transformers saves them."""
    import transformers

    config = COMMON | _FAMILY_SETTINGS[family] | config_overrides
    weights = _random_weights(config, seed=0)
    config = json.loads(json.dumps(config))  # transformers edits the nested settings
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    for name, parameter in model.named_parameters():
        parameter.detach().numpy()[...] = weights.pop(name)
    assert not weights
    model.save_pretrained(folder)
    write_text_files(Path(folder))
    return Path(folder)


def write_respelt_checkpoint(folder, source) -> Path:
    """The same model under other token ids, with other control tokens and chat template."""
    folder = Path(shutil.copytree(source, folder))
    order = [*range(len(SPECIAL_TOKENS)), *range(VOCABULARY - 1, len(SPECIAL_TOKENS) - 1, -1)]

    def reorder(weights):
        for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
            weights[name] = weights[name][order]

    edit_weights(folder, reorder)
    for path in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        path.write_text(path.read_text().replace("<|im_", "<|turn_"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids |= {token: order[id] for token, id in ids.items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def write_letter_checkpoint(folder, **config_overrides) -> Path:
    """Its tokenizer has no merges, so that it spells a word in several tokens."""
    folder = write_tiny_checkpoint(folder, seed=5, **config_overrides)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    letters = [token for token, id in tokenizer["model"]["vocab"].items() if 2 < id < 259]
    ids = {token: id for id, token in enumerate([*SPECIAL_TOKENS, *reversed(letters)])}
    tokenizer["model"] |= {"vocab": ids, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def quick_recipe(target, draft=None, **flags):
    """An export that answers a few prompts, and not all the built-in ones."""
    names = str(target), draft and str(draft)
    return Recipe(*names, calibration=FEW_PROMPTS, tables_from_calibration=True, **flags)


def edit_weights(folder, change):
    """`change` edits the dictionary of tensors in place."""
    weights = load_file(Path(folder) / "model.safetensors")
    change(weights)
    save_file(weights, Path(folder) / "model.safetensors", {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def transformers_logits(folder, tokens) -> np.ndarray:
    """The reference: float32 [tokens, vocabulary]."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].numpy()


def write_bundle(checkpoint_folder, folder, precision="f16"):
    """A bundle that holds only a target, with no calibration."""
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = open_checkpoint(str(checkpoint_folder))
    target = write_model(round_model(checkpoint, "target", precision), folder)
    target = dataclasses.replace(target, fingerprint=checkpoint.fingerprint)
    return write_manifest(folder, Manifest(target, copy_text(checkpoint, folder)))


def _random_weights(config, seed):
    random = np.random.default_rng(seed)
    kind, hidden, ffn = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    widths = {"q": config["num_attention_heads"] * head_dim}
    widths["k"] = widths["v"] = config["num_key_value_heads"] * head_dim
    is_gemma = kind.startswith("gemma")

    def normal(shape, deviation, mean=0.0):
        # Exact in float16, so that an f16 bundle holds the very same model.
        values = mean + deviation * random.standard_normal(shape, np.float32)
        return values.astype(np.float16).astype(np.float32)

    def matrix(rows, columns, gain=1.0):
        return normal((rows, columns), gain * columns**-0.5)

    def norm(width):
        return normal(width, 0.2, 0.0 if is_gemma else 1.0)

    # Random signs in the last norm stop a tied head from predicting its own input for ever.
    signs = random.choice(np.float32([-1, 1]), hidden)
    weights = {
        "model.embed_tokens.weight": matrix(config["vocab_size"], hidden, 1 if is_gemma else 3),
        "model.norm.weight": 3 * signs - 1 if is_gemma else signs * norm(hidden),
    }
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = matrix(config["vocab_size"], hidden, 3)
    # Short rows for the special tokens and the padding, so that greedy answers run to their limit.
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    for rows in (head[: len(SPECIAL_TOKENS)], head[VOCABULARY:]):
        rows[...] = (rows / 4).astype(np.float16)

    for index in range(config["num_hidden_layers"]):
        layer = {"input_layernorm": norm(hidden), "post_attention_layernorm": norm(hidden)}
        if kind == "phi3":
            layer["self_attn.qkv_proj"] = matrix(sum(widths.values()), hidden, 1.3)
            layer["mlp.gate_up_proj"] = matrix(2 * ffn, hidden)
        else:
            layer |= {f"self_attn.{p}_proj": matrix(n, hidden, 1.3) for p, n in widths.items()}
            layer |= {f"mlp.{part}_proj": matrix(ffn, hidden) for part in ("gate", "up")}
        layer["self_attn.o_proj"] = matrix(hidden, widths["q"], 0.3)
        layer["mlp.down_proj"] = matrix(hidden, ffn)
        if is_gemma:
            layer |= {f"{side}_feedforward_layernorm": norm(hidden) for side in ("pre", "post")}
        if kind in ("qwen3", "gemma3_text"):
            layer |= {f"self_attn.{part}_norm": norm(head_dim) for part in "qk"}
        weights |= {f"model.layers.{index}.{name}.weight": value for name, value in layer.items()}
        biased = widths if kind == "qwen2" else {}
        if config.get("attention_bias"):
            biased = widths | {"o": hidden}
        for part, width in biased.items():
            weights[f"model.layers.{index}.self_attn.{part}_proj.bias"] = normal(width, 0.1)
    return weights


def write_text_files(folder):
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = []
    for word in _WORDS.split():
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens and len(tokens) < VOCABULARY:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    assert len(tokens) == VOCABULARY
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": CHAT_TEMPLATE})
    )
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_TOKENS}))
    (folder / "LICENSE").write_text("Random weights, free for any use.\n")
