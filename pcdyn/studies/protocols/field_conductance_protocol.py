"""The trained Izhikevich column with conductances, at matched rates, and the fields that it makes.

Keys follow two conventions. Those that end in "_without" are for a column without its predictive
inhibition. Those that begin with "current_" are for the original column, with current synapses.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

import pcdyn as pc
from pcdyn.studies import Run
from pcdyn.studies.protocols.column_protocol import ColumnExperiment, shared_experiment
from pcdyn.studies.protocols.field import nearest_contact, with_and_without_inhibition

# At this potential, and before any matching, a conductance gives the current that it replaces.
_REFERENCE_MV = -55.0
_EXCITATORY_REVERSAL_MV = 0.0

_MAX_LOG2_GAIN = 5.0  # A gain is sought from 1/32 to 32.
_MAX_BISECTIONS = 10
_COUNT_TOLERANCE = 0.02  # The relative mismatch of a spike count at which the search stops.
_RISING = 1
_FALLING = -1
_MATCHED_COUNTS = ("simple_spikes", "simple_spikes_without", "complex_spikes_without")

# The signals whose power is measured, by their index.
_SIMPLE_CURRENT = 0  # The summed current of the simple cells.
_POINT_FIELD = 1  # The field without return currents.
_DIPOLE_FIELD = 2  # The field with them, at the main offset.
_OTHER_DIPOLE_FIELDS = slice(3, None)  # The same at each of the other offsets.


class _Comparison(NamedTuple):
    """A column with its predictive inhibition against the same without, by the keys of a run.

    Attributes:
        numbers: The spike counts, the simple cells' mean source, and the ratios of power.
        spectra: The frequencies in Hz and the density of the dipole field, as two rows.
    """

    numbers: dict[str, Any]
    spectra: dict[str, Float[np.ndarray, "2 frequencies"]]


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

    Args:
        seed: Draws the column's first weights and the bars.
        reversal: The reversal potential of inhibition for the main result, in mV.
        reversals: The range of such potentials to try as well, each matched anew.
        offset: For the main result, how much deeper than its cell a current returns.
        offsets: The range of such offsets to try as well.
        step: The step of the test in ms. The large conductances need a finer one than training.
        sequences: How many of the test's bars to show.
        depths: The depth of each population, on a probe that reaches from 0 to 1.
        contacts: How many contacts the probe has, evenly spaced.
        band_hz: The lowest and the highest frequency of the power that is compared, in Hz.
        segment: The samples in each segment of Welch's spectrum.
        **settings: Those of `ColumnProtocol`.
    """
    experiment = shared_experiment(seed, **settings)
    test = _FieldTest(
        experiment, sequences, step, depths, contacts, offset, offsets, band_hz, segment
    )
    with_currents = test.compare(experiment.trained.freeze(), step)

    matched_columns = {}
    comparisons: dict[float, _Comparison] = {}
    for reversal_mv in (reversal, *reversals):
        if reversal_mv not in comparisons:
            column = with_conductances(experiment.trained, reversal_mv)
            matched_columns[reversal_mv] = _match_rates(column, test, with_currents.numbers)
            comparisons[reversal_mv] = test.compare(matched_columns[reversal_mv], step)

    main = comparisons[reversal]
    at_half_step = test.compare(matched_columns[reversal], step / 2)
    mismatches = [_largest_mismatch(each, with_currents) for each in comparisons.values()]
    return {
        **main.numbers,
        **_prefixed("current_", with_currents.numbers),
        "reversal_ratios": [comparisons[mv].numbers["power_ratio"] for mv in reversals],
        "half_step_ratio": at_half_step.numbers["power_ratio"],
        "mismatch": max(mismatches),
        "details": {
            **main.spectra,
            **_prefixed("current_", with_currents.spectra),
            "reversals": reversals,
            "offsets": offsets,
            "band": band_hz,
        },
    }


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + key: value for key, value in values.items()}


def _largest_mismatch(comparison: _Comparison, wanted: _Comparison) -> float:
    """By what share a matched spike count misses its target, at worst."""
    ratios = [comparison.numbers[key] / max(wanted.numbers[key], 1) for key in _MATCHED_COUNTS]
    return max(abs(ratio - 1) for ratio in ratios)


def with_conductances(column: pc.Circuit, reversal: float) -> pc.Circuit:
    """A column whose synapses are fixed conductances. Inhibition reverses at `reversal` mV."""
    if not reversal < _REFERENCE_MV:
        raise pc.InputError(
            f"Inhibition must reverse below {_REFERENCE_MV:g} mV, not at {reversal}."
        )

    parts: dict[str, Any] = dict(column.parts)
    for name in (*pc.FEEDFORWARD, *pc.PREDICTIVE):
        projection = parts[name]
        sources, targets = column.synapses(name)
        reversal_mv = _EXCITATORY_REVERSAL_MV if projection.sign == 1 else reversal
        driving_force_mv = abs(reversal_mv - _REFERENCE_MV)
        parts[name] = pc.Projection(
            projection.source,
            projection.target,
            connectivity=pc.Edges(np.asarray(sources), np.asarray(targets)),
            weight=np.asarray(projection.weight) / driving_force_mv,
            synapse="conductance",
            tau=projection.tau,
            reversal=reversal_mv,
        )
    return pc.Circuit(**parts)


@dataclass(frozen=True)
class _FieldTest:
    """Shows a column the test's bars, and measures its spikes and fields.

    `field_conductance` describes the attributes.
    """

    experiment: ColumnExperiment
    sequences: int
    step: float
    depths: Mapping[str, float]
    contacts: int
    offset: float
    offsets: Sequence[float]
    band_hz: tuple[float, float]
    segment: int

    def __post_init__(self) -> None:
        available = len(self.experiment.labels)
        if not 1 <= self.sequences <= available:
            raise pc.InputError(f"sequences must be from 1 to {available}, not {self.sequences}.")
        if self.depths.keys() != {"input", "simple", "complex"}:
            raise pc.InputError('Give depths for "input", "simple" and "complex", and no others.')

    def count_spikes(self, column: pc.Circuit, population: str) -> float:
        """How often the cells of a population fire in the whole test."""
        whole_test_ms = self.sequences * self.experiment.protocol.duration
        totals = self._summed_over_cells(column, self._spike_paths(), whole_test_ms, self.step)
        return totals[self._index_of(population), 0]

    def compare(self, column: pc.Circuit, dt: float) -> _Comparison:
        """Run a column with and without its predictive inhibition, in steps of `dt` ms."""
        sample_ms = self.experiment.protocol.dt
        simple_cell_count = len(column.weights("simple_local"))

        numbers: dict[str, Any] = {}
        spectra = {}
        powers = {}
        for suffix, circuit in with_and_without_inhibition(column).items():
            currents, spikes = self._currents_and_spikes(circuit, dt)
            for population, own_spikes in zip(self.depths, spikes, strict=True):
                numbers[f"{population}_spikes{suffix}"] = int(own_spikes.sum())

            sources = np.asarray(pc.analysis.field_sources(currents, spikes).T)
            simple_source = np.mean(sources[:, self._index_of("simple")])
            numbers[f"simple_source{suffix}"] = float(simple_source) / simple_cell_count

            signals = self._signals(currents[self._index_of("simple")], sources)
            power = pc.analysis.band_power(signals, sample_ms, self.band_hz, segment=self.segment)
            powers[suffix] = power.mean(axis=0)  # Over the sequences.

            frequencies, density = pc.analysis.power_spectrum(
                signals[..., _DIPOLE_FIELD], sample_ms, segment=self.segment
            )
            spectra[f"spectrum{suffix}"] = np.array([frequencies, density.mean(axis=1)])

        ratios = (powers[""] / powers["_without"]).tolist()
        numbers["power_ratio"] = ratios[_DIPOLE_FIELD]
        numbers["point_ratio"] = ratios[_POINT_FIELD]
        numbers["own_ratio"] = ratios[_SIMPLE_CURRENT]
        numbers["offset_ratios"] = ratios[_OTHER_DIPOLE_FIELDS]
        return _Comparison(numbers, spectra)

    def _currents_and_spikes(
        self, column: pc.Circuit, dt: float
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Each population's summed current and spikes, as [population][sample].

        Samples are the protocol's step apart, whatever the finer `dt`.
        """
        sample_ms = self.experiment.protocol.dt
        sampled = self._summed_over_cells(
            column, ["input.current", *self._spike_paths()], sample_ms, dt
        )
        relay_current = sampled[0]
        spikes = sampled[1:]

        # The relays' pulses last whole samples, but a conductance's current has brief peaks. So
        # those currents are recorded at every step of the test, and averaged over each sample.
        paths = ["simple.current", "complex.current"]
        fine = self._summed_over_cells(column, paths, self.step, dt)
        by_sample = fine.reshape(len(paths), len(relay_current), -1)
        simple_current, complex_current = by_sample.mean(axis=2)

        currents = {"input": relay_current, "simple": simple_current, "complex": complex_current}
        return [currents[population] for population in self.depths], spikes

    def _signals(
        self,
        simple_current: Float[np.ndarray, " samples"],
        sources: Float[np.ndarray, "samples populations"],
    ) -> Float[np.ndarray, "time sequences signals"]:
        """The simple cells' current, and each kind of field at the contact nearest to them."""
        depths = np.array(list(self.depths.values()))
        contact = nearest_contact(self.contacts, self.depths["simple"])

        def field(returns: np.ndarray | None) -> np.ndarray:
            everywhere = pc.analysis.laminar_field(sources, depths, self.contacts, returns=returns)
            return np.asarray(everywhere)[:, contact]

        point_field = field(returns=None)
        dipole_fields = [field(depths + offset) for offset in (self.offset, *self.offsets)]

        signals = [simple_current, point_field, *dipole_fields]
        return np.reshape(signals, (len(signals), self.sequences, -1)).T

    def _summed_over_cells(
        self, column: pc.Circuit, paths: Sequence[str], every: float, dt: float
    ) -> Float[np.ndarray, "paths samples"]:
        """Run the test in steps of `dt` ms, and record each path's sum every so many ms."""
        result = self.experiment.present_test(
            column, self.sequences, record=paths, every=every, dt=dt
        )
        by_cell = [np.asarray(result[path]).reshape(len(result.ts), -1) for path in paths]
        return np.array([values.sum(axis=1) for values in by_cell])

    def _spike_paths(self) -> list[str]:
        return [f"{population}.spikes" for population in self.depths]

    def _index_of(self, population: str) -> int:
        return list(self.depths).index(population)


def _match_rates(column: pc.Circuit, test: _FieldTest, wanted: Mapping[str, Any]) -> pc.Circuit:
    """Scale three groups of weights, until the column's `_MATCHED_COUNTS` are as `wanted`."""

    def match_excitation(column: pc.Circuit, projection: str, population: str) -> pc.Circuit:
        def count(gain: float) -> float:
            uninhibited = _scaled(column, [projection], gain).without(*pc.PREDICTIVE)
            return test.count_spikes(uninhibited, population)

        gain = matching_gain(count, wanted[f"{population}_spikes_without"], _RISING)
        return _scaled(column, [projection], gain)

    def match_inhibition(column: pc.Circuit) -> pc.Circuit:
        def count(gain: float) -> float:
            return test.count_spikes(_scaled(column, pc.PREDICTIVE, gain), "simple")

        gain = matching_gain(count, wanted["simple_spikes"], _FALLING)
        return _scaled(column, pc.PREDICTIVE, gain)

    # No later gain can undo an earlier match: without top-down inhibition there is no loop.
    column = match_excitation(column, "input_simple", "simple")
    column = match_excitation(column, "simple_complex", "complex")
    return match_inhibition(column)


def matching_gain(count: Callable[[float], float], target: float, slope: int) -> float:
    """The gain at which a count comes nearest a target, by bisection of the gain's logarithm.

    `slope` is 1 if the count rises with the gain, and -1 if it falls.
    """
    low = -_MAX_LOG2_GAIN
    high = _MAX_LOG2_GAIN
    errors = {}
    for _ in range(_MAX_BISECTIONS):
        log2_gain = (low + high) / 2
        gain = 2**log2_gain
        errors[gain] = count(gain) - target
        if abs(errors[gain]) <= _COUNT_TOLERANCE * target:
            break

        is_too_large = slope * errors[gain] > 0
        if is_too_large:
            high = log2_gain
        else:
            low = log2_gain

    # If no gain came within the tolerance, the last that was tried need not be the best.
    return min(errors, key=lambda gain: abs(errors[gain]))


def _scaled(column: pc.Circuit, projections: Sequence[str], gain: float) -> pc.Circuit:
    """A copy of a column, with the weights of some projections multiplied by a gain."""
    parameters = pc.parameters(column)
    paths = [f"{name}.weight" for name in projections]
    return pc.replace(column, {path: gain * np.asarray(parameters[path]) for path in paths})
