"""Rendering a page, and writing it beside its results."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import joblib
from matplotlib.figure import Figure

from pcdyn.report.images import Image
from pcdyn.support import atomic_write, output_folder, to_json

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pcdyn.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _rounded(value: Any) -> str:
    """A setting as text, with no more than six digits of any number that has a fraction."""
    return re.sub(r"(?<![\w.])\d+\.\d{6,}(e[-+]\d+)?", lambda x: f"{float(x[0]):g}", str(value))


_TEMPLATES.filters["rounded"] = _rounded


def write_report(
    folder: str | os.PathLike[str],
    command: str,
    results: Any,
    figures: Mapping[str, Figure],
    **context: Any,
) -> Path:
    """Write results.json, and report.html from a command's template. Return the page's path."""
    made: Any = joblib.Parallel()(map(joblib.delayed(Image.of), figures.values()))
    drawn: dict[str, Image] = dict(zip(figures, made, strict=True))
    images, by_uri = {name: x.uri for name, x in drawn.items()}, {x.uri: x for x in drawn.values()}
    html = _TEMPLATES.get_template(f"{command}.html").render(images=images, **context)
    html = re.sub(
        r'<img\b[^>]*?src="([^"]*)"[^>]*>',
        lambda tag: by_uri[tag[1]].picture(tag[0]) if tag[1] in by_uri else tag[0],
        html,
    )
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
