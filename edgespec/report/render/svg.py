"""SVG elements as strings. Colours come from classes, which `assets/plots.css` defines."""

import itertools
import math
from collections.abc import Iterable
from html import escape

from edgespec.report.render.wording import printable

_BOLD = 1.14  # times as wide


def element(name: str, css: str = "", inner: str = "", **attributes: float | str) -> str:
    """`inner` is markup, and the attributes are escaped."""
    written = "".join(
        f' {key.replace("_", "-")}="{_value(value)}"'
        for key, value in ({"class": css} | attributes).items()
        if value != ""
    )
    return f"<{name}{written}>{inner}</{name}>"


def text(x: float, y: float, words: str, css: str = "", room: float = math.inf) -> str:
    """Centred on `y`. Words that are cut to fit their room are whole in a tooltip."""
    shown, room = _value(words), room / _BOLD if "strong" in css else room
    if text_width(words) > room:
        ends = itertools.accumulate(map(_character_width, words))
        kept = sum(end <= room - _character_width("…") for end in ends)
        shown = tooltip(words) + _value(words[:kept] + "…")
    return element("text", css, shown, x=x, y=y + 4)


def text_width(words: str) -> float:
    """An estimate for the widest usual font, since the reader's is unknown."""
    return sum(map(_character_width, words))


def tooltip(words: str) -> str:
    return element("title", inner=_value(words))


def line(x1: float, y1: float, x2: float, y2: float, css: str) -> str:
    return element("line", css, x1=x1, y1=y1, x2=x2, y2=y2)


def moved(x: float, y: float, parts: Iterable[str]) -> str:
    return element("g", inner="".join(parts), transform=f"translate({x:g} {y:g})")


def picture(
    width: float, height: float, label: str, parts: Iterable[str], **attributes: float | str
) -> str:
    frame = {"viewBox": f"0 0 {width:g} {height:g}", "role": "img", "aria_label": label}
    size = {"width": width, "height": height}
    return element("svg", "plot", "".join(parts), **(frame | size | attributes))


def _character_width(character: str) -> float:
    if character in "fijlrt .,:;-()/":
        return 4.8
    if character in "mwMW…" or not character.isascii():
        return 13
    return 10 if character.isupper() else 8.2


def _value(value: float | str) -> str:
    return escape(printable(value)) if isinstance(value, str) else f"{round(value, 1):g}"
