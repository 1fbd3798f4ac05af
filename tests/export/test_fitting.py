"""--fit-draft, and --draft auto."""

import importlib.util

import numpy as np
import pytest
import torch
from tiny_models import (
    quick_recipe,
    write_letter_checkpoint,
    write_respelt_checkpoint,
    write_tiny_checkpoint,
)

import edgespec
from edgespec.backends.choice import Hardware
from edgespec.bundle.reading import open_bundle
from edgespec.export.calibrate import calibration
from edgespec.export.calibrate.answers import Sample
from edgespec.export.draft import fitting
from edgespec.export.draft.respelling import Respelling
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.model_writer import round_model
from edgespec.export.pipeline import export_bundle
from edgespec.export.recipe import Recipe
from edgespec.export.training import loop
from edgespec.export.training.lessons import Lessons
from edgespec.export.training.student import Student
from edgespec.names import drafts
from edgespec.runtime.sequence import CachedSequence


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3"])
def test_the_merged_checkpoint_is_what_was_trained(tmp_path, family):
    student = Student(open_checkpoint(write_tiny_checkpoint(tmp_path, family=family)), 4)
    tokens = list(range(5, 25))
    with torch.no_grad():
        before = student.logits(tokens, 20).numpy()
        for parameter in student.parameters.values():
            parameter += 0.05 * torch.randn(parameter.shape, generator=torch.manual_seed(0))
        after = student.logits(tokens, 20).numpy()
    backend = Hardware().open_native(round_model(student.as_checkpoint(), "draft", "f16"), 64)
    merged = CachedSequence(backend).append(tokens, 20)
    assert np.abs(merged - after).max() < np.abs(before - after).max() / 30


def test_answers_are_respelt_in_the_drafts_pieces(tiny_source, tmp_path):
    target, draft = map(open_checkpoint, (tiny_source, write_letter_checkpoint(tmp_path)))
    ours, theirs = (
        lambda text, c=c: c.codec.tokenizer.encode(text, False) for c in (target, draft)
    )
    top = [ours("x") + ours(" to") + ours(" the")]
    sample = Sample(ours("we to"), len(ours("we")), top=top, logprobs=[np.log([0.4, 0.3, 0.2])])
    spelt = Respelling(target, draft).of(sample)
    assert (spelt.tokens, spelt.start) == (theirs("we to"), 2)
    assert spelt.top == [theirs(" x"), theirs("t"), theirs("o")]
    assert np.exp(np.concatenate(spelt.logprobs)) == pytest.approx([0.5, 0.4, 1, 1])
    assert Respelling(target, target).of(sample) is sample


@pytest.fixture
def eight_prompts(tiny_source):
    """Only the first is answered, so it is the one held out."""
    text = calibration.prepare(open_checkpoint(tiny_source), None)
    del text.samples[8:]
    text.samples[0].top, text.samples[0].logprobs = [[3]], [[0.0]]
    return text


def test_lessons_are_saved_and_never_ask_a_held_out_prompt(
    drafted_bundle, tiny_source, eight_prompts, tmp_path, monkeypatch
):
    bundle, text = open_bundle(drafted_bundle), eight_prompts
    lessons = Lessons(bundle, text, tmp_path / "lessons")
    monkeypatch.setattr(lessons, "_invented", lambda count, *_: ["Who?"] * count)
    for _ in range(2):
        assert lessons.write(lambda: False)
    asked = [each.tokens[: each.start] for each in lessons.samples]
    assert lessons.held_out == text.samples[:1] and text.samples[0].tokens not in asked
    assert asked[:7] == [each.tokens for each in text.samples[1:]]
    assert asked.count(open_checkpoint(tiny_source).codec.encode_prompt("Who?")) == 8
    monkeypatch.setattr(lessons, "_invented", lambda *_: ["\ud800", "Why?"])  # one is no text
    assert lessons.write(lambda: False)
    assert open_checkpoint(tiny_source).codec.encode_prompt("Why?") in [
        each.tokens[: each.start] for each in lessons.samples
    ]
    assert not lessons.write(lambda: True)
    assert Lessons(bundle, text, tmp_path / "lessons").samples == lessons.samples


def test_long_training_keeps_getting_new_questions(drafted_bundle, eight_prompts, tmp_path):
    lessons = Lessons(open_bundle(drafted_bundle), eight_prompts, tmp_path / "lessons")
    seen, new = {tuple(each.tokens) for each in eight_prompts.samples}, []
    for _ in range(3):
        asked = {tuple(each.tokens[: each.start]) for each in lessons.unread(16, lambda: False)}
        new.append(len(asked - seen))
        seen |= asked
    assert new[0] == 0 and min(new[1:]) >= 4


@pytest.fixture
def by_steps(monkeypatch):
    """A step takes a second, and nothing else takes time but a batch of answers."""
    now = [0.0]

    def timed(method, seconds):
        def run(*arguments):
            now[0] += seconds
            return method(*arguments)

        return run

    monkeypatch.setattr(fitting._Distillation, "loss", timed(fitting._Distillation.loss, 1))
    monkeypatch.setattr(Lessons, "write", timed(Lessons.write, 30))
    monkeypatch.setattr(fitting, "train", lambda *given: loop.train(*given, lambda: now[0]))


@pytest.mark.slow
@pytest.mark.parametrize("own_tokens", [False, True])
def test_fitting_teaches_a_stranger_its_target(tiny_source, tmp_path, by_steps, own_tokens):
    draft, stages = write_tiny_checkpoint(tmp_path / "draft", seed=3), set()
    draft = write_respelt_checkpoint(tmp_path / "respelt", draft) if own_tokens else draft
    unfitted = export_bundle(quick_recipe(tiny_source, draft), tmp_path / "a").manifest.speculation
    fitted = export_bundle(
        quick_recipe(tiny_source, draft, fit_draft=5),
        tmp_path / "b",
        progress=lambda stage, _: stages.add(stage),
    ).manifest.speculation
    assert fitted.draft_agreement > unfitted.draft_agreement + 0.02
    assert max(share for _, share in fitted.fitting) > fitted.fitting[0][1]
    assert sum("held-out agreement" in stage for stage in stages) == len(fitted.fitting)
    with edgespec.load(tmp_path / "b") as model:
        plain, fast = (model.generate("Hi", max_tokens=20, speculate=s) for s in ("off", "draft"))
        assert fast.tokens == plain.tokens


@pytest.mark.slow
@pytest.mark.parametrize("overrated", [False, True])
def test_a_worse_draft_is_never_given_back(tiny_source, tmp_path, by_steps, monkeypatch, overrated):
    monkeypatch.setattr(fitting._Distillation, "learning_rate", 0.05)
    if overrated:
        monkeypatch.setattr(fitting._Distillation, "score", lambda self: sum(self._readings) / 1e4)
    before, after = (
        export_bundle(quick_recipe(tiny_source, tiny_source, fit_draft=minutes), tmp_path / name)
        for name, minutes in (("a", None), ("b", 1.5))
    )
    assert after.manifest.files["draft.data"] == before.manifest.files["draft.data"]
    assert after.manifest.speculation.fitting == ()


def test_what_cannot_be_fitted_is_refused_before_the_long_work(tiny_source, tmp_path, monkeypatch):
    for flags, cause in [
        ({}, "needs --draft"),
        ({"draft": "x", "effort": "none"}, "needs calibration"),
        ({"draft": "x", "fit_draft": float("nan")}, "must be a number"),
    ]:
        with pytest.raises(edgespec.EdgespecError, match=cause):
            Recipe("x", **{"fit_draft": 1} | flags)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for draft, cause in [(tiny_source, "needs torch.*`fit` extra"), ("auto", "no draft to fit")]:
        with pytest.raises(edgespec.EdgespecError, match=cause):
            export_bundle(
                quick_recipe(tiny_source, draft, fit_draft=1),
                tmp_path / "out",
                progress=pytest.fail,
            )


def test_auto_says_what_it_chooses(tiny_source, drafted_bundle, tmp_path, monkeypatch, caplog):
    with edgespec.load(tiny_source, "auto") as model:
        assert model.draft_source is None and "too small to gain" in caplog.text
    monkeypatch.setattr(drafts, "_LEAST_WEIGHTS", 1000)
    monkeypatch.setattr(drafts, "_SMALLEST", str(write_letter_checkpoint(tmp_path / "letters")))
    with edgespec.load(tiny_source, "auto") as model:
        assert model.draft_source.facts.source == "letters" and "a download of" in caplog.text
    with edgespec.load(drafted_bundle, "auto") as model:
        assert model.draft_source is model.source.draft
    exported = export_bundle(Recipe(tiny_source, "auto", effort="none"), tmp_path / "out")
    assert exported.manifest.draft.source == "letters"
