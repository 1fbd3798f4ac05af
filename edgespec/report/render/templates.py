"""Fills the templates of the HTML pages, which have no script and no outside asset."""

import jinja2

from edgespec.report.render.bar_plots import plot_css
from edgespec.report.render.wording import printable


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("edgespec.report.render", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["printable"] = printable
    return environment.get_template(template).render(plot_css=plot_css(), **values)
