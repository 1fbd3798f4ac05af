"""Writes a checkpoint with random weights in the shape of a published model, for timing.

    python tools/published_shapes.py NAME FOLDER [TOKENIZER]

TOKENIZER is a folder or a model on the hub whose tokenizer has no more tokens than the shape.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion


def sizes(hidden: int, ffn: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict:
    return {
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
    }


def convolutions(layers: int, but: set[int]) -> dict:
    return {"layer_types": ["full_attention" if i in but else "conv" for i in range(layers)]}


SHAPES = {
    "Qwen3.5-2B": sizes(2048, 6144, 24, 8, 2, 248320)
    | {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_value_heads": 16}
    | {"rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}},
    "gemma-4-E2B": sizes(1536, 6144, 35, 8, 1, 262144)
    | {"model_type": "gemma4_text", "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
    | {"final_logit_softcapping": 30.0},
    "LFM2-1.2B": sizes(2048, 12288, 16, 32, 8, 65536)
    | convolutions(16, but={2, 5, 8, 10, 12, 14})
    | {"model_type": "lfm2"},
    "LFM2-8B-A1B": sizes(2048, 7168, 24, 32, 8, 65536)
    | convolutions(24, but={2, 6, 10, 14, 18, 21})
    | {"model_type": "lfm2_moe", "moe_intermediate_size": 1792, "num_dense_layers": 2}
    | {"num_experts": 32, "num_experts_per_tok": 4},
}


def main(name: str, path: str, text: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    folder, tokenizer = Path(path), transformers.AutoTokenizer.from_pretrained(text)
    ends = {f"{end}_token_id": getattr(tokenizer, f"{end}_token_id") for end in ("bos", "eos")}
    config = transformers.AutoConfig.for_model(**SHAPES[name], **ends)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder), tokenizer.save_pretrained(folder)
    shards, places, random = defaultdict(dict), {}, np.random.default_rng(0)
    for key, tensor in revert_weight_conversion(model, model.state_dict()).items():
        if key != "lm_head.weight":
            shards["-".join(key.split(".")[:3])][key] = tensor.shape
    noise = random.normal(0, 0.02, 10_000_019).astype(np.float16)  # a prime, so no row repeats

    def weights(key: str, shape: torch.Size) -> torch.Tensor:
        if "norm" in key or key.endswith("scalar"):
            return torch.ones(shape, dtype=torch.float16)
        start = random.integers(len(noise))
        values = np.resize(np.roll(noise, start), shape.numel()).reshape(shape)
        return torch.from_numpy(values)

    for number, shard in enumerate(shards.values(), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({key: weights(key, shape) for key, shape in shard.items()}, folder / file)
        places |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


if __name__ == "__main__":
    main(*sys.argv[1:])
