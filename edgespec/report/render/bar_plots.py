"""The plots made of bars. Each bar is named beside it: twelve colours cannot be told apart."""

from importlib import resources

from edgespec.report.bench import figures
from edgespec.report.bench.figures import ALL, DEFAULT, PLAIN, SAMPLED_PLAIN, Report, Row
from edgespec.report.render import svg
from edgespec.report.render.wording import counted, number, times

_STEP, _BAR, _TITLE = 20, 13, 26  # heights
_WIDEST_NAME = 220
_VALUE = 48  # room for the figure after a bar
_PAGE_WIDTH = 380
_SHEET_WIDTH, _SHEET_COLUMNS, _MARGIN = 860, 4, 18


def plot_css() -> str:
    return (resources.files("edgespec.report.render") / "assets/plots.css").read_text("utf-8")


def speed_panels(report: Report) -> list[str]:
    """A picture for each category, all to one scale, which a page can flow to any width."""
    left, height = _name_width(report), _TITLE + _STEP * len(figures.methods(report))
    return [
        svg.picture(
            _PAGE_WIDTH,
            height,
            f"Tokens a second by method: {_title(category)}",
            [
                svg.text(0, 9, _title(category), "strong", _PAGE_WIDTH),
                *_method_names(report, left),
                svg.moved(left, 0, _speed_bars(report, category, _PAGE_WIDTH - left)),
            ],
        )
        for category in figures.categories(report)
    ]


def speed_plot(report: Report) -> str:
    """Speed by category and method as a file of its own, with a background for either theme."""
    names, left = figures.categories(report), _MARGIN + _name_width(report)
    width = (_SHEET_WIDTH - left - _MARGIN) / max(min(len(names), _SHEET_COLUMNS), 1)
    band = _TITLE + _STEP * len(figures.methods(report)) + 14
    work, device, title = report.workload, report.device, "Decoding speed, in tokens a second"
    setup = f"{work.target}, {work.weights}; {counted(device.threads, 'thread')} of {device.cpu}"
    room = _SHEET_WIDTH - _MARGIN
    parts = [svg.text(_MARGIN, 24, title, "heading"), svg.text(_MARGIN, 46, setup, "faint", room)]
    top = 70
    for first in range(0, len(names), _SHEET_COLUMNS):
        parts.append(svg.moved(0, top, _method_names(report, left)))
        for column, category in enumerate(names[first : first + _SHEET_COLUMNS]):
            heading = svg.text(0, 9, _title(category), "strong", width - 6)
            bars = _speed_bars(report, category, width)
            parts.append(svg.moved(left + column * width, top, [heading, *bars]))
        top += band
    sheet = svg.element("rect", "sheet", width=_SHEET_WIDTH, height=top, rx=8)
    parts = [svg.element("style", inner=plot_css()), sheet, *parts]
    return svg.picture(_SHEET_WIDTH, top, title, parts, xmlns="http://www.w3.org/2000/svg") + "\n"


def mbsu_by_method(report: Report) -> str | None:
    rows = figures.rows_of(report).items()
    return _mbsu_plot({name: row for name, row in rows if name not in (PLAIN, SAMPLED_PLAIN)})


def mbsu_by_category(report: Report) -> str | None:
    rows = [row for row in report.rows if row.method == DEFAULT and row.category != ALL]
    return _mbsu_plot({row.category: row for row in rows})


def engine_colour(report: Report, engine: str) -> str:
    engines = [figures.OURS, *(peer.name for peer in report.peers)]
    engines += [cost.engine for cost in report.pass_costs]
    return colour(list(dict.fromkeys(engines)).index(engine))


def colour(index: int) -> str:
    return f"colour{index % 6}"


def _mbsu_plot(rows: dict[str, Row]) -> str | None:
    pairs = [(name, row.mbsu, row.speedup) for name, row in rows.items() if row.mbsu]
    if not pairs:
        return None
    left, y = 164, 9
    longest = max(max(bound, real) for _, bound, real in pairs)
    scale = (_PAGE_WIDTH - left - _VALUE) / longest
    parts = []
    for x, name, css in ((left, "MBSU", "neutral"), (left + 80, "Wall clock", colour(0))):
        parts += [_bar(x, y, _BAR, css), svg.text(x + 18, y, name)]
    for name, bound, real in pairs:
        y += 38
        parts.append(svg.text(left - 8, y, name, "end", left - 8))
        for middle, value, css in ((y - 7, bound, "neutral"), (y + 7, real, colour(0))):
            parts.append(_bar(left, middle, value * scale, css))
            parts.append(svg.text(left + value * scale + 5, middle, times(value), "faint"))
    return svg.picture(_PAGE_WIDTH, y + 20, "MBSU beside the wall-clock speed-up", parts)


def _speed_bars(report: Report, category: str, width: float) -> list[str]:
    scale = (width - _VALUE) / (max(row.tokens_per_second for row in report.rows) or 1)
    rows, methods = figures.rows_of(report, category), figures.methods(report)
    parts = [svg.line(0, _TITLE - 4, 0, _TITLE - 4 + _STEP * len(methods), "grid")]
    for index, method in enumerate(methods):
        if row := rows.get(method):
            y, length = _middle(index), row.tokens_per_second * scale
            css = engine_colour(report, figures.engine_of(report, method))
            parts.append(_bar(0, y, length, css if method == DEFAULT else f"{css} pale"))
            weight = "strong" if method == DEFAULT else "faint"
            parts.append(svg.text(length + 5, y, number(row.tokens_per_second), weight))
    return parts


def _method_names(report: Report, right: float) -> list[str]:
    return [
        svg.text(right - 8, _middle(i), m, "end strong" if m == DEFAULT else "end", _WIDEST_NAME)
        for i, m in enumerate(figures.methods(report))
    ]


def _name_width(report: Report) -> float:
    longest = max(map(svg.text_width, figures.methods(report)), default=0)
    return max(12 + min(longest, _WIDEST_NAME), 110)


def _middle(index: int) -> float:
    return _TITLE + index * _STEP + _BAR / 2


def _bar(x: float, middle: float, length: float, css: str) -> str:
    top = middle - _BAR / 2
    return svg.element("rect", f"mark {css}", x=x, y=top, width=length, height=_BAR, rx=2)


def _title(category: str) -> str:
    return "All categories" if category == ALL else category
