"""Many copies of the four-neuron circuit, whose learning a hierarchy's prediction error gates."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

import pcdyn as pc
from pcdyn.studies.protocols.stimuli import copied_trains

GROUPS = ("first", "second", "third")
EVERY = 100.0  # ms between samples
_JUMP_MV = 15.0


class Gate(NamedTuple):
    """The factor on learning is 1 + gain × |signal|, with the signal in Hz.

    Attributes:
        gain: Per Hz.
        zeta: The damping ratio of a massive layer, whose friction × velocity is the signal. With
            None the layer is massless, and the signal is its error.
    """

    gain: Any
    zeta: Any = None


class Course(NamedTuple):
    """A run of the steady phase and then the reversed one, at each sample."""

    weights: Float[Array, "samples groups cells"]
    multiplier: Float[Array, "samples groups"]


@dataclass(frozen=True)
class MismatchProtocol:
    """The settings of the mismatch study. Times are in ms, and weights in mV.

    Attributes:
        cells: The targets in each of three groups. Each trio has a leader of its own.
        fractions: The share of each group's events that copy the leader's, before the reversal.
        rate_hz: The rate of every input.
        lag: How much later a copy comes.
        training: How long the weights settle first, without a gate.
        phase: The length of the steady phase, and of the reversed one that follows it.
        rate: The PCL rule's learning rate.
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
        if len(self.fractions) != 3 or self.phase < 2 * EVERY or self.phase % EVERY:
            raise pc.InputError(f"Give three fractions, and a phase of several times {EVERY:g} ms.")

    def circuit(self, signal: Literal["error", "velocity", "replayed"]) -> pc.Circuit:
        """The untrained circuit, with a gate of gain 0 on each group."""
        is_massive = signal == "velocity"
        layer = pc.Massive(1.0, self.expectation) if is_massive else pc.Massless(self.expectation)
        path = "input" if signal == "replayed" else f"u.{signal}"
        parts: dict[str, Any] = {"lead": pc.SpikeSource(self.cells)}
        for name in GROUPS:
            pairs: dict[str, Any] = {"connectivity": pc.OneToOne()}
            parts[name] = pc.LIF(self.cells)
            parts[f"{name}_events"] = pc.SpikeSource(self.cells)
            parts[f"{name}_drive"] = pc.Projection(f"{name}_events", name, weight=_JUMP_MV, **pairs)
            parts[f"{name}_gate"] = pc.Coupled(
                name,
                pc.Hierarchy(u=layer),
                gate=pc.Output(path, gain=0.0, offset=1.0, through=jnp.abs),
                reads={"input": None if signal == "replayed" else name},
                smoothing=self.smoothing,
            )
            parts[f"{name}_inhibition"] = pc.Projection(
                "lead",
                name,
                sign=-1,
                weight=1.0,
                rule=pc.PCL(tau=7.0, w_max=50.0, rate=self.rate),
                modulator=f"{name}_gate",
                **pairs,
            )
        return pc.Circuit(**parts)

    def inputs(self, seed: list[int], start: float, *phases: tuple[float, bool]) -> dict[str, Any]:
        """The events of some phases in turn. Each is a length, and whether it is reversed."""
        times, cells = [], []
        for number, (length, is_reversed) in enumerate(phases):
            lead, targets = copied_trains(
                self.cells,
                self.fractions[:: -1 if is_reversed else 1],
                seed=[*seed, number],
                rate_hz=self.rate_hz,
                lag=self.lag,
                duration=length,
                pause=0.0,
            )
            cells.append(lead // length)
            times.append(np.vstack([lead, targets]) - cells[-1] * length + start)
            start += length
        names, units = ["lead", *(f"{x}_events" for x in GROUPS)], np.hstack(cells).astype(int)
        pairs = zip(names, np.hstack(times), strict=True)
        return {name: pc.Events(x, units, self.cells) for name, x in pairs}


class Mismatch:
    """One seed of the protocol: a trained circuit, and the inputs that all conditions share."""

    def __init__(self, protocol: MismatchProtocol, seed: int) -> None:
        self.protocol, self.seed = protocol, seed
        self.circuits = {x: protocol.circuit(x) for x in ("error", "velocity", "replayed")}
        inputs = protocol.inputs([seed, 1], 0.0, (protocol.training, False))
        options: dict[str, Any] = {"duration": protocol.training, "dt": protocol.dt}
        self.state = pc.simulate(self.circuits["error"], inputs, **options).state
        phases = (protocol.phase, False), (protocol.phase, True)
        self.inputs = protocol.inputs([seed, 2], protocol.training, *phases)
        self.reversal = round(protocol.phase / EVERY)

    def gated(self, gate: Gate) -> Course:
        """Learn under a gate."""
        friction = self.protocol.expectation
        if gate.zeta is None:
            return self._run("error", {"*.gate.gain": 1000 * gate.gain})
        if isinstance(gate.zeta, float | int) and gate.zeta <= 0:
            raise pc.InputError("A gate's damping ratio must be above 0.")
        mass = (friction / (2 * gate.zeta)) ** 2
        return self._run("velocity", {"*.gate.gain": 1000 * friction * gate.gain, "*.mass": mass})

    def smoothed(self, gate: Gate) -> Course:
        """Learn under a massless gate that smooths its rate for mass / friction longer."""
        smoothing = self.protocol.smoothing + self.protocol.expectation / (4 * gate.zeta**2)
        return self._run("error", {"*.gate.gain": 1000 * gate.gain, "*.smoothing": smoothing})

    def fixed(self, factors: Any = (1.0, 1.0, 1.0)) -> Course:
        """Learn with a constant factor on each group's rate."""
        pairs = zip(GROUPS, factors, strict=True)
        return self._run("error", {f"{name}_gate.gate.offset": x for name, x in pairs})

    def shuffled(self, gated: Course) -> Course:
        """Replay a gate's course after the reversal in both phases, its seconds in random order."""
        after, rng = np.asarray(gated.multiplier[self.reversal :]), np.random.default_rng(self.seed)
        second = (np.arange(len(after)) * EVERY // 1000).astype(int)
        orders = [np.argsort(rng.permutation(len(after))[second], stable=True) for _ in range(2)]
        ts = self.protocol.training + EVERY * np.arange(2 * len(after))
        courses = zip(GROUPS, after[np.hstack(orders)].T, strict=True)
        signals = {f"{name}_gate": pc.Sampled(ts, x) for name, x in courses}
        return self._run("replayed", {"*.gate.offset": 0.0, "*.gate.gain": 1.0}, **signals)

    def tracking_error(self, course: Course) -> Float[Array, ""]:
        """The mean squared distance of each weight from its settled value for the present input."""
        settled = jnp.stack([self.state[f"{name}_inhibition.weight"].mean() for name in GROUPS])
        is_reversed = jnp.arange(len(course.weights))[:, None] >= self.reversal
        goals = jnp.where(is_reversed, settled[::-1], settled)
        return jnp.mean((course.weights - goals[..., None]) ** 2)

    def tune(self, gate: Gate, steps: int = 30) -> list[tuple[Gate, float]]:
        """Lower the `tracking_error` of a massive gate by Adam. Gives each gate with its error.

        The gradient holds the spike times fixed, so it does not see that a changed weight changes
        the spikes that teach it. The errors are those of real runs: take the least.
        """

        def error(logs: Array) -> tuple[Array, Array]:
            value = self.tracking_error(self.gated(Gate(*jnp.exp(logs))))
            return value, value

        adam, logs, path = optax.adam(0.15), jnp.log(jnp.array(gate, float)), []
        moments = adam.init(logs)
        for _ in range(steps):
            slopes, value = jax.jacfwd(error, has_aux=True)(logs)
            path.append((Gate(*np.exp(logs).tolist()), float(value)))
            change, moments = adam.update(slopes, moments)
            logs = logs + jnp.asarray(change)
        return path

    def _run(self, signal: str, changes: dict[str, Any], **signals: Any) -> Course:
        run = pc.simulate(
            pc.replace(self.circuits[signal], changes),
            self.inputs | signals,
            duration=2 * self.protocol.phase,
            dt=self.protocol.dt,
            state=self.state,
            record=("*_inhibition.weight", "*.multiplier"),
            every=EVERY,
        )
        paths = "inhibition.weight", "gate.multiplier"
        return Course(*(jnp.stack([run[f"{x}_{path}"] for x in GROUPS], 1) for path in paths))
