"""Derivatives that are asked about, left out, or refused."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool

from pcdyn.core.errors import InputError

T = TypeVar("T")


def is_differentiated(values: Array) -> Bool[Array, ""]:
    """Whether a derivative with respect to these values is being taken."""
    return _one_if_perturbed(values) > 0


@jax.custom_jvp
def _one_if_perturbed(values: Array) -> Array:
    return jnp.zeros(())


_one_if_perturbed.defjvp(lambda primals, tangents: (jnp.ones(()), jnp.zeros(())))


def constant(function: Callable[[], T]) -> T:
    """Call a function of no arguments, and keep derivatives out of all that it closes over."""
    arrays, rest = eqx.partition(eqx.filter_closure_convert(function), eqx.is_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), rest)()


# JAX transposes a linear operation only if the result of a gradient depends on it.
_undefined = jex.Primitive("undefined_derivative")


def undefined(path: str, recording: Array, tangents: Any) -> Array:
    """The tangent of a spike count: NaN in forward mode, and an error if reverse mode needs it."""
    perturbed = sum(jnp.sum(x.ravel()[:1]) for x in jax.tree.leaves(tangents))
    return jnp.full_like(recording, _undefined.bind(jnp.asarray(perturbed, float), path=path))


def _not_a_number(tangent: Array, path: str) -> Array:
    return jnp.full_like(tangent, jnp.nan)


def _refuse(cotangent: Array, tangent: Any, path: str) -> Any:
    raise InputError(
        f"{path} has no derivative, because a spike is all or nothing. Pass surrogate=5.0 (a width "
        "in mV) to simulate for a biased one, or hold the spikes with jax.lax.stop_gradient."
    )


_undefined.def_impl(_not_a_number)
_undefined.def_abstract_eval(lambda tangent, path: tangent)
mlir.register_lowering(_undefined, mlir.lower_fun(_not_a_number, multiple_results=False))
batching.defvectorized(_undefined)
ad.deflinear2(_undefined, _refuse)


# JAX evaluates a linear operation in forward mode, and transposes it in reverse mode.
_either_way = jex.Primitive("derivative_either_way")
_either_way.multiple_results = True


def linear(forward: Any, reverse: Any, point: Any, tangents: Any, value: T) -> T:
    """The tangent of `value`, which two functions give at `point`: one for each mode.

    Leaves that are not floats have None for a tangent, as do those that `tangents` leaves still.
    """
    arrays, static = eqx.partition(point, eqx.is_array)
    floats = eqx.filter(value, eqx.is_inexact_array)
    arguments, structure = jax.tree.flatten((arrays, tangents))

    def slopes(function: Any, *arguments: Array) -> list[Array]:
        arrays, tangents = structure.unflatten(arguments)
        moving = eqx.filter(arrays, jax.tree.map(lambda _, x: x is not None, arrays, tangents))

        def at(moving: Any) -> list[Array]:
            found = function(eqx.combine(moving, arrays, static))
            return jax.tree.leaves(eqx.filter(found, eqx.is_inexact_array))

        return jax.jvp(at, (moving,), (tangents,))[1]

    results, layout = jax.tree.flatten(floats)
    types = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in results)  # pyright: ignore[reportAttributeAccessIssue]
    ways = {"forward": partial(slopes, forward), "reverse": partial(slopes, reverse)}
    return layout.unflatten(_either_way.bind(*arguments, **ways, types=types))


def _evaluated(*arguments: Array, forward: Any, **_: Any) -> list[Array]:
    return forward(*arguments)


def _transposed(cotangents: Any, *arguments: Any, reverse: Any, **_: Any) -> list[Any]:
    places = [k for k, x in enumerate(arguments) if ad.is_undefined_primal(x)]
    # Leaving out what is not asked for spares the work on it.
    asked = {k: x for k, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def function(tangents: dict[int, Array]) -> dict[int, Array]:
        results = reverse(*(tangents.get(k, x) for k, x in enumerate(arguments)))
        return {k: results[k] for k in asked}

    (found,) = jax.linear_transpose(function, {k: arguments[k].aval for k in places})(asked)
    return [found.get(k) for k in range(len(arguments))]


def _batched(arguments: Any, axes: Any, *, types: Any, **ways: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)
    ways = {name: jax.vmap(way, tuple(axes)) for name, way in ways.items()}
    types = tuple(x.update(shape=(size, *x.shape)) for x in types)
    return _either_way.bind(*arguments, **ways, types=types), [0] * len(types)


def _second_order(arguments: Any, tangents: Any, *, reverse: Any, **_: Any) -> Any:
    moving = {k: x for k, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    at = lambda moved: reverse(*(moved.get(k, x) for k, x in enumerate(arguments)))  # noqa: E731
    return jax.jvp(at, ({k: arguments[k] for k in moving},), (moving,))


_either_way.def_impl(_evaluated)
_either_way.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_either_way, mlir.lower_fun(_evaluated, multiple_results=True))
batching.primitive_batchers[_either_way] = _batched
ad.primitive_transposes[_either_way] = _transposed
ad.primitive_jvps[_either_way] = _second_order
