"""Poisson counts in the kernel, for units that each have a rate of their own.

A count takes far less time to draw than its probabilities take to work out. The compiler does that
just once for a rate that all units share. Here they are kept until a unit's rate changes.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pcdyn.core.events import Poisson
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, SpikeBuffer, Stage


class PoissonByUnit:
    """One such input.

    Args:
        name: Tells its arrays from all others.
        given: The input.
        read_rate: Gives a unit's rate in this step.
        dt: The step.

    Attributes:
        rate: The key of each unit's latest rate.
        tails: For each count, the key of the chance of at least that many events.
        changed: The units whose rate has just changed, as if they had fired.
        scratch: The first values of its arrays.
    """

    def __init__(
        self, name: str, given: Poisson, read_rate: Callable[[AbstractContext], Array], dt: float
    ) -> None:
        self.given = given
        self.read_rate = read_rate
        self.dt = dt
        self.rate = Key(Kind.SCRATCH, name, "rate")
        self.tails = [Key(Kind.SCRATCH, name, "tail", str(k)) for k in range(given.most)]
        self.changed = SpikeBuffer(Key(Kind.SPIKES, name), given.size)
        # At a rate of 0, all the chances are 0 too.
        self.scratch: Arrays = {key: jnp.zeros(given.size) for key in [self.rate, *self.tails]}

    def stages(self) -> list[Stage]:
        """What must run before `read`."""

        def follow_rate(at: AbstractContext) -> None:
            rate = lax.stop_gradient(self.read_rate(at))
            at.emit(self.changed, rate != at.unit[self.rate])
            at.unit[self.rate] = rate

        def update_tails(at: AbstractContext) -> None:
            tails = self.given.tails(at.unit[self.rate], self.dt)
            for key, tail in zip(self.tails, tails, strict=True):
                at.unit[key] = tail

        size = self.given.size
        return [
            Stage(Loop("units", size), follow_rate),
            Stage(Loop("fired", size, self.changed), update_tails),
        ]

    def read(self, at: AbstractContext) -> Array:
        """A unit's events in this step."""
        tails = [at.unit[key] for key in self.tails]
        return self.given.counts(at.unit[self.rate], at.clock(), at.unit_number(), self.dt, tails)
