"""Training and testing a column on drifting bars, which several studies share."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

import pcdyn as pc
from pcdyn.studies.protocols.stimuli import drifting_bars

ORIENTATIONS = 8
Counts = dict[str, np.ndarray]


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
        noise_hz: The rate of spontaneous events in every input.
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


class Experiment:
    """One seed of a protocol. Each costly part is computed when first needed, and then kept."""

    def __init__(self, protocol: ColumnProtocol, seed: int) -> None:
        self.protocol, self.seed = protocol, seed
        self.labels = np.arange(ORIENTATIONS * protocol.repeats) % ORIENTATIONS
        self.stimulus = functools.cache(self._stimulus)

    def column(self, **options: Any) -> pc.Circuit:
        """An untrained column with this seed's weights. `options` go to `pcdyn.column`."""
        return pc.column(self.protocol.neuron, seed=self.seed, dt=self.protocol.dt, **options)

    @functools.cached_property
    def untrained(self) -> pc.Circuit:
        return self.column()

    @functools.cached_property
    def trained(self) -> pc.Circuit:
        return self.train(self.untrained)

    @functools.cached_property
    def outcome(self) -> dict[str, Any]:
        return self.evaluate(self.trained)

    @functools.cached_property
    def untrained_osi(self) -> float | None:
        counts = self.counts(self.untrained.without(*pc.PREDICTIVE))
        return pc.analysis.median_osi(counts["simple"], self.labels)[0]

    def train(self, column: pc.Circuit) -> pc.Circuit:
        """The standard column, with the weights that `column` learns in the two phases."""
        protocol = self.protocol
        trained = pc.train_column(
            column,
            self.stimulus("phase1"),
            self.stimulus("phase2"),
            duration=(protocol.phase1 * protocol.duration, protocol.phase2 * protocol.duration),
            reset_every=protocol.duration,
            dt=protocol.dt,
        )
        weights = {path: x for path, x in pc.parameters(trained).items() if path.endswith("weight")}
        return pc.replace(self.untrained, weights)

    def evaluate(self, column: pc.Circuit) -> dict[str, Any]:
        """Test a column with its predictive inhibition, without it, and with random deletion."""
        bare = column.without(*pc.PREDICTIVE)
        inhibited, free = self.counts(column), self.counts(bare)
        spikes, spikes_without = int(inhibited["simple"].sum()), int(free["simple"].sum())
        thinned = self._matched(bare, free, min(spikes, spikes_without))
        return {
            "kept": spikes / spikes_without if spikes_without else None,
            "decoding": self.decode(inhibited),
            "decoding_without": self.decode(free),
            "decoding_random": self.decode(thinned),
            "osi": pc.analysis.median_osi(free["simple"], self.labels)[0],
            "osi_untrained": self.untrained_osi,
            "spikes": spikes,
            "spikes_without": spikes_without,
            "spikes_random": int(thinned["simple"].sum()),
            "details": {"tuning": pc.analysis.tuning_curves(free["simple"], self.labels)},
        }

    def counts(self, column: pc.Circuit) -> Counts:
        """The spike counts in each test sequence, of the populations that are decoded."""
        names = ("simple", "complex") if self.protocol.neuron == "lif" else ("simple",)
        record, every = [f"{name}.spikes" for name in names], self.protocol.duration
        run = self.present(column.freeze(), "test", len(self.labels), record=record, every=every)
        return {n: np.asarray(run[f"{n}.spikes"]).reshape(len(self.labels), -1) for n in names}

    def decode(self, counts: Counts) -> float:
        """How well the orientation can be read from the counts."""
        return pc.analysis.decode(np.hstack(list(counts.values())), self.labels, seed=self.seed)

    def present(
        self,
        column: pc.Circuit,
        phase: Literal["phase1", "phase2", "test"],
        sequences: int,
        **recording: Any,
    ) -> pc.Result:
        """Run the first sequences of a phase."""
        return pc.simulate(
            column,
            {"input": self.stimulus(phase)},
            duration=sequences * self.protocol.duration,
            dt=self.protocol.dt,
            reset_every=self.protocol.duration,
            **recording,
        )

    def _stimulus(self, phase: str) -> pc.AbstractInput:
        protocol, stream = self.protocol, ("phase1", "phase2", "test").index(phase) + 1
        labels = self.labels
        if phase != "test":
            rng = np.random.default_rng([self.seed, stream, 1])
            labels = rng.integers(ORIENTATIONS, size=getattr(protocol, phase))
        relayed = protocol.neuron == "izhikevich"
        events = drifting_bars(
            labels * np.pi / ORIENTATIONS,
            seed=[self.seed, stream],
            length=protocol.length,
            speed=protocol.speed,
            noise_hz=protocol.noise_hz,
            duration=protocol.duration,
            dt=protocol.dt,
            # A 1 ms pulse that began any later would outlast the reset.
            quiet_end=1 - protocol.dt if relayed else 0,
        )
        return pc.calibrate(protocol.dt).pulses(events) if relayed else events

    def _matched(self, bare: pc.Circuit, free: Counts, spikes: int) -> Counts:
        """Counts with simple-cell spikes deleted at random: LIF during the run, else after it."""
        if self.protocol.neuron == "izhikevich":
            return {"simple": pc.analysis.thin(free["simple"], spikes, seed=self.seed)}

        @functools.cache
        def thinned(keep: float) -> Counts:
            return free if keep == 1 else self.counts(bare.thinned("simple", keep, self.seed))

        return thinned(pc.analysis.matching_keep(lambda p: thinned(p)["simple"].sum(), spikes))


def experiment(seed: int, **settings: Any) -> Experiment:
    """The experiment with these settings. Studies that ask for the same one in turn share it."""
    return _latest(ColumnProtocol(**settings), seed, jax.dtypes.canonicalize_dtype(float))


@functools.lru_cache(maxsize=1)
def _latest(protocol: ColumnProtocol, seed: int, precision: Any) -> Experiment:
    return Experiment(protocol, seed)
