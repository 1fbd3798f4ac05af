import dataclasses
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from made_up_reports import (
    CATEGORIES,
    early_exit_report,
    empty_report,
    full_report,
    markup_report,
    one_token_report,
)
from playwright.sync_api import sync_playwright

from edgespec.report.bench.figures import PassCost, Row
from edgespec.report.render.columns import COLUMNS, GROUPS
from edgespec.report.render.page import render_page, speed_plot
from edgespec.report.render.plots import roofline

SVG = "{http://www.w3.org/2000/svg}"
REPORTS = [full_report, early_exit_report, empty_report, one_token_report, markup_report]
CLIPPED_LABELS = """() => [...document.querySelectorAll("svg text")].filter(text => {
    const a = text.getBoundingClientRect(), b = text.ownerSVGElement.getBoundingClientRect();
    return a.width && (a.left < b.left - 1 || a.right > b.right + 1 || a.bottom > b.bottom + 1);
}).map(text => text.textContent)"""


@pytest.fixture(scope="module")
def browser():
    names = ["chromium", "chromium-browser", "google-chrome"]
    chromium = next(filter(None, map(shutil.which, names)), None)
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def test_every_field_of_a_row_is_explained_and_shown_for_each_category():
    fields = {field.name for field in dataclasses.fields(Row)} - {"category", "method"}
    assert {column.field for column in COLUMNS} == fields - {
        "acceptance_by_depth",
        "passes_by_depth",
        "drafted",
        "prompt_speeds",
    }
    report = full_report()
    tables = render_page(report).partition("Every figure")[2].split("<h3>")[1:]
    for category, table in zip(["all", *CATEGORIES], tables, strict=True):
        shown = re.findall(r"<td>(.*?)</td>", table)
        rows = [row for row in report.rows if row.category == category]
        depths = [
            f"{row.acceptance_by_depth[depth]:.0%} of {row.passes_by_depth[depth]:,}"
            for row in rows
            if row.acceptance_by_depth
            for depth in range(8)
        ]
        assert shown == [c.cell(row) for group in GROUPS for row in rows for c in group] + depths


@pytest.mark.parametrize("make", REPORTS)
def test_the_page_is_self_contained_and_its_plots_are_well_formed(make):
    page = render_page(make())
    assert not re.search(r"<script|<link|<img|src=|href=|url\(|@import|\x1b", page)
    for plot in [*re.findall(r"<svg.*?</svg>", page, re.DOTALL), speed_plot(make())]:
        ElementTree.fromstring(plot)
        assert not re.search(r"\bnan\b|\binf\b|None|(width|height)=\"-", plot)


def test_a_report_always_gives_the_same_page():
    assert render_page(full_report()) == render_page(full_report())


def test_the_plotting_library_is_loaded_only_to_draw():
    program = "import sys, edgespec.report.render.quality; sys.exit('pygal' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_our_own_names_are_never_cut():
    assert "…" not in render_page(full_report()) + speed_plot(full_report())


def test_only_plots_with_figures_are_drawn():
    assert render_page(full_report()).count("<svg") == 1 + len(CATEGORIES) + 7
    assert render_page(early_exit_report()).count("<svg") == 1 + len(CATEGORIES) + 8
    assert "<svg" not in render_page(empty_report())


def test_bars_of_all_categories_share_one_scale():
    report = full_report(["a", "b"])
    bars = ElementTree.fromstring(speed_plot(report)).iterfind(f".//*[@class='bar']/{SVG}rect")
    widths = sorted(float(bar.get("width")) for bar in bars)
    speeds = sorted(row.tokens_per_second for row in report.rows)
    assert widths == pytest.approx([s * widths[-1] / speeds[-1] for s in speeds], abs=0.1)


def test_a_pass_at_the_measured_bandwidth_lies_on_the_sloped_roof():
    report = full_report()
    seconds = report.workload.target_bytes / report.device.bandwidth
    costs = [PassCost("edgespec", 1, rows, seconds) for rows in (1, 4)]
    plot = ElementTree.fromstring(roofline(dataclasses.replace(report, pass_costs=costs)))
    roof = plot.find(f".//*[@class='series serie-0 neutral']/{SVG}path")
    x1, y1, x2, y2 = map(float, re.findall(r"-?[\d.]+", roof.get("d")))
    points = [(float(dot.get("cx")), float(dot.get("cy"))) for dot in plot.iter(f"{SVG}circle")]
    on_roof = [y1 + (x - x1) * (y2 - y1) / (x2 - x1) for x, _ in points]
    assert len(points) == 2
    assert [y for _, y in points] == pytest.approx(on_roof, abs=0.3)


@pytest.mark.parametrize("make", [early_exit_report, one_token_report, markup_report])
@pytest.mark.slow
def test_the_page_fits_a_phone_in_both_themes(browser, make):
    with browser.new_context(viewport={"width": 360, "height": 640}) as context:
        page = context.new_page()
        page.set_content(render_page(make()))
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate(CLIPPED_LABELS) == []
        assert page.inner_text("h1") == make().workload.target.replace("\x1b", "?")
        backgrounds = set()
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2


@pytest.mark.parametrize("make", [full_report, markup_report])
def test_the_speed_plot_clips_no_label(browser, make, tmp_path):
    (tmp_path / "speed.svg").write_text(speed_plot(make()), "utf-8")
    with browser.new_context() as context:
        page = context.new_page()
        page.goto((tmp_path / "speed.svg").as_uri())
        assert page.evaluate(CLIPPED_LABELS) == []


@pytest.mark.slow
def test_no_table_is_clipped_on_a_small_laptop(browser):
    with browser.new_context(viewport={"width": 1100, "height": 700}) as context:
        page = context.new_page()
        page.set_content(render_page(full_report()))
        excess = "tables => tables.map(table => table.scrollWidth - table.clientWidth)"
        assert set(page.eval_on_selector_all(".scroll", excess)) == {0}


def test_a_style_sheet_in_the_current_folder_is_not_read(tmp_path, monkeypatch):
    expected = render_page(full_report())
    (tmp_path / "base.css").write_bytes(b"a{b:c}}}{{\xff")
    monkeypatch.chdir(tmp_path)
    assert render_page(full_report()) == expected
