"""The names of all that passes between the parts of a system."""

import dataclasses
import enum
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.inputs import AbstractInput, Constant
from pcdyn.core.steps import Step
from pcdyn.systems.ports import joined

Delays = tuple[str, ...]
"""The names of the delays that a signal has passed through, sorted. Their times add up."""


class Kind(enum.Enum):
    """Where a signal comes from."""

    VARIABLE = enum.auto()
    """A variable of a part."""
    SLOPE = enum.auto()
    """What the part's vector field gives for one."""
    OBSERVABLE = enum.auto()
    """An observable of a part."""
    PORT = enum.auto()
    """The sum of the outputs that are connected to an input of a part."""
    INPUT = enum.auto()
    """An input of the system."""


@dataclasses.dataclass(frozen=True)
class Signal:
    """An array that changes in time. It is no tuple, so that JAX takes it for a leaf.

    Attributes:
        kind: Where it comes from.
        part: The part that it belongs to, or "" for an input of the system.
        name: Its path within the part, or the name of the port or the input.
        order: How many times it is differentiated in time.
        delays: How long ago it is read.
    """

    kind: Kind
    part: str
    name: str
    order: int = 0
    delays: Delays = ()

    @property
    def path(self) -> str:
        """Its path within the system."""
        return joined(self.part, self.name) if self.part else self.name

    @property
    def plain(self) -> "Signal":
        """The same signal, without derivatives or delays."""
        return Signal(self.kind, self.part, self.name)

    @property
    def undelayed(self) -> "Signal":
        """The same signal, as it is now."""
        return dataclasses.replace(self, delays=())

    def derivative(self, times: int) -> "Signal":
        """This signal, differentiated so many more times."""
        return dataclasses.replace(self, order=self.order + times)

    def delayed(self, *delays: str) -> "Signal":
        """This signal, after these further delays."""
        return dataclasses.replace(self, delays=tuple(sorted(self.delays + delays)))


def input_signal(name: str) -> Signal:
    """The system's input of this name."""
    return Signal(Kind.INPUT, "", name)


def lag_name(delays: Delays) -> str:
    """The name of the system's `Lag` for the moment that these delays reach back to."""
    return "+".join(delays)


RUNNING = input_signal("_running")
"""The input that `Running` gives."""


class Running(Constant):
    """1 during a run, and 0 before it.

    Before a run the variables stand still, whatever their equations say. So the slope that a delay
    reads from that time must be 0, and this is the factor that makes it so.
    """

    def __init__(self) -> None:
        self.value = jnp.ones(())

    def over(self, start: Float[Array, ""] | Any, duration: float | None) -> AbstractInput:
        return Step(on=start)
