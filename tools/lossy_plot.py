"""Plots the lossy modes of a report that `bench --json` wrote: agreement against speed.

python tools/lossy_plot.py report.json > docs/lossy.svg
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import pygal


def plot(points):
    sizes = {"label_font_size": 13, "major_label_font_size": 13}
    colours = "#777777", "#1f77b4", "#d62728", "#ff7f0e", "#2ca02c", "#9467bd"
    chart = pygal.XY(
        width=640,
        height=400,
        js=[],
        style=pygal.style.CleanStyle(background="white", colors=colours, **sizes),
        dots_size=4,
        legend_at_bottom=True,
        truncate_legend=-1,
        x_title="Speed-up over plain decoding",
        y_title="Same top token, %",
    )
    lines = defaultdict(list)
    for point in points:
        place = round(point["speedup"], 2), round(100 * point["agreement"]["value"], 1)
        lines[point["method"]].append(place)
    for method, places in lines.items():
        chart.add(method, sorted(places, key=lambda place: -place[1]))
    return chart.render(is_unicode=True)


if __name__ == "__main__":
    print(plot(json.loads(Path(sys.argv[1]).read_text("utf-8"))["early_exit"]["points"]))
