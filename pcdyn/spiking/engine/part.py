"""What each part of a circuit brings to a run."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.stages import AbstractPlace, Arrays
from pcdyn.spiking.rounding import Dither, dither_at


class Part:
    """A population, a projection or a modulator, prepared for steps of one size.

    A variable's key is "part.name" if it can be recorded, and otherwise "part:name".

    Attributes:
        flow: The first values of what a state holds as integrated, and a reset restores.
        held: The same for what it holds besides.
        working: The first values of what is neither kept nor restored.
        zeroed: The keys of those that start as zeros, which need no copy to restore them from.
        learned: The keys of those that a reset leaves alone.
        is_slow: Whether any of its variables needs dither, or None in a run without dither.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.flow: Arrays = {}
        self.held: Arrays = {}
        self.working: Arrays = {}
        self.zeroed: set[str] = set()
        self.learned: set[str] = set()
        self.is_slow: Bool[Array, ""] | None = None

    def has_slow_variables(self) -> Bool[Array, ""]:
        """Whether rounding would bias any of its variables."""
        return jnp.array(False)

    def dither(self, at: AbstractPlace) -> Dither | None:
        """This step's dither, if the run has any."""
        return None if self.is_slow is None else Dither(dither_at(at.clock()), self.is_slow)

    def key(self, variable: str) -> str:
        return f"{self.name}.{variable}"

    def scratch(self, variable: str, size: int, dtype: type | str = float) -> str:
        """Add a working array of zeros, and give its key."""
        self.working[key := f"{self.name}:{variable}"] = jnp.zeros(size, dtype)
        return key

    def packed(self, key: str, value: Array) -> Array:
        """A variable as the engines hold it, from the shape that users see."""
        return value.ravel()

    def published(self, key: str, values: Array) -> Array:
        """The reverse, along the last axis."""
        return values

    def faults(self, variables: Arrays) -> list[Fault]:
        """What went wrong, as the last variables show."""
        return []
