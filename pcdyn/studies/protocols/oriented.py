"""A control for the tuning criterion: a column whose kernels are oriented by hand."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import mean, whether
from pcdyn.studies.protocols.column_protocol import ORIENTATIONS, ColumnProtocol, Experiment
from pcdyn.studies.protocols.columns import MIN_OSI, osi_panel
from pcdyn.studies.protocols.figures import dots, entitle, panels


def oriented_kernels(offset: float, sigma: float) -> Float[np.ndarray, "16 7 7 2"]:
    """At orientation k, feature 2k has an ON lobe ahead and an OFF lobe behind; 2k + 1 swaps."""
    y, x = np.indices((7, 7)) - 3
    angles = np.arange(ORIENTATIONS)[:, None, None] * np.pi / ORIENTATIONS
    across_bar = y * np.cos(angles) - x * np.sin(angles)
    lobes = np.exp(-0.5 * ((across_bar[..., None] - [offset, -offset]) / sigma) ** 2)
    return np.stack([lobes, lobes[..., ::-1]], axis=1).reshape(-1, 7, 7, 2)


def oriented_control(
    seed: int, *, offset: float, sigma: float, length: float, **settings: Any
) -> Run:
    """Test the hand-set column on bars and on segments, without learning."""
    bars, segments = (
        Experiment(ColumnProtocol(length=x, **settings), seed) for x in (None, length)
    )
    kernels = oriented_kernels(offset, sigma)
    column = bars.column(weights={"input_simple": kernels}).without(*pc.PREDICTIVE)
    on_bars, on_segments = bars.counts(column), segments.counts(column)
    osi, responsive = pc.analysis.median_osi(on_bars["simple"], bars.labels)
    return {
        "osi": osi,
        "decoding": bars.decode(on_bars),
        "responsive": responsive,
        "responsive_segments": pc.analysis.median_osi(on_segments["simple"], segments.labels)[1],
        "details": {
            "kernels": kernels,
            "tuning": pc.analysis.tuning_curves(on_bars["simple"], bars.labels),
        },
    }


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = panels("ab;cd", 5.0)
    pc.plot.kernels(details["kernels"], axes["a"], label="ON − OFF weight / peak")
    pc.plot.tuning(details["tuning"], axes["b"])
    osi_panel(axes["c"], runs, {"Bars": "osi"}, ORANGE)
    responsive = {"Bars": "responsive", "Segments": "responsive_segments"}
    dots(axes["d"], runs, responsive, ORANGE, BLUE, ylabel="Responsive simple cells")
    entitle(axes, "Hand-set kernels", "Tuning on bars", "Selectivity", "Responses")
    return figure


_CRITERIA = (
    Criterion(
        "A1",
        f"Oriented kernels reach an orientation selectivity index (OSI) of {MIN_OSI} on bars.",
        lambda run: (run["osi"] or 0) >= MIN_OSI,
        published="fails",
        numbers={"Median OSI": "osi"},
    ),
)


def _answer(runs: Sequence[Run]) -> str:
    return (
        f"{whether(runs, *_CRITERIA)}. On bars they reach an orientation selectivity index of "
        f"{mean(runs, 'osi', '.3f')}, where {MIN_OSI} is needed, and orientation is read from "
        f"their spikes with {mean(runs, 'decoding', '.0%')} accuracy."
    )


ORIENTED_CONTROL = Study(
    name="oriented-control",
    title="Hand-set oriented kernels",
    question="Do kernels that are oriented by hand meet the columns' criterion for tuning?",
    run=oriented_control,
    settings={"offset": 1.0, "sigma": 0.5, "length": 8.0, "repeats": 20, "dt": 0.5},
    measures=(
        Measure("osi", "Median OSI on bars", "0.267 (one seed)"),
        Measure("decoding", "Decoding on bars", "1.00 (one seed)"),
        Measure("responsive", "Responsive simple cells on bars, of 256"),
        Measure("responsive_segments", "Responsive simple cells on segments"),
    ),
    answer=_answer,
    criteria=_CRITERIA,
    figure=_figure,
    caption="(a) ON minus OFF weights. (b) The first seed's simple "
    "cells (grey) and their mean (blue). (c, d) Each dot is a seed. A responsive cell fires at "
    "least 0.5 spikes in a sequence, on average.",
    limits=(
        "This is one family of kernels, in a LIF column without learning or predictive inhibition. "
        "Others may be more selective.",
        "OSI counts only responsive cells, so it says little on a stimulus that drives few.",
    ),
)
