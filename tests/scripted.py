"""Drafters and costs that a test controls, since a tiny model's passes repay no speculation."""

import random

from edgespec.runtime.speculate.costs import MAX_ROWS, PassCosts
from edgespec.runtime.speculate.drafters.contract import Drafter


class FixedCosts(PassCosts):
    measured = True

    def __init__(self, first=1.0, a_row=0.01):
        super().__init__()
        self.table = [first + a_row * row for row in range(MAX_ROWS)]

    def record(self, rows, context, seconds):
        pass

    def by_rows(self, context):
        return self.table


class ScriptedDrafter(Drafter):
    """Knows the whole text, and tells the truth this share of the time."""

    def __init__(self, text, truthfulness, vocabulary=320):
        self.followers = {}  # several, where the text repeats itself and then goes another way
        for i in range(1, len(text)):
            self.followers.setdefault(tuple(text[max(i - 8, 0) : i]), []).append(text[i])
        self.truthfulness, self.vocabulary = truthfulness, vocabulary
        self.random = random.Random(0)

    def propose(self, history, nodes):
        return [self.after(node.context) for node in nodes]

    def after(self, context):
        followers = self.followers.get(context, [5])
        truth = followers[-1]
        wrong = self.random.sample(sorted(set(range(self.vocabulary)) - set(followers)), 2)
        tokens = [truth, wrong[0]] if self.random.random() < self.truthfulness else wrong
        if 0 < self.truthfulness < 1:
            self.random.shuffle(tokens)
        tokens = list(dict.fromkeys(tokens))
        return [("scripted", tokens, [2.5, 1.5][: len(tokens)])]


def make_speculation_cheap(model, a_row=0.01, draft_pass=0.02):
    speculation = model.speculation
    speculation.costs = FixedCosts(a_row=a_row)
    if speculation.draft:
        speculation.draft.budget.costs = FixedCosts(draft_pass, draft_pass / 100)
    return model


def script(model, prompt_tokens, answer_tokens, truthfulness):
    """Makes `speculate="suffix"` a scripted drafter."""
    drafter = ScriptedDrafter([*prompt_tokens, *answer_tokens], truthfulness)
    make_speculation_cheap(model).speculation.drafters["suffix"] = drafter
    model.scheduler.idle_sequence().drafters.pop("suffix", None)
