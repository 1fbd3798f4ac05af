"""A benchmark's report as an HTML page or a picture, with no script and no outside asset."""

import jinja2

from edgespec.report.bench import figures
from edgespec.report.bench.figures import ALL, DEFAULT, Report
from edgespec.report.render import charts, plots, sections, tradeoffs
from edgespec.report.render.columns import ACCEPTANCE, ACCEPTANCE_MEANING
from edgespec.report.render.wording import counted, printable

_SHEET_WIDTH, _SHEET_COLUMNS = 860, 4


def render_page(report: Report) -> str:
    names = dict.fromkeys(row.category for row in report.rows)
    return render(
        "page.html",
        report=report,
        default=DEFAULT,
        categories=sorted(names, key=lambda name: name != ALL),
        differing=[row.method for row in figures.rows_of(report).values() if not row.identical],
        acceptance_note=(ACCEPTANCE, ACCEPTANCE_MEANING),
    )


def speed_plot(report: Report) -> str:
    """Speed by category and method as an SVG file of its own."""
    work, device, methods = report.workload, report.device, figures.methods(report)
    columns = min(len(figures.categories(report)), _SHEET_COLUMNS) or 1
    names_width = charts.names_width(methods)
    column_width = (_SHEET_WIDTH - names_width - 24) // columns
    return render(
        "speed.svg",
        setup=f"{work.target}, {work.weights}; {counted(device.threads, 'thread')} of {device.cpu}",
        panels=plots.speed_panels(report, names_width + column_width),
        width=_SHEET_WIDTH,
        columns=columns,
        names_width=names_width,
        column_width=column_width,
        band_height=40 + 20 * len(methods),
    )


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("edgespec.report.render", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(printable=printable, shortened=charts.shortened)
    environment.globals.update(plots=plots, sections=sections, tradeoffs=tradeoffs)
    return environment.get_template(template).render(**values)
