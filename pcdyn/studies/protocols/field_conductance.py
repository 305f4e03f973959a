"""Whether the field still grows as spikes fall, with conductances and return currents."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import pcdyn as pc
from pcdyn.plot import BLUE, GREY, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols import answers
from pcdyn.studies.protocols.column_protocol import experiment
from pcdyn.studies.protocols.field import FIELD
from pcdyn.studies.protocols.figures import dots, entitle, mark_level

_REFERENCE = -55.0  # mV. There, before matching, a conductance gives the current that it replaces.
_OCTAVES, _ROUNDS, _TOLERANCE = 5.0, 10, 0.02


def with_conductances(column: pc.Circuit, reversal: float) -> pc.Circuit:
    """A column whose synapses are fixed conductances, reversing at 0 mV or at `reversal`."""
    if not reversal < _REFERENCE:
        raise pc.InputError(f"Inhibition must reverse below {_REFERENCE:g} mV, not at {reversal}.")
    parts: dict[str, Any] = dict(column.parts)
    for name in (*pc.FEEDFORWARD, *pc.PREDICTIVE):
        old, (sources, targets) = parts[name], map(np.asarray, column.synapses(name))
        level = 0.0 if old.sign == 1 else reversal
        parts[name] = pc.Projection(
            old.source,
            old.target,
            connectivity=pc.Edges(sources, targets),
            weight=np.asarray(old.weight) / abs(level - _REFERENCE),
            synapse="conductance",
            tau=old.tau,
            reversal=level,
        )
    return pc.Circuit(**parts)


def matching_gain(count: Callable[[float], float], target: float, slope: int) -> float:
    """The gain at which a count, which rises (1) or falls (−1) with it, comes nearest a target."""
    low, high, errors = -_OCTAVES, _OCTAVES, {}
    for _ in range(_ROUNDS):
        octave = (low + high) / 2
        error = errors[2**octave] = count(2**octave) - target
        if abs(error) <= _TOLERANCE * target:
            break
        low, high = (low, octave) if slope * error > 0 else (octave, high)
    return min(errors, key=lambda gain: abs(errors[gain]))


def _scaled(column: pc.Circuit, names: Sequence[str], gain: float) -> pc.Circuit:
    values = pc.parameters(column)
    paths = [f"{name}.weight" for name in names]
    return pc.replace(column, {path: gain * np.asarray(values[path]) for path in paths})


def field_conductance(
    seed: int,
    *,
    reversal: float,
    reversals: Sequence[float],
    offset: float,
    offsets: Sequence[float],
    step: float,
    sequences: int,
    depths: Mapping[str, float],
    contacts: int,
    band_hz: tuple[float, float],
    segment: int,
    **settings: Any,
) -> Run:
    """Give the trained Izhikevich column conductances, match its rates, and compare the fields.

    `reversal` and `offset`, how much deeper a current returns, give the main result. `reversals`
    and `offsets` are the ranges around them. `step` is the test's, in ms.
    """
    shared = experiment(seed, **settings)
    dt, length = shared.protocol.dt, shared.protocol.duration
    if not 1 <= sequences <= len(shared.labels):
        raise pc.InputError(f"sequences must be from 1 to {len(shared.labels)}, not {sequences}.")
    if depths.keys() != {"input", "simple", "complex"}:
        raise pc.InputError('Give depths for "input", "simple" and "complex", and no others.')
    layers = np.array(list(depths.values()))
    nearest = np.abs(np.linspace(0, 1, contacts) - depths["simple"]).argmin()

    def present(column: pc.Circuit, paths: Any, every: float, step: float = step) -> np.ndarray:
        """Each recording's sum over its cells, as [path, sample]."""
        times: Any = {"duration": sequences * length, "reset_every": length, "every": every}
        run = pc.simulate(column, shared.stimulus("test"), dt=step, record=paths, **times)
        return np.array([np.asarray(run[x]).reshape(len(run.ts), -1).sum(axis=1) for x in paths])

    def match(column: pc.Circuit, names: Sequence[str], cells: str, end: str) -> pc.Circuit:
        def count(gain: float) -> float:
            circuit = _both(_scaled(column, names, gain))[end]
            totals = present(circuit, [f"{x}.spikes" for x in depths], sequences * length)
            return totals[list(depths).index(cells), 0]

        gain = matching_gain(count, current[f"{cells}_spikes{end}"], 1 if end else -1)
        return _scaled(column, names, gain)

    def measure(column: pc.Circuit, fine: float = step) -> dict[str, Any]:
        found: dict[str, Any] = {}
        powers = {}
        for end, circuit in _both(column).items():
            # The relays' pulses last whole samples, but a conductance's current has brief peaks.
            paths = ["input.current", *(f"{name}.spikes" for name in depths)]
            relays, *spikes = present(circuit, paths, dt, fine)
            inner = present(circuit, ["simple.current", "complex.current"], step, fine)
            simple, complex_ = inner.reshape(2, len(relays), -1).mean(axis=2)
            currents = {"input": relays, "simple": simple, "complex": complex_}
            sources = pc.analysis.field_sources([currents[x] for x in depths], np.array(spikes)).T
            signals = [simple]
            for shift in (None, offset, *offsets):
                returns = None if shift is None else layers + shift
                field = pc.analysis.laminar_field(sources, layers, contacts, returns=returns)
                signals.append(np.asarray(field)[:, nearest])
            cut = np.reshape(signals, (len(signals), sequences, -1)).T
            powers[end] = pc.analysis.band_power(cut, dt, band_hz, segment=segment).mean(axis=0)
            frequencies, density = pc.analysis.power_spectrum(cut[..., 2], dt, segment=segment)
            source = np.mean(np.asarray(sources)[:, list(depths).index("simple")])
            found |= {f"{x}_spikes{end}": int(n.sum()) for x, n in zip(depths, spikes, strict=True)}
            found |= {
                f"simple_source{end}": float(source) / len(column.weights("simple_local")),
                f"spectrum{end}": np.array([frequencies, density.mean(axis=1)]),
            }
        own, point, dipole, *others = (powers[""] / powers["_without"]).tolist()
        ratios = {"power_ratio": dipole, "point_ratio": point, "own_ratio": own}
        return found | ratios | {"offset_ratios": others}

    current, results, columns = measure(shared.trained.freeze()), {}, {}
    for level in dict.fromkeys([reversal, *reversals]):
        # No later gain can undo an earlier match: without top-down inhibition there is no loop.
        column = with_conductances(shared.trained, level)
        column = match(column, ["input_simple"], "simple", "_without")
        column = match(column, ["simple_complex"], "complex", "_without")
        columns[level] = match(column, pc.PREDICTIVE, "simple", "")
        results[level] = measure(columns[level])
    main, spectra = results[reversal], ("spectrum", "spectrum_without")
    mismatches = {
        key: max(abs(x[key] / max(current[key], 1) - 1) for x in results.values())
        for key in ("simple_spikes", "simple_spikes_without", "complex_spikes_without")
    }
    return {
        **{key: x for key, x in main.items() if key not in spectra},
        **{f"current_{key}": x for key, x in current.items() if key not in spectra},
        "reversal_ratios": [results[level]["power_ratio"] for level in reversals],
        "half_step_ratio": measure(columns[reversal], step / 2)["power_ratio"],
        "mismatch": max(mismatches.values()),
        "details": {key: main[key] for key in spectra}
        | {f"current_{key}": current[key] for key in spectra}
        | {"reversals": reversals, "offsets": offsets, "band": band_hz},
    }


def _both(column: pc.Circuit) -> dict[str, pc.Circuit]:
    return {"": column, "_without": column.without(*pc.PREDICTIVE)}


def _grows(run: Run, kind: str = "") -> bool:
    is_sparser = run[f"{kind}simple_spikes"] < run[f"{kind}simple_spikes_without"]
    return is_sparser and run[f"{kind}power_ratio"] > 1


def _answer(runs: Sequence[Run]) -> str:
    def mean(key: str) -> np.ndarray:
        return np.mean([run[key] for run in runs], axis=0)

    count, ratios = sum(map(_grows, runs)), mean("reversal_ratios")
    verdict = "Yes" if count == len(runs) else "Not reliably" if count else "No"
    kept = mean("simple_spikes") / max(mean("simple_spikes_without"), 1)
    lowest, highest = (
        f"{ratios[k]:.2f} at {runs[0]['details']['reversals'][k]:g} mV".replace("-", "−")
        for k in (ratios.argmin(), ratios.argmax())
    )
    return (
        f"{verdict}: the field grows in {count} of {answers.seeds(runs)}. Inhibition keeps "
        f"{100 * kept:.0f} % of the simple cells' spikes and multiplies the field's power by "
        f"{mean('power_ratio'):.2f}, against {mean('current_power_ratio'):.1f} with current "
        f"synapses. With the inhibition's reversal potential, that goes from {lowest} to {highest}."
    )


def _figure(runs: Sequence[Run]) -> Figure:
    figure, details = Figure(figsize=(6.4, 6.0)), runs[0]["details"]
    axes = figure.subplot_mosaic("ab;cd")
    keys = {
        "Point": "current_point_ratio",
        "With\nreturn": "current_power_ratio",
        "Point ": "point_ratio",
        "With\nreturn ": "power_ratio",
    }
    dots(axes["a"], runs, keys, ORANGE, ORANGE, BLUE, BLUE, xlabel="A cell's source")
    kinds = {"current_": ("Currents", ORANGE), "": ("Conductances", BLUE)}
    for kind, (label, colour) in kinds.items():
        ratios = np.transpose([run[f"{kind}offset_ratios"] for run in runs])
        axes["c"].plot(details["offsets"], ratios, ".", color=colour, alpha=0.5)
        for end, style, how in (("", "-", "with"), ("_without", ":", "without")):
            spectrum = np.mean([run["details"][f"{kind}spectrum{end}"] for run in runs], axis=0)
            axes["d"].loglog(
                *spectrum[:, 1:], style, color=colour, label=f"{label}, {how} inhibition"
            )
    ratios = np.transpose([run["reversal_ratios"] for run in runs])
    axes["b"].plot(details["reversals"], ratios, ".-", color=BLUE, alpha=0.5, linewidth=0.5)
    for letter in "abc":
        axes[letter].set_ylabel("Power with inhibition / without")
        mark_level(axes[letter], 1, "")
    for letter in "ac":
        axes[letter].set_yscale("log")
        axes[letter].yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes[letter].yaxis.set_major_formatter("{x:g}")
        axes[letter].yaxis.set_minor_formatter("")
    axes["b"].set_xlabel("Inhibitory reversal potential (mV)")
    axes["c"].set_xlabel("Return minus cell depth (probe lengths)")
    axes["d"].set(xlabel="Frequency (Hz)", ylabel="Power (relative units² / Hz)")
    axes["d"].axvspan(*details["band"], color=GREY, alpha=0.12, linewidth=0)
    figure.legend(loc="outside upper center", ncols=2)
    entitle(axes, "Synapses and sources", "Reversal potential", "Depth of the return", "Spectrum")
    return figure


_RATIO = {"Power ratio": "power_ratio"}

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
    criteria=(
        Criterion(
            "G1",
            "With conductances and return currents, the predictive inhibition makes simple cells "
            "fire less, and gives the field more power.",
            _grows,
            numbers=_RATIO | {"Spikes with": "simple_spikes", "Without": "simple_spikes_without"},
        ),
        Criterion(
            "G2",
            "It gives the field more power at every inhibitory reversal potential.",
            lambda run: min(run["reversal_ratios"]) > 1,
            numbers={"Lowest power ratio": lambda run: min(run["reversal_ratios"])},
        ),
        Criterion(
            "G3",
            "With current synapses and return currents, spikes fall and the field grows.",
            lambda run: _grows(run, "current_"),
            numbers={"Power ratio": "current_power_ratio"},
        ),
        Criterion(
            "G4",
            "The matched spike counts are within 5 % of those with current synapses.",
            lambda run: run["mismatch"] <= 0.05,
            numbers={"Largest relative mismatch": "mismatch"},
        ),
        Criterion(
            "G5",
            "Half the time step changes the power ratio by at most 10 %.",
            lambda run: abs(run["half_step_ratio"] / run["power_ratio"] - 1) <= 0.1,
            numbers=_RATIO | {"At half the step": "half_step_ratio"},
        ),
    ),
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
