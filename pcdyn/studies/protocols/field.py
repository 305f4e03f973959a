"""What learned inhibition does to a laminar field proxy."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, GREY, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import how_often, mean
from pcdyn.studies.protocols.column_protocol import ORIENTATIONS, experiment
from pcdyn.studies.protocols.columns import COLUMN_IZHIKEVICH
from pcdyn.studies.protocols.figures import dots, entitle, mark_level, panels


def field_study(
    seed: int,
    *,
    depths: Mapping[str, float],
    contacts: int,
    band_hz: tuple[float, float],
    segment: int,
    **settings: Any,
) -> Run:
    """Record one sequence for each orientation, with and without the predictive inhibition."""
    shared = experiment(seed, **settings)
    dt, column = shared.protocol.dt, shared.trained.freeze()
    nearest = np.abs(np.linspace(0, 1, contacts) - depths["simple"]).argmin()
    paths = [f"{name}.{kind}" for name in depths for kind in ("current", "spikes")]
    details: dict[str, Any] = {"dt": dt}
    values, power, layers = {}, {}, np.array(list(depths.values()))
    for end, circuit in {"": column, "_without": column.without(*pc.PREDICTIVE)}.items():
        run = shared.present(circuit, "test", ORIENTATIONS, record=paths)
        summed = []
        for name in depths:
            current, spikes = (
                np.asarray(run[f"{name}.{kind}"]).reshape(len(run.ts), -1)
                for kind in ("current", "spikes")
            )
            summed.append(pc.analysis.field_sources(current.sum(1), spikes.sum(1)))
            values[f"{name}_source{end}"] = np.mean(np.asarray(summed[-1])) / current.shape[1]
            values[f"{name}_spikes{end}"] = int(spikes.sum())
            if name == "simple":
                details[f"spikes{end}"] = np.split(spikes, ORIENTATIONS)[0] > 0
        field = pc.analysis.laminar_field(np.stack(summed, 1), layers, contacts)
        sequences = np.asarray(field).reshape(ORIENTATIONS, -1, contacts)
        signal = sequences[..., nearest].T
        power[end] = pc.analysis.band_power(signal, dt, band_hz, segment=segment).mean()
        frequencies, density = pc.analysis.power_spectrum(signal, dt, segment=segment)
        details |= {
            "frequencies": frequencies,
            f"spectrum{end}": density.mean(axis=1),
            f"field{end}": sequences[0],
            f"csd{end}": pc.analysis.current_source_density(sequences[0]),
        }
    ratio = power[""] / power["_without"]
    return {"power_ratio": ratio, **values, "details": details | {"band": band_hz}}


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = panels("abg;cdh;efi", 6.6, width_ratios=(5, 5, 4))
    dt = float(details["dt"])
    conditions = (("_without", "Without", ORANGE, "ace"), ("", "With inhibition", BLUE, "bdf"))
    for end, label, colour, (raster, field, csd) in conditions:
        pc.plot.raster(details[f"spikes{end}"], dt, axes[raster], color=colour)
        axes[raster].set_ylabel("Simple cell")
        for letter, key in ((field, "field"), (csd, "csd")):
            limit = np.percentile(np.abs([details[key], details[f"{key}_without"]]), 99.5)
            scale = 10.0 ** (3 * (np.log10(limit) // 3))
            bar = f"Relative units × $10^{{{np.log10(scale):.0f}}}$"
            values = details[key + end] / scale
            pc.plot.field(values, dt, axes[letter], limit=limit / scale, label=bar)
        spectra = np.mean([run["details"][f"spectrum{end}"] for run in runs], axis=0)
        pc.plot.spectrum(details["frequencies"], spectra, axes["g"], color=colour, label=label)
    axes["g"].set_xlim(axes["g"].get_xlim())
    axes["g"].axvspan(*details["band"], color=GREY, alpha=0.12, linewidth=0)
    axes["g"].set_ylabel("Power (relative units² / Hz)")
    axes["g"].legend(loc="lower left")
    for letter, name in zip("hi", ("simple", "complex"), strict=True):
        sources = {label: f"{name}_source{end}" for end, label, *_ in conditions}
        dots(axes[letter], runs, sources, ORANGE, BLUE, ylabel="Mean source (relative units)")
        mark_level(axes[letter], 0, "")
    pairs = product(("Spikes", "Field", "CSD"), ("without", "with"))
    titles = (f"{what} {how} inhibition" for what, how in pairs)
    entitle(axes, *titles, "Spectrum", "Simple cells", "Complex cells")
    return figure


_CRITERIA = (
    Criterion(
        "F1",
        "With the inhibition, simple cells fire less, and the ratio of field power is above 1.",
        lambda r: r["simple_spikes"] < r["simple_spikes_without"] and r["power_ratio"] > 1,
        numbers={
            "Spikes with": "simple_spikes",
            "Spikes without": "simple_spikes_without",
            "Power, with / without": "power_ratio",
        },
    ),
    Criterion(
        "F2",
        "The relays, which the inhibition does not reach, fire the same with and without it.",
        lambda run: run["input_spikes"] == run["input_spikes_without"],
        numbers={"Relay spikes with": "input_spikes", "Without": "input_spikes_without"},
    ),
)


def _answer(runs: Sequence[Run]) -> str:
    grows = _CRITERIA[0]
    return (
        f"{'No. ' * all(map(grows.test, runs))}The field grows as spikes are deleted "
        f"{how_often(runs, grows)}. Inhibition "
        f"takes the simple cells from {mean(runs, 'simple_spikes_without', ',.0f')} spikes to "
        f"{mean(runs, 'simple_spikes', ',.0f')}, and multiplies the field's power by "
        f"{mean(runs, 'power_ratio', '.3g')}."
    )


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
    criteria=_CRITERIA,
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
