"""edgespec bench"""

from typing import Annotated

from rich.console import Console
from typer import Option

from edgespec.cli.reporting import Reporting
from edgespec.cli.terminal import progress_display
from edgespec.errors import UsageError
from edgespec.loading import REMEMBERING, Loading
from edgespec.options import check_choice, check_integer
from edgespec.prompts import read_prompts
from edgespec.runtime.settings import Settings


def bench(
    loading: Annotated[Loading, *REMEMBERING, "lora", "max_memory"],
    reporting: Reporting,
    against: Annotated[
        str,
        Option(
            metavar="PEER,...",
            help="Any of llama.cpp[=PATH], ik_llama.cpp=PATH, openvino-genai, onnxruntime-genai "
            "and optimum. PATH is your build of its llama-server.",
        ),
    ] = "",
    only: Annotated[
        str | None,
        Option(
            metavar="PART,...",
            help="Measure only these of prompts, passes, head-sizes, early-exit and long-context.",
        ),
    ] = None,
    long_context: Annotated[
        str | None,
        Option(
            metavar="N,...",
            help="Time prefill and decoding on prompts of these lengths, or off. "
            "By default, 1024 if that fits.",
        ),
    ] = None,
    max_tokens: Annotated[int, Option(help="The most tokens in an answer.")] = 128,
    temperature: Annotated[float, Option(help="Also measure sampling at this temperature.")] = 0.0,
    pass_context: Annotated[int, Option(help="Cached tokens when passes are timed.")] = 256,
    checkpoint: Annotated[
        str | None, Option(help="The bundle's checkpoint folder, for the peers to convert.")
    ] = None,
) -> None:
    """Measure what speculation gains on this device, and how near the memory limit it runs."""
    from edgespec.report.bench.benchmark import PARTS, Plan, run_benchmark
    from edgespec.report.bench.long_context import parse_lengths
    from edgespec.report.peers import parse_peers
    from edgespec.report.quality.tradeoffs import parse_comparison
    from edgespec.report.render.page import render_page
    from edgespec.report.render.terminal import print_report

    parts = PARTS if only is None else [part.strip() for part in only.split(",")]
    for part in parts:
        check_choice("--only", part, PARTS)
    lengths = parse_lengths(long_context)
    if lengths and "long-context" not in parts:
        raise UsageError("--long-context needs long-context among the parts of --only")
    if lengths == [] and set(parts) == {"long-context"}:
        raise UsageError("--only long-context with --long-context off leaves nothing to measure")
    peers = parse_peers(against)
    check_integer("--max-tokens", max_tokens, 2)
    check_integer("--pass-context", pass_context, 0)
    Settings(temperature=temperature)
    prompts, limit = reporting.prompts, reporting.limit
    chosen = read_prompts(prompts) if prompts else None
    comparison = parse_comparison(reporting.early_exit, reporting.smaller, reporting.near_ties)
    plan = Plan(
        loading,
        chosen,
        limit,
        max_tokens,
        temperature,
        peers,
        checkpoint,
        pass_context,
        comparison,
        lengths,
        parts,
    )
    with progress_display() as progress:
        report = run_benchmark(plan, progress)
    reporting.write(report, render_page)
    print_report(report, Console())
