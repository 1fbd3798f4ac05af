"""One suite for the peers that speculate."""

import sys
import time
from contextlib import closing
from dataclasses import replace

import pytest
from tiny_models import STOP_TOKENS, transformers_logits, write_tiny_checkpoint
from tokenizers import Tokenizer

from edgespec.errors import EdgespecError, UsageError
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.report.peers import PEERS, PeerAbsent, PeerSetup, open_peer
from edgespec.report.peers.llama_api import Context

pytestmark = pytest.mark.slow

PACKAGES = {"llama.cpp": "llama_cpp", "onnxruntime-genai": "onnxruntime_genai"}
PROMPT = [1, *range(40, 60), *range(40, 50)]
CONTEXT = 96


@pytest.fixture(scope="module", params=PACKAGES)
def name(request):
    pytest.importorskip(PACKAGES[request.param])
    pytest.importorskip("transformers")
    return request.param


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    """The draft is the target quantised, so that some guesses are right and some wrong."""
    folder = tmp_path_factory.mktemp("peers")
    model = str(
        write_tiny_checkpoint(folder / "model", head_dim=32, architectures=["LlamaForCausalLM"])
    )
    return PeerSetup(model, model, "f16", 2, CONTEXT, STOP_TOKENS, folder / "cache")


@pytest.fixture(scope="module")
def peer(name, setup):
    with closing(open_peer(name, setup)) as peer:
        yield peer


def test_every_candidate_gives_the_greedy_answer(peer, setup):
    methods = peer.candidates()
    assert {method.name for method in methods} == {"plain", "draft model", "lookup"}
    assert len({method.settings for method in methods}) == len(methods)
    for method in methods:
        timing = method.answer(PROMPT, 40)
        assert len(timing.tokens) == 40
        logits = transformers_logits(setup.target, PROMPT + timing.tokens[:-1])[len(PROMPT) - 1 :]
        # Rounding in the cache may settle a near tie the other way. A wrong token is several off.
        assert (logits.max(axis=1) - logits[range(40), timing.tokens]).max() < 0.2, method.settings
        if method.name == "plain":
            assert timing.target_passes == 39
        if method.name == "draft model":
            assert timing.target_passes < 35, method.settings


def test_an_answer_does_not_depend_on_the_one_before(peer):
    for method in peer.candidates():
        first = method.answer(PROMPT, 20)
        method.answer(PROMPT[::-1], 20)
        again = method.answer(PROMPT, 20)
        assert again.tokens == first.tokens
        if "adaptive" not in method.settings:  # which follows the clock
            assert again.target_passes == first.target_passes


def test_limits_are_exact(peer):
    for method in peer.candidates():
        assert [len(method.answer(PROMPT, limit).tokens) for limit in (1, 2, 3)] == [1, 2, 3]
        assert len(method.answer([7, 8, 9] * 30, 50).tokens) == CONTEXT - 90
        with pytest.raises(UsageError, match=f"100 tokens .* {CONTEXT}"):
            method.answer([7] * 100, 5)


def test_a_stop_token_ends_the_answer_and_is_part_of_it(name, peer, setup):
    tokens = peer.candidates()[0].answer(PROMPT, 3).tokens
    with closing(open_peer(name, replace(setup, stop_tokens=(2, tokens[-1])))) as stopping:
        for method in stopping.candidates():
            assert method.answer(PROMPT, 30).tokens == tokens[: tokens.index(tokens[-1]) + 1]


def test_threads_are_asleep_after_an_answer(peer):
    for method in peer.candidates():
        method.answer(PROMPT, 4)
        before = time.process_time()
        time.sleep(0.03)
        assert time.process_time() - before < 0.003, method.settings


def test_a_first_run_reports_progress_and_prints_nothing(name, setup, tmp_path, capfd):
    messages = []
    fresh = replace(setup, draft=None, precision="int4", cache=tmp_path, notify=messages.append)
    for _ in range(2):
        with closing(open_peer(name, fresh)) as peer:
            assert {method.name for method in peer.candidates()} == {"plain", "lookup"}
            assert len(peer.candidates()[0].answer(PROMPT, 4).tokens) == 4
    assert sum("converting" in message for message in messages) == 1
    assert capfd.readouterr() == ("", "")


def test_a_timed_pass_reuses_its_context(setup, monkeypatch):
    pytest.importorskip("llama_cpp")
    passes, run = [], Context.run

    def recording_run(context, tokens, rows=1):
        passes.append((len(context.tokens), len(tokens), rows))
        return run(context, tokens, rows)

    with closing(open_peer("llama.cpp", setup)) as peer:
        peer.pass_seconds(1, 50)
        monkeypatch.setattr(Context, "run", recording_run)
        assert peer.pass_seconds(8, 50) > 0
        assert set(passes) == {(50, 4, 4), (50, 8, 8)}  # the trial of cache types has 4 rows
        passes.clear()
        assert peer.pass_seconds(8, 50) > 0
        assert set(passes) == {(50, 8, 8)}
        with pytest.raises(UsageError, match="8 rows after 90"):
            peer.pass_seconds(8, 90)


def test_a_closed_peer_refuses_to_answer(name, setup):
    with closing(open_peer(name, setup)) as peer:
        methods = peer.candidates()
    for method in methods:
        with pytest.raises(EdgespecError, match="after closing"):
            method.answer(PROMPT, 4)


@pytest.mark.parametrize("absent", PEERS)
def test_a_missing_package_is_reported(absent, setup, monkeypatch):
    monkeypatch.setitem(sys.modules, PACKAGES.get(absent, "optimum.onnxruntime"), None)
    with pytest.raises(PeerAbsent, match="not installed"):
        open_peer(absent, setup)


def test_a_model_that_cannot_be_converted_is_reported(name, setup, tmp_path):
    model = write_tiny_checkpoint(tmp_path / "odd", family="gemma2", architectures=["Unheard"])
    with pytest.raises(PeerAbsent, match=r"the attention_scale|builder failed on odd"):
        open_peer(name, replace(setup, target=str(model), cache=tmp_path / "cache"))
    assert list((tmp_path / "cache").iterdir()) == []


def test_an_unknown_peer_lists_the_known_ones(setup):
    with pytest.raises(UsageError, match="onnxruntime-genai"):
        open_peer("vllm", setup)


@pytest.mark.real_model
def test_every_kind_of_speculation_saves_passes_on_a_real_model(name, tmp_path):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    checkpoint = open_checkpoint(source)
    tokenizer = Tokenizer.from_buffer(checkpoint.tokenizer_file.read())
    text = "The keeper climbed the stairs at dusk, lit the lamp and watched the boats come home."
    prompt = tokenizer.encode(f"{text}\n{text}\nThe keeper").ids
    setup = PeerSetup(source, source, "int4", 2, 128, checkpoint.stop_tokens, tmp_path)
    with closing(open_peer(name, setup)) as peer:
        for method in peer.candidates():
            timing = method.answer(prompt, 16)
            assert tokenizer.decode(timing.tokens).startswith(text[len("The keeper") : 70])
            if method.name != "plain":
                assert timing.target_passes < 12, method.settings
