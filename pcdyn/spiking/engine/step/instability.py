"""Noticing neurons that fall to where their steps are unstable."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.step.keys import Arrays
from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.stages import AbstractContext


class InstabilityWatch:
    """Watches a population's potentials, in scratch arrays that it adds to the population's part.

    Attributes:
        limit: The potential below which steps are unstable.
        potential: The key of where each neuron first fell below that.
        after: The key of after how many steps it did. 0 stands for never.
    """

    def __init__(self, part: Part, size: int, limit: float, dt: float) -> None:
        self.part = part
        self.limit = limit
        self.dt = dt
        self.potential = part.add_scratch("unstable potential", size)
        self.after = part.add_scratch("unstable after", size, "int32")

    def with_false_spike(self, count: Array, v: Array) -> Array:
        """A neuron's spikes, with one if it is unstable.

        `note` then needs to visit only the neurons that fired. The false spike does no harm, since
        such a run fails anyway.
        """
        return jnp.where(v < self.limit, 1, count)

    def note(self, at: AbstractContext) -> None:
        """Called at each neuron that fired."""
        v = lax.stop_gradient(at.unit[self.part.key("v")])
        potential = at.unit[self.potential]
        after = at.unit[self.after]
        is_first = (v < self.limit) & (after == 0)
        at.unit[self.potential] = jnp.where(is_first, v, potential)
        at.unit[self.after] = jnp.where(is_first, at.clock() + 1, after)

    def fault(self, variables: Arrays) -> Fault:
        """Whether any neuron fell too low."""
        after = variables[self.after]
        # The 0 of a neuron that never fell wraps round to the largest number.
        earliest = jnp.argmin(after.astype("uint32") - 1)
        return Fault(
            after[earliest] > 0,
            f'Population "{self.part.name}" fell below {self.limit:g} mV, where steps of '
            f"dt = {self.dt:g} ms are unstable and make false spikes",
            "Set v_floor=-85, or use a smaller dt.",
            "it reached {:.0f} mV at {:g} ms",
            (variables[self.potential][earliest], after[earliest] * self.dt),
        )
