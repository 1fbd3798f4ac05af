"""What each plot shows. A plot is None when the report has nothing for it."""

from collections.abc import Callable

from edgespec.report.bench import figures
from edgespec.report.bench.figures import ALL, DEFAULT, PLAIN, SAMPLED_PLAIN, PassCost, Report, Row
from edgespec.report.quality import figures as quality
from edgespec.report.quality.figures import SMALLER, Contender, Divergence, Tradeoffs
from edgespec.report.render.charts import WIDTH, Axis, Bar, Line, bar_chart, line_chart
from edgespec.report.render.sections import category_title
from edgespec.report.render.wording import compact, number, size, times

LEAST_PASSES = 10  # a share of fewer says little

_COLOURS = 6  # in plots.css


def speed_panels(report: Report, width: float = WIDTH) -> list[tuple[str, str]]:
    """A title and a chart for each category, all to one scale."""
    fastest = max((row.tokens_per_second for row in report.rows), default=0)

    def bar(row: Row) -> Bar:
        css = _engine_colour(report, figures.engine_of(report, row.method))
        return Bar(row.tokens_per_second, css if row.method == DEFAULT else f"{css} pale")

    panels = []
    for category in figures.categories(report):
        title = category_title(category)
        axis = Axis(f"Tokens a second by method: {title}", (0, fastest), number)
        bars = {method: bar(row) for method, row in figures.rows_of(report, category).items()}
        panels.append((title, bar_chart(axis, figures.methods(report), {"": bars}, DEFAULT, width)))
    return panels


def mbsu_by_method(report: Report) -> str | None:
    rows = figures.rows_of(report).items()
    return _mbsu({name: row for name, row in rows if name not in (PLAIN, SAMPLED_PLAIN)})


def mbsu_by_category(report: Report) -> str | None:
    rows = [row for row in report.rows if row.method == DEFAULT and row.category != ALL]
    return _mbsu({row.category: row for row in rows})


def roofline(report: Report) -> str | None:
    work, bandwidth = report.workload, report.device.bandwidth

    def place(cost: PassCost) -> tuple[float, float]:
        multiply_adds = cost.rows * work.target_weights
        return multiply_adds / work.target_bytes, multiply_adds / cost.seconds

    if not (work.target_weights and work.target_bytes and bandwidth):
        return None
    if not (curves := _cost_lines(report, place)):
        return None
    intensities, rates = zip(*(point for line in curves for point in line.points), strict=True)
    left, right, peak = min(intensities) / 1.5, max(intensities) * 1.5, max(rates)
    bottom, top = min(*rates, left * bandwidth) / 1.2, max(peak, left * bandwidth) * 1.5
    slope = [(x, x * bandwidth) for x in (left, min(right, top / bandwidth))]
    flat = [(x, peak) for x in (min(max(peak / bandwidth, left), right), right)]
    roofs = [
        Line(f"Measured bandwidth, {size(bandwidth)}/s", slope, "neutral", dots=False),
        Line(f"Best rate reached, {compact(peak)}", flat, "neutral dashed", dots=False),
    ]
    x = Axis("Multiply-adds a byte of weights", (left, right))
    y = Axis("Multiply-adds a second", (bottom, top))
    return line_chart(x, y, [*roofs, *curves], logarithmic=True)


def pass_cost(report: Report) -> str | None:
    if not (curves := _cost_lines(report, lambda cost: (cost.rows, cost.seconds * 1000))):
        return None
    y = Axis("Milliseconds a pass", (0, 1000 * max(cost.seconds for cost in report.pass_costs)))
    return line_chart(_count_axis("Rows in the pass", curves), y, curves)


def acceptance(report: Report) -> str | None:
    curves: list[Line] = []
    for method, row in figures.rows_of(report).items():
        if counts := [count for count in row.passes_by_depth or () if count >= LEAST_PASSES]:
            points = list(enumerate((row.acceptance_by_depth or [])[: len(counts)], 1))
            name = f"{method}: {counts[0]:,} to {counts[-1]:,} passes"
            curves.append(Line(name, points, _line_style(len(curves))))
    if not curves:
        return None
    y = Axis("Draft tokens accepted", (0, 1), _percent)
    return line_chart(_count_axis("Tokens ahead", curves), y, curves)


def coverage(report: Report) -> str | None:
    shares = {point.rows: point.coverage for point in report.trimming}
    y = Axis("Answers' tokens in the head", (min([0.95, *shares.values()]), 1), _percent)
    return _trimming(report, y, "Coverage", shares)


def trimmed_speed(report: Report) -> str | None:
    speeds = {point.rows: point.tokens_per_second for point in report.trimming}
    y = Axis("Tokens a second", (0, 1.1 * max(speeds.values(), default=0)))
    return _trimming(report, y, "Decoding speed", speeds)


def early_exit(found: Tradeoffs) -> str:
    """A method's settings are joined by a line only where they differ in nothing but speed."""
    groups: dict[str, list[tuple[float, float]]] = {}
    for point in found.points:
        method, _, settings = point.name.partition(":")
        others = [
            one for one in settings.split(",") if one and not one.startswith(("speedup", "share"))
        ]
        parts = [SMALLER, point.name] if point.method == SMALLER else [method, *others]
        groups.setdefault(", ".join(parts), []).append((point.speedup, point.agreement.value))
    lines = [
        Line(name, sorted(points), _line_style(index - 1) if index else "neutral")
        for index, (name, points) in enumerate(groups.items())
    ]
    speedups = [point.speedup for point in found.points]
    ends = (0.95 * min(speedups), 1.05 * max(speedups))
    x = Axis("Speed-up over plain decoding", ends, "{:.3g}x".format)
    return line_chart(x, Axis("Same top token as full model", (0, 1), _percent), lines)


def loss_against_size(report: quality.Report) -> str | None:
    """A peer with a quantised cache is left out: its loss is not its weights' alone."""
    peers = [peer for peer in report.peers if not peer.absent and "/" not in peer.name]
    peers.sort(key=lambda peer: peer.weight_bytes or 0)
    if not peers:
        return None

    def place(each: Contender, kinds: dict[str, Divergence]) -> tuple[float, float]:
        return each.weight_bytes or 0, kinds[quality.ALL].kl.value

    names = [peer.name.partition(":")[2] for peer in peers]
    theirs = [place(peer, peer.divergence) for peer in peers]
    native = [place(peer, kinds) for peer in peers if (kinds := peer.divergence_on_native)]
    lines = [
        Line("This model", [place(report.model, report.model.divergence)], "colour0"),
        Line("llama.cpp's files, on llama.cpp", theirs, "colour1", labels=names),
        *([Line("The same files, on native", native, "colour2 dashed")] if native else []),
    ]
    sizes, losses = zip(*(point for line in lines for point in line.points), strict=True)
    margin = max(0.2 * (max(sizes) - min(sizes)), 0.02 * max(sizes))  # room for the labels
    x = Axis("Bytes of stored weights", (min(sizes) - margin / 3, max(sizes) + margin))
    return line_chart(x, Axis("Mean KL", (0, 1.1 * max(losses))), lines)


def _mbsu(rows: dict[str, Row]) -> str | None:
    bounds = {name: Bar(row.mbsu, "neutral") for name, row in rows.items() if row.mbsu}
    if not bounds:
        return None
    real = {name: Bar(rows[name].speedup, "colour0") for name in bounds}
    longest = max(bar.value for bar in (*bounds.values(), *real.values()))
    axis = Axis("MBSU beside the wall-clock speed-up", (0, longest), times)
    return bar_chart(axis, list(bounds), {"MBSU": bounds, "Wall clock": real})


def _trimming(report: Report, y: Axis, name: str, by_rows: dict[int, float]) -> str | None:
    if not by_rows:
        return None
    lines = [Line(name, sorted(by_rows.items()), "colour0")]
    for rows in (point.rows for point in report.trimming if point.chosen):
        upright = [(rows, end) for end in y.ends]
        lines.append(Line(f"This bundle, {rows:,}", upright, "neutral dashed", dots=False))
    return line_chart(_count_axis("Rows in the draft's head", lines), y, lines)


def _cost_lines(report: Report, place: Callable[[PassCost], tuple[float, float]]) -> list[Line]:
    """An engine keeps its colour, and each length of context has its own kind of line."""
    contexts = sorted({cost.context_tokens for cost in report.pass_costs})
    dashes = ("", " dashed", " dotted")
    lines = [
        Line(
            f"{engine}, context of {context:,}",
            [place(cost) for cost in curve if cost.seconds > 0],
            _engine_colour(report, engine) + dashes[contexts.index(context) % len(dashes)],
        )
        for (engine, context), curve in figures.cost_curves(report).items()
    ]
    return [line for line in lines if line.points]


def _count_axis(title: str, lines: list[Line]) -> Axis:
    """It reaches at least 4, or pygal would put ticks between whole numbers."""
    return Axis(title, (0, max([4, *(x for line in lines for x, _ in line.points)])))


def _engine_colour(report: Report, engine: str) -> str:
    engines = [figures.OURS, *(peer.name for peer in report.peers)]
    engines += [cost.engine for cost in report.pass_costs]
    return f"colour{list(dict.fromkeys(engines)).index(engine) % _COLOURS}"


def _line_style(index: int) -> str:
    return f"colour{index % _COLOURS}" + " dashed" * (index >= _COLOURS)


def _percent(share: float) -> str:
    return f"{share * 100:.3g}%"
