"""Has a model answer, and scores its answers beside the reference's."""

from collections.abc import Sequence

from edgespec.report.quality import grading
from edgespec.report.quality.cases import NUMBER, ROUGE, ROUGE_TO_FLOAT, Case
from edgespec.report.quality.figures import Estimate, TaskScore, bootstrap, wilson
from edgespec.report.quality.store import Reply
from edgespec.runtime.model import Model

Answered = tuple[Case, Reply, Reply]  # the model's reply, then the reference's


def greedy_reply(model: Model, case: Case) -> Reply:
    result = model.generate(case.prompt, raw=True, max_tokens=case.max_tokens)
    return Reply(result.tokens, result.text, result.finish_reason == "length")


def score_tasks(answered: Sequence[Answered]) -> list[TaskScore]:
    """A score for each measure within each category."""
    groups: dict[tuple[str, str], list[Answered]] = {}
    for case, ours, theirs in answered:
        if case.measure:
            groups.setdefault((case.measure, case.category), []).append((case, ours, theirs))
    return [_score(measure, category, group) for (measure, category), group in groups.items()]


def _score(measure: str, category: str, group: Sequence[Answered]) -> TaskScore:
    cases, ours, theirs = zip(*group, strict=True)
    expected = [case.expected for case in cases]
    if measure == ROUGE_TO_FLOAT:
        expected = [reply.text for reply in theirs]

    def estimate(replies: Sequence[Reply]) -> Estimate:
        pairs = [(reply.text, wanted) for reply, wanted in zip(replies, expected, strict=True)]
        if measure in (ROUGE, ROUGE_TO_FLOAT):
            return bootstrap([grading.rouge_l(*pair) for pair in pairs], [1] * len(pairs))
        is_right = _ends_in_number if measure == NUMBER else grading.holds_phrase
        return wilson(sum(is_right(*pair) for pair in pairs), len(pairs))

    cut_short = [sum(reply.cut_short for reply in replies) for replies in (ours, theirs)]
    return TaskScore(measure, category, len(group), estimate(ours), estimate(theirs), *cut_short)


def _ends_in_number(answer: str, reference: str) -> bool:
    return grading.final_number(answer) == grading.expected_number(reference)
