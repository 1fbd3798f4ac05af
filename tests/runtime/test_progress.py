"""What `progress` hears, and on which thread."""

import asyncio
import threading
from collections import defaultdict

import pytest

import edgespec
from edgespec.errors import UsageError

PROMPT = list(range(5, 205))
SETTINGS = {"raw": True, "max_tokens": 12, "logit_bias": {0: -99, 2: -99}}


class Listener(defaultdict):
    def __init__(self):
        super().__init__(list)

    def __call__(self, stage, done, total):
        assert threading.current_thread() is threading.main_thread()
        assert type(done) is type(total) is int and 0 <= done <= total
        self[stage].append(done / total)

    def finished(self):
        return [stage for stage, s in self.items() if s == sorted(s) and s[0] < s[-1] == 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda model, **settings: model.generate(PROMPT, **settings),
        lambda model, **settings: list(model.stream(PROMPT, **settings)),
        lambda model, **settings: asyncio.run(model.agenerate(PROMPT, **settings)),
    ],
)
def test_an_answer_tells_of_its_prompt_and_its_tokens(tiny, call):
    call(tiny, progress=(heard := Listener()), **SETTINGS)
    assert {stage: shares[-1] for stage, shares in heard.items()} == {
        "Reading the prompt": 1,
        "Writing the answer": 1,
    }


def test_a_long_prompt_is_told_of_as_it_is_read(tiny):
    tiny.generate(PROMPT, progress=(heard := Listener()), **SETTINGS)
    assert heard["Reading the prompt"] == [0.25, 0.5, 0.75, 1]


def test_many_answers_are_counted(tiny):
    tiny.generate_many(
        [PROMPT[:n] for n in range(1, 12)], progress=(heard := Listener()), **SETTINGS
    )
    assert heard.finished() == list(heard) == ["Answering"]


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_loading_tells_of_an_export_and_of_the_weights(tiny_source, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path))
    edgespec.load(
        tiny_source, backend=backend, effort="none", progress=(heard := Listener())
    ).close()
    assert heard.finished() == ["Rounding the target", f"Loading {tiny_source.name}"]


def test_a_listener_that_raises_ends_only_its_own_call(tiny):
    expected = tiny.generate(PROMPT, **SETTINGS).tokens
    other = tiny.stream(PROMPT, **SETTINGS)
    first = next(other).tokens
    with pytest.raises(ZeroDivisionError):
        tiny.generate(PROMPT[::-1], progress=lambda *_: 1 / 0, **SETTINGS)
    assert first + [token for chunk in other for token in chunk.tokens] == expected
    with pytest.raises(UsageError, match="progress must be a function"):
        tiny.generate("Hi", progress=True)
