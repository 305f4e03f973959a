"""Training and testing a column on drifting bars, which several studies share."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Shaped

import pcdyn as pc
from pcdyn.studies.protocols.bars import drifting_bars
from pcdyn.studies.protocols.common import ORIENTATIONS, orientation_angles, orientation_labels

Phase = Literal["phase1", "phase2", "test"]

SpikeCounts = dict[str, Shaped[np.ndarray, "sequences cells"]]
"""How often each cell fired in each test sequence, by the name of its population."""

_STREAMS = {"phase1": 1, "phase2": 2, "test": 3}  # Of random numbers, for each phase's bars.
_ORIENTATION_SUBSTREAM = 1  # Within a phase's stream, for the order of its orientations.
_PULSE_MS = 1  # The length of the pulse of current that makes an Izhikevich relay fire.


@dataclass(frozen=True)
class ColumnProtocol:
    """The settings of a column study.

    Attributes:
        neuron: The kind of cell.
        phase1: Sequences in which features are learned, without the predictive inhibition.
        phase2: Sequences in which only that inhibition learns.
        repeats: Test sequences for each orientation.
        length: The bars' length in pixels, or None for bars that span the sensor.
        speed: Their speed, in pixels per ms.
        noise_hz: The rate of spontaneous events in every input, in Hz.
        duration: The length of a sequence in ms. All but the weights is reset before each.
        dt: The step in ms.
    """

    neuron: Literal["lif", "izhikevich"] = "lif"
    phase1: int = 600
    phase2: int = 300
    repeats: int = 20
    length: float | None = None
    speed: float = 0.13
    noise_hz: float = 2.0
    duration: float = 200.0
    dt: float = 0.5


class ColumnExperiment:
    """One seed of a protocol. Each costly part is computed when first needed, and then kept.

    Attributes:
        protocol: The settings.
        seed: Draws the first weights, the bars and the random controls.
        labels: The index of each test sequence's orientation.
    """

    def __init__(self, protocol: ColumnProtocol, seed: int) -> None:
        self.protocol = protocol
        self.seed = seed
        self.labels = orientation_labels(protocol.repeats)
        self._stimuli: dict[Phase, pc.AbstractInput] = {}

    def new_column(self, **options: Any) -> pc.Circuit:
        """An untrained column with this seed's weights. `options` go to `pcdyn.column`."""
        return pc.column(self.protocol.neuron, seed=self.seed, dt=self.protocol.dt, **options)

    @functools.cached_property
    def untrained(self) -> pc.Circuit:
        """The standard column, before it learns."""
        return self.new_column()

    @functools.cached_property
    def trained(self) -> pc.Circuit:
        """The standard column, after both phases."""
        return self.train(self.untrained)

    @functools.cached_property
    def evaluation(self) -> dict[str, Any]:
        """What `evaluate` finds for the trained column."""
        return self.evaluate(self.trained)

    @functools.cached_property
    def untrained_osi(self) -> float | None:
        """The median orientation selectivity index of the simple cells, before they learn."""
        return self._median_osi(self.count_spikes(self.untrained.without(*pc.PREDICTIVE)))

    def train(self, column: pc.Circuit) -> pc.Circuit:
        """The standard column, with the weights that `column` learns in the two phases.

        So columns that learn by different rules are tested as one and the same circuit.
        """
        protocol = self.protocol
        trained = pc.train_column(
            column,
            self.stimulus("phase1"),
            self.stimulus("phase2"),
            duration=(protocol.phase1 * protocol.duration, protocol.phase2 * protocol.duration),
            reset_every=protocol.duration,
            dt=protocol.dt,
        )
        return pc.replace(self.untrained, weights_by_path(trained))

    def evaluate(self, column: pc.Circuit) -> dict[str, Any]:
        """Test a column with its predictive inhibition, without it, and with random deletion.

        Keys that end in "_without" and "_random" are for the last two. "kept" is the share of the
        simple cells' spikes that the inhibition leaves. Their tuning is measured without it.
        """
        uninhibited_column = column.without(*pc.PREDICTIVE)
        inhibited = self.count_spikes(column)
        uninhibited = self.count_spikes(uninhibited_column)

        spikes = int(inhibited["simple"].sum())
        spikes_without = int(uninhibited["simple"].sum())
        spikes_to_keep = min(spikes, spikes_without)  # Deletion cannot add any.
        thinned = self._delete_at_random(uninhibited_column, uninhibited, spikes_to_keep)

        return {
            "kept": spikes / spikes_without if spikes_without else None,
            "decoding": self.decode(inhibited),
            "decoding_without": self.decode(uninhibited),
            "decoding_random": self.decode(thinned),
            "osi": self._median_osi(uninhibited),
            "osi_untrained": self.untrained_osi,
            "spikes": spikes,
            "spikes_without": spikes_without,
            "spikes_random": int(thinned["simple"].sum()),
            "details": {"tuning": pc.analysis.tuning_curves(uninhibited["simple"], self.labels)},
        }

    def count_spikes(self, column: pc.Circuit) -> SpikeCounts:
        """The counts of the populations that are decoded, in a test without learning."""
        populations = ("simple", "complex") if self.protocol.neuron == "lif" else ("simple",)
        sequences = len(self.labels)
        result = self.present_test(
            column.freeze(),
            sequences,
            record=[f"{name}.spikes" for name in populations],
            every=self.protocol.duration,
        )

        counts = {}
        for name in populations:
            counts[name] = np.asarray(result[f"{name}.spikes"]).reshape(sequences, -1)
        return counts

    def decode(self, counts: SpikeCounts) -> float:
        """The share of test sequences whose orientation is read correctly from the counts."""
        all_cells = np.hstack(list(counts.values()))
        return pc.analysis.decode(all_cells, self.labels, seed=self.seed)

    def present_test(
        self,
        column: pc.Circuit,
        sequences: int,
        *,
        record: Sequence[str],
        every: float | None = None,
        dt: float | None = None,
    ) -> pc.Result:
        """Run the first so many test sequences. By default, `dt` is the protocol's."""
        return pc.simulate(
            column,
            {"input": self.stimulus("test")},
            duration=sequences * self.protocol.duration,
            dt=self.protocol.dt if dt is None else dt,
            reset_every=self.protocol.duration,
            record=record,
            every=every,
        )

    def stimulus(self, phase: Phase) -> pc.AbstractInput:
        """All the bars of a phase: events for a LIF column, or pulses for Izhikevich relays."""
        if phase not in self._stimuli:
            self._stimuli[phase] = self._draw_stimulus(phase)
        return self._stimuli[phase]

    def _draw_stimulus(self, phase: Phase) -> pc.AbstractInput:
        protocol = self.protocol
        stream = _STREAMS[phase]
        if phase == "test":
            labels = self.labels
        else:
            sequences = protocol.phase1 if phase == "phase1" else protocol.phase2
            rng = np.random.default_rng([self.seed, stream, _ORIENTATION_SUBSTREAM])
            labels = rng.integers(ORIENTATIONS, size=sequences)

        has_relays = protocol.neuron == "izhikevich"
        events = drifting_bars(
            orientation_angles(labels),
            seed=[self.seed, stream],
            length=protocol.length,
            speed=protocol.speed,
            noise_hz=protocol.noise_hz,
            duration=protocol.duration,
            dt=protocol.dt,
            # A pulse that began any later would outlast the reset.
            quiet_end=_PULSE_MS - protocol.dt if has_relays else 0,
        )
        return pc.calibrate(protocol.dt).pulses(events) if has_relays else events

    def _median_osi(self, counts: SpikeCounts) -> float | None:
        osi, _ = pc.analysis.median_osi(counts["simple"], self.labels)
        return osi

    def _delete_at_random(
        self, column: pc.Circuit, counts: SpikeCounts, spikes_to_keep: int
    ) -> SpikeCounts:
        """What becomes of a column's `counts` if its simple cells keep only so many random spikes.

        An Izhikevich column's spikes are deleted after the run. A LIF column's are deleted during
        it, where a deletion also lifts local inhibition, so the probability has to be searched for.
        """
        if self.protocol.neuron == "izhikevich":
            return {"simple": pc.analysis.thin(counts["simple"], spikes_to_keep, seed=self.seed)}

        @functools.cache
        def thinned_counts(keep_probability: float) -> SpikeCounts:
            if keep_probability == 1:
                return counts
            return self.count_spikes(column.thinned("simple", keep_probability, self.seed))

        def simple_spikes(keep_probability: float) -> float:
            return thinned_counts(keep_probability)["simple"].sum()

        return thinned_counts(pc.analysis.matching_keep(simple_spikes, spikes_to_keep))


def weights_by_path(column: pc.Circuit) -> dict[str, Any]:
    """The weights of all of a column's projections, as `pcdyn.replace` takes them."""
    parameters = pc.parameters(column)
    return {path: value for path, value in parameters.items() if path.endswith(".weight")}


def shared_experiment(seed: int, **settings: Any) -> ColumnExperiment:
    """The experiment with these settings. Studies that ask for the same one in turn share it."""
    precision = jax.dtypes.canonicalize_dtype(float)
    return _latest_experiment(ColumnProtocol(**settings), seed, precision)


@functools.lru_cache(maxsize=1)
def _latest_experiment(
    protocol: ColumnProtocol, seed: int, precision: np.dtype
) -> ColumnExperiment:
    """`precision` is only part of the cache's key: float32 and float64 must share nothing."""
    return ColumnExperiment(protocol, seed)
