"""Trees, batches, forks and stored prompts on recurrent state and experts: no bit may change."""

import random

import numpy as np
import pytest
import tiny_hybrids
from backend_checks import path_to
from scripted import make_speculation_cheap, script
from tiny_hybrids import NAMES, TOKENS

import edgespec
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.costs import costs_of

RECURRENT = pytest.mark.parametrize("name", ["qwen3.5", "lfm2 experts"])


@pytest.mark.parametrize("name", NAMES)
def test_every_node_of_a_tree_has_the_bits_of_plain_decoding(bundle, name):
    draw = random.Random(name)
    with edgespec.load(bundle(name, "int4"), kv="int8", threads=2) as model:
        trees, plain = CachedSequence(model.target), CachedSequence(model.target)
        trees.append(TOKENS[:50], 0)
        for token in TOKENS[:50]:
            plain.append([token], 1)
        for _ in range(8):
            tokens = draw.choices(range(3, 320), k=draw.randint(2, 24))
            parents = [draw.randint(max(node - 5, -1), node - 1) for node in range(len(tokens))]
            cut = draw.randrange(1, len(tokens))  # a draft grows its tree over several passes
            parts = slice(cut), slice(cut, None)
            found = np.concatenate(
                [trees.forward(tokens[p], parents[p], len(tokens[p])) for p in parts]
            )
            forks = {-1: plain}
            for node, parent in enumerate(parents):
                forks[node] = forks[parent].fork()
                assert np.array_equal(forks[node].append([tokens[node]], 1)[0], found[node])
            last = draw.randrange(-1, len(tokens))
            path, plain = path_to(last, parents), forks[last]
            trees.commit(path, [tokens[node] for node in path])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 3}])
def test_speculation_and_batching_change_no_token(bundle, name, sampling):
    prompts = [TOKENS[:20], TOKENS[5:150], TOKENS[:90]]
    settings = {
        "raw": True,
        "max_tokens": 40,
        "logprobs": 2,
        "logit_bias": {0: -99, 2: -99},
        **sampling,
    }
    with edgespec.load(bundle(name, "int4"), threads=2) as model:
        plain = [model.generate(prompt, speculate="off", **settings) for prompt in prompts]
        model.reset()
        script(model, prompts[0], plain[0].tokens, 0.7)
        fast = model.generate(prompts[0], speculate="suffix", **settings)
        assert 0 < fast.stats.accepted < fast.stats.drafted
        model.reset()
        together = model.generate_many(prompts, speculate="suffix", **settings)
    assert [each.logprobs for each in (fast, *together)] == [
        each.logprobs for each in (plain[0], *plain)
    ]


def test_a_hybrid_drafts_for_a_hybrid(bundle):
    with make_speculation_cheap(
        edgespec.load(bundle("qwen3.5"), bundle("qwen3.5", "int8"))
    ) as model:
        budget = model.speculation.draft.budget
        budget.repays_prefill = lambda *_, **__: True
        model.speculation.draft.trim_head(0)
        for prompt in (TOKENS[:60], TOKENS[:100], TOKENS[:30]):
            plain, fast = (
                model.generate(prompt, raw=True, max_tokens=30, speculate=s)
                for s in ("off", "draft")
            )
            assert fast.tokens == plain.tokens
            assert fast.stats.accepted > 15


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    folders = {}
    for name in ("qwen3.5", "lfm2 experts"):
        folder = tmp_path_factory.mktemp("long")
        source = tiny_hybrids.write(folder / "in", name, max_position_embeddings=4096)
        folders[name] = edgespec.export_model(source, folder / "out", effort="none")
    return folders.get


def message(role, seed, length):
    return {"role": role, "content": "".join(random.Random(seed).choices("qxzjkvw", k=length))}


def shared(model, one, other):
    pairs = enumerate(zip(model.tokenize(one), model.tokenize(other), strict=False))
    return next(i for i, (a, b) in pairs if a != b)


def answer(model, prompt):
    return model.generate(prompt, max_tokens=6, logprobs=3)


@RECURRENT
def test_a_conversation_resumes_at_its_end_and_at_earlier_messages(long, name):
    chat = [message(role, i, 200) for i, role in enumerate(["system", "user", "assistant", "user"])]
    edits = [[*chat[:kept], {"role": "user", "content": "Something else"}] for kept in (3, 1)]
    later = [*chat, message("assistant", 7, 30), message("user", 8, 30)]
    with edgespec.load(long(name)) as warm, edgespec.load(long(name)) as cold:
        size = answer(warm, chat).stats.prompt_tokens
        for prompt, cached in [
            (chat, size - 1),
            (later, size),
            *((e, shared(warm, chat, e)) for e in edits),
        ]:
            cold.reset()
            result = answer(warm, prompt)
            assert result.stats.cached_tokens == cached
            assert result.logprobs == answer(cold, prompt).logprobs


@RECURRENT
def test_a_place_where_prompts_have_forked_is_remembered(long, name):
    prompts = [[*TOKENS[:150], *[last] * 100] for last in (9, 10, 11)]
    with edgespec.load(long(name)) as model:
        results = [model.generate(each, raw=True, max_tokens=4, logprobs=3) for each in prompts]
        assert [each.stats.cached_tokens for each in results] == [0, 0, 150]
        model.reset()
        assert (
            model.generate(prompts[2], raw=True, max_tokens=4, logprobs=3).logprobs
            == results[2].logprobs
        )


@RECURRENT
@pytest.mark.parametrize("length", [225, 240, 700])
def test_a_state_outlasts_the_process(long, name, length, tmp_path):
    first, other = ([message("system", 0, length), message("user", seed, 40)] for seed in (1, 2))
    with (
        edgespec.load(long(name), prompt_cache=tmp_path) as model,
        edgespec.load(long(name)) as cold,
    ):
        size = answer(model, first).stats.prompt_tokens
        for prompt, cached in ((first, size - 1), (other, shared(model, first, other))):
            model.reset(), cold.reset()
            result = answer(model, prompt)
            assert result.stats.cached_tokens == cached
            assert result.logprobs == answer(cold, prompt).logprobs


def test_a_long_prompt_keeps_no_record_of_each_token(long):
    with edgespec.load(long("qwen3.5")) as model:
        sequence = CachedSequence(model.target)
        sequence.prefill(TOKENS * 2)
        before = model.target.cache_bytes
        for _ in range(8):
            sequence.append(TOKENS, 0)
        keys_and_values = 2 * 2 * (32 + 64)  # bytes, of one layer
        assert model.target.cache_bytes - before < 1.1 * 8 * len(TOKENS) * keys_and_values


def test_settled_tokens_cannot_be_taken_back(bundle):
    with edgespec.load(bundle("qwen3.5")) as model:
        sequence = CachedSequence(model.target)
        model.target.run([sequence.chain(TOKENS[:40], 0)])
        with pytest.raises(ValueError, match="settled"):
            sequence.cache.commit(range(10))
        sequence.commit(range(40), TOKENS[:40])
        assert [sequence.cache.reachable(length) for length in (40, 24, 23)] == [40, 24, 0]


def test_the_planner_expects_rows_to_wake_experts(bundle):
    def fourth_row(name):
        with edgespec.load(bundle(name)) as model:
            (costs := costs_of(model.target)).record(1, 100, 1.0)
            return costs.by_rows(100)[3] / costs.by_rows(100)[0]

    assert fourth_row("granite") < 1.1 < 1.25 < fourth_row("qwen3 experts")
