"""The plots made of lines. Each is None when the report has nothing for it."""

from collections.abc import Callable

from edgespec.report.bench import figures
from edgespec.report.bench.figures import PassCost, Report, TrimPoint
from edgespec.report.render.axes import Axis, linear_axis, log_axis
from edgespec.report.render.bar_plots import colour, engine_colour
from edgespec.report.render.line_chart import Point, Series, line_chart
from edgespec.report.render.wording import size

LEAST_PASSES = 10  # a share of fewer says little


def roofline_plot(report: Report) -> str | None:
    work, bandwidth = report.workload, report.device.bandwidth

    def place(cost: PassCost) -> Point:
        multiply_adds = cost.rows * work.target_weights
        return multiply_adds / work.target_bytes, multiply_adds / cost.seconds

    if not (work.target_weights and work.target_bytes and bandwidth):
        return None
    if not (curves := _cost_series(report, place)):
        return None
    intensities, rates = _coordinates(curves)
    x, peak = log_axis("Multiply-adds a byte of weights", intensities), max(rates)
    start = (x.ticks[0], x.ticks[0] * bandwidth)
    y = log_axis("Multiply-adds a second", [*rates, start[1], 1.1 * peak])
    end = min(x.ticks[-1], y.ticks[-1] / bandwidth)
    slope = [start, (end, end * bandwidth)]
    flat = [(min(max(peak / bandwidth, x.ticks[0]), x.ticks[-1]), peak), (x.ticks[-1], peak)]
    roofs = [
        Series(f"Measured bandwidth, {size(bandwidth)}/s", slope, "neutral", marked=False),
        Series(f"Best rate reached, {y.write(peak)}", flat, "neutral dashed", marked=False),
    ]
    return line_chart(x, y, [*roofs, *curves])


def pass_cost_plot(report: Report) -> str | None:
    if not (curves := _cost_series(report, lambda cost: (cost.rows, cost.seconds * 1000))):
        return None
    rows, milliseconds = _coordinates(curves)
    x = linear_axis("Rows in the pass", rows, least_step=1)
    return line_chart(x, linear_axis("Milliseconds a pass", milliseconds), curves)


def acceptance_plot(report: Report) -> str | None:
    curves: list[Series] = []
    for method, row in figures.rows_of(report).items():
        if counts := [count for count in row.passes_by_depth or () if count >= LEAST_PASSES]:
            points = list(enumerate((row.acceptance_by_depth or [])[: len(counts)], 1))
            name = f"{method}: {counts[0]:,} to {counts[-1]:,} passes"
            curves.append(
                Series(name, points, colour(len(curves)) + " dashed" * (len(curves) >= 6))
            )
    if not curves:
        return None
    x = linear_axis("Tokens ahead", _coordinates(curves)[0], least_step=1)
    return line_chart(x, Axis("Guesses accepted", [0, 0.25, 0.5, 0.75, 1], _percent), curves)


def coverage_plot(report: Report) -> str | None:
    if not report.trimming:
        return None
    shares = [1, *(point.coverage for point in report.trimming)]
    y = linear_axis("Answers' tokens in the head", shares, _percent, from_zero=False)
    return _trim_chart(report, y, "Coverage", lambda point: point.coverage)


def trimmed_speed_plot(report: Report) -> str | None:
    if not report.trimming:
        return None
    y = linear_axis("Tokens a second", (point.tokens_per_second for point in report.trimming))
    return _trim_chart(report, y, "Decoding speed", lambda point: point.tokens_per_second)


def _trim_chart(report: Report, y: Axis, name: str, value: Callable[[TrimPoint], float]) -> str:
    points = sorted((point.rows, value(point)) for point in report.trimming)
    x = linear_axis("Rows in the draft's head", (rows for rows, _ in points), least_step=1)
    series = [Series(name, points, colour(0))]
    for rows in (point.rows for point in report.trimming if point.chosen):
        upright = [(rows, y.ticks[0]), (rows, y.ticks[-1])]
        series.append(Series(f"This bundle, {rows:,}", upright, "neutral dashed", marked=False))
    return line_chart(x, y, series)


def _cost_series(report: Report, place: Callable[[PassCost], Point]) -> list[Series]:
    """An engine keeps its colour, and each length of context has its own kind of line."""
    contexts = sorted({cost.context_tokens for cost in report.pass_costs})
    series = [
        Series(
            f"{engine}, context of {context:,}",
            [place(cost) for cost in curve if cost.seconds > 0],
            engine_colour(report, engine) + ("", " dashed", " dotted")[contexts.index(context) % 3],
        )
        for (engine, context), curve in figures.cost_curves(report).items()
    ]
    return [one for one in series if one.points]


def _coordinates(series: list[Series]) -> tuple[list[float], list[float]]:
    points = [point for one in series for point in one.points]
    return [x for x, _ in points], [y for _, y in points]


def _percent(share: float) -> str:
    return f"{share * 100:.3g}%"
