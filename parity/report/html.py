"""report.html: one file with no script and nothing to fetch."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from sparsegate.parity.report import coverage, plots, tables
from sparsegate.parity.verdict import Verdict


def write_html(verdict: Verdict, path: Path) -> None:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html").render(
        verdict=verdict,
        details=verdict.details,
        tables=tables,
        coverage=coverage,
        plots=plots.draw(verdict),
    )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")
