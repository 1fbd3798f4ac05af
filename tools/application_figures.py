"""What prompt reuse, a JSON schema and a long prompt cost. Both sides of a ratio take turns.

python tools/application_figures.py BUNDLE
"""

import sys
from statistics import median

import edgespec
from edgespec.device import peak_memory_bytes
from edgespec.prompts import builtin_prompts

REPEATS = 5
QUESTIONS = [p.messages[-1] for p in builtin_prompts("benchmark") if p.category in ("chat", "qa")]
TEXT = {"type": "string", "maxLength": 60}
FIELDS = {"name": TEXT, "country": TEXT, "population": {"type": "integer"}, "known_for": TEXT}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
SCHEMA |= {"additionalProperties": False}


def tenth_turn(model: edgespec.Model) -> None:
    chat, warm, cold = [], [], []
    for turn in range(9):
        chat.append(QUESTIONS[turn % len(QUESTIONS)])
        chat.append({"role": "assistant", "content": model.generate(chat, max_tokens=64).text})
    for _ in range(REPEATS):
        model.generate(chat[:-1], max_tokens=64)
        warm.append(model.generate([*chat, QUESTIONS[0]], max_tokens=1).stats.prefill_seconds)
        model.reset()
        cold.append(model.generate([*chat, QUESTIONS[0]], max_tokens=1).stats.prefill_seconds)
    print(f"tenth turn: first token {median(cold) / median(warm):.1f}x sooner than from cold")


def schema(model: edgespec.Model) -> None:
    ratios = []
    for city in ("Lisbon", "Osaka", "Nairobi", "Quito", "Oslo") * 3:
        prompt, speeds = f"Describe {city} as JSON with the keys {', '.join(FIELDS)}.", []
        for keywords in ({"json_schema": SCHEMA}, {"speculate": "off"}):
            model.reset()
            speeds.append(model.generate(prompt, max_tokens=64, **keywords).stats.tokens_per_second)
        ratios.append(speeds[0] / speeds[1])
    print(f"schema: {median(ratios):.2f}x the speed of plain, unconstrained decoding")


def long_prompt(model: edgespec.Model) -> None:
    for length in (400, 4000):
        model.reset()
        stats = model.generate(range(length), raw=True, max_tokens=8).stats
        print(f"{length} prompt tokens: {stats.prefill_seconds:.2f} s,", end=" ")
        print(f"KV {stats.kv_bytes / 1e6:.0f} MB, peak memory {peak_memory_bytes() / 1e6:.0f} MB")


if __name__ == "__main__":
    for measure in (long_prompt, tenth_turn, schema):
        with edgespec.load(sys.argv[1]) as loaded:
            measure(loaded)
