"""The page that `pcdyn encode` writes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pcdyn.plot.style import styled
from pcdyn.report.page import figure_uri, render

_MOST_ROWS = 200


def encoding_page(
    column: str,
    sentences: Sequence[str],
    names: Sequence[str],
    labels: Sequence[Any] | None,
    counts: Mapping[str, np.ndarray],
) -> str:
    """The summary, a map of each population's activity, and the totals of each recording."""
    totals = np.transpose([x.reshape(len(x), -1).sum(axis=1) for x in counts.values()]).tolist()
    rows = list(zip(names, labels or [""] * len(names), totals, strict=True))
    with styled():
        image = figure_uri(_maps({name: x for name, x in counts.items() if x.ndim == 4}))
    return render(
        "encoding.html",
        column=column,
        sentences=sentences,
        image=image,
        populations=list(counts),
        rows=rows[:_MOST_ROWS],
        hidden=max(len(rows) - _MOST_ROWS, 0),
    )


def _maps(counts: Mapping[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(9, 2.6))
    (axes,) = figure.subplots(1, len(counts), squeeze=False)
    for ax, (name, values) in zip(axes, counts.items(), strict=True):
        figure.colorbar(ax.imshow(values.sum(axis=3).mean(axis=0), vmin=0), ax=ax, shrink=0.8)
        ax.set(title=name, xticks=[], yticks=[])
    return figure
