"""Whether a user's method treats each neuron, or each synapse, on its own.

The method is traced on arrays of a symbolic length n. It is elementwise if that axis runs through
every operation whole, and nothing moves along it.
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

from pcdyn.core.compiling import equations

# These keep the shape of an array, and yet mix its entries.
_MIXING = ("conv_", "fft", "pad", "reduce_window", "rev", "scatter", "sort", "pure_callback")
# These may look entries up in their first argument.
_LOOKUPS = ("gather", "call_hi_primitive")


def is_elementwise(method: Callable[..., Any], *args: Any) -> bool:
    """Trace `method`, with every array among `args` that is not a scalar given the length n."""
    (n,) = export.symbolic_shape("n")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((n,) * bool(x.ndim), x.dtype), args)
    try:
        with _cycles_collected():
            traced = jax.make_jaxpr(lambda *args: jax.tree.map(jnp.asarray, method(*args)))(*shapes)
    except Exception:  # It needs to know the length, or has an array of its own of another length.
        return False
    fits = all(x.shape in ((), (n,)) for x in traced.out_avals)  # pyright: ignore[reportAttributeAccessIssue]
    return fits and all(_keeps_axis(equation, n) for equation in equations(traced.jaxpr))


@contextmanager
def _cycles_collected() -> Iterator[None]:
    """With symbolic shapes JAX leaves its traces in reference cycles, which are freed here.

    They would keep its copies of users' arrays alive, and so hide a change in place. While the
    collector is off they all stay young, which spares a pass over everything in memory.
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
    """Whether a function of one number computes its result from that number."""
    try:  # `vmap` refuses to leave out an axis that the result has.
        jax.eval_shape(jax.vmap(function, out_axes=None), jnp.ones(2))
    except ValueError:
        return True
    return False


def _keeps_axis(equation: jex.JaxprEqn, n: Any) -> bool:
    def lengths(variables: Any) -> list[list[Any]]:
        return [list(filter(export.is_symbolic_dim, _shape(x))) for x in variables]

    name, given, made = equation.primitive.name, lengths(equation.invars), lengths(equation.outvars)
    if name == "dim_as_value" or export.is_symbolic_dim(equation.params.get("length", 0)):
        return False
    if any(axes not in ([], [n]) for axes in made):
        return False
    if any(True for _ in jex.jaxprs_in_params(equation.params)) and not name.startswith("scatter"):
        return True
    if not any(given):
        return name == "broadcast_in_dim" or not any(made)
    if name.startswith("cum"):
        return not export.is_symbolic_dim(_shape(equation.outvars[0])[equation.params["axis"]])
    return all(made) and not name.startswith(_MIXING) and not (name in _LOOKUPS and given[0])


def _shape(variable: Any) -> tuple[Any, ...]:
    return getattr(variable.aval, "shape", ())
