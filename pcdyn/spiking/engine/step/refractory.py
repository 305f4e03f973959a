"""The time after each spike in which a neuron cannot fire again."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from pcdyn.core.errors import InputError
from pcdyn.core.stepping import whole_steps
from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.stages import AbstractContext
from pcdyn.spiking.neurons import AbstractNeuron

# Added to the last step of the longest run, this still fits in 32 bits.
_MAX_STEPS = 100_000_000


class Refractory:
    """A population's refractory periods, whose variable it adds to the population's part.

    Attributes:
        steps: Their length: one number, or one for each neuron.
        exists: Whether any is longer than 0.
        until: The key of the first step in which each neuron is free again.
    """

    def __init__(self, part: Part, neuron: AbstractNeuron, dt: float) -> None:
        steps = whole_steps(neuron.refractory, dt, "refractory", may_be_array=True)
        if np.max(steps) > _MAX_STEPS:
            raise InputError(f"refractory may be at most {_MAX_STEPS:,} steps.")
        self.steps = jnp.asarray(steps.ravel(), "int32") if np.ndim(steps) else steps
        self.exists = bool(np.any(steps))
        self.until = part.key("refractory_until")
        if self.exists:
            part.held[self.until] = jnp.zeros(neuron.size, "int32")

    def is_over(self, at: AbstractContext) -> ArrayLike:
        """Whether the neuron is free to fire in this step."""
        return at.clock() >= at.unit[self.until] if self.exists else True

    def applies(self, at: AbstractContext) -> ArrayLike:
        """Whether this neuron has such a period."""
        return at.unit(self.steps) > 0

    def start(self, at: AbstractContext, fired: Array) -> None:
        """Begin the period of a neuron that has fired."""
        if self.exists:
            until = at.clock() + 1 + at.unit(self.steps)
            at.unit[self.until] = jnp.where(fired, until, at.unit[self.until])
