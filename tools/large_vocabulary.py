"""Memory, sampling and head trimming with 128,256 tokens, on random weights.

    python tools/large_vocabulary.py export FOLDER   # needs 11 GB of disk
    python tools/large_vocabulary.py measure FOLDER

The target has Llama-3.2-3B's shape. The draft has SmolLM2-135M's layers under the same vocabulary.
"""

import json
import math
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from edgespec.bundle.manifest import Manifest
from edgespec.bundle.writing import write_manifest
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.model_writer import copy_text, round_model, write_model
from edgespec.loading import Loading
from edgespec.report.bench.memory import measure_memory
from edgespec.report.bench.passes import pass_seconds
from edgespec.report.bench.summary import Case
from edgespec.runtime.sampling import Sampler
from edgespec.runtime.settings import Settings

VOCABULARY, TRIMMED_ROWS = 128256, 32768
SHAPE_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads"),
)
TARGET, DRAFT = (3072, 8192, 28, 24, 8), (576, 1536, 30, 9, 3)
REPEATS = 21


def write_checkpoint(folder: Path, shape: tuple[int, ...]) -> None:
    hidden, ffn, layers, heads, kv_heads = shape
    keys = hidden // heads * kv_heads
    folder.mkdir(parents=True)
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "tie_word_embeddings": True}
    config |= dict(zip(SHAPE_FIELDS, shape, strict=True), max_position_embeddings=8192)
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), folder / name)
    layer = {
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"},
        **{f"self_attn.{name}_proj": (keys, hidden) for name in "kv"},
        **{f"mlp.{name}_proj": (ffn, hidden) for name in ("gate", "up")},
        **{f"{name}_layernorm": (hidden,) for name in ("input", "post_attention")},
        "mlp.down_proj": (hidden, ffn),
    }
    shards = [{"embed_tokens": (VOCABULARY, hidden), "norm": (hidden,)}]
    shards += [{f"layers.{i}.{name}": size for name, size in layer.items()} for i in range(layers)]
    random, places = np.random.default_rng(0), {}
    noise = random.normal(0, 0.02, 10_000_019).astype(np.float16)  # a prime, so no row repeats

    def weights(size: tuple[int, ...]) -> np.ndarray:
        if len(size) == 1:
            return np.ones(size, np.float16)
        return np.resize(np.roll(noise, random.integers(len(noise))), math.prod(size)).reshape(size)

    for number, shard in enumerate(shards):
        tensors = {f"model.{name}.weight": weights(size) for name, size in shard.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        places |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def export(folder: Path) -> None:
    write_checkpoint(folder / "draft-source", DRAFT)
    (bundle := folder / "draft").mkdir()
    source = open_checkpoint(str(folder / "draft-source"))
    stored = write_model(round_model(source, "target", "int4"), bundle)
    write_manifest(bundle, Manifest(stored, copy_text(source, bundle)))
    write_checkpoint(folder / "source", TARGET)
    command = ["-m", "edgespec", "export", folder / "source", "-o", folder / "target"]
    subprocess.run([sys.executable, *command], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024  # as Linux counts it
    print(f"export: peak memory {peak / 1e6:.0f} MB")


def measure_target(bundle: Path) -> None:
    prompt = list(range(256))
    _, peaks = measure_memory(Loading(str(bundle)), [Case("random", prompt)], 32)
    with Loading(bundle).open() as model:
        cache = model.generate(prompt, raw=True, max_tokens=32).stats.kv_bytes
        logits = model.logits(prompt[:REPEATS])
        sampler, steps, choices = Sampler(Settings(temperature=0.8, top_p=0.9), [], None), [], []
        for row in logits:
            steps.append(pass_seconds(model.scheduler.idle_sequence(), 1, len(prompt)))
            started = perf_counter()
            sampler.choose(row)
            choices.append(perf_counter() - started)
    weights = model.source.facts.file_bytes
    print(f"run: peak memory {peaks['random'] / 1e6:.0f} MB,", end=" ")
    print(f"for {weights / 1e6:.0f} MB of weights and {cache / 1e6:.0f} MB of KV")
    print(f"top-p: {median(choices) * 1e3:.2f} ms, beside a pass of {median(steps) * 1e3:.1f} ms")


def measure_draft(bundle: Path) -> None:
    draft, seconds = Loading(bundle).open().scheduler.idle_sequence(), {0: [], TRIMMED_ROWS: []}
    for _ in range(REPEATS):
        for rows, readings in seconds.items():
            draft.backend.trim_head(list(range(rows)))
            readings.append(pass_seconds(draft, 1, 256))
    for rows, readings in seconds.items():
        print(f"draft pass: {median(readings) * 1e3:.2f} ms with {rows or VOCABULARY} rows")


if __name__ == "__main__":
    if sys.argv[1] == "export":
        export(Path(sys.argv[2]))
    else:
        measure_target(Path(sys.argv[2]) / "target")
        measure_draft(Path(sys.argv[2]) / "draft")
