"""Compiled code that never outlives the users' code that it was traced from.

JAX reuses compiled code for as long as a function or a class is the same object, even if it reads
a global that has since changed. So users' methods are traced again at every call, and the `stamp`
of that trace goes to the compiled function as one more argument.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced

_LIBRARIES = {"builtins", "collections", "diffrax", "equinox", "functools", "jax", "optax", "pcdyn"}


def stamp(probe: Callable[..., Any], *trees: Any) -> Hashable:
    """A value that changes whenever ``probe(*trees)`` would compile to other code.

    It is None, and nothing is traced, if the trees hold only the code of libraries.
    """
    if not has_own_code(trees):
        return None
    traced = trace(probe, *trees)
    literals = [x for step in equations(traced.jaxpr) for x in step.invars] + traced.jaxpr.outvars
    constants = [*traced.consts, *(x.val for x in literals if isinstance(x, jex.Literal))]
    if is_traced(constants):
        return object()
    digest = hashlib.sha256(str(traced).encode())
    for x in constants:
        is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(x) if is_key else x).tobytes())
    return digest.digest()


def trace(function: Callable[..., Any], *args: Any) -> jex.ClosedJaxpr:
    """What a function does now, with the arrays among its arguments left abstract."""

    def call(*args: Any) -> list[Any]:
        return list(map(jnp.asarray, filter(eqx.is_array_like, jax.tree.leaves(function(*args)))))

    try:
        return eqx.filter_make_jaxpr(call)(*args)[0]
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise InputError(
            "A function or a class of your own cannot be compiled. Write it with jax.numpy, using "
            "jnp.where in place of `if`. A recorded input can be Sampled(ts, values)."
        ) from error


def equations(jaxpr: jex.Jaxpr) -> Iterator[jex.JaxprEqn]:
    """Every operation, with those inside calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jex.jaxprs_in_params(equation.params):
            yield from equations(inner)


def has_own_code(tree: Any) -> bool:
    """Whether a pytree holds a class or a function that is not a library's."""
    leaves, structure = jax.tree.flatten(tree)
    return _holds_own_code(structure, *filter(callable, leaves))


@functools.lru_cache(1024)
def _holds_own_code(*pending: Any) -> bool:
    stack, seen = list(pending), {}
    while stack:
        if id(thing := stack.pop()) in seen:
            continue
        seen[id(thing)] = thing
        if isinstance(thing, jax.tree_util.PyTreeDef):
            stack += [*thing.children(), *filter(callable, jax.tree.leaves(thing.node_data()))]
        elif (getattr(thing, "__module__", None) or "").partition(".")[0] not in _LIBRARIES:
            return True
        else:  # A library's function may wrap a user's, as an optimiser does its schedule.
            held = [cell.cell_contents for cell in getattr(thing, "__closure__", None) or ()]
            if isinstance(thing, functools.partial):
                held = [thing.func, thing.args, thing.keywords]
            stack += filter(callable, jax.tree.leaves(held, is_leaf=callable))
    return False
