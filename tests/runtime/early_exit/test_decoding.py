import logging
import subprocess
import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from fuzzers.bundles import outcomes
from scripted import FixedCosts, make_speculation_cheap, script
from tiny_models import write_bundle

import edgespec
from edgespec import EdgespecError, LoRADrop, SkipDecode
from edgespec.errors import UsageError
from edgespec.runtime.early_exit import parse_early_exit, spell

PROMPT = list(range(5, 45))
SETTINGS = [SkipDecode(1.5, 100), LoRADrop(3, 1.3)]
ON_BOTH = pytest.mark.parametrize("backend", ["native", "onnx"])
EACH = pytest.mark.parametrize("setting", SETTINGS, ids=spell)


def answer(model, prompt=PROMPT, max_tokens=40, **keywords):
    return model.generate(prompt, raw=True, max_tokens=max_tokens, **keywords)


@ON_BOTH
def test_a_schedule_that_skips_nothing_is_plain_decoding_bit_for_bit(adapted, backend):
    with edgespec.load(adapted.folder, backend=backend) as model:
        first = model.logits(PROMPT, prompt_length=9)
        for _ in range(2):
            plain = model.logits(PROMPT, prompt_length=9)
            for setting in (SkipDecode(speedup=1), LoRADrop(period=1), LoRADrop(speedup=1)):
                assert np.array_equal(model.logits(PROMPT, setting, 9), plain)
            lossy = model.logits(PROMPT, "lora-drop", 9)
            assert not np.allclose(lossy[9], plain[9], atol=0.01)
            np.testing.assert_allclose(lossy[:9], plain[:9], atol=1e-4)
        assert np.array_equal(plain, first)  # though onnx has changed to its gated graph


@EACH
@pytest.mark.parametrize("kv", ["f16", "int4", "zipcache"])
def test_decoding_gives_the_logits_of_reading_the_same_tokens(adapted, setting, kv):
    with edgespec.load(adapted.folder, kv=kv) as model:
        tokens = answer(model, max_tokens=300, early_exit=setting).tokens
        logits = model.logits(PROMPT + tokens[:-1], setting, len(PROMPT))
        assert logits[len(PROMPT) - 1 :].argmax(axis=1).tolist() == tokens
        assert answer(model, max_tokens=7, early_exit=setting).tokens == tokens[:7]


@ON_BOTH
@EACH
def test_a_later_turn_sees_a_cache_with_no_holes(adapted, backend, setting):
    with edgespec.load(adapted.folder, backend=backend) as model:
        lossy = answer(model, early_exit=setting)
        assert lossy.stats.drafted == 0
        turn = [*PROMPT, *lossy.tokens, 7, 8]
        later = answer(model, turn, logprobs=0, speculate="off")
        assert later.stats.cached_tokens == len(PROMPT)
        model.reset()
        cold = answer(model, turn, logprobs=0, speculate="off")
        assert later.tokens == cold.tokens
        assert later.stats.kv_bytes == cold.stats.kv_bytes
        found, expected = ([x.logprob for x in each.logprobs] for each in (later, cold))
        assert found == (expected if backend == "native" else pytest.approx(expected, abs=1e-4))


@EACH
def test_an_answer_is_the_same_from_any_cache_and_after_losing_its_turn(adapted, setting):
    with edgespec.load(adapted.folder) as model:
        expected = answer(model, early_exit=setting).tokens
        chunks = model.stream(PROMPT, raw=True, max_tokens=40, early_exit=setting)
        tokens = [token for _ in range(10) for token in next(chunks).tokens]
        model.logits(PROMPT + expected)  # leaves the same tokens cached, at full depth
        assert tokens + [token for chunk in chunks for token in chunk.tokens] == expected


@ON_BOTH
@EACH
def test_speculation_under_early_exit_changes_no_token(adapted, backend, setting):
    with edgespec.load(adapted.folder, backend=backend) as model:
        expected = answer(model, early_exit=setting)
        script(model, PROMPT, expected.tokens, 0.8)
        guessed = answer(model, early_exit=setting, speculate="suffix")
    assert 10 < guessed.stats.accepted < guessed.stats.drafted
    assert guessed.tokens == expected.tokens
    assert guessed.stats.kv_bytes == expected.stats.kv_bytes


@ON_BOTH
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "seed": 3}])
def test_self_drafting_changes_no_token(adapted, backend, sampling):
    with edgespec.load(adapted.folder, backend=backend) as model:
        plain = answer(model, speculate="off", **sampling)
        make_speculation_cheap(model).speculation.drafters["self"].budget.costs = FixedCosts(
            0.02, 0.0002
        )
        drafted = answer(model, speculate="self", **sampling)
    assert 0 < drafted.stats.accepted < drafted.stats.drafted
    assert drafted.tokens == plain.tokens
    assert drafted.stats.kv_bytes == plain.stats.kv_bytes


def test_the_planner_drops_a_shallow_pass_that_costs_too_much(adapted):
    with edgespec.load(adapted.folder) as model:
        speculation = make_speculation_cheap(model, a_row=0.3).speculation
        speculation.drafters["self"].budget.costs = FixedCosts(0.95)
        assert answer(model, max_tokens=200, speculate="self").stats.draft_passes < 40


def test_a_lossy_run_says_so_once_with_the_loss_from_export(adapted, caplog):
    loss = next(x for x in adapted.manifest.early_exit.losses if x.method == "lora-drop")
    with edgespec.load(adapted.folder) as model, caplog.at_level(logging.WARNING, "edgespec"):
        for setting in (None, SkipDecode(1), "lora-drop", LoRADrop()):
            answer(model, max_tokens=2, early_exit=setting)
    (message,) = caplog.messages
    assert "lossy" in message and f"{loss.agreement:.0%}" in message and f"{loss.kl:.2f}" in message


def test_the_command_takes_settings_and_warns_on_stderr(adapted):
    command = [sys.executable, "-m", "edgespec", "run", adapted.folder, "Hi", "--max-tokens", "5"]
    done = subprocess.run(
        [*command, "--early-exit", "skipdecode:speedup=1.3"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "early exit is lossy: skipdecode" in done.stderr and "KL" in done.stderr


@pytest.mark.parametrize(
    "setting", [*SETTINGS, SkipDecode(order="paper"), LoRADrop(adapters=False)]
)
def test_a_setting_reads_back_from_its_spelling(setting):
    assert parse_early_exit(spell(setting)) == setting


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("layerskip", "skipdecode, lora-drop"),
        (3, "skipdecode, lora-drop"),
        ("skipdecode:period=2", "speedup, horizon"),
        ("skipdecode:speedup=0.5", "from 1 to"),
        ("skipdecode:speedup=nan", "from 1 to"),
        ("skipdecode:speedup=fast", "from 1 to"),
        ("lora-drop:period=0", "period"),
        ("lora-drop:adapters=maybe", "true or false"),
        ("skipdecode:speedup=50", "can reach a speedup of"),
        ("lora-drop:period=2,speedup=2", "at period 2 can reach"),
    ],
)
def test_a_bad_setting_is_named(adapted, given, message):
    with edgespec.load(adapted.folder) as model, pytest.raises(UsageError, match=message):
        model.stream("Hi", early_exit=given)


def test_what_a_bundle_lacks_is_named_with_the_remedy(tiny, deep_source, tmp_path):
    with pytest.raises(EdgespecError, match="export it with --lora-drop"):
        tiny.stream("Hi", early_exit="lora-drop")
    assert len(answer(tiny, early_exit="skipdecode").tokens) == 40
    folder = write_bundle(deep_source, tmp_path).folder
    with edgespec.load(folder, backend="onnx") as model:
        for keywords in ({"early_exit": "skipdecode"}, {"speculate": "self"}):
            with pytest.raises(EdgespecError, match=r"export (it|the model) again"):
                model.stream("Hi", **keywords)
        with pytest.raises(EdgespecError, match="use the native backend"):
            model.generate("Hi", early_exit=SkipDecode(order="paper"))
        assert len(answer(model).tokens) == 40


@pytest.mark.slow
def test_a_damaged_bundle_with_adapters_runs_or_is_refused(adapted):
    counts = Counter(islice(outcomes(adapted.folder, seed=0), 300))
    assert min(counts["ran"], counts["refused"]) > 10
