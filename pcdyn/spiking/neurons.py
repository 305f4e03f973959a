"""Populations of spiking neurons. Time is in ms and potential in mV."""

import abc
import math
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from pcdyn.core.counts import as_shape
from pcdyn.core.errors import InputError, returned_dict, unknown
from pcdyn.core.faults import is_traced
from pcdyn.core.parameters import Component, Numbers, parameter, parameters
from pcdyn.spiking.elementwise import is_elementwise

Flow = dict[str, Any]
"""The variables of a part that change continuously, by name."""
PerNeuron = Float[Numbers, "#neurons"]

# The engine has recordings and variables of these names, so a neuron's own cannot have them.
_RESERVED_NAMES = {
    "current",
    "spikes",
    "weight",
    "change",
    "in_flight",
    "refractory_until",
    "spike_times",
}


class AbstractPopulation(Component):
    """Something that emits spikes. Units are numbered in row-major order over `shape`."""

    shape: tuple[int, ...] = eqx.field(static=True, converter=as_shape)

    @property
    def size(self) -> int:
        """The number of neurons."""
        return math.prod(self.shape)


class SpikeSource(AbstractPopulation):
    """Units that emit the events of their input, with their counts.

    Args:
        shape: The number of units, or (height, width, channels).
    """


class AbstractNeuron(AbstractPopulation):
    """A population of neurons. Subclass it to add your own.

    Write each method for one neuron, elementwise, with the membrane potential under "v". Each
    parameter is one number, or an array with the population's shape.

    Args:
        shape: The number of neurons, or (height, width, features).
        refractory: For so many ms after a spike, v stays at its reset value. Whole steps.
    """

    refractory: float = eqx.field(static=True, default=0.0, kw_only=True)

    synapse: ClassVar[Literal["current", "jump"]] = "current"
    """The kind of synapse that projections onto it have by default."""
    exponential: ClassVar[tuple[str, ...]] = ()
    """The variables, like gates, whose time derivatives are linear in themselves.

    They are stepped by the exponential Euler method.
    """
    detached: ClassVar[tuple[str, ...]] = ("v",)
    """The variables through whose reset no surrogate gradient flows.

    A reset acts back on v so fast and so strongly that such a gradient would swing and explode.
    """

    def check(self) -> None:
        for name, value in parameters(self).items():
            if value.shape not in ((), self.shape, (self.size,)):
                raise InputError(
                    f"{type(self).__name__}'s {name} has shape {value.shape}. Give one number, "
                    f"or an array with the population's shape, {self.shape}."
                )
        check_time(self.refractory, "refractory")
        # The test for misspelt methods lets this one through, since the name exists here.
        if callable(self.resets):
            raise InputError(f"{type(self).__name__} defines resets. Did you mean reset?")
        if not self.has_threshold:
            _refuse_signs_of_spiking(self)

    @abc.abstractmethod
    def initial_flow(self) -> Flow:
        """The variables at the start of a run."""

    @abc.abstractmethod
    def vector_field(self, flow: Flow, current: PerNeuron) -> Flow:
        """The time derivative of each variable, per ms."""

    def above_threshold(self, flow: Flow) -> PerNeuron:
        """How far above its threshold the neuron is. It spikes at 0 or more.

        Without this method it never spikes, and can serve as a readout.
        """
        return jnp.full_like(flow["v"], -jnp.inf)

    @property
    def has_threshold(self) -> bool:
        """Whether its class defines `above_threshold`."""
        return type(self).above_threshold is not AbstractNeuron.above_threshold

    def reset(self, flow: Flow) -> Flow:
        """The variables that a spike changes, with their new values.

        Without this method nothing is reset or held. A spike then counts when the threshold is
        crossed or, with a `refractory` time, whenever it is exceeded and that time has passed.
        """
        return {}

    @property
    def resets(self) -> bool:
        """Whether its class defines `reset`."""
        return type(self).reset is not AbstractNeuron.reset

    def time_constants(self) -> dict[str, PerNeuron]:
        """The time constant in ms of each variable that leaks linearly.

        With the default Euler solver, that part of its motion is then exact.
        """
        return {}

    def receive(self, flow: Flow, jump: PerNeuron, events: PerNeuron) -> Flow:
        """Apply the summed voltage `jump` of so many `events`, and any bounds, after each step."""
        return flow | {"v": flow["v"] + jump}

    def stable_above(self, dt: float) -> float | None:
        """The potential below which steps of `dt` are unstable. A run that gets there fails."""
        return None

    def flattened(self) -> tuple[Self, Flow]:
        """The population and its first variables as a run holds them, along one axis."""
        neuron = jax.tree.map(lambda x: x.ravel() if jnp.ndim(x) else x, self)
        flow = {}
        for name, value in returned_dict(neuron.initial_flow).items():
            value = jnp.asarray(value, float)
            if value.shape == self.shape:
                value = value.ravel()
            if value.shape not in ((), (1,), (self.size,)):
                raise InputError(
                    f'{type(self).__name__} starts "{name}" with shape {value.shape}. Give one '
                    f"number, or an array with the population's shape, {self.shape}."
                )
            flow[name] = jnp.broadcast_to(value, self.size)
        return neuron, flow

    def probe(self) -> Any:
        """Call all that a subclass may define, so that `trace_hash` sees any change in it."""
        neuron, flow = self.flattened()
        _check_variable_names(self, flow)
        is_exponential = [name in self.exponential for name in flow]
        is_detached = [name in self.detached for name in flow]
        settings = (is_exponential, is_detached, neuron.time_constants(), neuron.stable_above(1.0))
        return flow, settings, _call_step_methods(neuron, flow)

    def is_elementwise(self) -> bool:
        """Whether its methods can be applied to one neuron at a time."""

        # The parameters are arguments, so that those with a value for each neuron are tested too.
        def step(arrays: Self, flow: Flow) -> Any:
            return _call_step_methods(eqx.combine(arrays, self), flow)

        flow_shapes = eqx.filter_eval_shape(lambda: self.flattened()[1])
        return is_elementwise(step, eqx.filter(self, eqx.is_array), flow_shapes)


def _refuse_signs_of_spiking(neuron: AbstractNeuron) -> None:
    """Refuse a neuron without a threshold that was evidently meant to have one."""
    own_names = {*dir(neuron)} - {*dir(AbstractNeuron)}
    signs = sorted(name for name in own_names if "thresh" in name.lower())
    signs += ["reset"] if neuron.resets else []
    signs += ["refractory time"] if neuron.refractory else []
    if signs:
        raise InputError(
            f"{type(neuron).__name__} has a {signs[0]}, but no above_threshold, so it would never "
            f"spike. Define that method, or leave out the {signs[0]}."
        )


def _check_variable_names(neuron: AbstractNeuron, flow: Flow) -> None:
    kind = type(neuron).__name__
    if "v" not in flow:
        raise InputError(f'{kind} needs a membrane potential named "v".')
    for name in flow:
        if name in _RESERVED_NAMES:
            raise InputError(f'The name "{name}" is taken. Rename it in {kind}.')
    for name in neuron.exponential:
        if name not in flow:
            raise unknown(f"variable in {kind}.exponential", name, flow)


def _call_step_methods(neuron: AbstractNeuron, flow: Flow) -> list[Any]:
    """Call each method that a step does, to be traced. The values mean nothing."""
    any_array = flow["v"]
    return [
        neuron.vector_field(flow, any_array),
        neuron.receive(flow, any_array, any_array),
        neuron.above_threshold(flow),
        neuron.reset(flow),
    ]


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
        _check_reset(self, self._or_rest(self.v_reset), self.v_threshold)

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

    By default, each spike makes v jump by its weight.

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


def _check_reset(neuron: AbstractNeuron, reset: PerNeuron, threshold: PerNeuron) -> None:
    if is_traced(reset, threshold):
        return
    if (np.ravel(reset) >= np.ravel(threshold)).any():
        name = type(neuron).__name__
        raise InputError(f"{name}'s v_reset must be below v_threshold, or it never stops firing.")


def _floored(v: PerNeuron, floor: PerNeuron | None) -> PerNeuron:
    return v if floor is None else jnp.where(v < floor, floor, v)


def check_time(value: Any, name: str) -> None:
    """Refuse a delay or a refractory period that is not a plain, finite, non-negative number."""
    # NumPy counts a timedelta as a number, but its unit need not be ms.
    is_plain = isinstance(value, int | float | np.number) and not isinstance(value, np.timedelta64)
    if not (is_plain and 0 <= value < math.inf):
        raise InputError(f"{name} must be a plain number of ms, at least 0, but got {value!r}.")
