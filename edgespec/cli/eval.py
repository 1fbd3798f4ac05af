"""edgespec eval"""

import dataclasses
import json
from typing import Annotated

from rich.console import Console
from typer import Option

from edgespec.cli import options
from edgespec.cli.outputs import check_writable, write_report
from edgespec.cli.terminal import progress_display
from edgespec.loading import Loading
from edgespec.options import check_integer
from edgespec.prompts import builtin_prompts, even_sample, read_prompts


def evaluate(
    source: options.Source,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="By default, the model's source at f16.")
    ] = None,
    prompts: options.Prompts = None,
    json_file: options.JsonFile = None,
    html_file: options.HtmlFile = None,
    limit: options.Limit = None,
    max_tokens: options.MaxTokens = 256,
    recall_tokens: Annotated[
        int | None,
        Option(metavar="N", help="The recall task's length: 2048 if that fits. 0 skips it."),
    ] = None,
    against: Annotated[
        str, Option(metavar="PEER,...", help="Such as llama.cpp:Q4_K_M,llama.cpp:Q4_0/q4_0.")
    ] = "",
    early_exit: options.EarlyExits = None,
    smaller: options.Smaller = None,
    draft: options.Draft = None,
    backend: options.Backend = "auto",
    provider: options.Provider = None,
    draft_provider: options.DraftProvider = None,
    threads: options.Threads = None,
    context: options.Context = None,
    kv: options.Kv = None,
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
    check_writable(json_file, html_file)
    chosen = even_sample(read_prompts(prompts) if prompts else builtin_prompts("benchmark"), limit)
    loading = Loading(source, draft, backend, provider, threads, context, kv, draft_provider)
    comparison = parse_comparison(early_exit, smaller)
    plan = Plan(loading, chosen, reference, max_tokens, recall_tokens, peers, comparison)
    with progress_display() as progress:
        report = run_evaluation(plan, progress)
    if json_file:
        write_report(json_file, json.dumps(dataclasses.asdict(report), indent=1) + "\n")
    if html_file:
        write_report(html_file, render_page(report))
    print_report(report, Console())
