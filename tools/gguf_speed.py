"""Times edgespec and builds of llama-server on one GGUF file, taking turns a prompt at a time.

python tools/gguf_speed.py FILE PROMPTS COUNT TOKENS 'NAME=path/to/llama-server FLAGS' ...

A file among the FLAGS needs its absolute path.
"""

import shlex
import shutil
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean

import edgespec
from edgespec.prompts import builtin_prompts, even_sample, read_prompts
from edgespec.report.bandwidth import memory_bandwidth
from edgespec.report.peers.contract import wait_until_idle
from edgespec.report.peers.server import serving

CONTEXT = 4096


def theirs(command: str, file: str, threads: int, prompt: list[int], tokens: int) -> dict:
    program, *flags = shlex.split(command)
    words = [str(Path(shutil.which(program) or program).absolute()), *flags]
    with serving(words, Path(file), threads, CONTEXT) as server:
        server.warm_up()
        timing = server.answer(prompt, tokens)
    return {
        "prefill": (len(prompt), timing.prefill_seconds),
        "decode": (len(timing.tokens) - 1, timing.decode_seconds),
    }


def ours(model: edgespec.Model, prompt: list[int], tokens: int) -> dict:
    model.reset()
    fast = model.generate(prompt, raw=True, max_tokens=tokens)
    bandwidth = memory_bandwidth(model.hardware.threads)
    plain = model.generate(prompt, raw=True, max_tokens=tokens, speculate="off")
    bandwidth = max(bandwidth, memory_bandwidth(model.hardware.threads))
    assert fast.tokens == plain.tokens, "speculation changed a token"
    stats, steps = plain.stats, len(plain.tokens) - 1
    cache_bytes = stats.kv_bytes * (len(prompt) + steps / 2) / (len(prompt) + steps)
    read = steps * (model.source.facts.pass_bytes() + cache_bytes)
    return {
        "prefill": (len(prompt), fast.stats.prefill_seconds),
        "decode": (steps, fast.stats.decode_seconds),
        "plain decode": (steps, stats.decode_seconds),
        "plain GB a second": (read / 1e9, stats.decode_seconds),
        "plain share of bandwidth": (read / bandwidth, stats.decode_seconds),
        "tokens a pass": (steps, fast.stats.target_passes),
    }


def rate(pairs: list[tuple[float, float]]) -> float:
    return mean(done for done, _ in pairs) / mean(seconds for _, seconds in pairs)


def main(file: str, path: str, count: str, tokens: str, *peers: str) -> None:
    figures = defaultdict(lambda: defaultdict(list))
    with edgespec.load(file, backend="native") as model:
        sides = {"edgespec": partial(ours, model)}
        for name, _, command in (peer.partition("=") for peer in peers):
            sides[name] = partial(theirs, command, file, model.hardware.threads)
        # The planner learns what a pass costs, and pages are touched.
        ours(model, model.codec.encode_prompt(builtin_prompts("calibration")[0].messages), 32)
        for turn, prompt in enumerate(even_sample(read_prompts(path), int(count))):
            names, first = list(sides), turn % len(sides)
            for name in names[first:] + names[:first]:
                wait_until_idle()
                found = sides[name](model.codec.encode_prompt(prompt.messages), int(tokens))
                for figure, pair in found.items():
                    figures[name, figure][prompt.category].append(pair)
    for (name, figure), by_category in sorted(figures.items(), key=lambda item: item[0][::-1]):
        rates = {category: rate(pairs) for category, pairs in sorted(by_category.items())}
        whole = rate([pair for pairs in by_category.values() for pair in pairs])
        overall = whole if figure == "prefill" else geometric_mean(rates.values())
        print(f"{figure}, {name}: {overall:.2f};", *(f"{c} {r:.2f}" for c, r in rates.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
