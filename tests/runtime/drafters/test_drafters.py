import numpy as np
import pytest

from edgespec.backends.top import _top_in_numpy, top_tokens
from edgespec.export.calibrate.answers import Sample
from edgespec.export.draft.successors import successor_tables
from edgespec.runtime.speculate.drafters.contract import Verdict
from edgespec.runtime.speculate.drafters.draft_model import OPENING_TOKENS, TAIL_TOKENS
from edgespec.runtime.speculate.drafters.recycling import RecyclingDrafter
from edgespec.runtime.speculate.drafters.suffix import SuffixDrafter
from edgespec.runtime.speculate.tree import root_of


def first_drafts(drafter, *context):
    (features,) = drafter.propose([], [root_of((0,) * 8 + context)])
    return {kind: tokens[0] for kind, tokens, _ in features}


def test_suffix_tells_long_matches_from_recent_short_ones():
    drafter = SuffixDrafter()
    drafter.begin([1, 2, 3, 4, 9, 2, 3, 5], 0)
    assert first_drafts(drafter, 1, 2, 3) == {"suffix 2": 5, "suffix 3": 4}
    assert first_drafts(drafter, 7) == {}
    drafter.reset()
    assert first_drafts(drafter, 1, 2, 3) == {}


def test_recycling_learns_from_scored_rows_and_keeps_its_stored_table():
    sample = Sample([1, 2, 3], 2, top=[[3, 4]], logprobs=[[-0.2, -2.0]])
    drafter = RecyclingDrafter(successor_tables([sample], np.arange(9, dtype=np.int32)))
    drafter.observe(Verdict([], [root_of((8, 2))], [], ([[6, 7]], [[-0.5, -1.0]])))
    assert first_drafts(drafter, 1, 2) == {"recycled 1": 6, "stored 2": 3}
    assert first_drafts(drafter, 8, 2) == {"recycled 2": 6, "stored 1": 3}
    drafter.reset()
    assert first_drafts(drafter, 8, 2) == {"stored 1": 3}


def test_a_conversations_tokens_join_its_own_trimmed_head(tiny):
    draft, other = (tiny.speculation.draft.for_sequence(None) for _ in range(2))
    history = list(range(320))
    draft.begin(history, 0)
    other.begin(tiny.speculation.draft.ranking[:5], 0)
    assert (draft.head_rows, other.head_rows) == (320, 200)
    while draft.backlog(history):
        draft.prefill(history)
    [[(_, tokens, _)]] = draft.propose(history, [root_of(history)])
    read = history[:OPENING_TOKENS] + history[-TAIL_TOKENS - 1 :]
    assert tiny.logits(read)[-1].argmax() in tokens[:2]  # the same checkpoint


def test_the_draft_reads_only_the_ends_of_a_long_text_and_resumes_there(tiny):
    draft, most = tiny.speculation.draft.for_sequence(None), OPENING_TOKENS + TAIL_TOKENS

    def catch_up(history):
        draft.begin(history, 0)
        backlog = draft.backlog(history)
        while draft.backlog(history):
            draft.prefill(history)
        return backlog

    history = list(range(1, 301))
    assert catch_up(history) == most
    root = root_of(history)
    draft.propose(history, [root, child := root.child(7)])
    history += [7, 9]
    draft.observe(Verdict(history, [root, child], [root, child], ([], [])))
    assert draft.backlog(history) == 0
    assert catch_up([*history, 5, 5, 5]) == 3  # the next turn
    assert catch_up([*history[:290], 0, 0]) == 1  # an edit in what it has read
    assert catch_up(history[:100]) == 99 - OPENING_TOKENS  # and one in what it has skipped
    assert catch_up([0, *history[: most - 1], 0]) == most


def test_the_draft_reads_what_it_skipped_once_the_answer_is_long(tiny):
    draft, history = tiny.speculation.draft.for_sequence(None), list(range(1, 251))
    draft.begin(history, 0)
    backlogs = []
    for token in range(40):
        while draft.backlog(history):
            draft.prefill(history)
        draft.propose(history, [root := root_of(history)])
        history.append(token)
        draft.observe(Verdict(history, [root], [root], ([], [])))
        backlogs.append(draft.backlog(history))
    assert [turn for turn, backlog in enumerate(backlogs) if backlog] == [20]
    assert draft._sequence.tokens == history[:-1]


@pytest.mark.parametrize("width", [6, 63, 1000, 49152])
def test_the_native_top_equals_numpys(width):
    logits = (4 * np.random.default_rng(width).standard_normal((3, width))).astype(np.float32)
    (tokens, logprobs), expected = top_tokens(logits, 6), _top_in_numpy(logits, 6)
    assert tokens == expected[0]
    assert np.allclose(logprobs, expected[1], atol=2e-3)
