"""When a neuron fires, what its spike changes, and how a surrogate differentiates that."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import returned_dict, unknown
from pcdyn.core.faults import Fault
from pcdyn.core.surrogates import AbstractSurrogate
from pcdyn.spiking.engine.step.keys import Arrays, Key
from pcdyn.spiking.engine.step.noise import NeuronNoise
from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.refractory import Refractory
from pcdyn.spiking.engine.step.stages import AbstractContext, broadcast
from pcdyn.spiking.neurons import AbstractNeuron, Flow


class Firing(NamedTuple):
    """A neuron at its threshold test.

    Attributes:
        fired: Whether it spikes.
        excess: How far above its threshold it is or, with a hazard, the chance that it spikes.
        slope: The surrogate's derivative of the spike by that, or None if spikes are held.
    """

    fired: Array
    excess: Array
    slope: Array | None

    def spike_count(self) -> Array:
        """1 or 0."""
        return self._jumping_by(1, self.fired.astype(float))

    def reset(self, neuron: AbstractNeuron, flow: Flow) -> Flow:
        """The variables after the reset of the neurons that fired."""
        after = dict(flow)
        for name, value in returned_dict(neuron.reset, flow).items():
            if name not in flow:
                raise unknown("variable in the neuron's reset", name, flow)
            after[name] = broadcast(jnp.where(self.fired, value, flow[name]), self.fired.shape)
            if name not in neuron.detached:
                after[name] = self._jumping_by(value - flow[name], after[name])
        return after

    def _jumping_by(self, jump: Array | float, value: Array) -> Array:
        """A value that a spike changes by `jump`, with the surrogate's derivative of that."""
        if self.slope is None:
            return value
        return _with_slope(value, self.excess, broadcast(jump * self.slope, value.shape))


class Trigger:
    """What makes a population's neurons fire: their threshold, or their hazard.

    Attributes:
        undefined: With a hazard, the key of whether that has been NaN, which would pass as silence.
    """

    def __init__(
        self,
        part: Part,
        neuron: AbstractNeuron,
        refractory: Refractory,
        noise: NeuronNoise,
        surrogate: AbstractSurrogate | None,
    ) -> None:
        self.part = part
        self.neuron = neuron
        self.refractory = refractory
        self.noise = noise
        self.surrogate = surrogate
        if neuron.has_hazard:
            self.undefined = part.add_scratch("undefined hazard", neuron.size, bool)

    def fires(self, at: AbstractContext, start: Flow, end: Flow) -> Array:
        """Whether the neuron spikes in a step that took it from `start` to `end`."""
        if self.neuron.has_hazard:
            return self.margin(at, end) >= 0
        is_above = self._excess(at, end) >= 0
        if self.neuron.resets:
            return is_above
        # Without a reset it stays above for many steps, of which only one may count.
        has_crossed = self._excess(at, start) < 0
        is_new = jnp.where(self.refractory.applies(at), self.refractory.is_over(at), has_crossed)
        return is_above & is_new

    def margin(self, at: AbstractContext, flow: Flow) -> Array:
        """How readily the neuron would fire. It is below 0 if it would not."""
        margin = self._excess(at, flow)
        if self.neuron.has_hazard:
            margin = self.noise.hazard_margin(at, margin)
        return jnp.where(self.refractory.is_over(at), margin, -1)

    def firing(self, at: AbstractContext, flow: Flow, fired: Array) -> Firing:
        """A neuron that has or has not fired, with the slope of that."""
        excess = self._excess(at, flow)
        slope = None
        if self.surrogate is not None:
            # A random spike needs no made-up slope: its count has that of its probability.
            slope = jnp.ones_like(excess) if self.neuron.has_hazard else self.surrogate(excess)
            # A refractory cell could not fire at any potential, so its count has none.
            slope = jnp.where(self.refractory.is_over(at), slope, 0)
        return Firing(broadcast(fired, excess.shape), excess, slope)

    def log(self, logged: Collection[Key], at: AbstractContext, flow: Flow) -> None:
        """Called in each step with the variables before any reset."""
        if self.part.key("above_threshold") in logged:
            at.unit[self.part.key("above_threshold")] = self._excess(at, flow)
        if not self.neuron.has_hazard:
            return
        hazard = jnp.where(self.refractory.is_over(at), self._hazard(at, flow), 0)
        at.unit[self.undefined] |= jnp.isnan(hazard) & ~jnp.isnan(flow["v"])
        if self.part.key("hazard") in logged:
            at.unit[self.part.key("hazard")] = hazard

    def faults(self, variables: Arrays) -> list[Fault]:
        """Whether a hazard was NaN."""
        if not self.neuron.has_hazard:
            return []
        cause = f'The hazard of "{self.part.name}" became NaN'
        return [Fault(variables[self.undefined], cause, "Make it a number at every potential.")]

    def _hazard(self, at: AbstractContext, flow: Flow) -> Array:
        hazard = broadcast(jnp.asarray(at.unit(self.neuron).hazard(flow), float), flow["v"].shape)
        return jnp.where(hazard < 0, 0, hazard)

    def _excess(self, at: AbstractContext, flow: Flow) -> Array:
        if self.neuron.has_hazard:
            return -jnp.expm1(-self.noise.dt * self._hazard(at, flow))
        return broadcast(at.unit(self.neuron).above_threshold(flow), flow["v"].shape)


@jax.custom_jvp
def _with_slope(value: Array, excess: Array, slope: Array) -> Array:
    """The value, whose derivative gains this slope by the excess."""
    return value


@_with_slope.defjvp
def _sloping(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    value, excess, slope = primals
    value_tangent, excess_tangent, _ = tangents
    return _with_slope(value, excess, slope), value_tangent + slope * excess_tangent
