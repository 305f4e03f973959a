"""What every part of a circuit brings to a run: its arrays, and its checks of them."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind
from pcdyn.spiking.engine.step.stages import AbstractContext
from pcdyn.spiking.rounding import Dither, dither_at


class Part:
    """A population, a projection or a modulator, prepared for steps of one size.

    Attributes:
        name: Its name in the circuit.
        flow: The first values of the variables that go into `State.flow`. A reset restores them.
        held: The same for `State.held`.
        scratch: The first values of the arrays that are neither kept nor restored.
        zeroed: The variables that start as zeros, and so need no copy to be restored from.
        learned: The variables that a reset leaves alone.
        optional: The scratch arrays that need not be written if no stage reads them.
        needs_dither: Whether any of its variables is slow, or None in a run without dither.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.flow: Arrays = {}
        self.held: Arrays = {}
        self.scratch: Arrays = {}
        self.zeroed: set[Key] = set()
        self.learned: set[Key] = set()
        self.optional: set[Key] = set()
        self.needs_dither: Bool[Array, ""] | None = None

    def key(self, variable: str) -> Key:
        """The key of one of its variables."""
        return Key(Kind.VARIABLE, self.name, variable)

    def add_scratch(self, name: str, size: int, dtype: type | str = float, detail: str = "") -> Key:
        """Add a scratch array of zeros, and give its key."""
        key = Key(Kind.SCRATCH, self.name, name, detail)
        self.scratch[key] = jnp.zeros(size, dtype)
        return key

    def loggable(self) -> dict[Key, int]:
        """The variables that exist only on request, with their sizes.

        They tell what happened during a step, where a state tells how things stand after it.
        """
        return {}

    def has_slow_variables(self) -> Bool[Array, ""]:
        """Whether rounding would bias any of its variables."""
        return jnp.array(False)

    def dither(self, at: AbstractContext) -> Dither | None:
        """This step's dither, if the run has any."""
        if self.needs_dither is None:
            return None
        return Dither(dither_at(at.clock()), self.needs_dither)

    def pack(self, key: Key, value: Array) -> Array:
        """A variable as the engines hold it, from the shape that users see."""
        return value.ravel()

    def unpack(self, key: Key, values: Array) -> Array:
        """A variable as users see it. Only the last axis changes, so it may be a recording."""
        return values

    def faults(self, variables: Arrays) -> list[Fault]:
        """What may have gone wrong, as the last variables show."""
        return []
