"""Tuning and the long-context case, on a peer whose speeds are a table."""

import pytest

from edgespec.errors import UsageError
from edgespec.loading import Loading
from edgespec.progress import silent
from edgespec.report.bench import long_context
from edgespec.report.bench.contest import Contender, interleave
from edgespec.report.bench.notebook import Notebook
from edgespec.report.bench.rivals import Rival, notes
from edgespec.report.bench.summary import Case
from edgespec.report.bench.texts import TuningTexts, long_prompt
from edgespec.report.bench.tuning import Tuner
from edgespec.report.peers.contract import Choice, Menu, PeerAbsent, Timing

SPEEDS = {  # factors on prefill and on decoding
    "small": (1, 1),
    "wide": (2, 0.7),
    "slow": (0.5, 0.5),
    "flash": (1, 1),
    "naive": (0.8, 1.2),
    "": (1, 1),
    "good draft": (1, 1.5),
    "bad draft": (1, 0.6),
    "lookup": (1, 1.2),
}
TEXTS = TuningTexts([[1] * 8, [2] * 8], [[3], [4], [5]], [6] * 3000)


class TablePeer:
    name = description = build = "table"
    menu = Menu(
        ["small", "wide", "slow", "broken"],
        ["flash", "naive"],
        ["bad draft", "good draft"],
        ["lookup"],
    )

    def __init__(self):
        self.asked, self.remarks, self.interrupted_at = [], [], None

    def answer(self, choice, prompt, max_tokens, stops=True):
        if choice.weights == "broken":
            raise PeerAbsent("no such kernel")
        if len(prompt) == self.interrupted_at:
            raise KeyboardInterrupt
        self.asked.append((choice, len(prompt)))
        prefill, decoding = len(prompt), max_tokens - 1
        for part in (choice.weights, choice.attention, choice.speculation):
            prefill, decoding = prefill / SPEEDS[part][0], decoding / SPEEDS[part][1]
        collapse = 4 if choice.attention == "naive" and len(prompt) > 30 else 1
        return Timing([0] * max_tokens, prefill * collapse, decoding * collapse)

    def unload(self):
        pass


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path))


def rival(subject="a build"):
    peer = TablePeer()
    return Rival(peer, Tuner(peer, Notebook("tuning", subject), TEXTS, silent), subject)


def test_each_figure_gets_its_own_settings_and_losers_get_one_prompt():
    (tuned := rival()).choose_methods()
    assert tuned.methods == {
        "plain": Choice("small", "naive"),
        "for prefill": Choice("wide", "flash"),
        "draft model": Choice("small", "naive", "good draft"),
    }
    tried = [str(choice) for choice, _ in tuned.peer.asked]
    assert [sum(part in each for each in tried) for part in ("slow", "bad draft")] == [1, 1]
    assert "[broken; flash]: no such kernel" in notes([tuned])[0].remarks[0]


def test_tuning_is_repeated_only_for_another_subject_or_a_damaged_record(tmp_path):
    def answers(subject):
        (tuned := rival(subject)).choose_methods()
        return len(tuned.peer.asked)

    first = answers("one")
    assert (answers("one"), answers("two")) == (0, first)
    for record in tmp_path.glob("peers/tuning-*"):
        record.write_text('{"version": 1, "readings": {"a": [1, null]}}')
    assert answers("one") == first > 0


def test_a_long_prompt_is_prefilled_once_with_attention_chosen_at_length(
    tiny, drafted_bundle, monkeypatch
):
    monkeypatch.setattr(long_context, "_LONGEST_REPEATED", 50)
    monkeypatch.setattr(long_context, "_LONGEST_TWICE", 150)
    prompts = [long_prompt(tiny.codec, length) for length in (20, 100, 200)]
    peers = [rival()]
    found = long_context.measure(tiny, Loading(drafted_bundle), peers, prompts, silent)
    assert [(e.prompt_tokens, e.settings, e.repeats) for e in found if e.engine == "table"] == [
        (20, "wide; flash", 3),
        (20, "small; naive", 3),
        (100, "wide; flash", 1),
        (100, "small; flash", 1),
        (200, "wide; flash", 1),
    ]
    assert [length for _, length in peers[0].peer.asked].count(200) == 1
    assert "[small; flash] decoded fastest" in peers[0].peer.remarks[0]


def test_only_an_interrupted_run_is_resumed(tiny, drafted_bundle):
    def run(interrupted_at=None):
        (one := rival()).peer.interrupted_at = interrupted_at
        prompts = [long_prompt(tiny.codec, length) for length in (12, 14)]
        found = long_context.measure(tiny, Loading(drafted_bundle), [one], prompts, silent)
        return {length for _, length in one.peer.asked}, [each.resumed for each in found]

    with pytest.raises(KeyboardInterrupt):
        run(interrupted_at=14)
    assert run() == ({14}, [True] * 4 + [False] * 2)
    assert run() == ({12, 14}, [False] * 6)


def test_our_long_answer_goes_on_past_a_stop_token(tiny, monkeypatch):
    prompt = long_prompt(tiny.codec, 40)
    first = tiny.generate(prompt, raw=True, max_tokens=1).tokens[0]
    monkeypatch.setattr(tiny.codec, "stop_tokens", (first,))
    assert len(tiny.generate(prompt, raw=True, max_tokens=9).tokens) == 1
    assert len(long_context._our_answer(tiny, prompt).tokens) > long_context.ANSWER_TOKENS // 2


def test_lengths_are_checked(tiny):
    assert long_context.parse_lengths("4096, 512,512") == [512, 4096]
    assert long_context.parse_lengths("off") == long_context.fitting_lengths(None, 512) == []
    assert long_context.fitting_lengths(None, 8192) == [1024]
    for text in ("", "-5", "1k", "512,0", "512,,"):
        with pytest.raises(UsageError, match="--long-context takes"):
            long_context.parse_lengths(text)
    with pytest.raises(UsageError, match="its text has"):
        long_prompt(tiny.codec, 10**7)


def test_a_peer_that_fails_late_costs_only_its_own_method():
    peer = TablePeer()

    def failing(prompt, max_tokens):
        return peer.answer(Choice("broken" if prompt == [2] else "small", "flash"), prompt, 3)

    def working(prompt, max_tokens):
        return Timing([1, 2], 1, 1)

    entered = {
        "table plain": Contender(failing, peer=peer),
        "table lookup": Contender(working, twin="table plain", peer=peer),
    }
    series = interleave(entered, [Case("qa", [n]) for n in (1, 2, 3)], 3, silent)
    assert {name: (len(s.timings), s.twin) for name, s in series.items()} == {
        "table lookup": (3, "table lookup")
    }
    assert peer.remarks == ["table plain is left out, since on prompt 2 no such kernel"]
