"""Models and states as JSON, with their arrays set aside.

None, Booleans, numbers and text stand for themselves. Anything else is described as one of these:

    {"array": 3} or {"numpy": 3}           the array with that number, as JAX's or as NumPy's
    {"tuple": [...]} or {"list": [...]}    its items
    {"dict": [...]} or {"ordered": [...]}  its pairs of a key and a value
    {"function": "jax.nn.tanh"}
    {"class": "pcdyn.LIF", "fields": {...}}
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.io.models.archive import ARRAY_KINDS
from pcdyn.io.models.vocabulary import name_of
from pcdyn.io.models.wiring import wiring_fields
from pcdyn.spiking.wiring import Wiring

# By exact type, since a subclass such as a named tuple is described as a class.
_SEQUENCE_KEYS: dict[type, str] = {tuple: "tuple", list: "list"}
_MAPPING_KEYS: dict[type, str] = {dict: "dict", OrderedDict: "ordered"}


class Encoder:
    """Describes trees, and collects what their descriptions refer to.

    Attributes:
        arrays: The arrays by number. One that occurs several times is here once.
        named: The classes and functions by name.
    """

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.named: dict[str, Any] = {}
        self._numbers_by_id: dict[int, int] = {}

    def encode(self, node: Any) -> Any:
        """The description of a tree."""
        if isinstance(node, np.number | np.bool_):
            node = node.item()
        if node is None or isinstance(node, bool | int | float | str):
            return node

        if isinstance(node, np.ndarray):
            return {"numpy": self._add_array(node)}
        if isinstance(node, jax.Array):
            return {"array": self._add_array(node)}

        if type(node) in _SEQUENCE_KEYS:
            return {_SEQUENCE_KEYS[type(node)]: [self.encode(item) for item in node]}
        if type(node) in _MAPPING_KEYS:
            # They are pairs, because the keys of a JSON object can only be text.
            pairs = [[self.encode(key), self.encode(value)] for key, value in node.items()]
            return {_MAPPING_KEYS[type(node)]: pairs}

        fields = _fields_to_save(node)
        if fields is not None:
            class_name = self._add_name(type(node))
            described = {name: self.encode(value) for name, value in fields.items()}
            return {"class": class_name, "fields": described}
        if callable(node):
            return {"function": self._add_name(node)}
        raise InputError(
            f"Cannot save a {type(node).__name__}. A model may hold arrays, numbers, text, lists, "
            "dictionaries, equinox modules and named functions."
        )

    def _add_array(self, array: jax.Array | np.ndarray) -> int:
        """Collect an array, and give its number."""
        if is_traced(array):
            raise InputError("A model cannot be saved under jit, grad or vmap. Save it outside.")
        kind = getattr(array.dtype, "kind", None)  # The type of a random key has none.
        if kind is None or kind not in ARRAY_KINDS:
            raise InputError(f"Cannot save an array of {array.dtype}. Convert it to plain numbers.")

        if id(array) not in self._numbers_by_id:
            self._numbers_by_id[id(array)] = len(self.arrays)
            self.arrays.append(array)
        return self._numbers_by_id[id(array)]

    def _add_name(self, definition: Any) -> str:
        """Collect a class or a function, and give its name."""
        name = name_of(definition)
        first_with_name = self.named.setdefault(name, definition)
        if first_with_name is not definition:
            raise InputError(f"Two different things in the model are named {name}. Rename one.")
        return name


def _fields_to_save(node: Any) -> Mapping[str, Any] | None:
    """The fields from which an object can be built again, or None if it is not made of fields."""
    if isinstance(node, Wiring):
        return wiring_fields(node)

    # These two have private parts, which their constructors make again.
    if type(node) is eqx.nn.WeightNorm:
        return {name: getattr(node, name) for name in ("layer", "weight_name", "axis", "g")}
    if type(node) is eqx.nn.Shared:
        return {"pytree": node(), "where": node.where, "get": node.get}

    if isinstance(node, eqx.nn.StateIndex):
        raise InputError(
            "Cannot save a stateful layer, such as BatchNorm or SpectralNorm, because it keeps its "
            "numbers outside the model. Use a LayerNorm or a WeightNorm."
        )
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return node._asdict()  # pyright: ignore[reportAttributeAccessIssue]
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None
