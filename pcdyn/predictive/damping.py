"""Local damping ratios: each unit as an oscillator, with all the others held still."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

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
from pcdyn.core.model_input import complete_input
from pcdyn.core.parameters import Domain, as_floats
from pcdyn.predictive.adaptation import with_values
from pcdyn.predictive.attention import sigma_input
from pcdyn.predictive.layers import Massive, Units, broadcasts_to

if TYPE_CHECKING:
    from pcdyn.predictive.hierarchy import Flow, Hierarchy

# The diagonal of a Hessian takes one product for each unit. So many at a time bound the memory.
_UNITS_PER_BATCH = 64


def critical_friction(model: "Hierarchy", inputs: Any, state: State | None) -> dict[str, Units]:
    """The friction 2 √(m k) that would damp each unit of each massive layer critically.

    The stiffness k is taken at `state`, or without one at the equilibrium under `inputs`.
    """
    level = input_level(complete_input(model, model.as_input(inputs)), state)
    if not massive_layers(model):
        return {}
    code_hash = trace_hash(type(model).probe, model, level)
    frictions, diagnosis = _critical_friction(model, level, state, code_hash)
    return diagnosis.enforce(frictions)


def massive_layers(model: "Hierarchy") -> list[str]:
    """The names of the layers of a hierarchy that have a damping ratio."""
    return [name for name, layer in model.parts.items() if isinstance(layer, Massive)]


def is_quadratic(model: "Hierarchy") -> bool:
    """Whether a hierarchy's classes show that its F curves alike at every state and input."""
    if any(sigma_input(name, layer) for name, layer in model.parts.items()):
        return False
    return model.is_plain and all(layer.is_elementwise for layer in model.parts.values())


def as_ratio(zeta: Any, size: tuple[int, ...]) -> Float[Array, "*#units"]:
    """A user's damping ratio as an array, checked against a layer of this size."""
    ratio = as_floats(zeta, "A damping ratio")
    if ratio is None or not broadcasts_to(ratio.shape, size):
        raise InputError(f"Give one damping ratio, or one per unit of shape {size}, not {zeta!r}.")

    domain = Domain(0)
    if not is_traced(ratio) and not domain.contains(np.asarray(ratio)).all():
        raise InputError(f"A damping ratio must be {domain}, but got {zeta}.")
    return ratio


@eqx.filter_jit
def _critical_friction(
    model: "Hierarchy", level: Any, state: State | None, code_hash: Hashable
) -> tuple[OrderedDict[str, Units], Diagnosis]:
    """The compiled part. `code_hash` only makes it compile again when a user's code changes."""
    # Keep what has adapted, and drop all variables but the layers' own.
    variables = starting_flow(model, state)
    model = with_values(model, variables).instantaneous()
    flow = OrderedDict((key, variables[key]) for key in model.initial_flow())

    faults = model.drive_faults(flow, level)
    if state is None and not is_quadratic(model):
        flow, unsettled = equilibrium(model, flow, level)
        faults.append(unsettled)

    # JAX would sort the keys of a plain dictionary.
    frictions = OrderedDict()
    for name, layer in model.parts.items():
        if not isinstance(layer, Massive):
            continue
        stiffness = _stiffness(model, name, layer, flow, level)
        frictions[name] = 2 * jnp.sqrt(layer.mass * stiffness)

        is_negative_or_nan = ~(stiffness >= 0)
        cause = f"The free energy curves downwards in {name}, so it has no damping ratio"
        faults.append(
            Fault(is_negative_or_nan, cause, "Choose an input or a state near a minimum.")
        )
    return frictions, diagnose(faults)


def _stiffness(model: "Hierarchy", name: str, layer: Massive, flow: "Flow", level: Any) -> Units:
    """k = ∂²F/∂u² for each unit of a layer.

    It is read from the motion and not from F, so that it includes any force that a subclass adds.
    """

    def restoring_force(state: Units) -> Units:
        displaced = OrderedDict(flow)
        displaced[name] = layer.at_rest(state)
        acceleration = model.vector_field(displaced, level)[name].velocity
        return -layer.mass * acceleration

    state = flow[name].state
    _, hessian_product = jax.linearize(restoring_force, state)

    is_diagonal = model.is_plain and layer.is_elementwise
    if is_diagonal:
        return hessian_product(jnp.ones_like(state))
    return _diagonal(hessian_product, state)


def _diagonal(matrix_product: Callable[[Units], Units], like: Units) -> Units:
    """The diagonal of a linear map on arrays shaped `like` one, without forming its matrix."""

    def entry(unit: Array) -> Array:
        direction = jax.nn.one_hot(unit, like.size).reshape(like.shape)
        return matrix_product(direction).ravel()[unit]

    entries = jax.lax.map(entry, jnp.arange(like.size), batch_size=_UNITS_PER_BATCH)
    return entries.reshape(like.shape)
