"""Whether the field still grows as spikes fall, with conductances and return currents."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from pcdyn.plot import BLUE, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import how_often, yes_or_no
from pcdyn.studies.protocols.field import FIELD, field_grows_as_spikes_fall
from pcdyn.studies.protocols.field_conductance_protocol import field_conductance
from pcdyn.studies.protocols.figures import (
    NARROW_WIDTH_INCHES,
    make_panels,
    mark_level,
    mean_detail,
    plot_seeds,
    set_titles,
    shade_span,
)

_MAX_MISMATCH = 0.05  # Of a matched spike count, as a share of its target.
_MAX_STEP_EFFECT = 0.1  # The relative change in the power ratio that half the step may make.


class _SynapseKind(NamedTuple):
    """One of the two columns in the figure. `prefix` begins its keys in a run."""

    label: str
    prefix: str
    colour: str


_SYNAPSE_KINDS = (
    _SynapseKind("Currents", "current_", ORANGE),
    _SynapseKind("Conductances", "", BLUE),
)

_FIELD_GROWS = Criterion(
    "G1",
    "With conductances and return currents, the predictive inhibition makes simple cells "
    "fire less, and gives the field more power.",
    field_grows_as_spikes_fall,
    numbers={
        "Power ratio": "power_ratio",
        "Spikes with": "simple_spikes",
        "Without": "simple_spikes_without",
    },
)
_CRITERIA = (
    _FIELD_GROWS,
    Criterion(
        "G2",
        "It gives the field more power at every inhibitory reversal potential.",
        lambda run: min(run["reversal_ratios"]) > 1,
        numbers={"Lowest power ratio": lambda run: min(run["reversal_ratios"])},
    ),
    Criterion(
        "G3",
        "With current synapses and return currents, spikes fall and the field grows.",
        lambda run: field_grows_as_spikes_fall(run, prefix="current_"),
        numbers={"Power ratio": "current_power_ratio"},
    ),
    Criterion(
        "G4",
        f"The matched spike counts are within {100 * _MAX_MISMATCH:g} % of those with current "
        "synapses.",
        lambda run: run["mismatch"] <= _MAX_MISMATCH,
        numbers={"Largest relative mismatch": "mismatch"},
    ),
    Criterion(
        "G5",
        f"Half the time step changes the power ratio by at most {100 * _MAX_STEP_EFFECT:g} %.",
        lambda run: abs(run["half_step_ratio"] / run["power_ratio"] - 1) <= _MAX_STEP_EFFECT,
        numbers={"Power ratio": "power_ratio", "At half the step": "half_step_ratio"},
    ),
)


def _answer(runs: Sequence[Run]) -> str:
    def mean(key: str) -> np.ndarray:
        return np.mean([run[key] for run in runs], axis=0)

    reversals = runs[0]["details"]["reversals"]
    ratios = mean("reversal_ratios")

    def ratio_at_reversal(index: np.integer) -> str:
        return f"{ratios[index]:.2f} at {reversals[index]:g} mV".replace("-", "−")

    lowest = ratio_at_reversal(ratios.argmin())
    highest = ratio_at_reversal(ratios.argmax())
    verdict = yes_or_no(runs, _FIELD_GROWS, if_mixed="Not reliably")
    share_kept = mean("simple_spikes") / max(mean("simple_spikes_without"), 1)
    return (
        f"{verdict}: the field grows {how_often(runs, _FIELD_GROWS)}. Inhibition keeps "
        f"{100 * share_kept:.0f} % of the simple cells' spikes and multiplies the field's power by "
        f"{mean('power_ratio'):.2f}, against {mean('current_power_ratio'):.1f} with current "
        f"synapses. With the inhibition's reversal potential, that goes from {lowest} to {highest}."
    )


def _figure(runs: Sequence[Run]) -> Figure:
    figure, axes = make_panels("ab;cd", width=NARROW_WIDTH_INCHES, height=6.0)
    _plot_by_source(axes["a"], runs)
    _plot_by_reversal(axes["b"], runs)
    _plot_by_offset(axes["c"], runs)
    _plot_spectra(axes["d"], runs)

    figure.legend(loc="outside upper center", ncols=2)
    set_titles(
        axes,
        a="Synapses and sources",
        b="Reversal potential",
        c="Depth of the return",
        d="Spectrum",
    )
    return figure


def _plot_by_source(ax: Axes, runs: Sequence[Run]) -> None:
    """The power ratio without and with return currents, for both kinds of synapse."""
    # The labels are keys, so a trailing space tells the second pair from the first.
    keys = {
        "Point": "current_point_ratio",
        "With\nreturn": "current_power_ratio",
        "Point ": "point_ratio",
        "With\nreturn ": "power_ratio",
    }
    plot_seeds(ax, runs, keys, colours=(ORANGE, ORANGE, BLUE, BLUE))
    ax.set_xlabel("A cell's source")
    _set_up_ratio_axis(ax, is_logarithmic=True)


def _plot_by_reversal(ax: Axes, runs: Sequence[Run]) -> None:
    """The power ratio against the inhibition's reversal potential, with a line for each seed."""
    reversals = runs[0]["details"]["reversals"]
    ratios = np.transpose([run["reversal_ratios"] for run in runs])
    ax.plot(reversals, ratios, ".-", color=BLUE, alpha=0.5, linewidth=0.5)
    ax.set_xlabel("Inhibitory reversal potential (mV)")
    _set_up_ratio_axis(ax, is_logarithmic=False)


def _plot_by_offset(ax: Axes, runs: Sequence[Run]) -> None:
    """The power ratio against the depth at which currents return, for both kinds of synapse."""
    offsets = runs[0]["details"]["offsets"]
    for kind in _SYNAPSE_KINDS:
        ratios = np.transpose([run[f"{kind.prefix}offset_ratios"] for run in runs])
        ax.plot(offsets, ratios, ".", color=kind.colour, alpha=0.5)
    ax.set_xlabel("Return minus cell depth (probe lengths)")
    _set_up_ratio_axis(ax, is_logarithmic=True)


def _set_up_ratio_axis(ax: Axes, is_logarithmic: bool) -> None:
    """Label the y axis of a power ratio, and mark the level above which the field grows."""
    ax.set_ylabel("Power with inhibition / without")
    mark_level(ax, 1)
    if is_logarithmic:
        ax.set_yscale("log")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter("")


def _plot_spectra(ax: Axes, runs: Sequence[Run]) -> None:
    """The mean spectrum over seeds, for both kinds of synapse, with and without inhibition."""

    def plot(key: str, style: str, colour: str, label: str) -> None:
        frequencies, density = mean_detail(runs, key)
        # The first frequency is 0 Hz, which a logarithmic axis cannot show.
        ax.loglog(frequencies[1:], density[1:], style, color=colour, label=label)

    for label, prefix, colour in _SYNAPSE_KINDS:
        plot(f"{prefix}spectrum", "-", colour, f"{label}, with inhibition")
        plot(f"{prefix}spectrum_without", ":", colour, f"{label}, without inhibition")

    ax.set(xlabel="Frequency (Hz)", ylabel="Power (relative units² / Hz)")
    shade_span(ax, *runs[0]["details"]["band"])


FIELD_CONDUCTANCE = Study(
    name="field-conductance",
    title="The field with conductances and return currents",
    question="Does the field still grow as spikes fall when synapses are conductances, and each "
    "cell's current returns at another depth?",
    answer=_answer,
    run=field_conductance,
    settings={
        **FIELD.settings,
        "reversal": -75.0,
        "reversals": (-85.0, -80.0, -75.0, -70.0, -65.0),
        "offset": -0.15,
        "offsets": (-0.2, -0.15, -0.1, -0.05, 0.05, 0.1, 0.15, 0.2),
        "step": 0.025,
        "sequences": 32,
    },
    group=FIELD.group,
    measures=(
        Measure("power_ratio", "Band power, with inhibition / without"),
        Measure("current_power_ratio", "The same, with current synapses"),
        Measure("point_ratio", "Power ratio without return currents"),
        Measure("current_point_ratio", "The same, with current synapses"),
        Measure("own_ratio", "Power ratio of the simple cells' summed current alone"),
        Measure("current_own_ratio", "The same, with current synapses"),
        Measure("half_step_ratio", "Power ratio at half the time step"),
        Measure("simple_source_without", "Simple-cell source, without inhibition"),
        Measure("simple_source", "Simple-cell source, with it"),
        Measure("current_simple_source_without", "With current synapses, without it"),
        Measure("current_simple_source", "With current synapses, with it"),
        Measure("simple_spikes_without", "Simple-cell spikes, without inhibition"),
        Measure("simple_spikes", "Simple-cell spikes, with it"),
        Measure("mismatch", "Largest relative mismatch of a matched spike count"),
    ),
    criteria=_CRITERIA,
    figure=_figure,
    caption="The field's band power at the contact nearest the simple cells, with the predictive "
    "inhibition over that without. Above the dashed line, the field grows. Orange is the column "
    "with current synapses, and blue the one with conductances and the same spike counts. (a to c) "
    "Dots are seeds, and bars means. (d) The mean over seeds, with return currents and with the "
    "measured band shaded.",
    limits=(
        "The weights are learned with current synapses, and then converted and scaled. A column "
        "that learned with conductances might find others.",
        "A cell is two points, and its excitation and inhibition cancel before the sum returns. "
        "Synapses at different places on a dendrite could add instead.",
        "With current synapses, the source includes the inhibitory current that the floor at "
        "−85 mV discards.",
        "Both columns are tested with a much finer step than they learned with, because the "
        "conductances are large. They fire less there than in the field study.",
        "The units are relative, and are not volts.",
    ),
)
