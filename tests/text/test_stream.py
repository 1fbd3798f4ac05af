import random
import time

import pytest
from tiny_tokenizers import END, write_byte_level, write_sentencepiece

from edgespec.errors import UsageError
from edgespec.text.stream import TextStream
from edgespec.text.tokenizer import load_tokenizer


@pytest.fixture(params=[write_byte_level, write_sentencepiece])
def tokenizer(request, tmp_path):
    return load_tokenizer(request.param(tmp_path))


def chunks_of(stream, tokens):
    return [*map(stream.push, tokens), stream.flush()]


def cut_at_first_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


def test_chunks_add_up_to_the_text_before_the_first_stop(tokenizer):
    rng = random.Random(1)
    stopped = 0
    for _ in range(2000):
        text = "".join(rng.choices("aab é🙂", k=rng.randrange(30)))
        stops = [
            "".join(rng.choices("aab é", k=rng.randint(1, 5))) for _ in range(rng.randrange(4))
        ]
        stream = TextStream(tokenizer, stops)
        streamed = "".join(chunks_of(stream, tokenizer.encode(text, True)))
        assert (streamed, stream.stopped) == cut_at_first_stop(text, stops)
        stopped += stream.stopped
    assert 300 < stopped < 1700


def test_any_tokens_stream_as_they_decode(tokenizer):
    rng = random.Random(2)
    for _ in range(1000):
        tokens = [rng.randrange(tokenizer.size + 20) for _ in range(rng.randrange(10))]
        assert "".join(chunks_of(TextStream(tokenizer, []), tokens)) == tokenizer.decode(tokens)


def test_text_is_held_no_longer_than_needed(tokenizer):
    stream = TextStream(tokenizer, ["xyz"], continuation=True)
    tokens = tokenizer.encode("xyx!🙂", False)[-8:]
    assert chunks_of(stream, tokens) == ["", "", "xy", "x!", "", "", "", "🙂", ""]


def test_a_control_token_inside_a_character_does_not_break_it(tokenizer):
    first, *rest = tokenizer.encode("日", False)[-3:]
    assert "".join(chunks_of(TextStream(tokenizer, []), [first, END, *rest])) == "日"


def test_only_a_continuation_keeps_the_sentencepiece_space(tmp_path):
    tokenizer = load_tokenizer(write_sentencepiece(tmp_path))
    [word] = tokenizer.encode("ab", False)
    assert TextStream(tokenizer, []).push(word) == "ab"
    assert TextStream(tokenizer, [], continuation=True).push(word) == " ab"


def test_a_long_near_miss_is_not_quadratic(tokenizer):
    stream = TextStream(tokenizer, ["c" * 2000 + "!"])
    token = tokenizer.encode("c", False)[-1]
    start = time.process_time()
    assert "".join(chunks_of(stream, [token] * 50_000)) == "c" * 50_000
    assert time.process_time() - start < 2


@pytest.mark.parametrize("stop", [[""], [3], None, 7])
def test_bad_stop_strings_are_refused(tokenizer, stop):
    with pytest.raises(UsageError, match="stop must be"):
        TextStream(tokenizer, stop)
