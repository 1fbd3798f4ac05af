"""A benchmark's report in the terminal."""

from rich.console import Console

from edgespec.report.bench import figures
from edgespec.report.bench.figures import ALL, DEFAULT, Report
from edgespec.report.render import sections
from edgespec.report.render.columns import COLUMNS
from edgespec.report.render.printing import Table, print_facts, print_table
from edgespec.report.render.tradeoffs import print_tradeoffs
from edgespec.report.render.wording import MISSING, number

_DEPTHS = 7  # the JSON has them all
_BY_CATEGORY = (
    "speedup",
    "speedup_interval",
    "request_speedup",
    "mbsu",
    "tokens_a_pass",
    "identical",
)


def print_report(report: Report, console: Console) -> None:
    """The headline comes last, where it stays in sight."""
    print_facts(console, "Benchmark", sections.setup(report))
    print_facts(console, "Peers", sections.peer_facts(report))
    print_tradeoffs(report.early_exit, console)
    for table in (
        *sections.pass_cost_tables(report),
        sections.trimming_table(report),
        _speed_by_category(report),
        _default_by_category(report),
        sections.acceptance_table(report, ALL, _DEPTHS),
        *sections.method_tables(report, ALL)[::-1],
        *sections.long_context_tables(report),
    ):
        print_table(console, table)
    leads = [(c.speedup, f"{c.against} ({c.speeds})") for c in sections.leads(report)]
    print_facts(console, "Against the fastest peer", leads)
    headline = [(c.speedup, f"over {c.against} ({c.speeds})") for c in sections.headline(report)]
    print_facts(console, f"The default method, {DEFAULT}", headline)
    print_facts(console, "Warnings", [("!", text) for text in sections.warnings(report)])


def _named_categories(report: Report) -> list[str]:
    return list(dict.fromkeys(row.category for row in report.rows if row.category != ALL))


def _speed_by_category(report: Report) -> Table:
    methods, rows = figures.methods(report), []
    for category in _named_categories(report):
        found = figures.rows_of(report, category)
        speeds = (number(found[m].tokens_per_second) if m in found else MISSING for m in methods)
        rows.append([category, *speeds])
    return Table("Tokens a second, by category", ["Category", *methods], rows)


def _default_by_category(report: Report) -> Table:
    columns = [column for column in COLUMNS if column.field in _BY_CATEGORY]
    rows = [row for row in report.rows if row.method == DEFAULT and row.category != ALL]
    return Table(
        f"The default method, {DEFAULT}, by category",
        ["Category", *(column.heading for column in columns)],
        [[row.category, *(column.cell(row) for column in columns)] for row in rows],
    )
