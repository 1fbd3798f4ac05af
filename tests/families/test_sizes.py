"""The sizes that `max_memory` and `estimate` reckon with, against those that the kernels take."""

import random

import pytest

import edgespec
from edgespec.backends.native import sizes
from edgespec.backends.top import log_softmax
from edgespec.bundle.layout import with_cache
from edgespec.runtime.footprint import Footprint
from edgespec.runtime.sequence import CachedSequence

NAMES = ["granite", "gemma4", "gpt-oss", "qwen3.5", "qwen3.5 uneven", "lfm2 experts"]


@pytest.mark.parametrize("kv", ["f16", "int8", "int4", "zipcache"])
@pytest.mark.parametrize("name", NAMES)
def test_a_conversation_takes_no_more_than_is_allowed_for(bundle, name, kv):
    draw = random.Random(name)
    with edgespec.load(bundle(name), kv=kv, threads=1) as model:
        stored, backend = with_cache(model.source.tensors.description, kv), model.target
        sequence, most = CachedSequence(backend, {2}), 0
        assert sequence.cache.kv_bytes == 0
        while len(sequence.tokens) < 400:
            sequence.append([*draw.choices(range(3, 300), k=draw.randrange(60)), 2], 0)
            sequence.forward([5] * 32, range(-1, 31), 1)
            most = max(most, backend.cache_bytes)
            sequence.commit([], [])
        logits = 2 * 4 * 32 * stored.architecture.vocabulary
        assert 0 < most <= Footprint([stored]).conversation(len(sequence.tokens)) - logits
        assert sizes.weight_bytes(stored) == pytest.approx(backend.model.packed.size, rel=0.1)


def test_a_hybrid_scores_as_its_logits_say(bundle):
    prompt, choices = list(range(5, 105)), [[7, 8, 9], list(range(20, 90)), [7, 3]]
    with edgespec.load(bundle("qwen3.5")) as model:
        rows = [log_softmax(model.logits(prompt + each)[99:-1]) for each in choices]
        expected = [r[range(len(c)), c].sum() for r, c in zip(rows, choices, strict=True)]
        assert model.score(prompt, choices, raw=True) == pytest.approx(expected, abs=1e-3)
