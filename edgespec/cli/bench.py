"""edgespec bench"""

import dataclasses
import json
from typing import Annotated

from rich.console import Console
from typer import Option

from edgespec.cli import options
from edgespec.cli.outputs import check_writable, write_report
from edgespec.cli.terminal import progress_display
from edgespec.loading import Loading
from edgespec.options import check_choice, check_integer
from edgespec.prompts import read_prompts
from edgespec.runtime.settings import Settings


def bench(
    source: options.Source,
    prompts: options.Prompts = None,
    limit: options.Limit = None,
    against: Annotated[
        str, Option(metavar="PEER,...", help="Any of llama.cpp,onnxruntime-genai,optimum.")
    ] = "",
    json_file: options.JsonFile = None,
    html_file: options.HtmlFile = None,
    max_tokens: options.MaxTokens = 128,
    temperature: Annotated[float, Option(help="Also measure sampling at this temperature.")] = 0.0,
    pass_context: Annotated[int, Option(help="Cached tokens when passes are timed.")] = 256,
    checkpoint: Annotated[
        str | None, Option(help="The bundle's checkpoint folder, for the peers to convert.")
    ] = None,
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
    """Measure what speculation gains on this device, and how near the memory limit it runs."""
    from edgespec.report.bench.benchmark import Plan, run_benchmark
    from edgespec.report.peers import PEERS
    from edgespec.report.quality.tradeoffs import parse_comparison
    from edgespec.report.render.page import render_page
    from edgespec.report.render.terminal import print_report

    peers = list(dict.fromkeys(name.strip() for name in against.split(",") if name.strip()))
    for peer in peers:
        check_choice("--against", peer, PEERS)
    check_integer("--max-tokens", max_tokens, 2)
    check_integer("--pass-context", pass_context, 0)
    Settings(temperature=temperature)
    check_writable(json_file, html_file)
    if limit is not None:
        check_integer("--limit", limit, 1)
    chosen = read_prompts(prompts) if prompts else None
    loading = Loading(source, draft, backend, provider, threads, context, kv, draft_provider)
    comparison = parse_comparison(early_exit, smaller)
    plan = Plan(
        loading, chosen, limit, max_tokens, temperature, peers, checkpoint, pass_context, comparison
    )
    with progress_display() as progress:
        report = run_benchmark(plan, progress)
    if json_file:
        write_report(json_file, json.dumps(dataclasses.asdict(report), indent=1) + "\n")
    if html_file:
        write_report(html_file, render_page(report))
    print_report(report, Console())
