"""Local damping ratios: each unit as an oscillator, with all the others held still."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.compiling import trace_hash
from pcdyn.core.continuous.equilibrium import equilibrium, input_level
from pcdyn.core.continuous.flat import starting_flow
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Diagnosis, Fault, diagnose, is_traced
from pcdyn.core.model import State
from pcdyn.core.parameters import Domain, as_floats
from pcdyn.predictive.adaptation import having
from pcdyn.predictive.layers import Massive, Units, broadcasts_to


def critical_friction(model: Any, inputs: Any, state: State | None) -> dict[str, Units]:
    """2 √(m k) for each massive layer of a hierarchy."""
    level = input_level(model.as_input(inputs), state)
    if not massive_layers(model):
        return {}
    critical, diagnosis = _critical(
        model, level, state, trace_hash(type(model).probe, model, level)
    )
    return diagnosis.enforce(critical)


def massive_layers(model: Any) -> list[str]:
    """The names of the layers of a hierarchy that have a damping ratio."""
    return [name for name, layer in model.parts.items() if isinstance(layer, Massive)]


def is_quadratic(model: Any) -> bool:
    """Whether a hierarchy's classes show that its F curves alike at every state and input."""
    return model.is_plain and all(layer.is_elementwise for layer in model.parts.values())


def as_ratio(zeta: Any, size: tuple[int, ...]) -> Float[Array, "*#units"]:
    """A damping ratio for a layer of this size."""
    ratio = as_floats(zeta, "A damping ratio")
    if ratio is None or not broadcasts_to(ratio.shape, size):
        raise InputError(f"Give one damping ratio, or one per unit of shape {size}, not {zeta!r}.")
    if not is_traced(ratio) and not Domain(0).contains(np.asarray(ratio)).all():
        raise InputError(f"A damping ratio must be {Domain(0)}, but got {zeta}.")
    return ratio


@eqx.filter_jit
def _critical(
    model: Any, level: Any, state: State | None, code: Hashable
) -> tuple[OrderedDict[str, Units], Diagnosis]:
    flow, faults, critical = starting_flow(model, state), [], OrderedDict()
    model = having(model, flow).instantaneous()
    flow = OrderedDict((name, flow[name]) for name in model.parts)
    if state is None and not is_quadratic(model):
        flow, unsettled = equilibrium(model, flow, level)
        faults.append(unsettled)
    for name, layer in model.parts.items():
        if isinstance(layer, Massive):

            def restoring(u: Units, name: str = name, layer: Massive = layer) -> Units:
                slopes = model.vector_field(OrderedDict(flow, **{name: layer.at_rest(u)}), level)
                return -layer.mass * slopes[name].velocity

            k = _curvature(restoring, flow[name].state, model.is_plain and layer.is_elementwise)
            critical[name] = 2 * jnp.sqrt(layer.mass * k)
            cause = f"The free energy curves downwards in {name}, so it has no damping ratio"
            faults.append(Fault(~(k >= 0), cause, "Choose an input or a state near a minimum."))
    return critical, diagnose(faults)


def _curvature(restoring: Callable[[Units], Units], state: Units, is_diagonal: bool) -> Units:
    """k = ∂²F/∂u² for each unit of a layer, without forming the Hessian."""
    _, multiply = jax.linearize(restoring, state)
    if is_diagonal:
        return multiply(jnp.ones_like(state))

    def along(unit: Array) -> Array:
        return multiply(jax.nn.one_hot(unit, state.size).reshape(state.shape)).ravel()[unit]

    return jax.lax.map(along, jnp.arange(state.size), batch_size=64).reshape(state.shape)
