"""Many copies of the four-neuron circuit, whose learning a hierarchy's prediction error gates.

The targets form three groups. Each group has a gate: a hierarchy of one unit that gets used to the
group's firing rate, and whose prediction error or velocity multiplies the group's learning rate.
After training comes a steady phase, and then a reversed one, in which the first and the third group
swap the shares of their events that are copies.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

import pcdyn as pc
from pcdyn.studies.protocols.circuit_protocol import INPUT_JUMP_MV
from pcdyn.studies.protocols.common import MS_PER_SECOND
from pcdyn.studies.protocols.spike_trains import copied_trains

GROUPS = ("first", "second", "third")
RECORD_EVERY_MS = 100.0

GateSignal = Literal["error", "velocity", "replayed"]
"""What opens a gate: a massless unit's error, a massive one's velocity, or a given time course."""

_FIRST_WEIGHT_MV = 1.0
_RULE_TAU_MS = 7.0
_RULE_W_MAX_MV = 50.0
_ADAM_RATE = 0.15  # In the logarithms of a gate's gain and damping ratio, per step.
_TRAINING_STREAM = 1
_TEST_STREAM = 2


class Gate(NamedTuple):
    """The factor on learning is 1 + gain × |signal|, with the signal in Hz.

    Attributes:
        gain: Per Hz.
        zeta: The damping ratio of a massive layer, whose friction × velocity is the signal. With
            None the layer is massless, and the signal is its error.
    """

    gain: float | Array
    zeta: float | Array | None = None


class Phase(NamedTuple):
    """A stretch of input, of this duration in ms."""

    duration: float
    is_reversed: bool


class TimeCourse(NamedTuple):
    """A run of the steady phase and then the reversed one, sampled every `RECORD_EVERY_MS`.

    Attributes:
        weights: The inhibitory weight of each target, in mV.
        multiplier: The factor on each group's learning rate.
    """

    weights: Float[Array, "samples groups cells"]
    multiplier: Float[Array, "samples groups"]


@dataclass(frozen=True)
class MismatchProtocol:
    """The settings of the mismatch study. Times are in ms, and weights in mV.

    Attributes:
        cells: The targets in each of three groups. Each trio has a leader of its own.
        fractions: The share of each group's events that copy the leader's, before the reversal.
        rate_hz: The rate of every input, in Hz.
        lag: How much later a copy comes.
        training: How long the weights settle first, without a gate.
        phase: The length of the steady phase, and of the reversed one that follows it.
        rate: The PCL rule's learning rate, which has no unit.
        expectation: The friction of the hierarchy: the time in which it gets used to a rate.
        smoothing: The time constant of the rate that it hears.
        dt: The step.
    """

    cells: int = 40
    fractions: tuple[float, float, float] = (0.9, 0.5, 0.1)
    rate_hz: float = 20.0
    lag: float = 1.0
    training: float = 240_000.0
    phase: float = 120_000.0
    rate: float = 0.01
    expectation: float = 10_000.0
    smoothing: float = 200.0
    dt: float = 0.5

    def __post_init__(self) -> None:
        is_phase_valid = self.phase >= 2 * RECORD_EVERY_MS and self.phase % RECORD_EVERY_MS == 0
        if len(self.fractions) != len(GROUPS) or not is_phase_valid:
            raise pc.InputError(
                f"Give three fractions, and a phase of several times {RECORD_EVERY_MS:g} ms."
            )

    def circuit(self, signal: GateSignal) -> pc.Circuit:
        """The untrained circuit, with a gate of gain 0 on each group."""
        parts: dict[str, Any] = {"lead": pc.SpikeSource(self.cells)}
        for group in GROUPS:
            parts[group] = pc.LIF(self.cells)
            parts[f"{group}_events"] = pc.SpikeSource(self.cells)
            parts[f"{group}_drive"] = pc.Projection(
                f"{group}_events", group, weight=INPUT_JUMP_MV, connectivity=pc.OneToOne()
            )
            parts[f"{group}_gate"] = self._gate(group, signal)
            parts[f"{group}_inhibition"] = pc.Projection(
                "lead",
                group,
                sign=-1,
                weight=_FIRST_WEIGHT_MV,
                connectivity=pc.OneToOne(),
                rule=pc.PCL(tau=_RULE_TAU_MS, w_max=_RULE_W_MAX_MV, rate=self.rate),
                modulator=f"{group}_gate",
            )
        return pc.Circuit(**parts)

    def _gate(self, group: str, signal: GateSignal) -> pc.Coupled:
        """The hierarchy that follows a group's rate. Each run sets its own gain, and mass."""
        if signal == "velocity":
            layer = pc.Massive(mass=1.0, friction=self.expectation)
        else:
            layer = pc.Massless(friction=self.expectation)

        if signal == "replayed":
            # The hierarchy's input then comes from `simulate`, and goes straight to the gate.
            population_read = None
            observable = "input"
        else:
            population_read = group
            observable = f"u.{signal}"

        return pc.Coupled(
            group,
            pc.Hierarchy(u=layer),
            gate=pc.Output(observable, gain=0.0, offset=1.0, through=jnp.abs),
            reads={"input": population_read},
            smoothing=self.smoothing,
        )

    def inputs(self, seed: list[int], start: float, *phases: Phase) -> dict[str, pc.Events]:
        """The events of the leaders and of each group, in some phases in turn from `start` ms."""
        times_by_phase = []
        cells_by_phase = []
        for number, phase in enumerate(phases):
            # Each cell needs trains of its own, so draw as many stretches as there are cells.
            trains = copied_trains(
                samples=self.cells,
                fractions=self.fractions[::-1] if phase.is_reversed else self.fractions,
                seed=[*seed, number],
                rate_hz=self.rate_hz,
                lag=self.lag,
                duration=phase.duration,
                pause=0.0,
            )

            # The stretches come one after another. Give each to a cell of its own, and move them
            # all to the start of the phase.
            cell = trains.lead // phase.duration
            all_trains = np.vstack([trains.lead, trains.targets])
            times_by_phase.append(all_trains - cell * phase.duration + start)
            cells_by_phase.append(cell)
            start += phase.duration

        sources = ["lead", *(f"{group}_events" for group in GROUPS)]
        times_by_source = np.hstack(times_by_phase)
        cells = np.hstack(cells_by_phase).astype(int)
        return {
            source: pc.Events(times, cells, self.cells)
            for source, times in zip(sources, times_by_source, strict=True)
        }


class Mismatch:
    """One seed of the protocol: a trained circuit, and the inputs that all conditions share.

    Attributes:
        protocol: The settings.
        seed: Draws the inputs, and the order in a shuffled control.
        reversal: The index of a time course's first sample in the reversed phase.
    """

    def __init__(self, protocol: MismatchProtocol, seed: int) -> None:
        self.protocol = protocol
        self.seed = seed
        self.reversal = round(protocol.phase / RECORD_EVERY_MS)
        self._circuits = {signal: protocol.circuit(signal) for signal in get_args(GateSignal)}

        training = Phase(protocol.training, is_reversed=False)
        self._trained_state = pc.simulate(
            self._circuits["error"],
            protocol.inputs([seed, _TRAINING_STREAM], 0.0, training),
            duration=protocol.training,
            dt=protocol.dt,
        ).state

        self._inputs = protocol.inputs(
            [seed, _TEST_STREAM],
            protocol.training,
            Phase(protocol.phase, is_reversed=False),
            Phase(protocol.phase, is_reversed=True),
        )

    def gated(self, gate: Gate) -> TimeCourse:
        """Learn under a gate."""
        # A gate's gain is per Hz, but the hierarchy hears rates in spikes per ms.
        if gate.zeta is None:
            return self._run("error", {"*.gate.gain": MS_PER_SECOND * gate.gain})

        # While `tune` differentiates, zeta is a traced array, which cannot be checked.
        if isinstance(gate.zeta, float | int) and gate.zeta <= 0:
            raise pc.InputError("A gate's damping ratio must be above 0.")

        # The unit's stiffness is 1, so its damping ratio is friction / (2 √mass).
        friction = self.protocol.expectation
        mass = (friction / (2 * gate.zeta)) ** 2
        gain = MS_PER_SECOND * friction * gate.gain
        return self._run("velocity", {"*.gate.gain": gain, "*.mass": mass})

    def smoothed(self, gate: Gate) -> TimeCourse:
        """Learn under the massless gate that imitates a massive one, by smoothing for longer.

        Friction × velocity is the error smoothed over mass / friction, so it adds that time.
        """
        assert gate.zeta is not None, "Only a massive gate can be imitated."
        mass_over_friction = self.protocol.expectation / (4 * gate.zeta**2)
        changes = {
            "*.gate.gain": MS_PER_SECOND * gate.gain,
            "*.smoothing": self.protocol.smoothing + mass_over_friction,
        }
        return self._run("error", changes)

    def fixed(self, factors: Sequence[float] | Array = (1.0, 1.0, 1.0)) -> TimeCourse:
        """Learn with a constant factor on each group's rate."""
        offsets = {
            f"{group}_gate.gate.offset": factor
            for group, factor in zip(GROUPS, factors, strict=True)
        }
        return self._run("error", offsets)

    def shuffled(self, gated: TimeCourse) -> TimeCourse:
        """Learn under a gate's factors after the reversal, with their seconds in a random order.

        They are replayed in both phases, each time in another order.
        """
        factors = np.asarray(gated.multiplier[self.reversal :])
        samples = len(factors)
        second_of_sample = (np.arange(samples) * RECORD_EVERY_MS // MS_PER_SECOND).astype(int)
        rng = np.random.default_rng(self.seed)

        def shuffle_seconds() -> np.ndarray:
            # The samples of one second get the same random rank, so a stable sort keeps them whole.
            ranks = rng.permutation(samples)[second_of_sample]
            return factors[np.argsort(ranks, stable=True)]

        steady_phase = shuffle_seconds()
        reversed_phase = shuffle_seconds()
        replayed = np.concatenate([steady_phase, reversed_phase])

        ts = self.protocol.training + RECORD_EVERY_MS * np.arange(len(replayed))
        signals = {
            f"{group}_gate": pc.Sampled(ts, own_factors)
            for group, own_factors in zip(GROUPS, replayed.T, strict=True)
        }
        return self._run("replayed", {"*.gate.offset": 0.0, "*.gate.gain": 1.0}, signals)

    def tracking_error(self, course: TimeCourse) -> Float[Array, ""]:
        """The mean squared distance in mV² of each weight from where its present input settles it.

        That is its group's mean after training, or in the reversed phase the opposite group's.
        """
        trained = [self._trained_state[f"{group}_inhibition.weight"] for group in GROUPS]
        settled = jnp.stack([weights.mean() for weights in trained])

        is_reversed = jnp.arange(len(course.weights))[:, None] >= self.reversal
        goals = jnp.where(is_reversed, settled[::-1], settled)  # [sample, group]
        return jnp.mean((course.weights - goals[..., None]) ** 2)

    def tune(self, gate: Gate, steps: int = 30) -> list[tuple[Gate, float]]:
        """Lower the `tracking_error` of a massive gate by Adam. Gives each gate with its error.

        The gradient holds the spike times fixed, so it does not see that a changed weight changes
        the spikes that teach it. The errors are those of real runs: take the least.
        """

        # The search is over the logarithms of the gain and the damping ratio, which keeps both
        # above 0. The error is returned twice, so that `jacfwd` gives its value too.
        def error_at(log_gate: Array) -> tuple[Array, Array]:
            gain, zeta = jnp.exp(log_gate)
            error = self.tracking_error(self.gated(Gate(gain, zeta)))
            return error, error

        log_gate = jnp.log(jnp.array(gate, float))
        adam = optax.adam(_ADAM_RATE)
        adam_state = adam.init(log_gate)

        history = []
        for _ in range(steps):
            # With only two parameters, forward mode is cheaper than going back through the run.
            gradient, error = jax.jacfwd(error_at, has_aux=True)(log_gate)
            gain, zeta = np.exp(log_gate).tolist()
            history.append((Gate(gain, zeta), float(error)))

            update, adam_state = adam.update(gradient, adam_state)
            log_gate = log_gate + jnp.asarray(update)
        return history

    def _run(
        self,
        signal: GateSignal,
        changes: dict[str, Any],
        gate_inputs: dict[str, pc.Sampled] | None = None,
    ) -> TimeCourse:
        """Go through both phases from the trained state, with some parameters changed."""
        result = pc.simulate(
            pc.replace(self._circuits[signal], changes),
            self._inputs | (gate_inputs or {}),
            duration=2 * self.protocol.phase,
            dt=self.protocol.dt,
            state=self._trained_state,
            record=("*_inhibition.weight", "*.multiplier"),
            every=RECORD_EVERY_MS,
        )
        weights = [result[f"{group}_inhibition.weight"] for group in GROUPS]
        multipliers = [result[f"{group}_gate.multiplier"] for group in GROUPS]
        return TimeCourse(jnp.stack(weights, axis=1), jnp.stack(multipliers, axis=1))
