"""Caches that give pages back, and the checkpoints that let them resume."""

import random

import numpy as np
import pytest
from tiny_models import write_bundle, write_tiny_checkpoint

import edgespec
from edgespec.runtime.sequence import CachedSequence

CACHES = pytest.mark.parametrize(("family", "kv"), [("llama", "auto"), ("mistral", "int8")])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folders = {}
    for family, extra in (("llama", {}), ("mistral", {"sliding_window": 100})):
        folder = tmp_path_factory.mktemp(family)
        source = write_tiny_checkpoint(
            folder / "in", family=family, max_position_embeddings=4096, **extra
        )
        folders[family] = write_bundle(source, folder / "out", "int4").folder
    return lambda family, kv: edgespec.load(folders[family], kv=kv)


def conversation(model, length):
    """Messages of about this length each, and over 2,000 tokens in all."""
    letters, messages = random.Random(0), []
    while len(messages) % 2 == 0 or len(model.codec.encode_prompt(messages)) < 2000:
        text = "".join(letters.choices("qxzjkvw", k=length))
        messages.append({"role": ("user", "assistant")[len(messages) % 2], "content": text})
    return messages


def cold(model, prompt, **settings):
    model.reset()
    return model.generate(prompt, max_tokens=8, logprobs=3, **settings)


@CACHES
@pytest.mark.parametrize("length", [10, 70, 480])
def test_a_fork_at_any_messages_end_runs_nothing_before_it_again(load, family, kv, length):
    with load(family, kv) as warm, load(family, kv) as fresh:
        messages = conversation(warm, length)
        whole = warm.codec.encode_prompt(messages)
        warm.generate(messages, max_tokens=8)
        for kept in range(len(messages) - 1, 1, -2 * (1 + len(messages) // 12)):
            edited = [*messages[:kept], {"role": "user", "content": "Something else"}]
            pairs = enumerate(zip(whole, warm.codec.encode_prompt(edited), strict=False))
            shared = next(i for i, (a, b) in pairs if a != b)
            result = warm.generate(edited, max_tokens=8, logprobs=3)
            assert result.stats.cached_tokens == shared
            assert result.logprobs == cold(fresh, edited).logprobs


@CACHES
def test_a_place_where_prompts_have_forked_is_remembered(load, family, kv):
    text = [5 + i * 7 % 300 for i in range(700)]
    prompts = [[*text, *[last] * 300] for last in (9, 10, 11)]
    with load(family, kv) as model:
        results = [model.generate(p, raw=True, max_tokens=8, logprobs=3) for p in prompts]
        assert results[1].stats.cached_tokens < 700 == results[2].stats.cached_tokens
        assert results[2].logprobs == cold(model, prompts[2], raw=True).logprobs


def test_a_sliding_windows_memory_stops_growing(load):
    with load("mistral", "int8") as model:
        sequence, held = CachedSequence(model.target), []
        for _ in range(60):
            sequence.append([7] * 64, 0)
            held.append((model.target.pages.bytes_in_use, sequence.cache.kv_bytes))
    assert held[0] < held[3] == held[-1]


def test_checkpoints_keep_to_their_budget(load):
    with load("mistral", "int8") as model:
        messages, held = conversation(model, 70), []
        for budget in (1 << 30, 100_000):
            model.target.checkpoint_bytes = budget
            own = cold(model, messages).stats.kv_bytes
            held.append(model.target.pages.bytes_in_use)
    assert held[1] < 100_000 + 3 * own < held[0]


@CACHES
def test_random_forks_and_rewinds_give_the_bits_of_a_cold_run(load, family, kv):
    luck = random.Random(1)
    with load(family, kv) as model:
        sequences = [CachedSequence(model.target, {3})]
        for _ in range(120):
            one = luck.choice(sequences)
            if luck.random() < 0.2:
                sequences = [*sequences[-3:], one.fork()]
            elif luck.random() < 0.3 or len(one.tokens) > 600:
                one.rewind(one.tokens[: luck.randint(0, len(one.tokens))])
            else:
                found = one.append(luck.choices(range(3, 90), k=luck.randint(1, 90)), 1)
                assert np.array_equal(found[0], model.logits(one.tokens)[-1])
