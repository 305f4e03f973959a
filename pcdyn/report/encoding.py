"""The page that `pcdyn encode` writes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcdyn import Encoding
from pcdyn.plot import styled
from pcdyn.report.page import write_report

_MAX_RECORDINGS_LISTED = 100
_MAX_ELONGATION = 4  # A map that is longer and thinner than this is stretched to fill its axes.

_Selection = np.ndarray | list[int] | slice
"""An index that selects some of the recordings."""


class _Row(NamedTuple):
    """A row of the page's last table, which sums up some recordings.

    Attributes:
        name: Their class, the name of a single recording, or "All".
        recordings: How many they are.
        means: The events, and then each population's spikes, as a mean per recording.
        deleted: The share of spikes that the inhibition deleted, if the run without it had any.
        decoded: The share of these recordings whose class was decoded rightly, if any was decoded.
    """

    name: str
    recordings: int
    means: list[float]
    deleted: float | None
    decoded: float | None


def write_encoding(folder: Path, encoding: Encoding, column: str, sentences: list[str]) -> Path:
    """Write a page with the scores, each population's activity and a summary. Return its path.

    Args:
        folder: Where to write report.html and results.json.
        encoding: What `encode` returned.
        column: The name of the column's file.
        sentences: The summary in words, with which the page begins.
    """
    with styled():
        figures = {}
        for name, counts in encoding.counts.items():
            figures[name] = _activity_figure(name, counts.mean(axis=0))
        return write_report(
            folder,
            "encode",
            encoding.summary(),
            figures,
            column=column,
            sentences=sentences,
            encoding=encoding,
            summary_rows=_summary_rows(encoding),
        )


def _activity_figure(name: str, counts: Float[np.ndarray, "*cells"]) -> Figure:
    """A map of a population's mean counts, summed over the cells at each position.

    A population of [y, x, features] has such a map. One with a single position, or with any other
    shape, is drawn cell by cell.
    """
    figure = Figure(figsize=(3.3, 2.8))
    ax = figure.subplots()
    is_input = name == "input"
    label = "Events per recording" if is_input else "Spikes per recording"

    has_positions = counts.ndim == 3 and counts[..., 0].size > 1
    if has_positions:
        totals = counts.sum(axis=2)
        is_narrow = max(totals.shape) > _MAX_ELONGATION * min(totals.shape)
        aspect = "auto" if is_narrow else "equal"
        image = ax.imshow(totals, vmin=0, vmax=totals.max() or 1, aspect=aspect)
        figure.colorbar(image, ax=ax, shrink=0.8, label=label)

        unit = "pixels" if is_input else "positions"
        ax.set(title=name, xlabel=f"x ({unit})", ylabel=f"y ({unit})")
        ax.yaxis.set_major_locator(_whole_number_ticks())
    else:
        bar_edges = np.arange(counts.size + 1) - 0.5
        ax.stairs(counts.ravel(), bar_edges, fill=True)
        ax.set(title=f"{name}, cell by cell", xlabel="Cell (index)", ylabel=label, ylim=(0, None))
    ax.xaxis.set_major_locator(_whole_number_ticks())
    return figure


def _whole_number_ticks() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, min_n_ticks=1)


def _summary_rows(encoding: Encoding) -> list[_Row]:
    """A row for each class, or else for each of a few recordings, and then for all together."""
    rows = []
    if encoding.labels is not None:
        labels = np.asarray(encoding.labels)
        for label in np.unique(labels):
            rows.append(_summarise(encoding, str(label), labels == label))
    elif len(encoding.names) <= _MAX_RECORDINGS_LISTED:
        for index, name in enumerate(encoding.names):
            rows.append(_summarise(encoding, Path(name).name, [index]))

    if len(rows) != 1:  # A single row already covers all recordings.
        rows.append(_summarise(encoding, "All", slice(None)))
    return rows


def _summarise(encoding: Encoding, name: str, selection: _Selection) -> _Row:
    """The row for some of the recordings."""
    counts = {population: each[selection] for population, each in encoding.counts.items()}
    recordings = len(counts["input"])
    means = [each.sum() / recordings for each in counts.values()]

    uninhibited = encoding.controls.get("without", {})
    spikes_without = sum(each[selection].sum() for each in uninhibited.values())
    spikes_with = sum(counts[population].sum() for population in uninhibited)
    deleted = 1 - spikes_with / spikes_without if spikes_without else None

    decoded = None if encoding.correct is None else encoding.correct[selection].mean()
    return _Row(name, recordings, means, deleted, decoded)
