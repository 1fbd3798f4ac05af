"""Damages a checkpoint's safetensors header and JSON files, then writes and runs it."""

import json
import random
import tempfile
from pathlib import Path

from tiny_models import write_bundle, write_tiny_checkpoint

import edgespec
from fuzzers.mutating import ODD_VALUES, mutate, scrambled

ODD = (*ODD_VALUES, "F16", "BF16", "I8", [64], [0, 0], [64, 0], "<|im_end|>", {"content": "<x>"})


def outcomes(_, seed):
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_tiny_checkpoint(Path(scratch) / "model", family="qwen2", num_hidden_layers=1)
        files = [*sorted(folder.glob("*.json")), *[folder / "model.safetensors"] * 6]
        while True:
            whole = (path := chance.choice(files)).read_bytes()
            path.write_bytes(damaged(whole, path.suffix == ".json", chance))
            try:
                with edgespec.load(
                    write_bundle(folder, Path(scratch) / "out").folder, threads=1
                ) as model:
                    model.generate("Hi <|im_end|>", max_tokens=3)
            except edgespec.EdgespecError:
                yield "refused"
            else:
                yield "ran"
            path.write_bytes(whole)


def damaged(whole, is_json, chance):
    start, end = (0, len(whole)) if is_json else (8, 8 + int.from_bytes(whole[:8], "little"))
    if (kind := chance.random()) < 0.25:
        return scrambled(whole[:end], chance) + whole[end:]
    if kind < 0.3:
        return whole[: chance.randrange(len(whole))]
    mutate(document := json.loads(whole[start:end]), chance, ODD)
    header = json.dumps(document).encode()
    return len(header).to_bytes(8, "little")[:start] + header + whole[end:]
