"""A report as one HTML page, without scripts or external resources."""

import base64
from collections.abc import Mapping, Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from hfr_core.evaluation.reporting.summary import ReportSummary
from hfr_core.evaluation.reporting.tables import Table


def render_page(
    report: ReportSummary, tables: Mapping[str, Table], plots: Sequence[tuple[str, str]], sheets: Mapping[str, bytes]
) -> str:
    """`plots` are pairs of a title and an SVG document, and `sheets` are PNG files by name."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        report=report,
        tables=tables,
        plots=[(title, svg[svg.index("<svg") :]) for title, svg in plots],
        sheets={name: base64.b64encode(content).decode() for name, content in sheets.items()},
    )
