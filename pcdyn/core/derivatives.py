"""Derivatives that are asked about, left out, or refused."""

from collections.abc import Callable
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
