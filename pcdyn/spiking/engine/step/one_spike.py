"""Choosing the one neuron of a population that may fire in a step."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, Stage


class WinnerTakeAll:
    """Finds the neuron furthest above its threshold. Of equals, the first wins.

    Attributes:
        margins: The key of how far above it each neuron is. It is below 0 if it cannot fire.
        best_margin: The key of the largest of those, or of 0.
        best_rank: The key of the winner's rank, or of 0. Ranks count down from the population's
            size, so that the first of equals has the largest.
    """

    def __init__(self, part: Part, size: int) -> None:
        self.size = size
        self.margins = part.add_scratch("margin", size)
        self.best_margin = part.add_scratch("best margin", 1)
        self.best_rank = part.add_scratch("best rank", 1, "int32")

    def enter(self, at: AbstractContext, margin: Array) -> None:
        """Called at each neuron, before `stages`."""
        at.unit[self.margins] = lax.stop_gradient(margin)

    def stages(self) -> list[Stage]:
        """The stages that find the winner."""

        def clear(at: AbstractContext) -> None:
            at.unit[self.best_margin] = 0
            at.unit[self.best_rank] = 0

        def find_best_margin(at: AbstractContext) -> None:
            at.shared.raise_to(self.best_margin, at.unit[self.margins])

        def find_best_rank(at: AbstractContext) -> None:
            is_best = at.unit[self.margins] == at.shared[self.best_margin]
            at.shared.raise_to(self.best_rank, jnp.where(is_best, self._rank(at), 0))

        units = Loop("units", self.size)
        return [
            Stage(Loop("units", 1), clear),
            Stage(units, find_best_margin),
            Stage(units, find_best_rank),
        ]

    def has_won(self, at: AbstractContext) -> Array:
        """After `stages`: whether this neuron fires."""
        return self._rank(at) == at.shared[self.best_rank]

    def _rank(self, at: AbstractContext) -> Array:
        return self.size - at.unit_number()
