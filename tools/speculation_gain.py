"""Speculation's speed-up over plain decoding, where the gain is smaller than the machine's drift.

python tools/speculation_gain.py MODEL BACKEND PROMPTS COUNT

`bench` takes turns an answer at a time. Here two copies of the model do so every few tokens.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from statistics import geometric_mean

import edgespec
from edgespec.prompts import Prompt, builtin_prompts, even_sample, read_prompts
from edgespec.report.peers.contract import wait_until_idle

TURN_TOKENS = 4
MAX_TOKENS = 128


def answer_in_turns(
    methods: Iterable[tuple[edgespec.Model, str]], prompt: Prompt, **settings: object
) -> list[edgespec.Result]:
    """A method is a copy of the model, and its drafters."""
    streams, settings = {}, {"max_tokens": MAX_TOKENS} | settings
    for number, (model, speculate) in enumerate(methods):
        model.reset()
        asked = prompt.messages or prompt.text or ""
        streams[number] = model.stream(asked, speculate=speculate, **settings)
    written, results = dict.fromkeys(streams, 0), {}
    while streams:
        behind = min(streams, key=written.__getitem__)
        turn_end = written[behind] + TURN_TOKENS
        wait_until_idle()
        while behind in streams and written[behind] < turn_end:
            chunk = next(streams[behind])
            written[behind] += len(chunk.tokens)
            if chunk.result:
                results[behind] = chunk.result
                del streams[behind]
    return [results[number] for number in written]


def speed(results: list[edgespec.Result]) -> float:
    tokens = sum(len(result.tokens) - 1 for result in results)
    return tokens / sum(result.stats.decode_seconds for result in results)


def main(source: str, backend: str, path: str, count: str) -> None:
    one, other = (edgespec.load(source, backend=backend) for _ in range(2))
    # The copies swap roles, since one may lie better in memory.
    named = "draft,suffix,recycle" if one.speculation.draft else "suffix,recycle"
    roles = [[(one, "off"), (other, named)], [(other, "off"), (one, named)]]
    for prompt, models in product(builtin_prompts("benchmark")[:2], roles):
        answer_in_turns(models, prompt)  # the planner learns what a pass costs
    plain, default, changed = defaultdict(list), defaultdict(list), 0
    for prompt in even_sample(read_prompts(path), int(count)):
        off, auto = answer_in_turns(roles[len(plain[prompt.category]) % 2], prompt)
        plain[prompt.category].append(off)
        default[prompt.category].append(auto)
        changed += off.tokens != auto.tokens
        print(prompt.category, f"{speed([off]):.1f} {speed([auto]):.1f}", auto.stats, flush=True)
    gains = {category: speed(default[category]) / speed(plain[category]) for category in plain}
    for category, gain in gains.items():
        print(f"{category}: {gain:.2f}x")
    print(f"all: {geometric_mean(gains.values()):.2f}x; {changed} answers changed")
    print(f"plain: {geometric_mean(map(speed, plain.values())):.1f} tokens a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
