"""The comparison's table and verdicts, which the terminal and the pages share."""

from rich.console import Console

from edgespec.report.quality.cases import ROUGE_TO_FLOAT
from edgespec.report.quality.figures import LOSSLESS, NEAR_TIES, SMALLER, Tradeoffs
from edgespec.report.render.printing import Facts, Table, print_facts, print_table
from edgespec.report.render.wording import MISSING, counted, number, percent, times

_LEVELS = (0.9, 0.8)
_CLAIMS = {
    "skipdecode": "2x to 5x on OPT, fine-tuned for the schedule; only 2x kept its quality",
    "lora-drop": "up to 2.6x within 0.5 points, after training on about 15 billion tokens",
}


def print_tradeoffs(found: Tradeoffs | None, console: Console) -> None:
    if found:
        print_table(console, table(found))
        print_facts(console, "The fastest of those settings", verdicts(found))


def table(found: Tradeoffs) -> Table:
    tasks = [
        f"{task.category}: {task.measure.replace(ROUGE_TO_FLOAT, 'ROUGE-L against the full model')}"
        for task in found.points[0].tasks
    ]
    return Table(
        f"Lossy modes, against the full model: {counted(found.prompts, 'prompt')}, "
        f"{counted(found.tokens, 'token')}",
        ["Setting", "Tokens/s", "Speed-up", "By bytes", "KV saved", "Same top token", "KL", *tasks],
        [
            [
                point.name,
                number(point.tokens_per_second),
                times(point.speedup),
                times(point.predicted_speedup),
                MISSING if point.kv_saved is None else percent(point.kv_saved),
                percent(point.agreement.value),
                f"{point.kl.value:.3f}" if point.kl else MISSING,
                *(percent(task.model.value) for task in point.tasks),
            ]
            for point in found.points
        ],
    )


def verdicts(found: Tradeoffs) -> Facts:
    facts: Facts = []
    for method in (*_CLAIMS, NEAR_TIES):
        own = [point for point in found.points if point.method == method]
        for level in _LEVELS if own else ():
            kept = [point for point in own if point.agreement.value >= level]
            best = max(kept, key=lambda point: point.speedup, default=None)
            verdict = f"{times(best.speedup)}, with {best.name}" if best else "none of them"
            facts.append((f"{method} at {level:.0%} agreement", verdict))
        facts += (
            [(f"{method}'s paper claims", _CLAIMS[method])] if own and method in _CLAIMS else []
        )
    for point in found.points:
        if point.method in (LOSSLESS, SMALLER):
            summary = f"{times(point.speedup)} at {percent(point.agreement.value)}"
            facts.append((f"Beside them, the {point.method}", summary))
    return facts
