"""Compiled code that never outlives the users' code that it was traced from.

JAX reuses compiled code for as long as a function or a class is the same object, even if it reads
a global that has since changed. So users' methods are traced again at every call, and the `stamp`
of that trace goes to the compiled function as one more argument.
"""

import functools
import gc
import hashlib
import weakref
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
    if not (own := own_code(trees)):
        return None
    if any(map(_is_stale, _arrays_near(own))):
        jax.clear_caches()
        gc.collect()
        if any(map(_is_stale, _arrays_near(own))):
            raise InputError(
                "JAX holds an old copy of an array that was changed in place. Copy it."
            )
    traced = trace(probe, *trees)
    if is_traced(constants := _constants(traced)):
        return object()
    digest = hashlib.sha256(str(traced).encode())
    for x in constants:
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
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


def _constants(traced: jex.ClosedJaxpr) -> list[Any]:
    used = [x for step in equations(traced.jaxpr) for x in step.invars] + traced.jaxpr.outvars
    return [*traced.consts, *(x.val for x in used if isinstance(x, jex.Literal))]


def own_code(tree: Any) -> tuple[Any, ...]:
    """The classes and functions in a pytree that are not a library's."""
    leaves, structure = jax.tree.flatten(tree)
    return _own_code(structure, *filter(callable, leaves))


@functools.lru_cache(1024)
def _own_code(*pending: Any) -> tuple[Any, ...]:
    stack, seen, own = list(pending), {}, []
    while stack:
        if id(thing := stack.pop()) in seen:
            continue
        seen[id(thing)] = thing
        if isinstance(thing, jax.tree_util.PyTreeDef):
            stack += [*thing.children(), *filter(callable, jax.tree.leaves(thing.node_data()))]
        elif (getattr(thing, "__module__", None) or "").partition(".")[0] not in _LIBRARIES:
            own.append(thing)
            if isinstance(thing, type):
                stack += [*thing.__bases__, *filter(callable, vars(thing).values())]
        else:  # A library's function may wrap a user's, as an optimiser does its schedule.
            held = _enclosed(thing)
            if isinstance(thing, functools.partial):
                held = [thing.func, thing.args, thing.keywords]
            stack += filter(callable, jax.tree.leaves(held, is_leaf=callable))
    return tuple(own)


def _enclosed(function: Any) -> list[Any]:
    return gc.get_referents(*getattr(function, "__closure__", None) or ())


def _arrays_near(own: tuple[Any, ...]) -> list[np.ndarray]:
    """The NumPy arrays among the globals, closures and attributes of code, or in a dict there."""
    spaces = [getattr(thing, name, {}) for thing in own for name in ("__globals__", "__dict__")]
    near = [x for space in {id(x): x for x in spaces}.values() for x in space.values()]
    near += [x for function in own for x in _enclosed(function)]
    near += [x for table in near if type(table) is dict for x in table.values()]
    return [x for x in near if type(x) is np.ndarray]


def _is_stale(array: np.ndarray) -> bool:
    """Whether an array was changed in place since JAX rounded it, which JAX does only once."""
    if array.dtype.kind not in "iuf" or not weakref.getweakrefcount(array):
        return False
    copies = _constants(jax.make_jaxpr(lambda x: x + array)(0))
    return any(not np.array_equal(x, array.astype(x.dtype), equal_nan=True) for x in copies)
