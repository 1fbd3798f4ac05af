"""Speculation on a provider: its speed against plain decoding, in turns, and changed answers.

python tools/provider_figures.py BUNDLE PROMPTS PROVIDER --step-rows 1 8 [--genai FOLDER]

Each prompt is answered greedily, and then sampled. Ratios are to the first side, with a 95%
interval from resampling the prompts. A side's answers are compared with the plain ones that have
the same step_rows. FOLDER is a model for onnxruntime-genai, whose own settings pick its provider.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

import edgespec
from edgespec.prompts import even_sample, read_prompts


class Run(NamedTuple):
    tokens: list[int]
    prefill_seconds: float
    seconds: float  # for all but the first token
    passes: int


def ours(model: edgespec.Model, speculate: str, prompt: list[int], **settings: float) -> Run:
    model.reset()
    chunks, start = model.stream(prompt, raw=True, speculate=speculate, **settings), perf_counter()
    last, first = next(chunks), perf_counter()
    *_, last = last, *chunks
    seconds, result = perf_counter() - first, last.result
    return Run(result.tokens, first - start, seconds, result.stats.target_passes)


def theirs(folder: str) -> Callable[..., Run]:
    import onnxruntime_genai as genai

    model = genai.Model(folder)

    def answer(prompt: list[int], max_tokens: int, temperature: float, seed: int) -> Run:
        parameters, length = genai.GeneratorParams(model), len(prompt) + max_tokens
        sampling = {"do_sample": True, "top_k": 50, "random_seed": seed} if temperature else {}
        parameters.set_search_options(max_length=length, temperature=temperature or 1, **sampling)
        generator, start, tokens, times = genai.Generator(model, parameters), perf_counter(), [], []
        generator.append_tokens(np.array(prompt, np.int32))
        while not generator.is_done():
            generator.generate_next_token()
            tokens.append(int(generator.get_next_tokens()[0]))
            times.append(perf_counter())
        return Run(tokens, times[0] - start, times[-1] - times[0], len(tokens) - 1)

    return answer


def report(runs: dict[str, list[Run]], prompt_tokens: int) -> None:
    def speed(side: list[Run], picks: np.ndarray) -> np.ndarray:
        tokens, seconds = np.array([(len(run.tokens) - 1, run.seconds) for run in side]).T
        return tokens[picks].sum(-1) / seconds[picks].sum(-1)

    first = next(iter(runs.values()))
    every = np.arange(len(first))
    draws = np.random.default_rng(0).choice(every, (2000, len(every)))
    for name, side in runs.items():
        low, high = np.percentile(speed(side, draws) / speed(first, draws), [2.5, 97.5])
        plain = runs.get(f"{name.partition(',')[0]}, off", side)
        print(
            f"{name:28} {speed(side, every):7.1f} tokens/s,",
            f"{speed(side, every) / speed(first, every):.2f}x ({low:.2f}-{high:.2f}),",
            f"{sum(len(r.tokens) - 1 for r in side) / sum(r.passes for r in side):.2f} a pass,",
            f"prefill {prompt_tokens / sum(run.prefill_seconds for run in side):.0f},",
            f"changed {sum(a.tokens != b.tokens for a, b in zip(side, plain, strict=True))}",
            f"of {len(side)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bundle", "prompts", "provider"):
        parser.add_argument(name)
    parser.add_argument("--step-rows", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--speculate", nargs="+", default=["auto"])
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.8])
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--prompt-tokens", type=int, help="keep only so many, from the end")
    parser.add_argument("--draft-provider")
    parser.add_argument("--genai", nargs="+", default=[])
    given = parser.parse_args()
    sides = {}
    for rows in given.step_rows:
        providers = {"provider": given.provider, "draft_provider": given.draft_provider}
        model = edgespec.load(given.bundle, backend="onnx", step_rows=rows, **providers)
        for speculate in ["off", *given.speculate * (rows > 1)]:
            sides[f"{rows} rows, {speculate}"] = partial(ours, model, speculate)
    sides = {f"genai {i}": theirs(folder) for i, folder in enumerate(given.genai, 1)} | sides
    chosen = even_sample(read_prompts(given.prompts), given.count)
    prompts = [model.tokenize(each.messages)[-(given.prompt_tokens or 0) :] for each in chosen]
    for answer in sides.values():
        answer(model.tokenize("Count to twenty.")[-24:], max_tokens=16, temperature=0, seed=0)
        # CUDA's attention is planned anew for each length of prompt.
        for length in set(map(len, prompts)) if given.provider == "cuda" else ():
            answer([100] * length, max_tokens=given.max_tokens, temperature=0, seed=0)
    for temperature in given.temperatures:
        runs = defaultdict(list)
        for turn, prompt in enumerate(prompts):
            settings = {"max_tokens": given.max_tokens, "temperature": temperature, "seed": turn}
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                runs[name].append(sides[name](prompt, **settings))
        print(f"temperature {temperature}")
        report(runs, sum(map(len, prompts)))


if __name__ == "__main__":
    main()
