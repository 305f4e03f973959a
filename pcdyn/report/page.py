"""Rendering a page, and writing it beside its results."""

import os
import re
from collections.abc import Iterable, Mapping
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

# A number with six decimals or more, but not one within a name or a version.
_LONG_DECIMAL = re.compile(r"(?<![\w.])\d+\.\d{6,}(e[-+]\d+)?")
_IMAGE_TAG = re.compile(r'<img\b[^>]*?src="(?P<uri>[^"]*)"[^>]*>')


def _rounded(value: Any) -> str:
    """A study's setting as text, with each long decimal in it rounded to six digits."""
    return _LONG_DECIMAL.sub(lambda number: f"{float(number[0]):g}", str(value))


_TEMPLATES.filters["rounded"] = _rounded


def write_report(
    folder: str | os.PathLike[str],
    command: str,
    results: Any,
    figures: Mapping[str, Figure],
    **context: Any,
) -> Path:
    """Write report.html and results.json, and return the page's path.

    Args:
        folder: Where to write.
        command: The command whose report this is. Its template has the same name.
        results: The content of results.json.
        figures: The figures by name. The template gets the source of each as `images[name]`.
        **context: The template's other variables.
    """
    images = _render_figures(figures)
    uris = {name: image.uri for name, image in images.items()}
    html = _TEMPLATES.get_template(f"{command}.html").render(images=uris, **context)
    html = _make_images_responsive(html, images.values())

    # Both are written out before either replaces its old version, so that they stay a pair.
    with (
        output_folder(folder, report_by=command),
        atomic_write(Path(folder, "results.json")) as results_file,
        atomic_write(Path(folder, "report.html")) as page_file,
    ):
        results_file.write(to_json(results).encode())
        results_file.flush()  # A full disk must show before the page replaces its old version.
        page_file.write(html.encode())
    return Path(folder, "report.html")


def _render_figures(figures: Mapping[str, Figure]) -> dict[str, Image]:
    """Each figure's image, made on workers if the caller has set `joblib.parallel_config`."""
    calls = [joblib.delayed(Image.from_figure)(figure) for figure in figures.values()]
    images: Any = joblib.Parallel()(calls)
    return dict(zip(figures, images, strict=True))


def _make_images_responsive(html: str, images: Iterable[Image]) -> str:
    """Wrap the tag of each of these images for narrow screens, so that no template has to."""
    by_uri = {image.uri: image for image in images}

    def wrap(match: re.Match[str]) -> str:
        tag = match[0]
        image = by_uri.get(match["uri"])
        return tag if image is None else image.responsive(tag)

    return _IMAGE_TAG.sub(wrap, html)
