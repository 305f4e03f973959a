"""How a stage reaches a modulator's variables, whether it has one set or one for each cell."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from pcdyn.spiking.engine.step.keys import Arrays, Key
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop


class Copies:
    """The copies of a modulator.

    A single copy is one place, whose variables may be arrays. With a copy for each cell, each is a
    place, and its variables are scalars.

    Attributes:
        shape: The shape of the population if each cell has a copy, and otherwise ().
        count: Their number.
        loop: The loop over them.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.is_per_cell = bool(shape)
        self.count = math.prod(shape)
        self.loop = Loop("units", self.count)

    def total_size(self, shape: tuple[int, ...]) -> int:
        """The size of an array that has this shape in each copy."""
        return self.count * math.prod(shape)

    def read(self, at: AbstractContext, key: Key, shape: tuple[int, ...]) -> Array:
        """An array that has this shape in each copy."""
        return at.unit[key] if self.is_per_cell else at.whole[key].reshape(shape)

    def write(self, at: AbstractContext, key: Key, value: Array) -> None:
        """Store a copy's value."""
        if self.is_per_cell:
            at.unit[key] = value
        else:
            at.whole[key] = value.ravel()

    def unflatten(self, variables: Arrays, key: Key, shape: tuple[int, ...]) -> Array:
        """Outside a stage: an array of that shape, after an axis of copies if each cell has one."""
        return variables[key].reshape((-1, *shape) if self.is_per_cell else shape)

    def over_all(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of one copy, made to take what `unflatten` gives."""
        return jax.vmap(function, axis_size=self.count) if self.is_per_cell else function

    def over_context(self, at: AbstractContext, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of one copy, made to take what `read` gives.

        A user's model is not written elementwise, so under masks it needs `vmap`.
        """
        covers_all_places = at.unit_number().ndim > 0
        return self.over_all(function) if covers_all_places else function
