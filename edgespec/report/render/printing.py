"""Prints facts and tables on a console. No text is ever read as markup."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from edgespec.report.render.wording import printable

Facts = list[tuple[str, str]]  # (label, value)

_GAP = 2  # between columns
_NARROWEST = 5  # so that short words of a heading share a line


@dataclass(frozen=True)
class Table:
    """The first column names the rows, and the others hold figures."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def print_facts(console: Console, title: str, facts: Facts) -> None:
    if not facts:
        return
    grid = rich.table.Table.grid(padding=(0, _GAP))
    grid.add_column(overflow="fold", style="cyan", max_width=console.width // 2)
    grid.add_column(overflow="fold")
    for fact in facts:
        grid.add_row(*map(_text, fact))
    _print_section(console, title, [grid])


def print_table(console: Console, table: Table) -> None:
    """Columns that do not fit go on in a table below, so that no figure is ever cut."""
    if not table.rows:
        return
    widths = [
        max(_NARROWEST, *(cell_len(printable(text)) for text in (*heading.split(), *cells)))
        for heading, *cells in zip(table.headings, *table.rows, strict=True)
    ]
    widths[0] = min(widths[0], console.width * 2 // 5)
    groups, used = [[0]], widths[0]
    for column in range(1, len(widths)):
        used += _GAP + widths[column]
        if used > console.width and len(groups[-1]) > 1:
            groups.append([0])
            used = widths[0] + _GAP + widths[column]
        groups[-1].append(column)
    _print_section(console, table.title, [_part(table, group, widths) for group in groups])


def _part(table: Table, columns: list[int], widths: list[int]) -> rich.table.Table:
    part = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for column in columns:
        heading = _text(table.headings[column])
        if column:  # the box gives one space of the gap
            part.add_column(heading, justify="right", width=widths[column] + _GAP - 1)
        else:
            part.add_column(heading, width=widths[0], overflow="fold")
    for row in table.rows:
        part.add_row(*(_text(row[column]) for column in columns))
    return part


def _print_section(console: Console, title: str, parts: Iterable[rich.table.Table]) -> None:
    console.print(Text(printable(title), style="bold"))
    for part in parts:
        console.print(part)
        console.print()


def _text(text: str) -> Text:
    return Text(printable(text))
