"""Building a model or a state again from its description, which `encoding.py` explains."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax

from pcdyn.core.errors import InputError
from pcdyn.core.parameters import as_floats
from pcdyn.io.models.vocabulary import PCDYN_CLASSES
from pcdyn.io.models.wiring import build_wiring, checked_synapses
from pcdyn.io.reading import shorten
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.neurons import AbstractNeuron
from pcdyn.spiking.wired import SignedSynapses, Synapses
from pcdyn.spiking.wiring import Wiring
from pcdyn.systems.system import System


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Builds the trees that an `Encoder` described.

    Attributes:
        get_array: From an array's number, and whether it should be JAX's, to the array.
        known: By name, the only classes and functions that a tree may be made of.
    """

    get_array: Callable[[int, bool], Any]
    known: Mapping[str, Any]

    def decode(self, description: Any) -> Any:
        """The tree that a description stands for."""
        match description:
            case None | bool() | int() | float() | str():
                return description
            case {"array": int(number)}:
                return self.get_array(number, True)
            case {"numpy": int(number)}:
                return self.get_array(number, False)
            case {"tuple": list(items)}:
                return tuple(self.decode(item) for item in items)
            case {"list": list(items)}:
                return [self.decode(item) for item in items]
            case {"dict": list(pairs)}:
                return self._decode_pairs(pairs)
            case {"ordered": list(pairs)}:
                return OrderedDict(self._decode_pairs(pairs))
            case {"function": str(name)}:
                return self._look_up(name)
            case {"class": str(name), "fields": dict(fields)}:
                return self._decode_object(name, fields)
        raise ValueError("its description has an entry of no known kind")

    def _decode_pairs(self, pairs: list[Any]) -> dict[Any, Any]:
        return {self.decode(key): self.decode(value) for key, value in pairs}

    def _decode_object(self, class_name: str, descriptions: dict[str, Any]) -> Any:
        cls = self._look_up(class_name)
        fields = {}
        if _is_pooling_layer(class_name):
            # Files of pcdyn 0.1 name this function as if it were the user's own. The class fixes
            # it, so it is taken from a layer of any size.
            fields["operation"] = cls(1).operation
        for name, description in descriptions.items():
            if name not in fields:
                fields[name] = self.decode(description)
        return _construct(cls, fields)

    def _look_up(self, name: str) -> Any:
        if name not in self.known:
            raise InputError(
                f"It uses {shorten(name)!r}, which this pcdyn does not know, and a file holds no "
                "code. If it is your own, pass it: pcdyn.load(path, custom=[...])."
            )
        return self.known[name]


def _is_pooling_layer(class_name: str) -> bool:
    is_equinox = class_name.startswith("equinox.nn.")
    return is_equinox and class_name.endswith(("Pool1d", "Pool2d", "Pool3d"))


def _construct(cls: Any, fields: dict[str, Any]) -> Any:
    """An object from its saved fields. A constructor is used where it can be, for its checks."""
    if cls is Wiring:
        return build_wiring(**fields)
    if cls in (Synapses, SignedSynapses):
        return checked_synapses(cls(**fields))
    if cls is Circuit:
        return Circuit(**fields["parts"])
    if cls is Hierarchy:
        adaptations = fields.get("adaptation", {})
        rates = {path: adaptation.rate for path, adaptation in adaptations.items()}
        # Its constructor refuses some names of inputs, which a file may have from before that.
        return _construct_without_init(cls, {"parts": OrderedDict(fields["parts"])}).adapting(rates)
    if cls is System:
        return System(**fields["parts"], connect=fields["connect"])
    if cls is eqx.nn.WeightNorm:
        gain = fields.pop("g")  # The constructor would set it to the norm of the weights.
        return eqx.tree_at(lambda layer: layer.g, cls(**fields), gain)

    if cls in PCDYN_CLASSES.values() and issubclass(cls, AbstractNeuron):
        # The built-in neurons learn nothing, so the fields for that are as they were made.
        fields.pop("learned_start", None)
        fields.pop("learning_frozen", None)

    takes_its_fields = (
        cls in PCDYN_CLASSES.values() or cls is eqx.nn.Shared or issubclass(cls, tuple)
    )
    if takes_its_fields:
        return cls(**fields)
    # Other constructors take other arguments, such as a random key.
    return _construct_without_init(cls, fields)


def _construct_without_init(cls: Any, saved: dict[str, Any]) -> Any:
    """A dataclass or an equinox module, filled in field by field."""
    values = _with_defaults(cls, saved)
    instance = object.__new__(cls)
    for field in dataclasses.fields(cls):
        value = values[field.name]
        is_parameter = "domain" in field.metadata
        if is_parameter and not isinstance(
            value, jax.Array | eqx.Module
        ):  # A sigma may be an input.
            value = as_floats(value)
        object.__setattr__(instance, field.name, value)

    # After a constructor, equinox runs the check of every base class.
    for base in cls.__mro__:
        if "__check_init__" in vars(base):
            base.__check_init__(instance)
    return instance


def _with_defaults(cls: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """A value for each field of a class, which may have gained some since it was saved."""
    defaults: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(cls)}
    if issubclass(cls, Hierarchy):
        defaults["adaptation"] = {}  # Older files lack it.

    values = defaults | saved
    for name, value in values.items():
        was_removed = name not in defaults
        if was_removed or value is dataclasses.MISSING:
            raise InputError(
                f"{cls.__name__} has changed since this was saved, in field {shorten(name)!r}. "
                "Load it with the class as it was, or give a new field a default."
            )
    return values
