"""What every backend must do, whatever engine it runs on."""

import numpy as np
from scripted import script

TOKENS = np.random.default_rng(0).integers(3, 320, 3000).tolist()


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def feed(backend, tokens):
    assert len(backend.forward(tokens, range(-1, len(tokens) - 1), 0)) == 0
    backend.commit(range(len(tokens)))


def check_random_trees(backend, logits_of, tolerance, rounds=6):
    """Grows trees across calls, keeps a path of each, and sometimes rewinds."""
    random, history = np.random.default_rng(1), TOKENS[:11]
    feed(backend, history)
    for turn in range(rounds):
        count = int(random.integers(2, 25))
        tokens, cut = random.integers(3, 320, count).tolist(), int(random.integers(1, count))
        parents = [int(random.integers(max(node - 4, -1), node)) for node in range(count)]
        parts = (slice(0, cut), slice(cut, count))
        found = np.concatenate(
            [backend.forward(tokens[p], parents[p], len(tokens[p])) for p in parts]
        )
        for node in range(count):
            expected = logits_of(history + [tokens[step] for step in path_to(node, parents)])[-1]
            np.testing.assert_allclose(found[node], expected, atol=tolerance, rtol=0)
        path = path_to(int(random.integers(-1, count)), parents)
        backend.commit(path)
        history = history + [tokens[step] for step in path]
        if turn % 3 == 2:
            history = history[: backend.truncate(len(history) - 5)]
        assert backend.length == len(history)


def assert_greedy(reference, prompt, tokens, tolerance):
    """Rounding may settle a near tie the other way. A wrong token is several logits off."""
    logits = reference.logits([*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    assert (logits.max(axis=1) - logits[range(len(tokens)), tokens]).max() <= tolerance


def check_exact_speculation(model, max_tokens=24):
    """`auto` speculates, and leaves every token and log-probability, greedy or sampled."""
    prompt = TOKENS[:20]
    for sampling in ({}, {"temperature": 1, "seed": 3}):
        settings = {"raw": True, "max_tokens": max_tokens, "logprobs": 2, **sampling}
        plain = model.generate(prompt, speculate="off", **settings)
        script(model, prompt, plain.tokens, 0.8)
        fast = model.generate(prompt, **settings)
        assert 0 < fast.stats.accepted < fast.stats.drafted
        assert fast.logprobs == plain.logprobs


def check_speculation(model, reference, tolerance, max_tokens=40):
    """Right and wrong guesses, in trees, leave the reference's greedy answer."""
    prompt = TOKENS[:20]
    plain = model.generate(prompt, raw=True, max_tokens=max_tokens, speculate="off")
    script(model, prompt, plain.tokens, 0.8)
    guessed = model.generate(prompt, raw=True, max_tokens=max_tokens, speculate="suffix")
    assert 0 < guessed.stats.accepted < guessed.stats.drafted
    assert len(guessed.tokens) == max_tokens
    assert_greedy(reference, prompt, guessed.tokens, tolerance)
