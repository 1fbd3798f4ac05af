"""edgespec eval"""

from typing import Annotated

from rich.console import Console
from typer import Option

from edgespec.cli.reporting import Reporting
from edgespec.cli.terminal import progress_display
from edgespec.loading import REMEMBERING, Loading
from edgespec.options import check_integer
from edgespec.prompts import builtin_prompts, even_sample, read_prompts


def evaluate(
    loading: Annotated[Loading, *REMEMBERING, "lora", "max_memory", "prefill_provider"],
    reporting: Reporting,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="By default, the model's source at f16.")
    ] = None,
    max_tokens: Annotated[int, Option(help="The most tokens in an answer.")] = 256,
    recall_tokens: Annotated[
        int | None,
        Option(metavar="N", help="The recall task's length: 2048 if that fits. 0 skips it."),
    ] = None,
    against: Annotated[
        str, Option(metavar="PEER,...", help="llama.cpp, or types, as in llama.cpp:Q4_0/q4_0.")
    ] = "",
) -> None:
    """Measure how far the model's predictions and answers are from the float model's."""
    from edgespec.report.quality.evaluation import Plan, run_evaluation
    from edgespec.report.quality.llama_quants import parse_quantisations
    from edgespec.report.quality.tradeoffs import parse_comparison
    from edgespec.report.render.quality import print_report, render_page

    peers = parse_quantisations(against)
    check_integer("--max-tokens", max_tokens, 1)
    if recall_tokens is not None:
        check_integer("--recall-tokens", recall_tokens, 0)
    prompts, limit = reporting.prompts, reporting.limit
    chosen = even_sample(read_prompts(prompts) if prompts else builtin_prompts("benchmark"), limit)
    comparison = parse_comparison(reporting.early_exit, reporting.smaller, reporting.near_ties)
    plan = Plan(loading, chosen, reference, max_tokens, recall_tokens, peers, comparison)
    with progress_display() as progress:
        report = run_evaluation(plan, progress)
    reporting.write(report, render_page)
    print_report(report, Console())
