"""A benchmark's report as one HTML page."""

from edgespec.report.bench import figures
from edgespec.report.bench.figures import ALL, DEFAULT, Report
from edgespec.report.render import bar_plots, line_plots, sections
from edgespec.report.render.bar_plots import speed_plot
from edgespec.report.render.columns import ACCEPTANCE, ACCEPTANCE_MEANING
from edgespec.report.render.templates import render
from edgespec.report.render.tradeoffs import tradeoff_views

__all__ = ["render_page", "speed_plot"]

_DEPTHS = 8  # the JSON has them all


def render_page(report: Report) -> str:
    names = dict.fromkeys(row.category for row in report.rows)
    categories = sorted(names, key=lambda name: name != ALL)
    return render(
        "page.html",
        target=report.workload.target,
        default=DEFAULT,
        tradeoffs=tradeoff_views(report.early_exit),
        headline=sections.headline(report),
        warnings=sections.warnings(report),
        least_passes=line_plots.LEAST_PASSES,
        setup=sections.setup(report),
        peers=sections.peer_facts(report),
        differing=[row for row in figures.rows_of(report).values() if not row.identical],
        speed_panels=bar_plots.speed_panels(report),
        mbsu=bar_plots.mbsu_by_method(report),
        mbsu_by_category=bar_plots.mbsu_by_category(report),
        methods=sections.method_facts(report),
        acceptance=line_plots.acceptance_plot(report),
        roofline=line_plots.roofline_plot(report),
        pass_cost=line_plots.pass_cost_plot(report),
        coverage=line_plots.coverage_plot(report),
        trimmed_speed=line_plots.trimmed_speed_plot(report),
        pass_cost_tables=sections.pass_cost_tables(report),
        trimming=sections.trimming_table(report),
        category_tables=[
            (sections.method_tables(report, name), sections.acceptance_table(report, name, _DEPTHS))
            for name in categories
        ],
        acceptance_note=(ACCEPTANCE, ACCEPTANCE_MEANING),
        column_groups=sections.column_groups(report),
    )
