import io
import re
from dataclasses import replace

import pytest
from made_up_reports import CATEGORIES, empty_report, full_report, markup_report, one_token_report
from rich.cells import cell_len
from rich.console import Console

from edgespec.report.bench.figures import ALL
from edgespec.report.render.columns import COLUMNS
from edgespec.report.render.terminal import print_report


def printed(report, width=100):
    console = Console(file=io.StringIO(), width=width, force_terminal=False)
    print_report(report, console)
    return console.file.getvalue()


def test_the_headline_names_the_fastest_peer_on_each_figure_and_then_each_plain():
    assert re.findall(r"\n(\S+x) +((?:on|over) .+?) \(", printed(full_report())) == [
        ("1.80x", "on decoding, over llama.cpp draft model"),
        ("1.34x", "on whole requests, over llama.cpp draft model"),
        ("1.90x", "on prefill, over onnxruntime-genai plain"),
        ("2.00x", "on prefill at 4,096 tokens, over llama.cpp plain"),
        ("2.50x", "on decoding at 4,096 tokens, over llama.cpp plain"),
        ("2.25x", "over edgespec plain"),
        ("3.00x", "over llama.cpp plain"),
        ("3.60x", "over onnxruntime-genai plain"),
    ]


def test_pass_costs_are_compared_with_one_row_the_peak_and_the_peer():
    row = r"\n16 +107 ms +2.14x +39% +355 ms +5.37x +12% +3.32x"
    assert re.search(row, printed(full_report()))


def test_a_peer_with_two_long_context_settings_shows_which_is_which():
    text = printed(full_report())
    assert re.search(r"llama.cpp \(2\) at 4,096 +Q4_0; -fa off", text)
    assert re.search(r"\nllama.cpp \(2\) +30.0 +7.3% +6.00 +1\n", text)


@pytest.mark.parametrize("width", [80, 100])
def test_no_figure_is_cut_to_fit(width):
    report = full_report()
    lines = printed(report, width).splitlines()
    assert max(map(cell_len, lines)) <= width
    assert not any("…" in line for line in lines)
    for row in report.rows:
        label = row.method if row.category == ALL else row.category
        shown = " ".join(line for line in lines if line.startswith(f"{label}  "))
        for column in COLUMNS if row.category == ALL else COLUMNS[:1]:
            assert f" {column.cell(row)}" in shown


def test_users_text_is_neither_markup_nor_terminal_codes():
    text = printed(markup_report(), 80)
    assert "\x1b" not in text
    assert re.search(r"Target +\[/b]<script>", text)
    assert re.search(r"other +absent: \[/b]<script>", text)
    assert max(map(cell_len, text.splitlines())) <= 80


def test_empty_lists_leave_their_tables_out():
    text = printed(empty_report())
    assert not re.search("Draft|Peers|Method|Trimming|Time of a pass|default method", text)


def test_speeds_of_zero_have_no_ratio():
    assert re.search(r"\n- +over edgespec plain", printed(one_token_report()))


def test_a_method_may_lack_a_category():
    report = full_report()
    text = printed(replace(report, rows=report.rows[1:]), 400)
    assert re.search(rf"\n{CATEGORIES[0]} +36.0 .* -\n", text)
