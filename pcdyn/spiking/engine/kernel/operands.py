"""The arrays that a compiled stage reads and writes, and the index that it uses for each."""

import math
from typing import Any, Literal, NamedTuple

import jax

from pcdyn.core.errors import InputError
from pcdyn.spiking.engine.kernel.runtime.frames import Spikes
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind
from pcdyn.spiking.engine.step.stages import Loop, Role, SpikeBuffer

KernelRole = Literal[
    "spike",  # The count of the spike that the loop follows.
    "step_unit",  # The unit's entry in this step's row of a spike buffer or a table.
    "step_shared",  # The only entry in this step's row of a table.
    "list_row",  # The new row of a spike list.
    "tape",  # The next entry of a tape.
    # One Boolean that holds for the whole run. The source is written for its value, so that what
    # it turns off costs nothing.
    "switch",
]


class Operand(NamedTuple):
    """An array, and how a stage indexes it.

    Attributes:
        role: Which of its entries belong to a place.
        key: The array's key.
        lag: For a row of a spike buffer, how many steps ago it was written.
    """

    role: Role | KernelRole
    key: Key
    lag: int = 0

    @property
    def tangent(self) -> "Operand":
        """The same entries of the array's derivative."""
        return self._replace(key=self.key.tangent)


class SpikeLists(NamedTuple):
    """For each row of a spike buffer, a list of the units that a loop is to follow.

    Attributes:
        spikes: The buffer.
        has_near: Whether the lists have the units near threshold, beside those that fired.
    """

    spikes: SpikeBuffer
    has_near: bool = False

    def key(self, kind: Kind) -> Key:
        """The key of its flags, of its lists or of their lengths."""
        return Key(kind, self.spikes.key.part, detail="near" if self.has_near else "")

    def slots(self) -> dict[int, int | Key]:
        """The slots of a frame that say where it is."""
        return {
            Spikes.LISTS: self.key(Kind.FIRED_LISTS),
            Spikes.LENGTHS: self.key(Kind.FIRED_LENGTHS),
            Spikes.ROW_MASK: self.spikes.depth - 1,
            Spikes.N_UNITS: self.spikes.size,
        }


def lists_of(spikes: SpikeBuffer) -> list[SpikeLists]:
    """All the lists that a spike buffer can have."""
    near = [SpikeLists(spikes, has_near=True)] if spikes.has_slopes else []
    return [SpikeLists(spikes), *near]


LoopIndex = Literal["step", "target"]
"""One of the loop's own numbers, by its name in a stage's source."""

Argument = Operand | LoopIndex
"""Anything that a stage's function reads."""


class Inventory:
    """The shapes of a run's arrays by key, and those arrays that no stage changes."""

    def __init__(self, arrays: dict[Key, Any]) -> None:
        self.shapes = {key: jax.ShapeDtypeStruct(x.shape, x.dtype) for key, x in arrays.items()}
        self.constants: Arrays = {}
        self._keys_by_identity: dict[int, Key] = {}

    def constant(self, array: Any) -> Key:
        """The key of an array that is only read. The same array always gets the same key."""
        if id(array) not in self._keys_by_identity:
            key = Key(Kind.CONSTANT, detail=str(len(self.constants)))
            self._keys_by_identity[id(array)] = key
            self.constants[key] = array
            self.shapes[key] = jax.ShapeDtypeStruct(array.shape, array.dtype)
        return self._keys_by_identity[id(array)]

    def check_size(self, operand: Operand, loop: Loop) -> None:
        """Refuse an array that a loop's index would not fit. Compiled code checks no bounds."""
        if operand.key not in self.shapes:  # The host makes it, in the right size.
            return
        shape = self.shapes[operand.key].shape
        found = shape[1] if operand.role == "step_unit" else math.prod(shape)
        needed = _index_ranges(loop).get(operand.role, found)
        if found != needed:
            raise InputError(
                f"The circuit has an array of {found:,} values where it needs {needed:,}. Change "
                "parameters with pc.replace, and sweep them with jax.vmap."
            )


def _index_ranges(loop: Loop) -> dict[str, int]:
    """How many entries the index of each role runs over."""
    ranges = dict.fromkeys(["source", "target", "synapse", "weight", "step_unit"], loop.size)
    ranges["shared"] = 1
    if loop.events is not None:
        ranges["synapse"] = len(loop.events.steps)
    elif loop.wiring is not None and loop.kind != "units":
        ranges["source"] = loop.wiring.n_groups
        ranges["feature"] = loop.wiring.width
        ranges["synapse"] = loop.wiring.synapses.places
        ranges["weight"] = loop.wiring.weights.places
    return ranges
