"""A step of a circuit is a list of stages, which either engine can run.

A stage is an elementwise function and the places to apply it. Where its `count` of spikes is 0 it
must change nothing, since the kernel leaves those places out and the masked engine does not.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pcdyn.spiking.engine.lines import UntranslatableError
from pcdyn.spiking.wiring import Wiring

T = TypeVar("T")
Arrays = dict[str, Array]
Role = Literal["source", "target", "synapse", "weight", "feature", "shared", "whole"]


def fitted(value: ArrayLike, shape: tuple[int, ...]) -> Array:
    """A value for each place. One place has no axis, but users' code may give it one."""
    if not shape and jnp.size(value) > 1:
        raise UntranslatableError("an array that is not a parameter")
    return jnp.broadcast_to(value, shape) if shape else jnp.reshape(value, ())


class Train(NamedTuple):
    """A population's recent spikes: the variable `key` has step k in row k modulo `depth`.

    Attributes:
        key: The variable's key.
        size: The number of units.
        depth: A power of two.
        counted: Whether a unit can have several spikes in a step.
    """

    key: str
    size: int
    depth: int = 1
    counted: bool = False


class Loop(NamedTuple):
    """The places that a stage visits.

    Attributes:
        kind: One of the functions in `pcdyn.spiking.engine.loops`.
        size: The number of units or targets, or of rows for "kernels".
        train: The spikes that it follows. "everywhere" and "kernels" run only if there are any.
        lags: How many steps ago they were fired, in increasing order.
        wiring: The synapses.
        events: The step and the unit of each event, in order of time.
    """

    kind: Literal[
        "units", "fired", "appending", "outgoing", "incoming", "everywhere", "kernels", "events"
    ]
    size: int
    train: Train | None = None
    lags: tuple[int, ...] = (0,)
    wiring: Wiring | None = None
    events: tuple[Array, Array] | None = None


@dataclass(frozen=True)
class Side:
    """One index of a place, such as its target, to read and write arrays with."""

    place: "AbstractPlace"
    role: Role

    def __getitem__(self, key: str) -> Array:
        """A variable as it was before the stage."""
        return self.place.read(self.role, key)

    def __setitem__(self, key: str, value: ArrayLike) -> None:
        self.place.writes.append((self.role, key, value, False))

    def add(self, key: str, value: ArrayLike) -> None:
        """Add to a variable. Only this may write where several places meet."""
        self.place.writes.append((self.role, key, value, True))

    def __call__(self, parameters: T) -> T:
        """A pytree with each of its arrays read here. Scalars hold everywhere."""
        return self.place.pick(self.role, parameters)


class AbstractPlace(abc.ABC):
    """What a stage's function sees: one place in the kernel, or all at once under masks."""

    def __init__(self) -> None:
        self.writes: list[tuple[Any, Any, Any, bool]] = []
        self.source, self.synapse = Side(self, "source"), Side(self, "synapse")
        self.weight, self.feature = Side(self, "weight"), Side(self, "feature")
        self.unit = self.target = Side(self, "target")
        self.shared, self.whole = Side(self, "shared"), Side(self, "whole")

    @abc.abstractmethod
    def read(self, role: Role, key: str) -> Array:
        """A variable."""

    @abc.abstractmethod
    def pick(self, role: Role, parameters: T) -> T:
        """Parameters."""

    @abc.abstractmethod
    def table(self, key: str) -> Array:
        """This step's row of an input that was sampled in advance."""

    @abc.abstractmethod
    def clock(self) -> Int[Array, ""]:
        """The number of the step."""

    @abc.abstractmethod
    def number(self) -> Int[Array, "..."]:
        """The unit's index."""

    @abc.abstractmethod
    def count(self) -> Float[Array, "..."]:
        """The spikes that the loop follows."""

    @abc.abstractmethod
    def exists(self) -> Bool[Array, "..."]:
        """Whether there is a synapse here, and not a gap in a row."""

    def emit(self, train: Train, count: ArrayLike) -> None:
        """Give the unit's spikes in this step."""
        self.writes.append(("train", train, count, False))

    def append(self, key: str, entry: tuple[ArrayLike, ArrayLike, ArrayLike]) -> None:
        """Add three integers to a list, unless the last is 0."""
        self.writes.append(("list", key, entry, False))


class Stage(NamedTuple):
    """A function of a place, and where to apply it."""

    loop: Loop
    function: Callable[[AbstractPlace], None]
