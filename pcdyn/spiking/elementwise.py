"""Whether a user's method treats each neuron, or each synapse, on its own.

The method is traced on arrays of a symbolic length n. It is elementwise if that axis runs through
every operation whole, and nothing moves along it.

The kernel relies on this test, and cannot tell for itself: it traces a method on scalars, where a
mean or a sort looks like any elementwise function.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jax import export
from jaxtyping import Array

from pcdyn.core import internals
from pcdyn.core.compiling import equations

# These keep the shape of an array, and yet mix its entries.
_MIXING = ("conv_", "fft", "pad", "reduce_window", "rev", "scatter", "sort", "pure_callback")
# These may look entries up in their first argument.
_LOOKUPS = ("gather", internals.HIGH_LEVEL_PRIMITIVE)


def is_elementwise(method: Callable[..., Any], *args: Any) -> bool:
    """Trace `method`, with every array among `args` that is not a scalar given the length n."""
    (n,) = export.symbolic_shape("n")

    def with_length_n(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((n,) if array.ndim else (), array.dtype)

    def giving_arrays(*args: Any) -> Any:
        return jax.tree.map(jnp.asarray, method(*args))

    shapes = jax.tree.map(with_length_n, args)
    try:
        with _cycles_collected():
            traced = jax.make_jaxpr(giving_arrays)(*shapes)
    except Exception:  # It needs to know the length, or has an array of its own of another length.
        return False
    if any(_shape(result) not in ((), (n,)) for result in traced.jaxpr.outvars):
        return False
    return all(_keeps_axis(equation, n) for equation in equations(traced.jaxpr))


@contextmanager
def _cycles_collected() -> Iterator[None]:
    """With symbolic shapes JAX leaves its traces in reference cycles, which are freed here.

    JAX reuses its copy of a NumPy array for as long as any trace holds it. If this one lingered,
    and the user then changed such an array in place, the next run would get the old values. See
    `core/isolation.py`.

    While the collector is off, all new objects stay in its youngest generation. So collecting that
    one is enough, which spares a pass over everything in memory.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


def depends_on_argument(function: Callable[[Array], Any]) -> bool:
    """Whether a function of one number computes its result from that number.

    This judges its code and not its values, so ``0 * x`` depends on x. It tells a conductance from
    a current, and nonlinear equations from linear ones, even while their parameters are traced.
    """
    try:  # `vmap` refuses to leave out an axis that the result has.
        jax.eval_shape(jax.vmap(function, out_axes=None), jnp.ones(2))
    except ValueError:
        return True
    return False


def _keeps_axis(equation: jex.JaxprEqn, n: Any) -> bool:
    """Whether one operation leaves each entry along the symbolic axis where it is, and apart."""
    name = equation.primitive.name
    argument_axes = [_symbolic_axes(argument) for argument in equation.invars]
    result_axes = [_symbolic_axes(result) for result in equation.outvars]

    uses_length = name == internals.AXIS_LENGTH_PRIMITIVE
    loops_over_entries = export.is_symbolic_dim(equation.params.get("length", 0))
    changes_length = any(axes not in ([], [n]) for axes in result_axes)
    if uses_length or loops_over_entries or changes_length:
        return False

    # A call, a branch or a loop is judged by the operations inside it. A scatter has some too, but
    # those only say how it combines values.
    inner_functions = list(jex.jaxprs_in_params(equation.params))
    if inner_functions and not name.startswith("scatter"):
        return True

    if not any(argument_axes):
        # Only a broadcast may make the axis. Anything else, such as `arange`, tells entries apart.
        return name == "broadcast_in_dim" or not any(result_axes)
    if name.startswith("cum"):  # Such as `cumsum`, which may run along any other axis.
        running_axis = _shape(equation.outvars[0])[equation.params["axis"]]
        return not export.is_symbolic_dim(running_axis)
    reduces = not all(result_axes)
    looks_up_entries = name in _LOOKUPS and bool(argument_axes[0])
    return not (reduces or looks_up_entries or name.startswith(_MIXING))


def _symbolic_axes(variable: Any) -> list[Any]:
    return [length for length in _shape(variable) if export.is_symbolic_dim(length)]


def _shape(variable: Any) -> tuple[Any, ...]:
    return getattr(variable.aval, "shape", ())
