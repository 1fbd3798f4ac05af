"""Damages a bundle's manifest and tables, then loads and runs it."""

import hashlib
import json
import random
import shutil
import tempfile
from pathlib import Path

import edgespec
from edgespec.bundle.manifest import MANIFEST_NAME
from fuzzers.mutating import mutate, scrambled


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
            spoilt = scrambled(table_bytes, chance) if 0.1 < kind < 0.2 else table_bytes
            tables.write_bytes(spoilt)  # with its hash, as someone who meant harm would give it
            manifest["files"][tables.name]["sha256"] = hashlib.sha256(spoilt).hexdigest()
            for _ in range(chance.choice((1, 1, 2, 3)) if kind > 0.2 else 0):
                mutate(manifest, chance)
            changed = scrambled(text, chance) if kind < 0.1 else json.dumps(manifest).encode()
            (folder / MANIFEST_NAME).write_bytes(changed)
            kv = chance.choice((None, None, "auto", "zipcache"))
            try:
                with edgespec.load(folder, backend="native", threads=1, kv=kv) as model:
                    prompt = "Tell me about rain. " * chance.choice((1, 12))
                    model.generate(prompt, max_tokens=8, **chance.choice(ways))
            except edgespec.EdgespecError:
                yield "refused"
            else:
                yield "ran"
