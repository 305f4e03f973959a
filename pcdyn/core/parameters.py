"""Parameters: arrays in natural units, each with a domain that is declared once."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from types import NoneType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from pcdyn.core.arrays import as_numbers
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.paths import leaves_by_path, path_of, select
from pcdyn.core.printing import brief
from pcdyn.core.subclasses import isolate_methods, refuse_misspellings

T = TypeVar("T")

if TYPE_CHECKING:
    Numbers: TypeAlias = Array | Any
    """A field that is an array once it is built, from any numbers."""
else:
    Numbers = Array


@dataclasses.dataclass(frozen=True)
class Domain:
    """The finite numbers from `low` to `high`, without `low` itself if `strict`."""

    low: float = -math.inf
    high: float = math.inf
    strict: bool = False

    def contains(self, value: Any) -> Bool[Array, "..."]:
        """Elementwise membership, for NumPy and JAX arrays alike."""
        above = value > self.low if self.strict else value >= self.low
        return above & (value <= self.high) & (abs(value) < math.inf)

    def __str__(self) -> str:
        limits = ["finite"]
        if self.low > -math.inf:
            limits.append(f"{'above' if self.strict else 'at least'} {self.low:g}")
        if self.high < math.inf:
            limits.append(f"at most {self.high:g}")
        return " and ".join(limits)


def as_floats(value: Any, name: str = "A parameter") -> Numbers:
    """Numbers as an array of JAX's default float type. None stays None.

    A Python float would get no gradient, and each new value of it would recompile.
    """
    if value is None:
        return cast(Any, None)
    numbers, precision = as_numbers(value, name), jax.dtypes.canonicalize_dtype(float)
    if is_traced(numbers):
        return jnp.asarray(numbers, dtype=float)
    return jax.device_put(np.asarray(numbers).astype(precision))


def as_times(value: Any, name: str = "A time") -> Any:
    """Times in NumPy's float64 unless they are traced, since float32 would move a late one."""
    if value is None or is_traced(value):
        return as_floats(value, name)
    return np.array(as_numbers(value, name), float)


def parameter(
    default: Any = dataclasses.MISSING,
    *,
    above: float | None = None,
    at_least: float = -math.inf,
    at_most: float = math.inf,
    kw_only: bool = False,
) -> Any:
    """Declare a differentiable field of a layer, neuron, rule, modulator or input.

    Constructors, `replace` and `simulate` check the domain, and `fit` stays inside it. Every
    parameter must be finite. A default of None makes it optional.
    """
    domain = Domain(at_least if above is None else above, at_most, strict=above is not None)
    options = {"kw_only": True} if kw_only else {}
    return eqx.field(converter=as_floats, default=default, metadata={"domain": domain}, **options)


def times(default: Any = dataclasses.MISSING) -> Any:
    """Declare a parameter that holds the times of an input's edges."""
    return eqx.field(converter=as_times, default=default, metadata={"domain": Domain()})


class Component(eqx.Module):
    """A module whose parameters are checked when it is built, and again after `replace`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        isolate_methods(cls)

    def __check_init__(self) -> None:
        refuse_misspellings(type(self))
        for field in dataclasses.fields(self):
            if (domain := field.metadata.get("domain")) is not None:
                name, value = f"{type(self).__name__}'s {field.name}", getattr(self, field.name)
                optional = field.default is None or NoneType in get_args(field.type)
                if value is None and not optional:
                    raise InputError(f"{name} must be a number, not None.")
                _require(name, value, domain)
        self.check()

    def check(self) -> None:
        """Raise `InputError` if the shapes or the structure are inconsistent."""

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={repr(value) if isinstance(value, Component) else brief(value)}"
            for field in dataclasses.fields(self)
            if field.repr and (value := getattr(self, field.name, None)) is not None
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


def _require(name: str, value: Any, domain: Domain) -> None:
    if value is None or is_traced(value):
        return
    value = np.asarray(value)
    if not (inside := np.asarray(domain.contains(value))).all():
        raise InputError(f"{name} must be {domain}, but got {value[~inside].flat[0]:g}.")


def parameters(model: Any) -> dict[str, Float[Array, "..."]]:
    """Every parameter of a model, under the path that `replace` and `fit` know it by."""
    return {path: x for path, x in leaves_by_path(model).items() if eqx.is_inexact_array(x)}


def require_scalars(component: Component) -> None:
    """Refuse a component with any parameter that is not a single number."""
    for name, value in parameters(component).items():
        if value.ndim:
            raise InputError(
                f"{type(component).__name__}'s {name} must be one number, "
                f"but has shape {value.shape}."
            )


def domains(model: Any) -> dict[str, Domain]:
    """The domain of every parameter. One that declares none may be any finite number."""
    found = {}
    for keys, leaf in jax.tree.leaves_with_path(model):
        if eqx.is_inexact_array(leaf):
            found[path_of(keys)] = _declared_domain(model, keys)
    return found


def _declared_domain(node: Any, keys: tuple[Any, ...]) -> Domain:
    for key in keys[:-1]:
        node = next(child for (k,), child in _children(node) if k == key)
    fields = getattr(node, "__dataclass_fields__", {})
    field = fields.get(getattr(keys[-1], "name", None)) if keys else None
    return field.metadata.get("domain", Domain()) if field else Domain()


def _children(node: Any) -> list[tuple[Any, Any]]:
    return jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)


def components(node: Any) -> Iterator[Component]:
    for keys, child in _children(node):
        if keys:
            yield from components(child)
    if isinstance(node, Component):
        yield node


def replace(model: T, values: Mapping[str, ArrayLike | list[Any]]) -> T:
    """A copy of a model, an input or a state with new values at the given paths.

    `*` in a path is a wildcard: ``replace(model, {"*.mass": 0.5})``.
    """
    if not isinstance(values, Mapping):
        raise InputError('replace takes a dictionary of values by path, such as {"u1.mass": 0.5}.')
    known, present, new = domains(model), parameters(model), {}
    for pattern, value in values.items():
        for path in select(pattern, known, "parameter"):
            convert = as_times if isinstance(present[path], np.ndarray) else as_floats
            new[path] = convert(value, path)
            if new[path] is None:
                raise InputError(f"{path} needs a number. To unset it, build the model again.")
            _require(path, new[path], known[path])

    def choose(keys: tuple[Any, ...], old: Any) -> Any:
        path = path_of(keys)
        if path not in new:
            return old
        if new[path].ndim == 0:
            return new[path].__array_namespace__().broadcast_to(new[path], old.shape)
        if old.ndim and new[path].shape != old.shape:
            raise InputError(
                f"{path} has shape {old.shape}, but got {new[path].shape}. "
                "Give one number, or an array of that shape."
            )
        return new[path]

    changed = jax.tree.map_with_path(choose, model)
    for component in components(changed):
        component.check()
    return changed


def _extremes(values: Array) -> Array:
    """A few numbers that lie in a domain only if all do. Reducing floats is faster than flags."""
    if values.size <= 1024:
        return values
    low, high = values.min(), values.max()
    return jnp.stack([low, high, jnp.where(jnp.isnan(values.sum()), jnp.nan, low)])


def domain_faults(tree: Any, label: str = "") -> list[Fault]:
    """Domain checks for compiled code, where constructors could not see the values."""
    values = parameters(tree)
    return [
        Fault(
            ~domain.contains(_extremes(values[path])),
            f"{label}{path} must be {domain}",
            "Change it, or constrain the computation that produced it.",
            error=InputError,
        )
        for path, domain in domains(tree).items()
    ]
