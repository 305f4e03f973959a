"""What a neuron's spike changes, and how a surrogate differentiates that."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import returned_dict, unknown
from pcdyn.spiking.engine.step.stages import broadcast
from pcdyn.spiking.neurons import AbstractNeuron, Flow


class Firing(NamedTuple):
    """A neuron at its threshold test.

    Attributes:
        fired: Whether it spikes.
        excess: How far above its threshold it is.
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


@jax.custom_jvp
def _with_slope(value: Array, excess: Array, slope: Array) -> Array:
    """The value, whose derivative gains this slope by the excess."""
    return value


@_with_slope.defjvp
def _sloping(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    value, excess, slope = primals
    value_tangent, excess_tangent, _ = tangents
    return _with_slope(value, excess, slope), value_tangent + slope * excess_tangent
