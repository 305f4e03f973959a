"""Refuses a user's function that is too rough for the time derivatives that a part reads.

Where such a function jumps, its derivative shows nothing, and so the part would miss an impulse.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, PyTree

from pcdyn.core.continuous.flat import Scalar
from pcdyn.core.continuous.undeclared_jumps import find_jump
from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.holding import holding
from pcdyn.core.inputs import Function
from pcdyn.core.model import AbstractModel
from pcdyn.core.model_input import differentiated
from pcdyn.core.outputs import Output
from pcdyn.core.own_code import own_code
from pcdyn.systems.dependence import Equations, observables, slopes
from pcdyn.systems.network import SHAPE_ERRORS, Network
from pcdyn.systems.signals import Kind, Signal

# Nothing says how large a signal gets, and a search sees only jumps that are large for its range.
_RANGES = (1.0, 1e2, 1e4)
# From afar, the rounding in a steep rise can look like a jump. So a closer search follows.
_ZOOM = 100


def refuse_rough_signal(network: Network, signal: Signal, order: int) -> None:
    """Check the user's code that gives a signal, of which `order` terms are read."""
    if signal.kind is Kind.PORT:
        for term in filter(_holds_chosen_code, network.port_of(signal).terms):
            value = network.zeros(network.source(term))
            what = f'The function on "{term.path}"'
            _refuse_if_rough(what, eqx.Partial(Output.of, term), value, order)

    elif signal.kind is not Kind.VARIABLE and _holds_chosen_code(network.parts[signal.part]):
        is_slope = signal.kind is Kind.SLOPE
        equations = slopes if is_slope else observables
        result = eqx.Partial(_result, equations, network.parts[signal.part], signal.name)
        arguments = jax.tree.map(network.zeros, network.arguments[signal.part])
        what = f"The slope of {signal.path}" if is_slope else signal.path
        _refuse_if_rough(what, result, arguments, order)


def _holds_chosen_code(tree: Any) -> bool:
    """Whether a user has written any of its code, or given it a function such as `jnp.sign`."""
    return bool(own_code(tree)) or any(map(callable, jax.tree.leaves(tree)))


def _result(equations: Equations, part: AbstractModel, path: str, arguments: Any) -> Array:
    with holding(part):
        return equations(part, *arguments)[path]


def _refuse_if_rough(
    what: str, function: Callable[[Any], Array], example: PyTree[Array], order: int
) -> None:
    # Under a JAX transformation there is no answer yet.
    if is_traced((function, example)):
        return
    try:
        jax.eval_shape(lambda: function(example))
    except SHAPE_ERRORS:  # Only a run tells the shape in which it takes an input of the system.
        return
    is_rough = _has_jump(function, example, order)
    if not is_traced(is_rough) and is_rough:
        raise InputError(
            f"{what} jumps or bends too sharply for the time derivatives that a generalised layer "
            "reads. Use a lower order, or a smooth function such as jnp.tanh or jax.nn.softplus."
        )


@eqx.filter_jit
def _has_jump(
    function: Callable[[Any], Array], example: PyTree[Array], order: int
) -> Bool[Array, ""]:
    """Whether any of a function's terms but the highest jumps along a line through 0."""
    vector, unravel = ravel_pytree(example)
    # The units differ irregularly, so that a function of their differences changes along it too.
    direction = (2 + jnp.cos(jnp.arange(vector.size))) / 3
    along_line = differentiated(Function(lambda x: function(unravel(x * direction))), order)

    def search(centre: Scalar, extent: Scalar) -> tuple[Scalar, Bool[Array, ""]]:
        has_jump, place = find_jump(along_line, centre - extent, centre + extent)
        return place, has_jump

    def within(extent: Scalar) -> Bool[Array, ""]:
        # As a loop, the two searches are compiled once.
        _, have_jump = jax.lax.scan(search, jnp.zeros(()), jnp.stack([extent, extent / _ZOOM]))
        return have_jump.all()

    return jax.lax.map(within, jnp.array(_RANGES)).any()
