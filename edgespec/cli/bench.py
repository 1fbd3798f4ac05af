"""edgespec bench"""

from typing import Annotated

from rich.console import Console
from typer import Option

from edgespec.cli.reporting import Reporting
from edgespec.cli.terminal import progress_display
from edgespec.loading import Loading
from edgespec.options import check_choice, check_integer
from edgespec.prompts import read_prompts
from edgespec.runtime.settings import Settings


def bench(
    loading: Loading,
    reporting: Reporting,
    against: Annotated[
        str, Option(metavar="PEER,...", help="Any of llama.cpp,onnxruntime-genai,optimum.")
    ] = "",
    max_tokens: Annotated[int, Option(help="The most tokens in an answer.")] = 128,
    temperature: Annotated[float, Option(help="Also measure sampling at this temperature.")] = 0.0,
    pass_context: Annotated[int, Option(help="Cached tokens when passes are timed.")] = 256,
    checkpoint: Annotated[
        str | None, Option(help="The bundle's checkpoint folder, for the peers to convert.")
    ] = None,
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
    prompts, limit = reporting.prompts, reporting.limit
    chosen = read_prompts(prompts) if prompts else None
    comparison = parse_comparison(reporting.early_exit, reporting.smaller)
    plan = Plan(
        loading, chosen, limit, max_tokens, temperature, peers, checkpoint, pass_context, comparison
    )
    with progress_display() as progress:
        report = run_benchmark(plan, progress)
    reporting.write(report, render_page)
    print_report(report, Console())
