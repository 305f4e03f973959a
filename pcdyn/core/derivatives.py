"""Derivatives that are asked about, left out, refused, or taken differently in each mode.

JAX makes a reverse derivative in two steps. It first traces the forward derivative, which is linear
in the tangents, and then transposes that trace. So a linear operation with its own transpose rule
can do one thing in forward mode and another in reverse mode. Two such operations are defined here.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from pcdyn.core.errors import InputError
from pcdyn.core.internals import is_symbolic_zero, linear_argument_type, new_primitive

T = TypeVar("T")
TangentMap = Callable[..., list[Array]]
"""From the arrays of a point and then their tangents, to the tangents of some results."""


def is_differentiated(values: Array) -> Bool[Array, ""]:
    """Whether a derivative with respect to these values is being taken."""
    return _one_if_perturbed(values) > 0


@jax.custom_jvp
def _one_if_perturbed(values: Array) -> Array:
    """This is 0. Under a derivative JAX calls the rule below instead, which gives 1."""
    return jnp.zeros(())


_one_if_perturbed.defjvp(lambda primals, tangents: (jnp.ones(()), jnp.zeros(())))


def constant(function: Callable[[], T]) -> T:
    """Call a function of no arguments, and keep derivatives out of all that it closes over."""
    return without_derivatives(eqx.filter_closure_convert(function))()


def without_derivatives(tree: T) -> T:
    """`jax.lax.stop_gradient` for a tree whose leaves are not all arrays."""
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), rest)


# A derivative that does not exist.


def undefined_tangent(path: str, recording: Array, tangents: PyTree) -> Array:
    """The tangent of a spike count: NaN in forward mode, and an error if reverse mode needs it.

    JAX transposes an operation only if the gradient depends on it. So a loss may record spikes,
    as long as it does not use them.
    """
    # One entry of each tangent is enough to make the operation depend on them all.
    link = sum(jnp.sum(tangent.ravel()[:1]) for tangent in jax.tree.leaves(tangents))
    (not_a_number,) = _undefined.bind(jnp.asarray(link, float), path=path)
    return jnp.full_like(recording, not_a_number)


def _refuse_transpose(cotangents: Sequence[Any], tangent: Any, *, path: str) -> list[None]:
    if is_symbolic_zero(cotangents[0]):
        return [None]
    raise InputError(
        f"{path} has no derivative, because a spike is all or nothing. Pass surrogate=5.0 (a width "
        "in mV) to simulate for a biased one, or hold the spikes with jax.lax.stop_gradient."
    )


def _undefined_batched(arguments: Sequence[Array], axes: Sequence[int], *, path: str) -> Any:
    return _undefined.bind(*arguments, path=path), axes


def _undefined_jvp(arguments: Sequence[Array], tangents: Sequence[Array], *, path: str) -> Any:
    return _undefined.bind(*arguments, path=path), _undefined.bind(*tangents, path=path)


_undefined = new_primitive(
    "undefined_derivative",
    evaluate=lambda tangent, path: [jnp.full_like(tangent, jnp.nan)],
    result_shapes=lambda tangent, path: [tangent],
    batch=_undefined_batched,
    jvp=_undefined_jvp,
    transpose=_refuse_transpose,
)


# A derivative that comes from another function in each mode.


class IrreversibleError(Exception):
    """Raised by a `Modes.reverse` that cannot serve after all, so that `general` takes over."""


class Modes(NamedTuple):
    """Three functions that give the same value, each to be differentiated in its own way.

    Attributes:
        forward: For forward mode.
        reverse: For reverse mode.
        general: For higher derivatives, so it must be ordinary JAX.
        max_members: For a `vmap` over more members than this, `general` serves in reverse mode.
    """

    forward: Callable[..., Any]
    reverse: Callable[..., Any]
    general: Callable[..., Any]
    max_members: float = math.inf

    def transformed(self, transform: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "Modes":
        """The same with each function transformed."""
        forward, reverse, general = map(transform, [self.forward, self.reverse, self.general])
        return Modes(forward, reverse, general, self.max_members)


def tangent_by_mode(modes: Modes, point: PyTree, tangents: PyTree, value: T) -> T:
    """The tangent of a value that several functions compute alike, for a custom JVP rule.

    Args:
        modes: The functions.
        point: Their argument.
        tangents: Its tangents, with None for each leaf that is held still.
        value: What they give at that point.

    Returns:
        The tangents of `value`, with None for each leaf that is not a float.
    """
    arrays, static = eqx.partition(point, eqx.is_array)
    arguments, argument_structure = jax.tree.flatten((arrays, tangents))
    results, result_structure = jax.tree.flatten(eqx.filter(value, eqx.is_inexact_array))

    def result_tangents(function: Callable[[Any], T], *arguments: Array) -> list[Array]:
        arrays, tangents = argument_structure.unflatten(arguments)
        is_perturbed = jax.tree.map(lambda _, tangent: tangent is not None, arrays, tangents)

        def float_results(perturbed: PyTree) -> list[Array]:
            found = function(eqx.combine(perturbed, arrays, static))
            return jax.tree.leaves(eqx.filter(found, eqx.is_inexact_array))

        return jax.jvp(float_results, (eqx.filter(arrays, is_perturbed),), (tangents,))[1]

    found = _by_mode.bind(
        *arguments,
        tangent_maps=modes.transformed(lambda function: partial(result_tangents, function)),
        shapes=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results),
    )
    return result_structure.unflatten(found)


def _with_replaced(arguments: Sequence[Any], replacements: dict[int, Array]) -> list[Any]:
    return [replacements.get(position, x) for position, x in enumerate(arguments)]


def _by_mode_transpose(
    cotangents: Sequence[Any], *arguments: Any, tangent_maps: Modes, **_: Any
) -> list[Array | None]:
    """Reverse mode: the transpose of a function that is linear in the tangents."""
    types = {k: linear_argument_type(x) for k, x in enumerate(arguments)}
    tangent_types = {k: x for k, x in types.items() if x is not None}
    point = [None if k in tangent_types else x for k, x in enumerate(arguments)]
    # Leaving out the results that the loss does not use spares the work on them.
    used = {k: x for k, x in enumerate(cotangents) if not is_symbolic_zero(x)}

    def pull_back(tangent_map: TangentMap, point: list[Any], used: dict[int, Array]) -> Any:
        def used_results(tangents: dict[int, Array]) -> dict[int, Array]:
            results = tangent_map(*_with_replaced(point, tangents))
            return {k: results[k] for k in used}

        return jax.linear_transpose(used_results, tangent_types)(used)[0]

    in_general = partial(pull_back, tangent_maps.general)

    # A derivative of the gradient itself, as in a Hessian, goes through `general`.
    @eqx.filter_custom_jvp
    def gradient(point: list[Any], used: dict[int, Array]) -> Any:
        if tangent_maps.max_members >= 1:  # Each `vmap` has divided it by its size.
            with contextlib.suppress(IrreversibleError):
                return pull_back(tangent_maps.reverse, point, used)
        return in_general(point, used)

    gradient.def_jvp(partial(eqx.filter_jvp, in_general))
    found = gradient(point, used)
    return [found.get(k) for k in range(len(arguments))]


def _by_mode_batched(
    arguments: Sequence[Array],
    axes: Sequence[int | None],
    *,
    tangent_maps: Modes,
    shapes: tuple[jax.ShapeDtypeStruct, ...],
) -> tuple[list[Array], list[int]]:
    """Under `vmap`, all the functions are batched, and the choice between them stays open."""
    pairs = zip(arguments, axes, strict=True)
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    batched = tangent_maps.transformed(partial(jax.vmap, in_axes=tuple(axes)))
    results = _by_mode.bind(
        *arguments,
        tangent_maps=batched._replace(max_members=batched.max_members / max(size, 1)),
        shapes=tuple(jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in shapes),
    )
    return results, [0] * len(shapes)


def _by_mode_jvp(
    arguments: Sequence[Array], tangents: Sequence[Any], *, tangent_maps: Modes, **_: Any
) -> Any:
    """A second derivative."""
    nonzero = {k: x for k, x in enumerate(tangents) if not is_symbolic_zero(x)}

    def results(perturbed: dict[int, Array]) -> list[Array]:
        return tangent_maps.general(*_with_replaced(arguments, perturbed))

    return jax.jvp(results, ({k: arguments[k] for k in nonzero},), (nonzero,))


_by_mode = new_primitive(
    "derivative_by_mode",
    evaluate=lambda *arguments, tangent_maps, **_: tangent_maps.forward(*arguments),
    result_shapes=lambda *_, shapes, **__: shapes,
    batch=_by_mode_batched,
    jvp=_by_mode_jvp,
    transpose=_by_mode_transpose,
)
