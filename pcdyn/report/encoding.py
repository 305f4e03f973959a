"""The page that `pcdyn encode` writes."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pcdyn import Encoding
from pcdyn.plot import styled
from pcdyn.report.page import write_report


def write_encoding(folder: Path, encoding: Encoding, column: str, sentences: list[str]) -> Path:
    """The summary, a map of each population's activity, and the totals of each recording."""
    page = {"column": column, "sentences": sentences, "encoding": encoding}
    with styled():
        maps = _maps({name: x for name, x in encoding.counts.items() if x.ndim == 4})
        return write_report(folder, "encode", encoding.summary(), {"maps": maps}, **page)


def _maps(counts: Mapping[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(9, 2.6))
    (axes,) = figure.subplots(1, len(counts), squeeze=False)
    for ax, (name, values) in zip(axes, counts.items(), strict=True):
        figure.colorbar(ax.imshow(values.sum(axis=3).mean(axis=0), vmin=0), ax=ax, shrink=0.8)
        ax.set(title=name, xticks=[], yticks=[])
    return figure
