"""A key that makes JAX compile again when users' code has changed what it does.

JAX reuses compiled code for as long as a function or a class is the same object, even if it reads
a global that has since changed. So users' methods are traced again at every call, and the hash
of that trace goes to the compiled function as one more argument. `isolation.py` sees to it that an
array which was changed in place shows in that trace.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pcdyn.core.draws import draws_numbers
from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.isolation import temporary_trace
from pcdyn.core.own_code import own_code

# The code and the traces that are known to draw no random numbers. Only a new one is checked, and
# that is about to be compiled, which takes far longer.
_REPEATABLE: set[tuple[tuple[int, ...], bytes]] = set()


def trace_hash(probe: Callable[..., Any], *trees: Any) -> Hashable:
    """A value that changes whenever ``probe(*trees)`` would compile to other code.

    It is None, and nothing is traced, if the trees hold only the code of libraries.

    Raises:
        InputError: If users' code draws random numbers, which compiling would freeze.
    """
    user_code = own_code(trees)
    if not user_code:
        return None
    traced = trace(probe, *trees)
    # The text of a trace has its operations, but not the values of its arrays.
    digest = hashlib.sha256(str(traced).encode() + _digest_of_constants(traced)).digest()

    key = (tuple(map(id, user_code)), digest)
    if key not in _REPEATABLE:
        if _is_random(traced, retrace=lambda: trace(probe, *trees)):
            raise _frozen_draw_error(user_code)
        _REPEATABLE.add(key)

    if is_traced(_constants(traced)):
        # The code closes over a value of the caller's own `jit` or `grad`. What is compiled for
        # that serves only once, so its key must equal no other.
        return object()
    return digest


def closes_over_tracers(code: Hashable) -> bool:
    """Whether the code with this `trace_hash` reads a value of the caller's `jit` or `grad`."""
    return type(code) is object


def _is_random(traced: jex.ClosedJaxpr, retrace: Callable[[], jex.ClosedJaxpr]) -> bool:
    """Whether tracing the code again gives other numbers, or advances a random generator."""
    return _digest_of_constants(retrace()) != _digest_of_constants(traced) or draws_numbers(retrace)


def trace(function: Callable[..., Any], *args: Any) -> jex.ClosedJaxpr:
    """What a function does now, with the arrays among its arguments left abstract."""

    def call(*args: Any) -> list[Array]:
        # Python's numbers become arrays, or they would be left out of the trace.
        leaves = jax.tree.leaves(function(*args))
        return [jnp.asarray(leaf) for leaf in leaves if eqx.is_array_like(leaf)]

    try:
        with temporary_trace():
            traced, _, _ = eqx.filter_make_jaxpr(call)(*args)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise InputError(
            "A function or a class of your own cannot be compiled. Write it with jax.numpy, using "
            "jnp.where in place of `if`. A recorded input can be Sampled(ts, values)."
        ) from error
    return traced


def equations(jaxpr: jex.Jaxpr) -> Iterator[jex.JaxprEqn]:
    """Every operation, with those inside calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jex.jaxprs_in_params(equation.params):
            yield from equations(inner)


def _constants(traced: jex.ClosedJaxpr) -> list[Any]:
    """The values that a trace holds: the arrays that it closed over, and its literal numbers."""
    return [*traced.consts, *_inner_constants(traced.jaxpr)]


def _inner_constants(jaxpr: jex.Jaxpr) -> Iterator[Any]:
    """The literal numbers in a function, and all the values of the functions that it calls."""
    operands = [operand for equation in jaxpr.eqns for operand in equation.invars]
    for operand in operands + jaxpr.outvars:
        if isinstance(operand, jex.Literal):
            yield operand.val

    for equation in jaxpr.eqns:
        # A function under the user's own `jit` keeps the arrays that it closed over to itself.
        for parameter in _parameters(equation):
            if isinstance(parameter, jex.ClosedJaxpr):
                yield from _constants(parameter)
            elif isinstance(parameter, jex.Jaxpr):
                yield from _inner_constants(parameter)


def _parameters(equation: jex.JaxprEqn) -> Iterator[Any]:
    """An operation's settings, with tuples such as the branches of a `cond` taken apart."""
    for value in equation.params.values():
        yield from value if isinstance(value, tuple) else (value,)


def _digest_of_constants(traced: jex.ClosedJaxpr) -> bytes:
    """A hash of the numbers in a trace, without those that an outer trace keeps abstract."""
    digest = hashlib.sha256()
    for value in _constants(traced):
        if is_traced(value):
            continue
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            # NumPy cannot read a random key, and an outer trace must not capture its bits.
            with jax.ensure_compile_time_eval():
                value = jax.random.key_data(value)
        digest.update(np.asarray(value).tobytes())
    return digest.digest()


def _frozen_draw_error(user_code: tuple[Any, ...]) -> InputError:
    names = sorted({getattr(code, "__name__", type(code).__name__) for code in user_code})
    return InputError(
        f"Your code in {' or '.join(names)} draws random numbers, or gives other numbers at each "
        "call. It runs only when it is compiled, so one draw would serve every step. Draw fixed "
        "values once, outside it. For noise in time, give an input such as Noise or Poisson, "
        "or give a layer a temperature."
    )
