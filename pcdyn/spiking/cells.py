"""The built-in kinds of neuron. Time is in ms and potential in mV."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.parameters import parameter
from pcdyn.spiking.neurons import AbstractNeuron, Flow, PerNeuron


class Izhikevich(AbstractNeuron):
    """Izhikevich's (2003) neuron, regular spiking by default.

        v̇ = 0.04 v² + 5 v + 140 − u + I,    u̇ = a (b v − u)

    At v ≥ 30 it spikes, v ← c and u ← u + d.

    Args:
        shape: The number of neurons, or (height, width, features).
        a: The rate of recovery, per ms.
        b: The sensitivity of recovery to v.
        c: The reset potential.
        d: The jump in recovery at a spike.
        v_start: The first potential. u starts at b times this.
        v_floor: A lower bound on v. Set it if strong inhibition makes the step unstable.
    """

    a: PerNeuron = parameter(0.02)
    b: PerNeuron = parameter(0.2)
    c: PerNeuron = parameter(-65.0, at_most=29.0)
    d: PerNeuron = parameter(8.0)
    v_start: PerNeuron = parameter(-65.0)
    v_floor: PerNeuron | None = parameter(None, at_most=29.0)

    def initial_flow(self) -> Flow:
        return {"v": self.v_start, "u": self.b * self.v_start}

    def vector_field(self, flow: Flow, current: PerNeuron) -> Flow:
        v = flow["v"]
        u = flow["u"]
        return {"v": 0.04 * v * v + 5 * v + 140 - u + current, "u": self.a * (self.b * v - u)}

    def receive(self, flow: Flow, jump: PerNeuron, events: PerNeuron) -> Flow:
        return flow | {"v": _floored(flow["v"] + jump, self.v_floor)}

    def above_threshold(self, flow: Flow) -> PerNeuron:
        return flow["v"] - 30

    def reset(self, flow: Flow) -> Flow:
        return {"v": self.c, "u": flow["u"] + self.d}

    def stable_above(self, dt: float) -> float:
        # Euler's method is stable while dt ∂v̇/∂v > −2, and ∂v̇/∂v = 0.08 v + 5.
        return -(5 + 2 / dt) / 0.08


class LIF(AbstractNeuron):
    """The leaky integrate-and-fire cell of Predictive Coding Light, a simple cell by default.

        v̇ = −v / tau + I

    Each input event makes v jump by its signed weight, less `refractory_drop` times a trace that
    is 1 at the cell's last spike. `IntegrateAndFire` is the textbook cell.

    Args:
        shape: The number of neurons, or (height, width, features).
        tau: The membrane time constant, in ms.
        v_threshold: The potential at which it spikes.
        v_reset: The potential after a spike.
        v_floor: A lower bound on v.
        refractory_drop: What each event loses, in mV, just after a spike.
        refractory_tau: The time constant with which that loss fades, in ms.
        v_start: The first potential.
    """

    tau: PerNeuron = parameter(18.0, above=0)
    v_threshold: PerNeuron = parameter(10.0)
    v_reset: PerNeuron = parameter(-10.0)
    v_floor: PerNeuron | None = parameter(-20.0)
    refractory_drop: PerNeuron | None = parameter(10.0, at_least=0)
    refractory_tau: PerNeuron = parameter(5.0, above=0)
    v_start: PerNeuron = parameter(0.0)

    synapse: ClassVar = "jump"
    detached: ClassVar = ("v", "recovery")  # That trace is this cell's refractory period.

    def check(self) -> None:
        super().check()
        _check_reset(self, self.v_reset, self.v_threshold)

    def initial_flow(self) -> Flow:
        return {"v": self.v_start} | self._recovery(0.0)

    def time_constants(self) -> dict[str, PerNeuron]:
        return {"v": self.tau} | self._recovery(self.refractory_tau)

    def vector_field(self, flow: Flow, current: PerNeuron) -> Flow:
        leak = {name: flow[name] * (-1 / tau) for name, tau in self.time_constants().items()}
        return leak | {"v": leak["v"] + current}

    def receive(self, flow: Flow, jump: PerNeuron, events: PerNeuron) -> Flow:
        if self.refractory_drop is not None:
            jump = jump - events * self.refractory_drop * flow["recovery"]
        return flow | {"v": _floored(flow["v"] + jump, self.v_floor)}

    def above_threshold(self, flow: Flow) -> PerNeuron:
        return flow["v"] - self.v_threshold

    def reset(self, flow: Flow) -> Flow:
        return {"v": self.v_reset} | self._recovery(1.0)

    def _recovery(self, value: ArrayLike) -> Flow:
        """An entry for the trace of its last spike, which it keeps only for `refractory_drop`."""
        return {} if self.refractory_drop is None else {"recovery": value}


class IntegrateAndFire(AbstractNeuron):
    """The textbook leaky integrate-and-fire cell.

        v̇ = (v_rest − v) / tau + I / capacitance

    With a capacitance in pF, currents are in pA and conductances in nS.

    Args:
        shape: The number of neurons, or (height, width, features).
        tau: The membrane time constant, in ms.
        v_rest: The potential that it leaks to.
        v_threshold: The potential at which it spikes.
        v_reset: The potential after a spike. By default `v_rest`.
        capacitance: The membrane's capacitance.
        v_start: The first potential. By default `v_rest`.
    """

    tau: PerNeuron = parameter(20.0, above=0)
    v_rest: PerNeuron = parameter(-60.0)
    v_threshold: PerNeuron = parameter(-50.0)
    v_reset: PerNeuron | None = parameter(None)
    capacitance: PerNeuron = parameter(200.0, above=0)
    v_start: PerNeuron | None = parameter(None)

    def check(self) -> None:
        super().check()
        _check_reset(self, self._or_rest(self.v_reset), self._threshold_after_spike())

    def _threshold_after_spike(self) -> PerNeuron:
        return self.v_threshold

    def initial_flow(self) -> Flow:
        return {"v": self._or_rest(self.v_start)}

    def time_constants(self) -> dict[str, PerNeuron]:
        return {"v": self.tau}

    def vector_field(self, flow: Flow, current: PerNeuron) -> Flow:
        return {"v": (self.v_rest - flow["v"]) * (1 / self.tau) + current * (1 / self.capacitance)}

    def above_threshold(self, flow: Flow) -> PerNeuron:
        return flow["v"] - self.v_threshold

    def reset(self, flow: Flow) -> Flow:
        return {"v": self._or_rest(self.v_reset)}

    def _or_rest(self, v: PerNeuron | None) -> PerNeuron:
        return self.v_rest if v is None else v


class AdaptiveIntegrateAndFire(IntegrateAndFire):
    """An `IntegrateAndFire` cell whose threshold rises at each spike (Bellec et al. 2018).

        ȧ = −a / adaptation_tau

    It spikes at v ≥ v_threshold + a. Then a grows by `adaptation_jump`. Its variable a is named
    "adaptation". It takes the arguments of `IntegrateAndFire`, and these by name.

    Args:
        adaptation_tau: The time constant with which the threshold falls back, in ms.
        adaptation_jump: How far each spike raises the threshold, in mV.
    """

    adaptation_tau: PerNeuron = parameter(200.0, above=0, kw_only=True)
    adaptation_jump: PerNeuron = parameter(1.0, at_least=0, kw_only=True)

    def _threshold_after_spike(self) -> PerNeuron:
        return self.v_threshold.ravel() + self.adaptation_jump.ravel()

    def initial_flow(self) -> Flow:
        return super().initial_flow() | {"adaptation": 0.0}

    def time_constants(self) -> dict[str, PerNeuron]:
        return super().time_constants() | {"adaptation": self.adaptation_tau}

    def vector_field(self, flow: Flow, current: PerNeuron) -> Flow:
        decay = flow["adaptation"] * (-1 / self.adaptation_tau)
        return super().vector_field(flow, current) | {"adaptation": decay}

    def above_threshold(self, flow: Flow) -> PerNeuron:
        return super().above_threshold(flow) - flow["adaptation"]

    def reset(self, flow: Flow) -> Flow:
        return super().reset(flow) | {"adaptation": flow["adaptation"] + self.adaptation_jump}


class LeakyIntegrator(AbstractNeuron):
    """A cell that never spikes. Its potential reads out the spikes that reach it.

        v̇ = −v / tau + I

    By default, each spike makes v jump by its weight. Its graded synapses carry v.

    Args:
        shape: The number of cells, or (height, width, features).
        tau: The time constant, in ms.
    """

    tau: PerNeuron = parameter(20.0, above=0)

    synapse: ClassVar = "jump"

    def initial_flow(self) -> Flow:
        return {"v": 0.0}

    def time_constants(self) -> dict[str, PerNeuron]:
        return {"v": self.tau}

    def vector_field(self, flow: Flow, current: PerNeuron) -> Flow:
        return {"v": flow["v"] * (-1 / self.tau) + current}

    def output(self, flow: Flow) -> PerNeuron:
        return flow["v"]


def _check_reset(neuron: AbstractNeuron, reset: PerNeuron, threshold: PerNeuron) -> None:
    if is_traced(reset, threshold):
        return
    if (np.ravel(reset) >= np.ravel(threshold)).any():
        name = type(neuron).__name__
        raise InputError(f"{name}'s v_reset must be below v_threshold, or it never stops firing.")


def _floored(v: PerNeuron, floor: PerNeuron | None) -> PerNeuron:
    return v if floor is None else jnp.where(v < floor, floor, v)
