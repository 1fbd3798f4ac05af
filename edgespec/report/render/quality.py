"""An evaluation's report, as tables on a console or in a page."""

from collections.abc import Iterator

from rich.console import Console

from edgespec.report.quality.figures import Contender, Divergence, Estimate, Report, TaskScore
from edgespec.report.render.page import render
from edgespec.report.render.printing import Facts, Table, print_facts, print_table
from edgespec.report.render.tradeoffs import print_tradeoffs


def print_report(report: Report, console: Console) -> None:
    print_facts(console, "Quality, with 95% intervals", _setup(report))
    for table in _tables(report):
        print_table(console, table)
    print_tradeoffs(report.early_exit, console)


def render_page(report: Report) -> str:
    return render("quality.html", report=report, setup=_setup(report), tables=_tables(report))


def _setup(report: Report) -> Facts:
    work = report.workload
    return [
        ("Model", f"{report.model.name}, {work.backend} backend, KV {work.kv or 'as exported'}"),
        ("Reference", f"{report.reference.name}, KV f16"),
        ("Prompts", f"{work.prompts}, with answers of up to {work.max_tokens} tokens"),
        ("Recall", f"over {work.recall_tokens:,} tokens" if work.recall_tokens else "skipped"),
        *((peer.name, f"absent: {peer.absent}") for peer in report.peers if peer.absent),
    ]


def _tables(report: Report) -> Iterator[Table]:
    peers = [(peer.name, peer) for peer in report.peers if not peer.absent]
    measured = [("model", report.model), *peers]
    runs = [
        (name + engine, kinds)
        for name, each in measured
        for engine, kinds in (("", each.divergence), (" on native", each.divergence_on_native))
        if kinds
    ]
    for kind, ours in report.model.divergence.items():
        rows = [[name, *_divergence_cells(kinds[kind])] for name, kinds in runs]
        rows.append(["reference", "", "", "", f"{ours.reference_perplexity:.3f}"])
        headings = ("", "Mean KL", "99th pct", "Same top token, %", "Perplexity")
        yield Table(f"{kind.capitalize()}: {ours.tokens:,} tokens", headings, rows)
    headings = ("", "Prompts", "Model", "Reference", "Cut short")
    yield Table("Tasks, %", headings, [_task_row(task) for task in report.tasks])
    sized = [*measured, ("reference", report.reference)]
    rows = [[name, *_size_cells(each)] for name, each in sized]
    yield Table("Bytes", ("", "File", "Weights", "Weights a token", "KV a token"), rows)


def _divergence_cells(divergence: Divergence) -> list[str]:
    return [
        _interval(divergence.kl, 1, 4),
        f"{divergence.kl_p99:.3f}",
        _interval(divergence.agreement, 100, 1),
        f"{divergence.perplexity:.3f}",
    ]


def _task_row(task: TaskScore) -> list[str]:
    return [
        f"{task.category}: {task.measure}",
        str(task.prompts),
        _interval(task.model, 100, 0),
        _interval(task.reference, 100, 0),
        f"{task.model_cut_short}, {task.reference_cut_short}",
    ]


def _size_cells(contender: Contender) -> list[str]:
    stored = contender.file_bytes, contender.weight_bytes
    sizes = *stored, contender.weight_bytes_per_token, contender.kv_bytes_per_token
    return ["" if size is None else f"{size:,.0f}" for size in sizes]


def _interval(estimate: Estimate, scale: int, digits: int) -> str:
    numbers = (estimate.value, estimate.low, estimate.high)
    value, *ends = (f"{scale * number:.{digits}f}" for number in numbers if number is not None)
    return f"{value} ({'-'.join(ends)})" if ends else value
