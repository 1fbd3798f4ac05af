"""Damages a bundle's manifest and tables at random, then loads and runs it.

Only EdgespecError may come out. For a long run: python tests/fuzz_bundle.py BUNDLE SECONDS [SEED]
"""

import copy
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import edgespec
from edgespec.bundle.manifest import MANIFEST_NAME

ODD_VALUES = (
    *(None, True, 0, 1, -1, 2, 4, 8, 16, 31, 32, 64, 255, 2**24, 2**31 - 1, 2**31, 2**64, 10**400),
    *(0.5, -0.0, 1e-45, 1e38, 1e308, float("inf"), float("nan")),
    *("", "int4", "int8", "f16", "f32", "gelu_tanh", "target.data", "tokenizer.json", "\ud800"),
    *("../outside", "/", "a\0b", "x" * 5000, [], {}, [[4, 4]], [[[]]], {"": {}}),
)


def mutate(manifest, chance):
    """Changes one value, found by a random walk, which favours the few shallow fields."""
    holder = manifest
    while True:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        value = holder[key]
        if not (isinstance(value, dict | list) and value and chance.random() < 0.9):
            break
        holder = value
    siblings = list(holder.values()) if isinstance(holder, dict) else holder
    kind = chance.randrange(6)
    if kind == 0:
        del holder[key]
    elif kind == 1:
        holder[key] = copy.deepcopy(chance.choice(siblings))
    elif kind < 4 and isinstance(value, int | float):
        holder[key] = chance.choice((value + 1, value - 1, value * 2, value // 2, value + 64))
    else:
        holder[key] = copy.deepcopy(chance.choice(ODD_VALUES))


def scrambled(content, chance):
    changed = bytearray(content)
    for _ in range(chance.randint(1, 4)):
        changed[chance.randrange(chance.choice((32, len(changed))))] = chance.randrange(256)
    return changed


def outcomes(bundle, seed):
    """Yields "ran" or "refused" for one damaged copy after another."""
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(bundle, Path(scratch) / "bundle")
        text = (folder / MANIFEST_NAME).read_bytes()
        tables = folder / json.loads(text)["speculation"]["tables"]
        table_bytes = tables.read_bytes()
        ways = [{}, {}, {"early_exit": "skipdecode"}, {"speculate": "self"}]
        if json.loads(text)["early_exit"].get("adapters"):
            ways.append({"early_exit": "lora-drop"})
        while True:
            manifest, kind = json.loads(text), chance.random()
            for _ in range(chance.choice((1, 1, 2, 3)) if kind > 0.2 else 0):
                mutate(manifest, chance)
            changed = scrambled(text, chance) if kind < 0.1 else json.dumps(manifest).encode()
            (folder / MANIFEST_NAME).write_bytes(changed)
            tables.write_bytes(scrambled(table_bytes, chance) if 0.1 < kind < 0.2 else table_bytes)
            kv = chance.choice((None, None, "auto", "zipcache"))
            try:
                with edgespec.load(folder, backend="native", threads=1, kv=kv) as model:
                    prompt = "Tell me about rain. " * chance.choice((1, 12))
                    model.generate(prompt, max_tokens=8, **chance.choice(ways))
            except edgespec.EdgespecError:
                yield "refused"
            else:
                yield "ran"


if __name__ == "__main__":
    counts, end = Counter(), time.monotonic() + float(sys.argv[2])
    for outcome in outcomes(sys.argv[1], int(sys.argv[3]) if sys.argv[3:] else 0):
        counts[outcome] += 1
        if time.monotonic() > end:
            break
    print(dict(counts))
