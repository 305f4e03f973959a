"""Whose entries an array parameter of a projection holds: its synapses', targets' or sources'.

The equations decide where they can. A variable that is kept once for each source can only have a
time constant for each source. Where they leave a choice, as in a rule, the shape decides:

| Shape | An entry for each |
|---|---|
| Any that `weight` takes | Weight |
| (targets,) or (targets, 1) | Target |
| (sources,) or (1, sources) | Source |
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.parameters import parameters
from pcdyn.core.paths import path_of
from pcdyn.spiking.connectivity import Shape, first_unit
from pcdyn.spiking.elementwise import depends_on_argument
from pcdyn.spiking.per_synapse import dense_shape, weights_per_synapse
from pcdyn.spiking.rules import AbstractRule
from pcdyn.spiking.synapses import AbstractShortTerm, AbstractSynapse
from pcdyn.spiking.wiring import Wiring

T = TypeVar("T")
Owner = Literal["weight", "target", "source"]


class _Choice(NamedTuple):
    """The owners that the equations allow a parameter, and why they allow no others."""

    owners: tuple[Owner, ...]
    reason: str = ""


def owners_of(part: Any, wiring: Wiring, label: str | None = None) -> dict[str, Owner]:
    """The owner of each array in a part of a projection, by path. Single numbers have none.

    Args:
        part: A rule, a kind of synapse, short-term plasticity, or the array `plasticity`.
        wiring: The projection's wiring.
        label: What an error calls the part. By default, its class.
    """
    owners = {}
    for path, value in array_parameters(part).items():
        name = label or f"{type(part).__name__}'s {path}"
        choice = _choice(part, path, wiring)
        owners[path] = _the_owner(_fitting(value.shape, choice, wiring), value.shape, name)
        if owners[path] is None:
            raise _misshapen(name, value.shape, choice, wiring)
    return owners


def over_whole_populations(
    part: T, wiring: Wiring, slices: tuple[Shape, Shape], sizes: tuple[int, int]
) -> T:
    """A part whose arrays count from the start of slices, with arrays for whole populations.

    Args:
        part: As for `owners_of`.
        wiring: The wiring between the slices.
        slices: The shapes of the sources and of the targets.
        sizes: The sizes of their populations.
    """

    def widened(path: str, value: Array) -> Array:
        fitting = _fitting(value.shape, _choice(part, path, wiring), wiring)
        owner = _the_owner(fitting, value.shape, f"{type(part).__name__}'s {path}")
        if owner is None:  # It may be for the whole population already.
            return value
        if owner == "weight":
            return jnp.asarray(weights_per_synapse(value, wiring))
        end = 0 if owner == "source" else 1
        before = first_unit(slices[end])
        # Cells without a synapse get a neighbour's value, which lies in the parameter's domain.
        padded = jnp.pad(value.ravel(), (before, sizes[end] - before - value.size), "edge")
        return padded[None, :] if owner == "source" else padded[:, None]

    return map_arrays(widened, part)


def map_arrays(function: Callable[[str, Array], Any], part: T) -> T:
    """A copy in which a function of the path and the value has replaced each array parameter."""
    arrays = array_parameters(part)

    def replaced(keys: Any, leaf: Any) -> Any:
        path = path_of(keys)
        return function(path, leaf) if path in arrays else leaf

    return jax.tree.map_with_path(replaced, part) if arrays else part


def with_single_numbers(part: T) -> T:
    """A copy with the first entry of each array, for code that asks only what the part does."""
    return map_arrays(lambda path, value: value.ravel()[0], part)


def array_parameters(part: Any) -> dict[str, Array]:
    """The parameters that are not single numbers, by path."""
    return {path: value for path, value in parameters(part).items() if value.ndim}


def _choice(part: Any, path: str, wiring: Wiring) -> _Choice:
    def is_used_by(call: Callable[[Any], Any]) -> bool:
        def varied(x: Array) -> Any:
            return call(map_arrays(lambda at, value: x if at == path else value.ravel()[0], part))

        return depends_on_argument(varied)

    if isinstance(part, AbstractShortTerm):
        return _Choice(("source",), "Its variables are kept once for each source")
    if isinstance(part, AbstractSynapse):
        if not (part.per_source and is_used_by(_gate_equations)):
            return _Choice(("target",), "It acts on sums over all the synapses onto a target")
        if is_used_by(_synaptic_current):
            return _Choice((), "It acts both on each source's gates and on each target's current")
        return _Choice(("source",), "Its gates are kept once for each source")

    if isinstance(part, AbstractRule):
        in_pre_trace = is_used_by(lambda rule: rule.pre_traces())
        in_post_trace = is_used_by(lambda rule: rule.post_traces())
        if in_pre_trace and in_post_trace:
            return _Choice((), "It sets the traces of both the sources and the targets")
        if in_pre_trace or in_post_trace:
            owner = "source" if in_pre_trace else "target"
            return _Choice((owner,), f"It sets a trace that is kept once for each {owner}")
    if wiring.kernels is not None:
        return _Choice(("weight",), "All positions share these weights")
    return _Choice(("weight", "target", "source"))


def _gate_equations(kind: AbstractSynapse) -> Any:
    taus = kind.time_constants()
    return taus, kind.coupling(dict.fromkeys(taus, jnp.zeros(())))


def _synaptic_current(kind: AbstractSynapse) -> Any:
    return kind.current(dict.fromkeys(kind.time_constants(), jnp.zeros(())), jnp.zeros(()))


def _fitting(shape: tuple[int, ...], choice: _Choice, wiring: Wiring) -> list[Owner]:
    """Those of the allowed owners for which an array has the right shape."""
    size = math.prod(shape)
    is_row = len(shape) == 2 and shape[0] == 1 and size > 1
    is_column = len(shape) == 2 and shape[1] == 1 and size > 1
    fits = {
        "weight": shape in ((wiring.weights.size,), dense_shape(wiring)),
        "target": size == wiring.n_targets and not is_row,
        "source": size == wiring.n_sources and not is_column,
    }
    return [owner for owner in choice.owners if fits[owner]]


def _the_owner(fitting: list[Owner], shape: tuple[int, ...], name: str) -> Any:
    """The first of the owners that fit, or None. It is refused if that would be a guess."""
    if fitting == ["target", "source"] and math.prod(shape) > 1:
        size = math.prod(shape)
        raise InputError(
            f"{name} has {size} values, and there are as many sources as targets. Give it the "
            f"shape ({size}, 1) for the targets, or (1, {size}) for the sources."
        )
    return fitting[0] if fitting else None


def _misshapen(name: str, shape: tuple[int, ...], choice: _Choice, wiring: Wiring) -> InputError:
    counts = {"weight": wiring.weights.size, "target": wiring.n_targets, "source": wiring.n_sources}
    forms = ["one number", *(f"one for each {owner} ({counts[owner]})" for owner in choice.owners)]
    reason = f" {choice.reason}." if choice.reason else ""
    return InputError(f"{name} must be {', or '.join(forms)}, but has shape {shape}.{reason}")
