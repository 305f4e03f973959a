"""What a spike does at a synapse: the filter that makes it a current, and short-term plasticity."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
from jaxtyping import ArrayLike, Float

from pcdyn.core.errors import InputError, returned_dict
from pcdyn.core.parameters import Component, Numbers, parameter
from pcdyn.spiking.neurons import Flow, PerNeuron


class AbstractSynapse(Component):
    """A kind of synapse: a filter from spikes to a current. Subclass it to add your own.

    A projection keeps the filter's variables once for each target, from 0. Write each method for
    one target, elementwise. Each parameter is one number, or one for each target.
    """

    per_source: ClassVar[bool] = False
    """Whether its variables are gates, which are kept for each source instead.

    A spike then adds 1, `coupling` may be nonlinear, and `current` gets their weighted sums. A
    parameter of the gates is one number, or one for each source.
    """

    @abc.abstractmethod
    def time_constants(self) -> dict[str, ArrayLike]:
        """Each variable's time constant of decay, in ms. A spike adds its weight to the first."""

    def coupling(self, flow: Flow) -> Flow:
        """What the variables add to each other's time derivatives. Linear, unless `per_source`."""
        return {}

    @abc.abstractmethod
    def current(self, flow: Flow, v: PerNeuron) -> PerNeuron:
        """The current into a target whose potential is `v`."""

    def probe(self, v: Any) -> Any:
        """Call all that a subclass may define, so that `trace_hash` sees any change in it."""
        kind = type(self).__name__
        taus = returned_dict(self.time_constants)
        _check_variable_names(self, taus)
        flow = dict.fromkeys(taus, v)

        coupling = returned_dict(self.coupling, flow)
        for name in coupling:
            if name not in flow:
                raise InputError(f'{kind} couples to "{name}", which has no time constant.')

        current = self.current(flow, v)
        if current is None or isinstance(current, dict):
            raise InputError(f"{kind}.current must return the current itself.")
        return taus, coupling, current, self.per_source


class Current(AbstractSynapse):
    """A current that decays."""

    tau: Float[Numbers, "#targets"] = parameter(above=0)

    def time_constants(self) -> dict[str, ArrayLike]:
        return {"current": self.tau}

    def current(self, flow: Flow, v: PerNeuron) -> PerNeuron:
        return flow["current"]


class Conductance(AbstractSynapse):
    """A conductance g that decays, and gives the current g (reversal − v)."""

    tau: Float[Numbers, "#targets"] = parameter(above=0)
    reversal: Float[Numbers, "#targets"] = parameter()

    def time_constants(self) -> dict[str, ArrayLike]:
        return {"conductance": self.tau}

    def current(self, flow: Flow, v: PerNeuron) -> PerNeuron:
        return flow["conductance"] * (self.reversal - v)


@dataclass(frozen=True)
class Stepwise:
    """A kind of synapse whose current keeps, all through a step, its value from the start.

    Brian 2's Euler method and jaxfne step in this way, so use it to match them spike for spike. A
    spike then delivers more than its exact charge, by a share of about dt / (2 tau).

    Args:
        kind: "current", "conductance", or your own `AbstractSynapse`.

    Example:
        >>> Projection("input", "cells", weight=1.0, synapse=Stepwise("current"), tau=5.0)
    """

    kind: Literal["current", "conductance"] | AbstractSynapse = "current"

    def __post_init__(self) -> None:
        is_own_kind = isinstance(self.kind, AbstractSynapse)
        if not is_own_kind and self.kind not in ("current", "conductance"):
            raise InputError(
                f'Stepwise takes "current", "conductance" or an AbstractSynapse, not {self.kind!r}.'
            )


class AbstractShortTerm(Component):
    """Short-term plasticity: each spike's efficacy, from the spikes before it. Subclass it.

    A projection keeps its variables once for each source. They change only when spikes arrive.
    Each parameter is one number, or one for each source.
    """

    @abc.abstractmethod
    def initial_flow(self) -> Flow:
        """The variables before any spike."""

    @abc.abstractmethod
    def on_spike(self, flow: Flow, gap: PerNeuron) -> Flow:
        """The variables at a spike, from those at the last, `gap` ms ago. The first gap is huge."""

    @abc.abstractmethod
    def efficacy(self, flow: Flow) -> PerNeuron:
        """The factor on the weight, from the variables at the spike."""

    def probe(self, gap: Any) -> Any:
        """Call all that a subclass may define, so that `trace_hash` sees any change in it."""
        first = returned_dict(self.initial_flow)
        _check_variable_names(self, first)
        flow = dict.fromkeys(first, gap)

        changed = returned_dict(self.on_spike, flow, gap)
        for name in changed:
            if name not in flow:
                raise InputError(
                    f'{type(self).__name__} changes "{name}", which is not in initial_flow.'
                )
        return first, changed, self.efficacy(flow)


class TsodyksMarkram(AbstractShortTerm):
    """Depression and facilitation (Markram, Wang and Tsodyks, 1998). After a gap h:

        x ← 1 + (x (1 − u) − 1) exp(−h / tau_recovery)
        u ← use + u (1 − use) exp(−h / tau_facilitation)

    Then the spike delivers weight × u × x.

    Args:
        use: The share of its resources that a rested synapse releases.
        tau_recovery: The time constant with which the resources x return, in ms.
        tau_facilitation: The time constant with which u returns to `use`, in ms.
    """

    use: Float[Numbers, "#sources"] = parameter(above=0, at_most=1)
    tau_recovery: Float[Numbers, "#sources"] = parameter(at_least=0)
    tau_facilitation: Float[Numbers, "#sources"] = parameter(0.0, at_least=0)

    def initial_flow(self) -> Flow:
        return {"u": 0.0, "x": 1.0}

    def on_spike(self, flow: Flow, gap: PerNeuron) -> Flow:
        u = flow["u"]
        x = flow["x"]
        return {
            "x": 1 + (x * (1 - u) - 1) * _remaining(gap, self.tau_recovery),
            "u": self.use + u * (1 - self.use) * _remaining(gap, self.tau_facilitation),
        }

    def efficacy(self, flow: Flow) -> PerNeuron:
        return flow["u"] * flow["x"]


def _remaining(gap: PerNeuron, tau: Float[Numbers, "#sources"]) -> PerNeuron:
    """The share that an exponential decay leaves after `gap`. With a `tau` of 0, it is none."""
    divisor = jnp.where(tau > 0, tau, 1)  # Dividing by 0 would make the gradient NaN.
    return jnp.where(tau > 0, jnp.exp(-gap / divisor), 0)


def _check_variable_names(part: Component, flow: Flow) -> None:
    are_python_names = all(isinstance(name, str) and name.isidentifier() for name in flow)
    if not flow or not are_python_names:
        raise InputError(f"{type(part).__name__} needs at least one variable, with a Python name.")
