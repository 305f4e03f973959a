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
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.parameters import parameters
from pcdyn.core.paths import path_of
from pcdyn.spiking.connectivity import Shape, SliceShape, first_unit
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


def owners_of(part: Any, wiring: Wiring) -> dict[str, Owner]:
    """The owner of each array in a part of a projection, by path. Single numbers have none.

    The part is a rule, a kind of synapse, short-term plasticity, or the array `plasticity`.
    """
    owners = {}
    for path, value in array_parameters(part).items():
        choice = _choice(part, path, wiring)
        owners[path] = _owner(_name(part, path), value.shape, choice, wiring)
        if owners[path] is None:
            raise _misshapen(_name(part, path), value.shape, choice, wiring)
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
        choice = _choice(part, path, wiring)
        owner = _owner(_name(part, path), value.shape, choice, wiring)
        if owner is None:  # It may be for the whole population already.
            return value
        for other in _fitting_cells(value.shape, sizes):
            if other != owner and other in choice.owners and _is_sliced(other, slices):
                raise _ambiguous(_name(part, path), value.size, [owner, other])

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


def _name(part: Any, path: str) -> str:
    return f"{type(part).__name__}'s {path}" if path else "plasticity"


def _is_sliced(owner: Owner, slices: tuple[Shape, Shape]) -> bool:
    return isinstance(slices[0 if owner == "source" else 1], SliceShape)


def _fitting_cells(shape: tuple[int, ...], sizes: tuple[int, int]) -> list[Owner]:
    """Whether an array could be for so many sources, or for so many targets."""
    n_sources, n_targets = sizes
    size = math.prod(shape)
    is_row = len(shape) == 2 and shape[0] == 1 and size > 1
    is_column = len(shape) == 2 and shape[1] == 1 and size > 1
    fitting: list[Owner] = []
    if size == n_targets and not is_row:
        fitting.append("target")
    if size == n_sources and not is_column:
        fitting.append("source")
    return fitting


def _owner(name: str, shape: tuple[int, ...], choice: _Choice, wiring: Wiring) -> Any:
    """The allowed owner for which an array has the right shape, or None. A guess is refused."""
    if "weight" in choice.owners and shape == dense_shape(wiring):
        return "weight"
    fitting = _fitting_cells(shape, (wiring.n_sources, wiring.n_targets))
    if shape == (wiring.weights.size,):
        fitting.insert(0, "weight")
    fitting = [owner for owner in fitting if owner in choice.owners]

    # A run sees a traced wiring, but the circuit has passed this test when it was built.
    if len(fitting) > 1 and not is_traced(wiring):
        sources, targets = wiring.pairs(np)
        entries = {"weight": np.arange(len(sources)), "target": targets, "source": sources}
        if any((entries[owner] != entries[fitting[0]]).any() for owner in fitting):
            raise _ambiguous(name, math.prod(shape), fitting)
    return fitting[0] if fitting else None


def _ambiguous(name: str, size: int, owners: Sequence[str]) -> InputError:
    return InputError(
        f"{name} has {size} values, which could be one for each {' or each '.join(owners)}. Give "
        f"the shape ({size}, 1) for targets, (1, {size}) for sources, or a [target, source] matrix."
    )


def _misshapen(name: str, shape: tuple[int, ...], choice: _Choice, wiring: Wiring) -> InputError:
    counts = {"weight": wiring.weights.size, "target": wiring.n_targets, "source": wiring.n_sources}
    forms = ["one number", *(f"one for each {owner} ({counts[owner]})" for owner in choice.owners)]
    reason = f" {choice.reason}." if choice.reason else ""
    return InputError(f"{name} must be {', or '.join(forms)}, but has shape {shape}.{reason}")
