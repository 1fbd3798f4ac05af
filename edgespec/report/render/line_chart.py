"""Lines on two axes, with a legend below. It is narrow enough to read on a phone."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.report.render import svg
from edgespec.report.render.axes import Axis, compact

Point = tuple[float, float]

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 400, 46, 382, 30, 230
_LEGEND_TOP, _LEGEND_STEP = _BOTTOM + 58, 19


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    css: str  # a colour, and perhaps "dashed"
    marked: bool = True  # a dot on each point


def line_chart(x: Axis, y: Axis, series: Sequence[Series]) -> str:
    parts = _frame(x, y)
    for index, one in enumerate(series):
        places = [(_across(x, a), _up(y, b)) for a, b in one.points]
        path = " ".join(f"{a:.1f},{b:.1f}" for a, b in places)
        drawn = [svg.element("polyline", "curve", points=path)]
        for (a, b), (cx, cy) in zip(one.points, places, strict=True):
            if one.marked:
                tip = svg.tooltip(f"{one.name}: {y.write(b)} at {compact(a)}")
                drawn.append(svg.element("circle", "mark", tip, cx=cx, cy=cy, r=2.8))
        height = _LEGEND_TOP + index * _LEGEND_STEP
        drawn.append(svg.line(_LEFT, height, _LEFT + 24, height, "curve"))
        drawn.append(svg.text(_LEFT + 32, height, one.name, room=_RIGHT - _LEFT - 32))
        parts.append(svg.element("g", one.css, "".join(drawn)))
    height = _LEGEND_TOP + len(series) * _LEGEND_STEP - 6
    return svg.picture(_WIDTH, height, f"{y.title} against {x.title.lower()}", parts)


def _frame(x: Axis, y: Axis) -> list[str]:
    parts = [
        svg.text(0, 9, y.title, "faint"),
        svg.text((_LEFT + _RIGHT) / 2, _BOTTOM + 33, x.title, "faint middle"),
    ]
    for tick in x.ticks:
        parts.append(svg.line(_across(x, tick), _TOP, _across(x, tick), _BOTTOM, "grid"))
        parts.append(svg.text(_across(x, tick), _BOTTOM + 14, x.write(tick), "faint middle"))
    for tick in y.ticks:
        parts.append(svg.line(_LEFT, _up(y, tick), _RIGHT, _up(y, tick), "grid"))
        parts.append(svg.text(_LEFT - 7, _up(y, tick), y.write(tick), "faint end"))
    return parts


def _across(axis: Axis, value: float) -> float:
    return _LEFT + axis.share(value) * (_RIGHT - _LEFT)


def _up(axis: Axis, value: float) -> float:
    return _BOTTOM - axis.share(value) * (_BOTTOM - _TOP)
