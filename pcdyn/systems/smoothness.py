"""Refuses a `through` function that is too rough for the time derivatives that a part reads.

Where such a function jumps, its derivative shows nothing, and so the part would miss an impulse.
"""

import contextlib
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pcdyn.core.continuous.undeclared_jumps import find_jump
from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.inputs import Function
from pcdyn.core.isolation import isolated
from pcdyn.core.model_input import differentiated
from pcdyn.systems.network import SHAPE_ERRORS, Network
from pcdyn.systems.ports import Port, Shape

# Nothing says how large a signal gets, and a search sees only jumps that are large for its range.
_RANGES = (1.0, 1e2, 1e4)
# From afar, the rounding in a steep rise can look like a jump. So a closer search follows.
_ZOOM = 100


def refuse_rough_functions(network: Network, port: Port, order: int) -> None:
    """Check the functions on the way to a port, of which a part reads `order` terms."""
    for term in port.terms:
        if term.through is None or is_traced(term):
            continue
        is_rough = False
        # Only a run tells the shape in which a function takes an input of the system.
        with contextlib.suppress(*SHAPE_ERRORS):
            is_rough = _has_jump(term.through, network.shape(network.source(term)), order)
        if not is_traced(is_rough) and is_rough:
            raise InputError(
                f'A generalised layer reads time derivatives of "{term.path}" through a function '
                "that jumps or bends too sharply for them. Order 2 can take a kink, and no order a "
                "jump. Use a smooth function, such as jnp.tanh or jax.nn.softplus."
            )


@eqx.filter_jit
def _has_jump(through: Callable[[Array], Array], shape: Shape, order: int) -> Bool[Array, ""]:
    """Whether any of a function's terms but the highest jumps along a line through 0."""
    # The units differ irregularly, so that a function of their differences changes along it too.
    direction = (2 + jnp.cos(jnp.arange(math.prod(shape))).reshape(shape)) / 3
    along_line = differentiated(Function(lambda x: isolated(through)(x * direction)), order)

    def within(extent: Float[Array, ""]) -> Bool[Array, ""]:
        is_suspect, place = find_jump(along_line, -extent, extent)
        is_confirmed, _ = find_jump(along_line, place - extent / _ZOOM, place + extent / _ZOOM)
        return is_suspect & is_confirmed

    return jax.lax.map(within, jnp.array(_RANGES)).any()
