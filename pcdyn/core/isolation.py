"""Calling users' code so that compiled code holds none of JAX's copies of their arrays.

JAX converts a NumPy array once, and hands out that copy for as long as any trace holds it. A cached
trace would thus hide every later change in place. So users' code is traced on its own, in a trace
that is dropped at once, and what goes into the cached trace has arrays that are pcdyn's.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, cast

import equinox as eqx
import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np

from pcdyn.core.faults import is_traced
from pcdyn.core.own_code import own_code

P = ParamSpec("P")
T = TypeVar("T")

_IS_TEMPORARY: ContextVar[bool] = ContextVar("is_temporary", default=False)


@contextmanager
def temporary_trace() -> Iterator[None]:
    """Declare that what is traced here is dropped at once, so that it needs no isolation."""
    token = _IS_TEMPORARY.set(True)
    try:
        yield
    finally:
        _IS_TEMPORARY.reset(token)


def isolated(function: Callable[P, T]) -> Callable[P, T]:
    """A function or a module that a user gave, made safe to call in compiled code."""
    if _IS_TEMPORARY.get() or not own_code(function):
        return function
    return functools.partial(call_isolated, function)


def isolated_method(method: Callable[P, T]) -> Callable[P, T]:
    """A method of a user's class, made safe to call in compiled code. Its signature stays."""

    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        return call_isolated(method, *args, **kwargs)

    wrapper.is_isolated = True  # pyright: ignore[reportAttributeAccessIssue]
    return wrapper


def call_isolated(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a function. Under `jit`, the trace gets fresh copies of the arrays that it reads."""
    if _IS_TEMPORARY.get() or not _is_compiling():
        return function(*args, **kwargs)

    # What the function returns besides traced values. `make_jaxpr` cannot pass those on.
    untraced: Any = None
    key_order: list[Any] | None = None

    def call() -> Any:
        nonlocal untraced, key_order
        # A method may assign into its flow, which must not let the inner trace's values out.
        own_args = [copy.copy(arg) if isinstance(arg, dict) else arg for arg in args]
        result = function(*own_args, **kwargs)
        # JAX sorts a dictionary's keys, and the order of variables has a meaning.
        key_order = list(result) if type(result) is dict else None
        tracers, untraced = eqx.partition(result, is_traced)
        return tracers

    with temporary_trace():
        trace, shapes = jax.make_jaxpr(call, return_shape=True)()
    if not all(map(_is_plain_value, jax.tree.leaves(untraced))):
        # Any other object, such as a closure, may hide values of the inner trace.
        return function(*args, **kwargs)

    # Running a copy of the inner trace writes its operations into the caller's.
    computed = jex.jaxpr_as_fun(_copied(trace))()
    tracers = jax.tree.unflatten(jax.tree.structure(shapes), computed)
    result: Any = eqx.combine(tracers, jax.tree.map(_copied, untraced))
    if key_order is not None:
        result = {key: result[key] for key in key_order}
    return cast(T, result)


def fresh_view(value: T) -> T:
    """A NumPy array as a new object with the same data. Anything else passes unchanged.

    JAX knows an array by its identity, and keeps one copy of it for both precisions. So an array
    that a float64 `jit` has closed over crashes in float32, unless JAX only ever sees views of it.
    """
    return cast(T, value.view()) if isinstance(value, np.ndarray) else value


def _is_compiling() -> bool:
    """Whether operations are being recorded, as under `jit`. Even a constant is then traced."""
    return is_traced(jnp.zeros(()))


def _is_plain_value(leaf: Any) -> bool:
    return isinstance(leaf, str) or eqx.is_array_like(leaf)


def _copied(node: Any) -> Any:
    """A trace, or any part of one, with a new copy of each NumPy array."""
    if isinstance(node, np.ndarray):
        return node.copy()
    if isinstance(node, jex.Literal):
        return jex.Literal(_copied(node.val), node.aval)
    if isinstance(node, jex.ClosedJaxpr):
        return jex.ClosedJaxpr(_copied_body(node.jaxpr), _copied(node.consts))
    if isinstance(node, jex.Jaxpr):
        return _copied_body(node)
    if type(node) in (list, tuple):
        return type(node)(map(_copied, node))
    return node


def _copied_body(jaxpr: jex.Jaxpr) -> jex.Jaxpr:
    equations = []
    for equation in jaxpr.eqns:
        # The bodies of loops, branches and calls are among the parameters.
        params = {name: _copied(value) for name, value in equation.params.items()}
        equations.append(equation.replace(invars=_copied(equation.invars), params=params))
    return jaxpr.replace(eqns=equations, outvars=_copied(jaxpr.outvars))
