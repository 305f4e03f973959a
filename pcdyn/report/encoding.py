"""The page that `pcdyn encode` writes."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcdyn import Encoding
from pcdyn.plot import styled
from pcdyn.report.page import write_report

_MAX_RECORDINGS = 100


def write_encoding(folder: Path, encoding: Encoding, column: str, sentences: list[str]) -> Path:
    """The scores, each population's activity, and a summary by class or else by recording."""
    page = {"column": column, "sentences": sentences, "encoding": encoding}
    page |= {"groups": _groups(encoding)}
    with styled():
        maps = {name: _activity(name, x.mean(axis=0)) for name, x in encoding.counts.items()}
        return write_report(folder, "encode", encoding.summary(), maps, **page)


def _activity(name: str, counts: Float[np.ndarray, "*cells"]) -> Figure:
    """A map of a population. One with a single position, or none, is drawn cell by cell."""
    figure = Figure(figsize=(3.3, 2.8))
    ax = figure.subplots()
    what, unit = ("Events", "pixels") if name == "input" else ("Spikes", "positions")
    label = f"{what} per recording"
    if counts.ndim == 3 and counts[..., 0].size > 1:
        totals = counts.sum(axis=2)
        is_narrow = max(totals.shape) > 4 * min(totals.shape)
        aspect = "auto" if is_narrow else "equal"
        image = ax.imshow(totals, vmin=0, vmax=totals.max() or 1, aspect=aspect)
        figure.colorbar(image, ax=ax, shrink=0.8, label=label)
        ax.set(title=name, xlabel=f"x ({unit})", ylabel=f"y ({unit})")
        ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    else:
        ax.stairs(counts.ravel(), np.arange(counts.size + 1) - 0.5, fill=True)
        ax.set(title=f"{name}, cell by cell", xlabel="Cell (index)", ylabel=label, ylim=(0, None))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return figure


def _groups(encoding: Encoding) -> list[dict[str, Any]]:
    """Means for each class, or else for each of a few recordings, and then for all together."""
    names = encoding.names
    chosen: list[tuple[Any, Any]] = []
    if encoding.labels is not None:
        labels = np.asarray(encoding.labels)
        chosen = [(label, labels == label) for label in np.unique(labels)]
    elif len(names) <= _MAX_RECORDINGS:
        chosen = [(Path(name).name, [n]) for n, name in enumerate(names)]
    if len(chosen) != 1:
        chosen.append(("All", slice(None)))

    without = encoding.controls.get("without", {})
    rows = []
    for name, which in chosen:
        counts = {layer: x[which] for layer, x in encoding.counts.items()}
        size, free = len(counts["input"]), sum(x[which].sum() for x in without.values())
        rows.append(
            {
                "name": name,
                "recordings": size,
                "means": [x.sum() / size for x in counts.values()],
                "deleted": 1 - sum(counts[n].sum() for n in without) / free if free else None,
                "decoded": None if encoding.correct is None else encoding.correct[which].mean(),
            }
        )
    return rows
