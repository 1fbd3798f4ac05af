"""Bar and line charts as SVG. pygal lays them out, and `assets/plots.css` styles them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len, set_cell_size

from edgespec.report.render.wording import compact, printable

WIDTH = 380  # narrow enough to read on a phone

_FONT = 12  # as in plots.css
_CELL = 0.6 * _FONT  # pygal assumes a monospaced font
_LONGEST_NAME = 30  # in cells
_MARGIN = 6
_DRAWN = ("g", "rect", "path", "circle", "text", "title")


@dataclass(frozen=True)
class Axis:
    title: str
    ends: tuple[float, float]
    write: Callable[[float], str] = compact


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[tuple[float, float]]
    css: str  # a colour, and perhaps "dashed"
    dots: bool = True
    labels: Sequence[str] = ()  # one beside each point


@dataclass(frozen=True)
class Bar:
    value: float
    css: str


def line_chart(x: Axis, y: Axis, lines: Sequence[Line], logarithmic: bool = False) -> str:
    chart = _chart(
        "XY",
        width=WIDTH,
        height=270 + 1.5 * _FONT * len(lines),
        margin_right=16,
        x_title=x.title,
        y_title=y.title,
        xrange=x.ends,
        range=y.ends,
        x_value_formatter=x.write,
        value_formatter=y.write,
        logarithmic=logarithmic,
        max_scale=4 if logarithmic else 7,  # pygal allows a log axis three times as many ticks
        truncate_label=-1,
        print_labels=True,
    )
    for line in lines:
        name = printable(line.name)
        points = [
            {"value": (a, b), "tooltip": f"{name}: {y.write(b)} at {x.write(a)}"}
            for a, b in line.points
        ]
        for point, label in zip(points, line.labels, strict=False):
            point["label"] = printable(label)
        chart.add(name, points, show_dots=line.dots)
    return _svg(chart, f"{y.title} against {x.title.lower()}", [line.css for line in lines])


def bar_chart(
    axis: Axis,
    names: Sequence[str],
    series: dict[str, dict[str, Bar]],  # by the legend's entry, and then by name
    bold: str = "",
    width: float = WIDTH,
) -> str:
    """Each bar is named beside it: twelve colours cannot be told apart."""
    names, has_legend = names[::-1], len(series) > 1  # pygal draws upwards
    chart = _chart(
        "HorizontalBar",
        width=width,
        height=2 * _MARGIN + len(names) * (4 + 16 * len(series)) + 44 * has_legend,
        margin_right=44,  # for the figure after the longest bar
        x_labels=[_label(name) for name in names],
        x_labels_major=[bold],
        range=axis.ends,
        value_formatter=axis.write,
        show_x_labels=False,
        show_legend=has_legend,
        print_values=True,
        print_values_position="top",
        rounded_bars=2,
    )
    for entry, bars in series.items():
        values = {
            name: {"value": bar.value, "node": {"class": bar.css}, "tooltip": printable(name)}
            for name, bar in bars.items()
        }
        chart.add(entry, [values.get(name) for name in names])
    firsts = [next(iter(bars.values())).css for bars in series.values()]
    return _svg(chart, axis.title, firsts)


def names_width(names: Sequence[str]) -> float:
    """How far from a bar chart's left edge its bars begin."""
    return 2 * _MARGIN + _CELL * max((len(_label(name)) for name in names), default=0)


def shortened(text: str, width: float) -> str:
    text, cells = printable(text), round(width / _CELL)
    return text if cell_len(text) <= cells else set_cell_size(text, cells - 1) + "…"


def _label(name: str) -> str:
    """Padded, because pygal makes room by counting characters and some are two cells wide."""
    label = shortened(name, _LONGEST_NAME * _CELL)
    return label.rjust(cell_len(label))


def _chart(kind: str, **config: Any) -> Any:
    import pygal  # here, so that reports in the terminal do not load it

    sizes = {f"{part}_font_size": _FONT for part in ("label", "legend", "title", "value")}

    class Chart(getattr(pygal, kind)):  # type: ignore[misc]
        def _draw(self) -> None:
            # We drop pygal's styles, which it would read from a base.css in the current folder.
            self.svg.add_styles = lambda: None
            super()._draw()

    return Chart(
        style=pygal.style.Style(**sizes),
        margin=_MARGIN,
        spacing=_MARGIN,
        legend_at_bottom=True,
        legend_at_bottom_columns=1,
        classes=["chart"],
        explicit_size=True,
        disable_xml_declaration=True,
        **config,
    )


def _svg(chart: Any, title: str, series_css: Sequence[str]) -> str:
    """Leaves out pygal's script, styles, date and ids, and gives each series our classes."""

    def restyled(root: Any) -> Any:
        root.set("role", "img")
        root.find("title").text = printable(title)
        for node in list(root.iter()):
            node[:] = [child for child in node if child.tag in _DRAWN]
            if css := node.get("class"):
                node.set("class", re.sub(r"color-(\d+)", lambda m: series_css[int(m[1])], css))
        for node in [root, *root.findall(".//*[@id]")]:
            del node.attrib["id"]
        return root

    return str(chart.add_xml_filter(restyled).render())
