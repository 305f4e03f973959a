"""Parameters: arrays in natural units, each with a domain that is declared once."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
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
KeyPath = tuple[Any, ...]

if TYPE_CHECKING:
    Numbers: TypeAlias = Array | Any
    """A field that is an array once it is built, from any numbers."""
else:
    Numbers = Array

# Compiled code checks the domain of a larger array by its extremes alone.
_MAX_CHECKED_ENTRIES = 1024


@dataclasses.dataclass(frozen=True)
class Domain:
    """The finite numbers from `low` to `high`, without `low` itself if `strict`."""

    low: float = -math.inf
    high: float = math.inf
    strict: bool = False

    def contains(self, value: Any) -> Bool[Array, "..."]:
        """Elementwise membership, for NumPy and JAX arrays alike."""
        is_above = value > self.low if self.strict else value >= self.low
        is_finite = abs(value) < math.inf
        return is_above & (value <= self.high) & is_finite

    def __str__(self) -> str:
        limits = ["finite"]
        if self.low > -math.inf:
            relation = "above" if self.strict else "at least"
            limits.append(f"{relation} {self.low:g}")
        if self.high < math.inf:
            limits.append(f"at most {self.high:g}")
        return " and ".join(limits)


def as_floats(value: Any, name: str = "A parameter") -> Numbers:
    """Numbers as an array of JAX's default float type. None stays None.

    A Python float would get no gradient, and each new value of it would recompile.
    """
    if value is None:
        return cast(Any, None)
    precision = jax.dtypes.canonicalize_dtype(float)
    if isinstance(value, jax.Array) and value.dtype == precision and not value.weak_type:
        return value  # As when a constructor is given a converted value. A copy would be slow.
    numbers = as_numbers(value, name)
    if is_traced(numbers):
        return jnp.asarray(numbers, dtype=float)
    # Under the caller's `jit`, `jnp.asarray` would give a tracer even for a constant, whose domain
    # the constructor could then not check. So NumPy does the conversion.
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

    Args:
        default: Its value unless one is given.
        above: A lower limit that it may not reach.
        at_least: A lower limit that it may reach. `above` takes its place.
        at_most: An upper limit that it may reach.
        kw_only: Whether the constructor takes it only by name.
    """
    domain = Domain(at_least, at_most) if above is None else Domain(above, at_most, strict=True)
    metadata = {"domain": domain}
    if kw_only:
        return eqx.field(converter=as_floats, default=default, metadata=metadata, kw_only=True)
    # kw_only=False would overrule a `dataclasses.KW_ONLY` in the class.
    return eqx.field(converter=as_floats, default=default, metadata=metadata)


def time_parameter(default: Any = dataclasses.MISSING) -> Any:
    """Declare a parameter that holds the times of an input's edges."""
    return eqx.field(converter=as_times, default=default, metadata={"domain": Domain()})


def internal_fields(*names: str) -> Callable[[type[T]], type[T]]:
    """A class decorator that leaves fields which only pcdyn sets out of the class's signature.

    The constructor still takes them, since `dataclasses.replace` and `load` pass it every field.
    """

    def hide(cls: type[T]) -> type[T]:
        constructor = vars(cls)["__init__"]
        signature = inspect.signature(constructor)
        shown = [argument for name, argument in signature.parameters.items() if name not in names]
        constructor.__signature__ = signature.replace(parameters=shown)
        return cls

    return hide


class Component(eqx.Module):
    """A module whose parameters are checked when it is built, and again after `replace`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        isolate_methods(cls)

    def __check_init__(self) -> None:
        refuse_misspellings(type(self))
        for field in dataclasses.fields(self):
            domain = field.metadata.get("domain")
            if domain is None:
                continue
            name = f"{type(self).__name__}'s {field.name}"
            value = getattr(self, field.name)
            if value is None and not _is_optional(field):
                raise InputError(f"{name} must be a number, not None.")
            if not isinstance(value, eqx.Module):  # A sigma may be an input.
                _require_in_domain(name, value, domain)
        type(self).check(self)  # To bind a method, equinox would walk through the whole tree.

    def check(self) -> None:
        """Raise `InputError` if the shapes or the structure are inconsistent."""

    def __repr__(self) -> str:
        shown = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name, None)
            if field.repr and value is not None:
                text = repr(value) if isinstance(value, Component) else brief(value)
                shown.append(f"{field.name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"


def _is_optional(field: dataclasses.Field[Any]) -> bool:
    return field.default is None or NoneType in get_args(field.type)


def _require_in_domain(name: str, value: Any, domain: Domain) -> None:
    """Refuse a value outside the domain. A traced one is left to `domain_faults`."""
    if value is None or is_traced(value):
        return
    value = np.asarray(value)
    is_inside = np.asarray(domain.contains(value))
    if not is_inside.all():
        raise InputError(f"{name} must be {domain}, but got {value[~is_inside].flat[0]:g}.")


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


def _declared_domain(model: Any, keys: KeyPath) -> Domain:
    """The domain of the field that holds the leaf at this key path, if a field does."""
    if not keys:
        return Domain()
    owner = model
    for key in keys[:-1]:
        owner = next(child for (own_key,), child in _children(owner) if own_key == key)

    # The owner may be a list or a dictionary, which has no fields, and whose keys have no name.
    fields = getattr(owner, "__dataclass_fields__", {})
    field = fields.get(getattr(keys[-1], "name", None))
    if field is None:
        return Domain()
    return field.metadata.get("domain", Domain())


def _children(node: Any) -> list[tuple[KeyPath, Any]]:
    """The nodes one level down, each with a path of one key. A leaf gives itself, with none."""
    return jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)


def components(node: Any) -> Iterator[Component]:
    """Every component in a pytree, each after those that it holds."""
    for keys, child in _children(node):
        if keys:
            yield from components(child)
    if isinstance(node, Component):
        yield node


def replace(model: T, values: Mapping[str, ArrayLike | list[Any]], *, throw: bool = True) -> T:
    """A copy of a model, an input or a state with new values at the given paths.

    `*` in a path is a wildcard: ``replace(model, {"*.mass": 0.5})``.

    With ``throw=False``, only names and shapes are checked here. The values are left to `simulate`,
    as they are under `jit`. That is for values which a sampler or a search proposes.
    """
    if not isinstance(values, Mapping):
        raise InputError('replace takes a dictionary of values by path, such as {"u1.mass": 0.5}.')
    new_values = _checked_values(model, values, checks_domains=throw)

    def replaced(keys: KeyPath, old: Any) -> Any:
        path = path_of(keys)
        return _shaped_like(old, new_values[path], path) if path in new_values else old

    changed = jax.tree.map_with_path(replaced, model)
    # JAX builds the copy without calling any constructor, and so without their checks.
    if throw:
        _check_components(changed)
    else:
        eqx.filter_eval_shape(_check_components, changed)  # This hides the values from them.
    return changed


def _check_components(model: Any) -> None:
    for component in components(model):
        component.check()


def _checked_values(model: Any, values: Mapping[str, Any], checks_domains: bool) -> dict[str, Any]:
    """The new value of each parameter that a pattern matches, as an array."""
    domain_of = domains(model)
    present = parameters(model)
    checked = {}
    for pattern, value in values.items():
        for path in select(pattern, domain_of, "parameter"):
            is_time = isinstance(present[path], np.ndarray)  # `as_times` leaves them in NumPy.
            array = as_times(value, path) if is_time else as_floats(value, path)
            if array is None:
                raise InputError(f"{path} needs a number. To unset it, build the model again.")
            if checks_domains:
                _require_in_domain(path, array, domain_of[path])
            checked[path] = array
    return checked


def _shaped_like(old: Any, new: Any, path: str) -> Any:
    """A new value in the shape of the old one. An array may also take the place of one number."""
    if new.ndim == 0:
        xp = new.__array_namespace__()  # NumPy for a time, which must stay float64.
        return xp.broadcast_to(new, old.shape)
    if old.ndim and new.shape != old.shape:
        raise InputError(
            f"{path} has shape {old.shape}, but got {new.shape}. "
            "Give one number, or an array of that shape."
        )
    return new


def domain_faults(tree: Any, label: str = "") -> list[Fault]:
    """Domain checks for compiled code, where constructors could not see the values.

    `label` comes before each path in a message.
    """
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


def _extremes(values: Array) -> Array:
    """A few numbers that lie in a domain only if all do. Reducing floats is faster than flags."""
    if values.size <= _MAX_CHECKED_ENTRIES:
        return values
    lowest = values.min()
    highest = values.max()
    # A NaN shows in the sum, even if the minimum and the maximum pass over it.
    nan_if_any = jnp.where(jnp.isnan(values.sum()), jnp.nan, lowest)
    return jnp.stack([lowest, highest, nan_if_any])
