"""The random parts of a neuron's step: its diffusion, and the spikes of its hazard.

Each draw is a hash of the seed, the step and the neuron. So a split run equals the whole, and
neither engines nor threads change it.
"""

import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.counts import seed_for
from pcdyn.core.errors import returned_dict, unknown
from pcdyn.core.hashing import normal, uniform
from pcdyn.spiking.engine.step.filters import mean_decay
from pcdyn.spiking.engine.step.stages import AbstractContext, broadcast
from pcdyn.spiking.neurons import AbstractNeuron, Flow


class NeuronNoise:
    """The draws of one population.

    Attributes:
        spreads: For each variable with a time constant, what a diffusion of 1 adds to it in a
            step, as a standard deviation. That is less than √dt, since the leak acts meanwhile.
    """

    def __init__(self, name: str, neuron: AbstractNeuron, seed: Array, dt: float) -> None:
        self.name = name
        self.neuron = neuron
        self.seed = seed
        self.dt = dt
        self.spreads = {}
        if neuron.defines("diffusion"):
            for variable, tau in neuron.time_constants().items():
                self.spreads[variable] = jnp.sqrt(dt * mean_decay(2 * dt / jnp.asarray(tau, float)))

    def diffused(self, at: AbstractContext, start: Flow, end: Flow) -> Flow:
        """The variables after a step, with its noise. That has its size at the start (Itô)."""
        if not self.neuron.defines("diffusion"):
            return end
        diffused = dict(end)
        for name, size in returned_dict(at.unit(self.neuron).diffusion, start).items():
            if name not in start:
                raise unknown("variable in the neuron's diffusion", name, start)
            spread = at.unit(self.spreads.get(name, self.dt**0.5))
            draw = normal(self._seed(name), at.clock(), at.unit_number())
            diffused[name] = broadcast(end[name] + size * spread * draw, end[name].shape)
        return diffused

    def hazard_margin(self, at: AbstractContext, probability: Array) -> Array:
        """A number that is at least 0 with this probability. The largest fires first.

        The draw is the quantile of the waiting time. It is compared with the probability, and not
        with its complement, since floats are finest near 0.
        """
        draw = uniform(self._seed("hazard"), at.clock(), at.unit_number())
        return probability / draw - 1

    def _seed(self, purpose: str) -> Array:
        return seed_for(self.seed, f"{self.name}.{purpose}")
