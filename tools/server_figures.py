"""Times running servers against each other, taking turns. Start each afresh, so that it is cold.

python tools/server_figures.py loop NAME=URL...
python tools/server_figures.py together PROMPTS ROUNDS NAME=URL...
python tools/server_figures.py folder MODEL

`loop` replays tools/agent_loop.json, a model-written record of a coding agent's ten steps.
`together` sends eight requests at once, or in turn to a server whose name ends in "in turn".
`folder` times a long prompt's first token in new processes, from cold and from a prompt cache.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai

import edgespec
from edgespec.prompts import even_sample, read_prompts
from edgespec.report.bench.texts import long_prompt

STEP_TOKENS, ANSWER_TOKENS, AT_ONCE, LONG_TOKENS, SHORT_CHARACTERS = 200, 96, 8, 4000, 500


def ask(url, max_tokens, messages, **fields):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions.create(
        model="any",
        messages=messages,
        max_tokens=max_tokens,
        temperature=0,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        **fields,
    )


def in_turns(servers, rounds):
    """Each round takes a server's name and URL, and returns its replies."""
    totals, named = defaultdict(Counter), [server.split("=", 1) for server in servers]
    for _, url in named:
        ask(url, 24, [{"role": "user", "content": "Describe a harbour at dawn."}])
    for number, run in enumerate(rounds):
        for name, url in named[:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            usages = [reply.usage for reply in run(name, url)]
            seconds, written = (
                time.perf_counter() - started,
                sum(u.completion_tokens for u in usages),
            )
            read = sum(u.prompt_tokens - u.prompt_tokens_details.cached_tokens for u in usages)
            totals[name].update(seconds=seconds, read=read, written=written)
            print(f"{number + 1} {name}: {seconds:.1f} s, read {read}, wrote {written}", flush=True)
    for name, total in totals.items():
        seconds, read, written = total["seconds"], total["read"], total["written"]
        print(f"{name}: {seconds:.1f} s, read {read}, wrote {written}, {written / seconds:.1f}/s")


def loop(*servers):
    record = json.loads(Path(__file__).with_name("agent_loop.json").read_text())
    messages = record["messages"]

    def step(end, _, url):
        return [ask(url, STEP_TOKENS, messages[:end], tools=record["tools"])]

    ends = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    in_turns(servers, [partial(step, end) for end in ends])


def together(path, rounds, *servers):
    short = [p for p in read_prompts(path) if len(str(p.messages)) < SHORT_CHARACTERS]
    prompts, answers = even_sample(short, AT_ONCE * int(rounds)), {}

    def batch(first, name, url):
        with ThreadPoolExecutor(1 if name.endswith("in turn") else AT_ONCE) as pool:
            asked = [prompt.messages for prompt in prompts[first :: int(rounds)]]
            replies = list(pool.map(partial(ask, url, ANSWER_TOKENS), asked))
        answers.setdefault(name, []).extend(r.choices[0].message.content for r in replies)
        return replies

    in_turns(servers, [partial(batch, first) for first in range(int(rounds))])
    first, *others = answers
    for name in others:
        same = sum(a == b for a, b in zip(answers[first], answers[name], strict=True))
        print(f"{name}: {same} of {len(prompts)} answers are those of {first}")


def first_token(source, cache):
    started = time.perf_counter()
    with edgespec.load(source, prompt_cache=cache) as model:
        loading, prompt = time.perf_counter() - started, long_prompt(model.codec, LONG_TOKENS)
        started, chunks = time.perf_counter(), model.stream(prompt, raw=True, max_tokens=32)
        first, seconds = next(chunks), time.perf_counter() - started
        return loading, seconds, [first, *chunks][-1].result


def folder(source):
    spawning = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, **spawning) as pool:
        runs = [pool.submit(first_token, source, cache).result() for _ in range(3)]
        print(f"{sum(path.stat().st_size for path in Path(cache).iterdir()) / 1e6:.0f} MB")
    for loading, seconds, result in runs:
        print(
            f"loaded in {loading:.2f} s, first token in {seconds:.2f} s, "
            f"{result.stats.cached_tokens} cached, same: {result.tokens == runs[0][2].tokens}"
        )


if __name__ == "__main__":
    {"loop": loop, "together": together, "folder": folder}[sys.argv[1]](*sys.argv[2:])
