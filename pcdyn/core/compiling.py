"""Compiled code that never outlives the users' code that it was traced from.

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
    own = own_code(trees)
    if not own:
        return None
    traced = trace(probe, *trees)
    values = _digest_of_constants(traced)
    digest = hashlib.sha256(str(traced).encode() + values).digest()

    key = (tuple(map(id, own)), digest)
    if key not in _REPEATABLE:
        differs = _digest_of_constants(trace(probe, *trees)) != values
        if differs or draws_numbers(lambda: trace(probe, *trees)):
            raise _frozen_draw(own)
        _REPEATABLE.add(key)
    return object() if is_traced(_constants(traced)) else digest


def trace(function: Callable[..., Any], *args: Any) -> jex.ClosedJaxpr:
    """What a function does now, with the arrays among its arguments left abstract."""

    def call(*args: Any) -> list[Any]:
        return list(map(jnp.asarray, filter(eqx.is_array_like, jax.tree.leaves(function(*args)))))

    try:
        with temporary_trace():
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


def _digest_of_constants(traced: jex.ClosedJaxpr) -> bytes:
    """A hash of the numbers in a trace, without those that an outer trace keeps abstract."""
    digest = hashlib.sha256()
    for value in _constants(traced):
        if is_traced(value):
            continue
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                value = jax.random.key_data(value)
        digest.update(np.asarray(value).tobytes())
    return digest.digest()


def _frozen_draw(own: tuple[Any, ...]) -> InputError:
    names = sorted({getattr(code, "__name__", type(code).__name__) for code in own})
    return InputError(
        f"Your code in {' or '.join(names)} draws random numbers, or gives other numbers at each "
        "call. It runs only when it is compiled, so one draw would serve every step. Draw fixed "
        "values once, outside it. For noise in time, give an input such as Noise or Poisson, "
        "or give a layer a temperature."
    )
