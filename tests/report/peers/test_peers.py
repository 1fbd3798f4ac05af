"""One suite for the peers that are Python packages."""

import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

import pytest
from tiny_models import STOP_TOKENS, transformers_logits, write_tiny_checkpoint
from tokenizers import Tokenizer

from edgespec.errors import UsageError
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.report.peers import Asked, PeerAbsent, PeerSetup, open_peer
from edgespec.report.peers.contract import Choice
from edgespec.report.peers.llama_api import Context

pytestmark = pytest.mark.slow

PACKAGES = {
    "llama.cpp": ["llama_cpp"],
    "onnxruntime-genai": ["onnxruntime_genai"],
    "openvino-genai": ["openvino_genai", "nncf"],
}
PROMPT = [1, *range(40, 60), *range(40, 50)]
CONTEXT = 96


@pytest.fixture(scope="module", params=PACKAGES)
def name(request):
    # They are not imported here, since OpenVINO would report that before the peer can stop it.
    if not all(map(find_spec, PACKAGES[request.param])):
        pytest.skip(f"{request.param} is not installed")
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


@contextmanager
def opened(name, setup):
    peer = open_peer(Asked(name), setup)
    yield peer
    peer.unload()


def choices(peer):
    menu = peer.menu
    first = Choice(menu.weights[0], menu.attention[0])
    return [
        *(replace(first, weights=each) for each in menu.weights),
        *(replace(first, attention=each) for each in menu.attention[1:]),
        *(replace(first, speculation=each) for each in (*menu.drafts, *menu.lookups)),
    ]


@pytest.fixture(scope="module")
def peer(name, setup):
    with opened(name, setup) as peer:
        yield peer


def test_every_choice_gives_the_greedy_answer(peer, setup):
    speculates = peer.name != "llama.cpp"
    assert bool(peer.menu.drafts) == bool(peer.menu.lookups) == speculates
    assert speculates or "llama.cpp=PATH" in peer.remarks[0]
    for choice in choices(peer):
        timing = peer.answer(choice, PROMPT, 40)
        assert len(timing.tokens) == 40
        logits = transformers_logits(setup.target, PROMPT + timing.tokens[:-1])[len(PROMPT) - 1 :]
        # Rounding in the cache may settle a near tie the other way. A wrong token is several off.
        assert (logits.max(axis=1) - logits[range(40), timing.tokens]).max() < 0.2, choice
        if not choice.speculation:
            assert timing.target_passes == 39
        if choice.speculation in peer.menu.drafts:
            assert timing.target_passes < 35, choice


def test_an_answer_does_not_depend_on_the_one_before(peer):
    for choice in choices(peer):
        first = peer.answer(choice, PROMPT, 20)
        peer.answer(choice, PROMPT[::-1], 20)
        again = peer.answer(choice, PROMPT, 20)
        assert again.tokens == first.tokens
        if "adaptive" not in choice.speculation:  # which follows the clock
            assert again.target_passes == first.target_passes


def test_limits_are_exact(peer):
    for choice in choices(peer):
        assert [len(peer.answer(choice, PROMPT, limit).tokens) for limit in (1, 2, 3)] == [1, 2, 3]
        assert len(peer.answer(choice, [7, 8, 9] * 30, 50).tokens) == CONTEXT - 90
        with pytest.raises(UsageError, match=f"100 tokens .* {CONTEXT}"):
            peer.answer(choice, [7] * 100, 5)


def test_a_stop_token_ends_the_answer_unless_it_is_ignored(name, peer, setup):
    tokens = peer.answer(choices(peer)[0], PROMPT, 3).tokens
    with opened(name, replace(setup, stop_tokens=(2, tokens[-1]))) as stopping:
        for choice in choices(stopping):
            answer = stopping.answer(choice, PROMPT, 30)
            assert answer.tokens == tokens[: tokens.index(tokens[-1]) + 1]
        assert len(stopping.answer(choices(peer)[0], PROMPT, 30, stops=False).tokens) == 30


def test_threads_are_asleep_after_an_answer(peer):
    for choice in choices(peer):
        peer.answer(choice, PROMPT, 4)
        before = time.process_time()
        time.sleep(0.03)
        assert time.process_time() - before < 0.003, choice


def test_a_first_run_reports_progress_and_prints_nothing(name, setup, tmp_path, capfd):
    messages = []
    fresh = replace(setup, draft=None, precision="int4", cache=tmp_path, notify=messages.append)
    with opened(name, fresh) as peer:
        assert not peer.menu.drafts
        for _ in range(2):
            assert len(peer.answer(choices(peer)[0], PROMPT, 4).tokens) == 4
            peer.unload()
    assert sum("converting" in message for message in messages) == 1
    assert capfd.readouterr() == ("", "")


def test_a_timed_pass_reuses_its_context(setup, monkeypatch):
    pytest.importorskip("llama_cpp")
    passes, run = [], Context.run

    def recording_run(context, tokens, rows=1):
        passes.append((len(context.tokens), len(tokens), rows))
        return run(context, tokens, rows)

    with opened("llama.cpp", setup) as peer:
        peer.pass_seconds(1, 50)
        monkeypatch.setattr(Context, "run", recording_run)
        assert peer.pass_seconds(8, 50) > 0
        assert set(passes) == {(50, 4, 4), (50, 8, 8)}  # the trial of cache types has 4 rows
        passes.clear()
        assert peer.pass_seconds(8, 50) > 0
        assert set(passes) == {(50, 8, 8)}
        with pytest.raises(UsageError, match="8 rows after 90"):
            peer.pass_seconds(8, 90)


@pytest.mark.parametrize("absent", [*PACKAGES, "optimum"])
def test_a_missing_package_is_reported(absent, setup, monkeypatch):
    monkeypatch.setitem(sys.modules, PACKAGES.get(absent, ["optimum.onnxruntime"])[0], None)
    with pytest.raises(PeerAbsent, match="not installed"):
        open_peer(Asked(absent), setup)


def test_a_model_that_cannot_be_converted_is_reported(name, setup, tmp_path):
    model = write_tiny_checkpoint(tmp_path / "odd", family="gemma2", architectures=["Unheard"])
    if name == "openvino-genai":
        pytest.skip("it goes by the model's type, which it knows")
    peer = open_peer(Asked(name), replace(setup, target=str(model), cache=tmp_path / "cache"))
    with pytest.raises(PeerAbsent, match=r"the attention_scale|builder failed on odd"):
        peer.answer(choices(peer)[0], PROMPT, 2)
    assert list((tmp_path / "cache").iterdir()) == []


@pytest.mark.real_model
def test_every_kind_of_speculation_saves_passes_on_a_real_model(name, tmp_path):
    if name == "llama.cpp":
        pytest.skip("only its server speculates")
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    checkpoint = open_checkpoint(source)
    tokenizer = Tokenizer.from_buffer(checkpoint.tokenizer_file.read())
    text = "The keeper climbed the stairs at dusk, lit the lamp and watched the boats come home."
    prompt = tokenizer.encode(f"{text}\n{text}\nThe keeper").ids
    setup = PeerSetup(source, source, "int4", 1, 128, checkpoint.stop_tokens, tmp_path)
    with opened(name, setup) as peer:
        for choice in (each for each in choices(peer) if each.speculation):
            timing = peer.answer(choice, prompt, 16)
            assert tokenizer.decode(timing.tokens).startswith(text[len("The keeper") : 70])
            assert timing.target_passes < 12, choice
