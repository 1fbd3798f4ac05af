"""What the weights are fitted to."""

from datetime import datetime

import pytest
from tiny_models import (
    CHAT_TEMPLATE,
    edit_json,
    quick_recipe,
    write_respelt_checkpoint,
    write_tiny_checkpoint,
)

import edgespec
from edgespec.export.calibrate.answers import BATCH, Sample
from edgespec.export.calibrate.excerpts import excerpts
from edgespec.export.pipeline import export_bundle
from edgespec.text import template

PREAMBLE = list(range(250))


def samples(count, question=10, answer=150):
    """Each has the preamble, and then tokens of its own, from 1000 times its number."""
    own = [range(1000 * n, 1000 * n + question + answer) for n in range(1, count + 1)]
    return [Sample([*PREAMBLE, *each], len(PREAMBLE) + question) for each in own]


def test_a_shared_preamble_is_not_read_again():
    first, *others = excerpts(samples(4), 10_000)
    assert first == samples(1)[0].tokens
    assert others == [[0, *PREAMBLE[-4:], *each.tokens[250:]] for each in samples(4)[1:]]


@pytest.mark.parametrize("question", [10, 250])
def test_every_sample_of_a_batch_gives_some_of_its_prompt_and_its_answer(question):
    given = samples(3 * BATCH, question)
    chosen = excerpts(given, 1536)
    assert len(chosen) == BATCH
    assert 1536 <= sum(map(len, chosen)) < 1536 + BATCH
    for sample, excerpt in zip(given, chosen, strict=False):
        assert set(sample.tokens[sample.start - 10 : sample.start + 40]) <= set(excerpt)


def test_a_preamble_does_not_count_towards_the_tokens():
    assert len(excerpts(samples(4 * BATCH), 6144)) == 3 * BATCH


def test_an_export_is_the_same_on_another_day(tmp_path, monkeypatch):
    source = write_tiny_checkpoint(tmp_path / "dated")
    dated = "<|im_start|>system\n{{ strftime_now('%d %B %Y') }}<|im_end|>\n"
    edit_json(source / "tokenizer_config.json", chat_template=dated + CHAT_TEMPLATE)
    recipe = quick_recipe(source, write_respelt_checkpoint(tmp_path / "draft", source))

    def export_on(day):
        monkeypatch.setattr(template, "datetime", type("Clock", (), {"now": lambda: day}))
        folder = export_bundle(recipe, tmp_path / str(day.year)).folder
        with edgespec.load(folder, threads=1) as model:  # a user's prompt still gets the true date
            assert str(day.year) in model.codec.tokenizer.decode(model.codec.encode_prompt("Hi"))
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder): path.read_bytes() for path in files}

    one, other = export_on(datetime(2030, 5, 1)), export_on(datetime(2041, 12, 24))
    assert [name for name in one if one[name] != other[name]] == []
