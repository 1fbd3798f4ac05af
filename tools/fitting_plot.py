"""Plots the held-out agreement of fitted bundles against their minutes of fitting.

It is that of a bundle's adapters if they were distilled, and otherwise of its draft.

python tools/fitting_plot.py BUNDLE... > docs/fitting.svg
"""

import sys
from pathlib import Path

import pygal

from edgespec.bundle.reading import read_manifest


def plot(folders):
    sizes = {"label_font_size": 13, "major_label_font_size": 13}
    chart = pygal.XY(
        width=640,
        height=340,
        js=[],
        style=pygal.style.CleanStyle(background="white", **sizes),
        legend_at_bottom=True,
        truncate_legend=-1,
        x_title="Minutes of fitting",
        y_title="Held-out agreement, %",
    )
    for manifest in map(read_manifest, map(Path, folders)):
        adapters = manifest.early_exit and manifest.early_exit.adapters
        curve = (adapters and adapters.fitting) or manifest.speculation.fitting
        points = [(at, round(100 * share, 1)) for at, share in curve]
        chart.add(f"For {Path(manifest.target.source).name}", points)
    return chart.render(is_unicode=True)


if __name__ == "__main__":
    print(plot(sys.argv[1:]))
