"""Plots the held-out agreement of fitted bundles' drafts against their minutes of fitting.

python tools/fitting_plot.py BUNDLE... > docs/fitting.svg
"""

import sys
from pathlib import Path

import pygal

from edgespec.bundle.reading import read_manifest

chart = pygal.XY(
    width=640,
    height=340,
    js=[],
    style=pygal.style.CleanStyle(background="white", label_font_size=13, major_label_font_size=13),
    legend_at_bottom=True,
    truncate_legend=-1,
    x_title="Minutes of fitting",
    y_title="Held-out agreement, %",
)
for manifest in (read_manifest(Path(folder)) for folder in sys.argv[1:]):
    points = [(minutes, round(100 * share, 1)) for minutes, share in manifest.speculation.fitting]
    chart.add(f"For {Path(manifest.target.source).name}", points)
print(chart.render(is_unicode=True))
