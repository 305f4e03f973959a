"""One Euler step of a damped model, in which friction is implicit, as a circuit takes it.

The change solves move = dt (slope + coasting(move)). Both terms are divided by the mass, and with a
tiny one their derivatives by it are huge and nearly cancel. So the derivative is taken from that
equation multiplied through by the mass, where nothing cancels.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from pcdyn.core.continuous.structure import Quotient, as_quotients
from pcdyn.core.model import AbstractDampedModel

Flow = PyTree[Array]
Equations = tuple[AbstractDampedModel, list[Quotient]]
"""A model, and the slope of each of its variables."""


def damped_change(
    model: AbstractDampedModel, vector_field: Callable[..., Flow], *variables: Any, dt: float
) -> Flow:
    """What a step adds to the model's flow, whose slopes are ``vector_field(*variables)``."""
    quotients, layout = as_quotients(vector_field, variables)
    return _change((model, quotients), layout=layout, dt=dt)


@eqx.filter_custom_jvp
def _change(equations: Equations, *, layout: Any, dt: float) -> Flow:
    model, quotients = equations
    slopes = layout.unflatten([quotient.value for quotient in quotients])
    return jax.tree.map(lambda slope: dt * slope, model.coast(slopes, jnp.asarray(dt, float)))


@_change.def_jvp
def _change_with_tangent(
    primals: Any, tangents: Any, *, layout: Any, dt: float
) -> tuple[Flow, Flow]:
    """By the implicit function theorem: what unbalances the equation is passed through `coast`."""
    ((model, quotients),) = primals
    move = _change(*primals, layout=layout, dt=dt)
    _, imbalances = eqx.filter_jvp(lambda x: _imbalances(x, move, dt), primals, tangents)

    pushes = []
    for imbalance, quotient in zip(imbalances, quotients, strict=True):
        if imbalance is None:  # Nothing that it depends on is differentiated.
            imbalance = jnp.zeros_like(quotient.value)
        pushes.append(Quotient(imbalance, quotient.divisor).value)
    return move, model.coast(layout.unflatten(pushes), jnp.asarray(dt, float))


def _imbalances(equations: Equations, move: Flow, dt: float) -> list[Array]:
    """For each variable, mass × (dt (slope + coasting(move)) − move), which is 0."""
    model, quotients = equations
    frictions, _ = as_quotients(model.coasting, (move,))
    imbalances = []
    for slope, friction, change in zip(quotients, frictions, jax.tree.leaves(move), strict=True):
        mass = 1 if slope.divisor is None else slope.divisor
        # Coasting is the same equation without its force, so any divisor of it is that mass.
        shares_divisor = slope.divisor is not None and friction.divisor is not None
        friction_force = friction.numerator if shares_divisor else mass * friction.value
        imbalances.append(dt * (slope.numerator + friction_force) - mass * change)
    return imbalances
