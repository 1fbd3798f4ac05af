"""Drafts whose tokens are not the target's."""

from math import exp

import numpy as np
import pytest
from scripted import make_speculation_cheap
from tiny_models import quick_recipe, write_letter_checkpoint, write_respelt_checkpoint

import edgespec
from edgespec.export.pipeline import export_bundle, export_gguf
from edgespec.export.recipe import Recipe
from edgespec.runtime.speculate.drafters.contract import Verdict
from edgespec.runtime.speculate.tree import root_of

PROMPTS = [
    "Tell me about the weather, and then about the weather again.",
    "请解释一下：天空为什么是蓝色的？🙂👩‍👩‍👧",  # noqa: RUF001
    "def add(a, b):\n\n    return a + 1024\n" * 6,
]
SAMPLINGS = [{}, {"temperature": 0.9, "seed": 7}]


@pytest.fixture(scope="module")
def twin(tiny_source, tmp_path_factory):
    return write_respelt_checkpoint(tmp_path_factory.mktemp("twin") / "twin", tiny_source)


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    return write_letter_checkpoint(tmp_path_factory.mktemp("letters") / "letters")


def eager(model):
    budget = make_speculation_cheap(model).speculation.draft.budget
    budget.repays_prefill, budget.gain = lambda *_, **__: True, lambda doubt, _: doubt
    return model


def accepted_share(model):
    """Of the tokens of answers that are checked against plain ones."""
    accepted = tokens = 0
    for prompt in PROMPTS:
        for sampling in SAMPLINGS:
            plain = model.generate(prompt, max_tokens=50, speculate="off", **sampling)
            fast = eager(model).generate(prompt, max_tokens=50, speculate="draft", **sampling)
            assert fast.tokens == plain.tokens or not model.target.batch_invariant
            assert fast.stats.draft_passes > 0
            accepted, tokens = accepted + fast.stats.accepted, tokens + len(fast.tokens)
    return accepted / tokens


def test_the_same_model_under_other_ids_drafts_nearly_all(drafted_bundle, twin):
    with edgespec.load(drafted_bundle, twin) as model:
        model.speculation.draft.trim_head(0)
        assert accepted_share(model) > 0.6


def test_a_draft_that_splits_text_otherwise_changes_no_token(drafted_bundle, letters):
    with edgespec.load(drafted_bundle, letters) as model:
        assert accepted_share(model) < 0.5
        together = model.generate_many(PROMPTS, max_tokens=30, speculate="draft")
        alone = [model.generate(prompt, max_tokens=30, speculate="off") for prompt in PROMPTS]
        assert [each.tokens for each in together] == [each.tokens for each in alone]


@pytest.mark.parametrize("context", [24, 60, 90])
def test_pieces_may_outgrow_the_drafts_context(drafted_bundle, tmp_path, context):
    short = write_letter_checkpoint(tmp_path / "short", max_position_embeddings=context)
    with eager(edgespec.load(drafted_bundle, short)) as model:
        for prompt in (" the" * 5, " that with" * 9, " that with" * 10):
            plain, fast = (
                model.generate(prompt, raw=True, max_tokens=70, speculate=each)
                for each in ("off", "draft")
            )
            assert fast.tokens == plain.tokens


def test_the_draft_holds_the_very_text_through_rounds_and_edits(drafted_bundle, letters):
    with eager(edgespec.load(drafted_bundle, letters)) as model:
        for prompt in ("the cat is with you", "the cat is with me", "the cat is within"):
            result = model.generate(prompt, raw=True, max_tokens=20, speculate="draft")
            draft = model.scheduler.idle_sequence().drafters["draft"]
            history = model.codec.encode_prompt(prompt, raw=True) + result.tokens
            spelt = [piece for token in history for piece in draft.pieces(token)]
            held = draft._sequence.tokens
            assert len(held) > len(prompt) and held == spelt[: len(held)]


def test_the_draft_reads_on_to_tell_tokens_that_begin_alike(drafted_bundle, letters):
    with edgespec.load(drafted_bundle, letters) as model:
        draft, encode = model.speculation.draft, model.codec.tokenizer.encode
        draft.trim_head(0)
        own = draft.for_sequence(None)
        letter = {each: draft.pieces(encode(each, False)[0])[0] for each in " tohex"}
        follows = {
            letter["x"]: {" ": 0.9},
            letter[" "]: {"t": 1},
            letter["t"]: {"o": 0.75, "x": 0.25},
        }

        def scripted(batch):
            real(batch)
            tokens, outputs = batch[0].tokens, batch[0].outputs
            logits = np.full((outputs, 320), -30, np.float32)
            for row, token in enumerate(tokens[-outputs:]):
                for each, share in follows.get(token, {}).items():
                    logits[row, letter[each]] = np.log(share)
            return [logits]

        real, own.backend.run_to_choose = own.backend.run_to_choose, scripted
        own.begin(history := encode("xx", False), 0)
        [[(_, tokens, strengths)]] = own.propose(history, [root := root_of(history)])
        assert tokens == encode(" to", False) + encode(" t", False)
        assert [exp(5 * (each - 1)) for each in strengths] == pytest.approx([0.75, 0.25], abs=0.01)
        assert own.passes == 3
        own.propose(history, [child := root.child(tokens[1])])  # whose pieces it has just read
        history += [tokens[1], 7]
        own.observe(Verdict(history, [root, child], [root, child], ([], [])))
        assert own._sequence.tokens == [letter[each] for each in "xx t"]


@pytest.mark.parametrize("flags", [{"trim_vocab": 280}, {"effort": "none"}])
@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_a_bundle_keeps_its_drafts_tokenizer(tiny_source, twin, tmp_path, flags, backend):
    recipe = (Recipe if "effort" in flags else quick_recipe)(tiny_source, twin, **flags)
    bundle = export_bundle(recipe, tmp_path / "out")
    assert bundle.manifest.draft_text.tokenizer in bundle.manifest.used_files
    with edgespec.load(bundle.folder, backend=backend) as model:
        if "trim_vocab" in flags:
            assert model.speculation.draft.head_rows == 280
            assert bundle.manifest.speculation.draft_agreement > 0.5
        assert accepted_share(model) > 0.4


@pytest.mark.parametrize("backend", ["native", pytest.param("gguf", marks=pytest.mark.slow)])
def test_gguf_files_keep_it_too(tiny_source, twin, tmp_path, backend):
    if backend == "gguf":
        pytest.importorskip("llama_cpp")
    for _ in range(2):  # every file is known to be the export's own
        export_gguf(quick_recipe(tiny_source, twin, trim_vocab=280), tmp_path / "out", force=True)
    with edgespec.load(tmp_path / "out", backend=backend) as model:
        assert model.speculation.draft.head_rows == 280
        assert accepted_share(model) > 0.4
