"""What learned inhibition does to a laminar field proxy."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import format_mean, how_often
from pcdyn.studies.protocols.column_protocol import ColumnExperiment, shared_experiment
from pcdyn.studies.protocols.columns import COLUMN_IZHIKEVICH
from pcdyn.studies.protocols.common import ORIENTATIONS
from pcdyn.studies.protocols.figures import (
    Condition,
    make_panels,
    mark_level,
    mean_detail,
    plot_conditions,
    set_titles,
    shade_span,
)

_WITHOUT = Condition("Without", "_without", ORANGE)
_WITH = Condition("With inhibition", "", BLUE)
_CONDITIONS = (_WITHOUT, _WITH)

_COLOUR_PERCENTILE = 99.5  # Larger values are clipped, so that a few peaks do not set the scale.


class _Recording(NamedTuple):
    """A column's activity in one test sequence for each orientation.

    Attributes:
        mean_sources: By population, what a cell gives to the field on average, in relative units.
        spike_counts: By population, its spikes in all the sequences.
        simple_raster: Where the simple cells fired in the first sequence.
        field: The field at each contact of the probe.
    """

    mean_sources: dict[str, float]
    spike_counts: dict[str, int]
    simple_raster: Bool[np.ndarray, "time cells"]
    field: Float[np.ndarray, "sequences time contacts"]


def field_study(
    seed: int,
    *,
    depths: Mapping[str, float],
    contacts: int,
    band_hz: tuple[float, float],
    segment: int,
    **settings: Any,
) -> Run:
    """Record the trained column's field, with and without the predictive inhibition.

    Args:
        seed: Draws the column's first weights and the bars.
        depths: The depth of each population, on a probe that reaches from 0 to 1.
        contacts: How many contacts the probe has, evenly spaced.
        band_hz: The lowest and the highest frequency of the power that is compared, in Hz.
        segment: The samples in each segment of Welch's spectrum.
        **settings: Those of `ColumnProtocol`.
    """
    experiment = shared_experiment(seed, **settings)
    dt = experiment.protocol.dt
    contact = nearest_contact(contacts, depths["simple"])

    powers = {}
    values: dict[str, Any] = {}
    details: dict[str, Any] = {"dt": dt, "band": band_hz}
    for suffix, column in with_and_without_inhibition(experiment.trained.freeze()).items():
        recording = _record(experiment, column, depths, contacts)
        for name in depths:
            values[f"{name}_source{suffix}"] = recording.mean_sources[name]
            values[f"{name}_spikes{suffix}"] = recording.spike_counts[name]

        signal = recording.field[..., contact].T  # [time, sequence]
        powers[suffix] = pc.analysis.band_power(signal, dt, band_hz, segment=segment).mean()
        frequencies, density = pc.analysis.power_spectrum(signal, dt, segment=segment)

        first_field = recording.field[0]
        details["frequencies"] = frequencies
        details[f"spectrum{suffix}"] = density.mean(axis=1)
        details[f"spikes{suffix}"] = recording.simple_raster
        details[f"field{suffix}"] = first_field
        details[f"csd{suffix}"] = pc.analysis.current_source_density(first_field)

    power_ratio = powers[_WITH.suffix] / powers[_WITHOUT.suffix]
    return {"power_ratio": power_ratio, **values, "details": details}


def nearest_contact(contacts: int, depth: float) -> int:
    """The index of the contact nearest a depth, among so many evenly spaced from 0 to 1."""
    contact_depths = np.linspace(0, 1, contacts)
    return int(np.abs(contact_depths - depth).argmin())


def with_and_without_inhibition(column: pc.Circuit) -> dict[str, pc.Circuit]:
    """A column with its predictive inhibition and without, under the suffixes of their keys."""
    return {_WITH.suffix: column, _WITHOUT.suffix: column.without(*pc.PREDICTIVE)}


def _record(
    experiment: ColumnExperiment, column: pc.Circuit, depths: Mapping[str, float], contacts: int
) -> _Recording:
    """Show a column one bar of each orientation, and compute its field."""
    paths = [f"{name}.{variable}" for name in depths for variable in ("current", "spikes")]
    result = experiment.present_test(column, sequences=ORIENTATIONS, record=paths)

    def by_time_and_cell(path: str) -> np.ndarray:
        return np.asarray(result[path]).reshape(len(result.ts), -1)

    sources = []
    mean_sources = {}
    spike_counts = {}
    for name in depths:
        current = by_time_and_cell(f"{name}.current")
        spikes = by_time_and_cell(f"{name}.spikes")
        cell_count = current.shape[1]

        # A population lies at one depth, and the field is linear, so its cells can be summed first.
        source = np.asarray(pc.analysis.field_sources(current.sum(axis=1), spikes.sum(axis=1)))
        sources.append(source)
        mean_sources[name] = np.mean(source) / cell_count
        spike_counts[name] = int(spikes.sum())

    source_depths = np.array(list(depths.values()))
    field = pc.analysis.laminar_field(np.stack(sources, axis=1), source_depths, contacts)
    field_by_sequence = np.asarray(field).reshape(ORIENTATIONS, -1, contacts)

    first_sequence = np.split(by_time_and_cell("simple.spikes"), ORIENTATIONS)[0]
    return _Recording(mean_sources, spike_counts, first_sequence > 0, field_by_sequence)


def field_grows_as_spikes_fall(run: Run, prefix: str = "") -> bool:
    """Whether inhibition lowers the simple cells' spikes and raises the field's power.

    `prefix` begins the keys to read, in a run that has several sets of them.
    """
    spikes_fall = run[f"{prefix}simple_spikes"] < run[f"{prefix}simple_spikes_without"]
    return spikes_fall and run[f"{prefix}power_ratio"] > 1


_FIELD_GROWS = Criterion(
    "F1",
    "With the inhibition, simple cells fire less, and the ratio of field power is above 1.",
    field_grows_as_spikes_fall,
    numbers={
        "Spikes with": "simple_spikes",
        "Spikes without": "simple_spikes_without",
        "Power, with / without": "power_ratio",
    },
)
_RELAYS_UNCHANGED = Criterion(
    "F2",
    "The relays, which the inhibition does not reach, fire the same with and without it.",
    lambda run: run["input_spikes"] == run["input_spikes_without"],
    numbers={"Relay spikes with": "input_spikes", "Without": "input_spikes_without"},
)


def _answer(runs: Sequence[Run]) -> str:
    # The question is whether the field shrinks. A field that does not grow need not do so.
    verdict = "No. " if all(_FIELD_GROWS.test(run) for run in runs) else ""
    spikes_without = format_mean(runs, "simple_spikes_without", ",.0f")
    spikes_with = format_mean(runs, "simple_spikes", ",.0f")
    power_ratio = format_mean(runs, "power_ratio", ".3g")
    return (
        f"{verdict}The field grows as spikes are deleted {how_often(runs, _FIELD_GROWS)}. "
        f"Inhibition takes the simple cells from {spikes_without} spikes to {spikes_with}, and "
        f"multiplies the field's power by {power_ratio}."
    )


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = make_panels("abg;cdh;efi", height=6.6, width_ratios=(5, 5, 4))

    _plot_first_sequence([axes[letter] for letter in "ace"], details, _WITHOUT)
    _plot_first_sequence([axes[letter] for letter in "bdf"], details, _WITH)
    _plot_spectra(axes["g"], runs)

    for ax, key in ((axes["h"], "simple_source"), (axes["i"], "complex_source")):
        plot_conditions(ax, runs, key, _CONDITIONS)
        ax.set_ylabel("Mean source (relative units)")
        mark_level(ax, 0)

    set_titles(
        axes,
        a="Spikes without inhibition",
        b="Spikes with inhibition",
        c="Field without inhibition",
        d="Field with inhibition",
        e="CSD without inhibition",
        f="CSD with inhibition",
        g="Spectrum",
        h="Simple cells",
        i="Complex cells",
    )
    return figure


def _plot_first_sequence(
    axes: Sequence[Axes], details: dict[str, np.ndarray], condition: Condition
) -> None:
    """The spikes, the field and its current source density in one condition, on three axes."""
    raster_ax, field_ax, csd_ax = axes
    dt = float(details["dt"])

    pc.plot.raster(details[f"spikes{condition.suffix}"], dt, raster_ax, color=condition.colour)
    raster_ax.set_ylabel("Simple cell")

    for ax, key in ((field_ax, "field"), (csd_ax, "csd")):
        # Both conditions share a colour scale, whose unit is a power of 1,000.
        both = [details[key + either.suffix] for either in _CONDITIONS]
        limit = np.percentile(np.abs(both), _COLOUR_PERCENTILE)
        unit = 10.0 ** (3 * (np.log10(limit) // 3))
        label = f"Relative units × $10^{{{np.log10(unit):.0f}}}$"

        values = details[key + condition.suffix]
        pc.plot.field(values / unit, dt, ax, limit=limit / unit, label=label)


def _plot_spectra(ax: Axes, runs: Sequence[Run]) -> None:
    """The mean spectrum over seeds in each condition, with the measured band shaded."""
    details = runs[0]["details"]
    for condition in _CONDITIONS:
        spectrum = mean_detail(runs, f"spectrum{condition.suffix}")
        pc.plot.spectrum(
            details["frequencies"], spectrum, ax, color=condition.colour, label=condition.label
        )

    ax.set_xlim(ax.get_xlim())  # Fixes the limits, which the shading would otherwise move.
    shade_span(ax, *details["band"])
    ax.set_ylabel("Power (relative units² / Hz)")
    ax.legend(loc="lower left")


FIELD = Study(
    name="field",
    title="The laminar field proxy",
    question="When learned inhibition deletes spikes, does a current-based field shrink with them?",
    run=field_study,
    settings={
        **COLUMN_IZHIKEVICH.settings,
        "depths": {"input": 0.55, "simple": 0.35, "complex": 0.20},
        "contacts": 16,
        "band_hz": (5.0, 300.0),
        "segment": 256,
    },
    group=COLUMN_IZHIKEVICH.group,
    measures=(
        Measure("power_ratio", "Band power, with inhibition / without", "higher"),
        Measure("simple_source_without", "Simple-cell source (relative units), without"),
        Measure("simple_source", "Simple-cell source, with", "more inhibitory"),
        Measure("complex_source_without", "Complex-cell source (relative units), without"),
        Measure("complex_source", "Complex-cell source, with", "less inhibitory"),
        Measure("simple_spikes_without", "Simple-cell spikes, without"),
        Measure("simple_spikes", "Simple-cell spikes, with", "fewer"),
    ),
    answer=_answer,
    criteria=(_FIELD_GROWS, _RELAYS_UNCHANGED),
    figure=_figure,
    caption="(a to f) Spikes, field and current source density (CSD) in one sequence of the first "
    "seed's Izhikevich column, without and with its "
    "predictive inhibition, on shared colour scales that clip the top 0.5 % of values. (g) Power "
    "at the contact nearest the simple cells, averaged over sequences and seeds, with the measured "
    "band shaded. (h, i) Dots are seeds, and bars means.",
    limits=(
        "The field proxy has no dendrites and no return currents. It can show that spikes and a "
        "current-based field move apart, but cannot say which way a recorded local field potential "
        "would move.",
        "Its units are relative, and are not volts.",
    ),
)
