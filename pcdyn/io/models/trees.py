"""Models and states as JSON, with their arrays set aside.

None, Booleans, numbers and text stand for themselves. Anything else is an object with one of the
keys "array", "numpy", "tuple", "list", "dict", "ordered", "function" or "class".
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.parameters import as_floats
from pcdyn.io.models.vocabulary import OURS, name_of
from pcdyn.io.models.wiring import build_wiring, check_projection, wiring_fields
from pcdyn.io.reading import shorten
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.projection import SignedSynapses, Synapses
from pcdyn.spiking.wiring import Wiring

_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS = {"dict": dict, "ordered": OrderedDict}


class Encoder:
    """Describes trees, and collects their names and arrays, each only once."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self._numbers: dict[int, int] = {}
        self.named: dict[str, Any] = {}

    def encode(self, node: Any) -> Any:
        if isinstance(node, np.number | np.bool_):
            node = node.item()
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, jax.Array | np.ndarray):
            return {"numpy" if isinstance(node, np.ndarray) else "array": self._number(node)}
        for key, kind in (_SEQUENCES | _MAPPINGS).items():
            if type(node) is kind:
                items = node.items() if key in _MAPPINGS else node
                encode = self._pair if key in _MAPPINGS else self.encode
                return {key: list(map(encode, items))}
        if (fields := _fields(node)) is not None:
            kind = self._name(type(node))
            return {"class": kind, "fields": {name: self.encode(x) for name, x in fields.items()}}
        if callable(node):
            return {"function": self._name(node)}
        raise InputError(
            f"Cannot save a {type(node).__name__}. A model may hold arrays, numbers, text, lists, "
            "dictionaries, equinox modules and named functions."
        )

    def _pair(self, pair: tuple[Any, Any]) -> list[Any]:
        return list(map(self.encode, pair))

    def _number(self, array: Any) -> int:
        if is_traced(array):
            raise InputError("A model cannot be saved under jit, grad or vmap. Save it outside.")
        if getattr(array.dtype, "kind", "?") not in "biufc":
            raise InputError(f"Cannot save an array of {array.dtype}. Convert it to plain numbers.")
        if id(array) not in self._numbers:
            self._numbers[id(array)] = len(self.arrays)
            self.arrays.append(array)
        return self._numbers[id(array)]

    def _name(self, thing: Any) -> str:
        name = name_of(thing)
        if self.named.setdefault(name, thing) is not thing:
            raise InputError(f"Two different things in the model are named {name}. Rename one.")
        return name


def _fields(node: Any) -> Mapping[str, Any] | None:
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


def rebuild(node: Any, read_array: Callable[[int, bool], Any], known: Mapping[str, Any]) -> Any:
    """The tree that `Encoder.encode` described, made only of what is `known`."""

    def look_up(name: str) -> Any:
        if name not in known:
            raise InputError(
                f"It uses {shorten(name)!r}, which this pcdyn does not know, and a file holds no "
                "code. If it is your own, pass it: pcdyn.load(path, custom=[...])."
            )
        return known[name]

    def build(node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"array": int(number)} | {"numpy": int(number)}:
                return read_array(number, "array" in node)
            case {"tuple": list(items)} | {"list": list(items)}:
                return _SEQUENCES[next(iter(node))](map(build, items))
            case {"dict": list(pairs)} | {"ordered": list(pairs)}:
                return _MAPPINGS[next(iter(node))]((build(k), build(v)) for k, v in pairs)
            case {"function": str(name)}:
                return look_up(name)
            case {"class": str(name), "fields": dict(fields)}:
                kind, fixed = look_up(name), {}
                if name.startswith("equinox.nn.") and name.endswith(("Pool1d", "Pool2d", "Pool3d")):
                    # Files of pcdyn 0.1 name this function as if it were the user's own.
                    fixed = {"operation": kind(1).operation}
                values = {key: build(x) for key, x in fields.items() if key not in fixed}
                return _instance(kind, values | fixed)
        raise ValueError("its description has an entry of no known kind")

    return build(node)


def _instance(kind: Any, fields: dict[str, Any]) -> Any:
    if kind is Wiring:
        return build_wiring(**fields)
    if kind in (Synapses, SignedSynapses):
        return check_projection(kind(**fields))
    if kind is eqx.nn.WeightNorm:
        gain = fields.pop("g")
        return eqx.tree_at(lambda layer: layer.g, kind(**fields), gain)
    if kind is Hierarchy:
        rates = {path: x.rate for path, x in fields.get("adaptation", {}).items()}
        return Hierarchy(**fields["parts"]).adapting(rates)
    if kind in OURS.values() or kind is eqx.nn.Shared:  # These take their fields, and check them.
        return kind(**fields["parts"] if kind is Circuit else fields)
    if issubclass(kind, tuple):
        return kind(**fields)  # pyright: ignore[reportCallIssue]
    # Other constructors take other arguments, such as a random key, so they are not called.
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    declared |= {"adaptation": {}} if issubclass(kind, Hierarchy) else {}
    values = declared | fields
    if wrong := [k for k, x in values.items() if k not in declared or x is dataclasses.MISSING]:
        raise InputError(
            f"{kind.__name__} has changed since this was saved, in field {shorten(wrong[0])!r}. "
            "Load it with the class as it was, or give a new field a default."
        )
    instance = object.__new__(kind)
    for field in dataclasses.fields(kind):
        value = values[field.name]
        if "domain" in field.metadata and not isinstance(value, jax.Array):
            value = as_floats(value)
        object.__setattr__(instance, field.name, value)
    for base in kind.__mro__:  # As equinox does.
        if "__check_init__" in vars(base):
            base.__check_init__(instance)
    return instance
