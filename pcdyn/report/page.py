"""Rendering a page, and writing it beside its results."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from pcdyn.support import atomic_write, output_folder, to_json

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pcdyn.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _figure_uri(figure: Figure) -> str:
    """A figure as the source of an image tag, so that the page needs no other file."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=180, bbox_inches="tight")
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def write_report(
    folder: str | os.PathLike[str],
    command: str,
    results: Any,
    figures: Mapping[str, Figure],
    **context: Any,
) -> Path:
    """Write results.json, and report.html from a command's template. Return the page's path."""
    images = {name: _figure_uri(figure) for name, figure in figures.items()}
    html = _TEMPLATES.get_template(f"{command}.html").render(images=images, **context)
    # Both are written out before either replaces its old version, so that they stay a pair.
    with (
        output_folder(folder, report_by=command),
        atomic_write(Path(folder, "results.json")) as data,
        atomic_write(Path(folder, "report.html")) as page,
    ):
        data.write(to_json(results).encode())
        data.flush()
        page.write(html.encode())
    return Path(folder, "report.html")
