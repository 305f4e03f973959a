"""A control for the tuning criterion: a column whose kernels are oriented by hand."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import format_mean, yes_or_no
from pcdyn.studies.protocols.column_protocol import ColumnExperiment, ColumnProtocol
from pcdyn.studies.protocols.columns import MIN_OSI, plot_osi, reaches_min_osi
from pcdyn.studies.protocols.common import FIELD_SIDE, ORIENTATIONS, orientation_angles
from pcdyn.studies.protocols.figures import make_panels, plot_seeds, set_titles


def oriented_kernels(offset: float, sigma: float) -> Float[np.ndarray, "16 7 7 2"]:
    """Input kernels with a ridge of ON weights and a parallel ridge of OFF weights.

    A drifting bar makes ON events ahead and OFF events behind. So each orientation k has a feature
    for each direction: 2k, and 2k + 1 with the ridges swapped.

    Args:
        offset: How far each ridge lies from the field's centre, in pixels.
        sigma: The standard deviation of its Gaussian profile, in pixels.
    """
    y, x = np.indices((FIELD_SIDE, FIELD_SIDE)) - FIELD_SIDE // 2
    angles = orientation_angles(np.arange(ORIENTATIONS))[:, None, None]
    across_bar = y * np.cos(angles) - x * np.sin(angles)

    from_ridges = across_bar[..., None] - [offset, -offset]  # [orientation, y, x, ON/OFF]
    on_ahead = np.exp(-0.5 * (from_ridges / sigma) ** 2)
    off_ahead = on_ahead[..., ::-1]

    interleaved = np.stack([on_ahead, off_ahead], axis=1)
    return interleaved.reshape(-1, *on_ahead.shape[1:])


def oriented_control(
    seed: int, *, offset: float, sigma: float, length: float, **settings: Any
) -> Run:
    """Test the hand-set column on bars and on segments of `length` pixels, without learning.

    `offset` and `sigma` are for `oriented_kernels`. The other settings are `ColumnProtocol`'s.
    """
    bars = ColumnExperiment(ColumnProtocol(length=None, **settings), seed)
    segments = ColumnExperiment(ColumnProtocol(length=length, **settings), seed)

    kernels = oriented_kernels(offset, sigma)
    column = bars.new_column(weights={"input_simple": kernels}).without(*pc.PREDICTIVE)
    on_bars = bars.count_spikes(column)
    on_segments = segments.count_spikes(column)

    osi, responsive = pc.analysis.median_osi(on_bars["simple"], bars.labels)
    _, responsive_segments = pc.analysis.median_osi(on_segments["simple"], segments.labels)
    return {
        "osi": osi,
        "decoding": bars.decode(on_bars),
        "responsive": responsive,
        "responsive_segments": responsive_segments,
        "details": {
            "kernels": kernels,
            "tuning": pc.analysis.tuning_curves(on_bars["simple"], bars.labels),
        },
    }


_IS_TUNED = Criterion(
    "A1",
    f"Oriented kernels reach an orientation selectivity index (OSI) of {MIN_OSI} on bars.",
    reaches_min_osi,
    published="fails",
    numbers={"Median OSI": "osi"},
)


def _answer(runs: Sequence[Run]) -> str:
    osi = format_mean(runs, "osi", ".3f")
    accuracy = format_mean(runs, "decoding", ".0%")
    return (
        f"{yes_or_no(runs, _IS_TUNED)}. On bars they reach an orientation selectivity index of "
        f"{osi}, where {MIN_OSI} is needed, and orientation is read from their spikes with "
        f"{accuracy} accuracy."
    )


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = make_panels("ab;cd", height=5.0)

    pc.plot.kernels(details["kernels"], axes["a"], label="ON − OFF weight / peak")
    pc.plot.tuning(details["tuning"], axes["b"])
    plot_osi(axes["c"], runs, {"Bars": "osi"}, colours=[ORANGE])

    responsive_keys = {"Bars": "responsive", "Segments": "responsive_segments"}
    plot_seeds(axes["d"], runs, responsive_keys, colours=(ORANGE, BLUE))
    axes["d"].set_ylabel("Responsive simple cells")

    set_titles(axes, a="Hand-set kernels", b="Tuning on bars", c="Selectivity", d="Responses")
    return figure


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
    criteria=(_IS_TUNED,),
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
