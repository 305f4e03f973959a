"""A stage: a function of one place, and the loop that says at which places to apply it.

A *place* is a unit, a synapse or an event. The function reaches arrays only through its context,
which is called `at`. This one delivers spikes::

    def deliver(at):
        at.target.add(current, at.count() * at.weight[weights])

    Stage(Loop("outgoing", n_targets, spikes_of_sources, wiring=wiring), deliver)

The kernel traces the function on scalars, and calls it only where spikes arrive. The masked engine
calls it once, on whole arrays. For both to agree, the function must be elementwise, and must change
nothing where `at.count()` is 0.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pcdyn.spiking.engine.step.keys import Key
from pcdyn.spiking.wiring import Wiring

T = TypeVar("T")

Role = Literal["source", "target", "synapse", "weight", "feature", "shared", "whole"]
"""Which entry of an array belongs to a place. `AbstractContext` describes each."""

LoopKind = Literal[
    "units",  # Every unit.
    "fired",  # The units whose spikes arrive in this step.
    "appending",  # The same, for a stage that adds them to a spike list.
    "outgoing",  # The synapses at which spikes arrive.
    "incoming",  # The synapses onto the targets that fired.
    "all_synapses",  # Every synapse: in each step, or if it follows spikes in those with any.
    "shared_weights",  # The same for every weight that positions share.
    "events",  # The input events that are due.
]

Sent = Callable[["AbstractContext"], Array]
"""Gives what a source sends in this step. It may read only `at.count()` and `at.source`."""

SPIKE_LIST_COLUMNS = 3
"""A row of a spike list holds a step, a unit and a count."""


class SpikeBuffer(NamedTuple):
    """A ring buffer of a population's recent spikes. Step k is in row k modulo `depth`.

    Attributes:
        key: The key of its array of counts.
        size: The number of units.
        depth: The number of rows. It is a power of two, so that the modulo is a bit mask.
        has_counts: Whether a unit can have several spikes in a step, as a `SpikeSource` can.
        has_slopes: Whether a surrogate gives its counts a derivative, even those of 0.
    """

    key: Key
    size: int
    depth: int = 1
    has_counts: bool = False
    has_slopes: bool = False

    @property
    def holds_floats(self) -> bool:
        """Whether a Boolean for each unit would not do."""
        return self.has_counts or self.has_slopes


class EventTimes(NamedTuple):
    """The step and the unit of each event of an input, in order of time."""

    steps: Int[Array, " events"]
    units: Int[Array, " events"]


class Loop(NamedTuple):
    """The places that a stage visits.

    Attributes:
        kind: Which they are.
        size: The number of units, of the synapses' targets, or of the rows of shared weights.
        spikes: The spikes that it follows, if any.
        lags: How many steps ago the spikes that now arrive were fired, in increasing order. With
            several lags, each source counts as one unit for each.
        wiring: The synapses.
        events: The events.
        visits_near: Whether it must also visit the units that are *near* threshold: those that
            did not fire, but have a slope under a surrogate.
    """

    kind: LoopKind
    size: int
    spikes: SpikeBuffer | None = None
    lags: tuple[int, ...] = (0,)
    wiring: Wiring | None = None
    events: EventTimes | None = None
    visits_near: bool = False


class Write(NamedTuple):
    """A value that a stage stores in an array, or adds to it.

    With `keeps_largest`, it is stored only if it is larger than the entry.
    """

    role: Role
    key: Key
    value: ArrayLike
    adds: bool
    keeps_largest: bool = False


class Emission(NamedTuple):
    """A unit's spikes in this step, and whether their count has a derivative."""

    spikes: SpikeBuffer
    spike_count: ArrayLike
    has_slope: ArrayLike


class ListEntry(NamedTuple):
    """A new row of a spike list."""

    key: Key
    columns: tuple[ArrayLike, ...]


@dataclass(frozen=True)
class Indexer:
    """Reads and writes arrays at one index of a place, such as its target."""

    context: "AbstractContext"
    role: Role

    def __getitem__(self, key: Key) -> Array:
        """An array's entry as it was before the stage, whatever the stage has written since."""
        return self.context.read(self.role, key)

    def __setitem__(self, key: Key, value: ArrayLike) -> None:
        """Store a value. Where several places share an entry, use `add`."""
        self.context.effects.append(Write(self.role, key, value, adds=False))

    def add(self, key: Key, value: ArrayLike) -> None:
        """Add to an entry. All the places that share it add up."""
        self.context.effects.append(Write(self.role, key, value, adds=True))

    def raise_to(self, key: Key, value: ArrayLike) -> None:
        """Have a shared entry be the largest that any place gives. That has no derivative."""
        value = lax.stop_gradient(value)
        self.context.effects.append(Write(self.role, key, value, adds=False, keeps_largest=True))

    def __call__(self, parameters: T) -> T:
        """A pytree of parameters, with each array read at this index. Scalars hold everywhere."""
        return self.context.read_parameters(self.role, parameters)


class AbstractContext(abc.ABC):
    """What a stage's function sees: one place in the kernel, or all at once under masks.

    Attributes:
        unit: Indexes arrays that have an entry for each unit of the loop.
        source: For each source of the synapses.
        target: For each of their targets.
        synapse: For each synapse, or for each event.
        weight: For each weight. That differs from `synapse` where positions share their weights.
        feature: For each feature of those positions.
        shared: Arrays of one entry, which all places share.
        whole: Gives a whole array, in a loop of one unit.
        effects: What the function has done, for the engine to carry out afterwards.
    """

    def __init__(self) -> None:
        self.source = Indexer(self, "source")
        self.target = Indexer(self, "target")
        # Threads share out targets and units alike, so both have one role.
        self.unit = self.target
        self.synapse = Indexer(self, "synapse")
        self.weight = Indexer(self, "weight")
        self.feature = Indexer(self, "feature")
        self.shared = Indexer(self, "shared")
        self.whole = Indexer(self, "whole")
        self.effects: list[Write | Emission | ListEntry] = []

    @abc.abstractmethod
    def read(self, role: Role, key: Key) -> Array:
        """An array's entry at this place."""

    @abc.abstractmethod
    def read_parameters(self, role: Role, parameters: T) -> T:
        """A pytree with each array's entry at this place."""

    @abc.abstractmethod
    def table(self, key: Key) -> Array:
        """The unit's value in this step, of an input that was sampled in advance."""

    @abc.abstractmethod
    def clock(self) -> Int[Array, ""]:
        """The number of the step."""

    @abc.abstractmethod
    def unit_number(self) -> Int[Array, "..."]:
        """The unit's index in its population."""

    @abc.abstractmethod
    def count(self) -> Float[Array, "..."]:
        """How many of the spikes that the loop follows reach this place."""

    @abc.abstractmethod
    def exists(self) -> Bool[Array, "..."]:
        """Whether there is a synapse here, and not a gap in a row of the wiring."""

    def add_weighted(self, key: Key, sent: Sent, weights: Array | None) -> None:
        """Add to the target what the source sends, times a fixed weight, or 1 for None.

        Over all synapses that is a matrix product, which the masked engine may use.
        """
        weight = self.exists() if weights is None else self.weight(weights)
        self.target.add(key, sent(self) * weight)

    def emit(self, spikes: SpikeBuffer, count: ArrayLike, has_slope: ArrayLike = False) -> None:
        """Give the unit's spikes in this step."""
        self.effects.append(Emission(spikes, count, has_slope))

    def append(self, key: Key, step: ArrayLike, unit: ArrayLike, count: ArrayLike) -> None:
        """Add a row to a spike list, unless its count is 0."""
        self.effects.append(ListEntry(key, (step, unit, count)))


class Stage(NamedTuple):
    """A function of a place, and where to apply it."""

    loop: Loop
    function: Callable[[AbstractContext], None]


def broadcast(value: ArrayLike, shape: tuple[int, ...]) -> Array:
    """A value for each place. One place has no axis, but users' code may give it one of size 1."""
    return jnp.broadcast_to(value, shape) if shape else jnp.reshape(value, ())
