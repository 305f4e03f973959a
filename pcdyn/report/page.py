"""Rendering a page, and writing it beside its results."""

import base64
import io
import os
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from pcdyn.core.files import atomic_write, claim_folder
from pcdyn.core.plain import to_json

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pcdyn.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **context: Any) -> str:
    """Fill a template that extends base.html. Every value is escaped, so text stays text."""
    return _TEMPLATES.get_template(template).render(**context)


def figure_uri(figure: Figure) -> str:
    """A figure as the source of an image tag, so that the page needs no other file."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=180, bbox_inches="tight")
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def write_report(folder: str | os.PathLike[str], html: str, results: Any, command: str) -> Path:
    """Write results.json and report.html, and return the path of the page."""
    folder = claim_folder(folder, report_by=command)
    # Both are written out before either replaces its old version, so that they stay a pair.
    with (
        atomic_write(folder / "results.json") as data,
        atomic_write(folder / "report.html") as page,
    ):
        data.write(to_json(results).encode())
        data.flush()
        page.write(html.encode())
    return folder / "report.html"
