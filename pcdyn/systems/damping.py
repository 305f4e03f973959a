"""The damping ratios of the hierarchies in a system."""

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from pcdyn.core.compiling import trace_hash
from pcdyn.core.continuous.equilibrium import equilibrium, input_level
from pcdyn.core.continuous.flat import as_drive, starting_flow
from pcdyn.core.faults import Diagnosis, diagnose
from pcdyn.core.jets import values_of
from pcdyn.core.model import State, as_recalled
from pcdyn.core.model_input import complete_input
from pcdyn.predictive.damping import is_quadratic, massive_layers
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.systems.ports import joined, prefixed

if TYPE_CHECKING:
    from pcdyn.systems.system import System

Point = tuple[PyTree[Array], Any]
"""The variables of a hierarchy, and the values of its inputs."""


def massive_paths(model: Any) -> list[str]:
    """The paths of the layers that have a damping ratio, in any kind of model."""
    hierarchies = _hierarchies_in(model).items()
    return [prefix + layer for prefix, x in hierarchies for layer in massive_layers(x)]


def has_constant_ratios(model: Any) -> bool:
    """Whether a model's classes show that its ratios are the same at every state and input."""
    return all(is_quadratic(x) for x in _hierarchies_in(model).values() if massive_layers(x))


def _hierarchies_in(model: Any) -> dict[str, Hierarchy]:
    """A hierarchy or those of a system, by what comes before their layers' names in a path."""
    if isinstance(model, Hierarchy):
        return {"": model}
    hierarchies = model.hierarchies() if hasattr(model, "hierarchies") else {}
    return {f"{path}.": hierarchy for path, hierarchy in hierarchies.items()}


def damping_ratios(system: "System", inputs: Any, state: State | None) -> dict[str, Array]:
    """The ratios by the path of each massive layer. `System.damping_ratios` has the arguments."""
    level = input_level(complete_input(system, system.as_input(inputs)), state)
    code_hash = trace_hash(type(system).probe, system, level)
    points, diagnosis = _operating_points(system, level, state, code_hash)
    points = diagnosis.enforce(points)

    clock = jnp.zeros(()) if state is None else state.clock
    ratios = {}
    for path, hierarchy in system.hierarchies().items():
        flow, input_values = points[path]
        own_ratios = hierarchy.damping_ratios(input_values, state=State(flow, clock=clock))
        ratios |= prefixed(path, own_ratios)
    return ratios


@eqx.filter_jit
def _operating_points(
    system: "System", level: Any, state: State | None, code_hash: Hashable
) -> tuple[dict[str, Point], Diagnosis]:
    """Where each hierarchy stands. `code_hash` only has it compile again for new code."""
    flow = starting_flow(system, state)
    faults = []
    # A quadratic energy curves alike everywhere, so the system need have no equilibrium.
    if state is None and not has_constant_ratios(system):
        flow, unsettled = equilibrium(system, flow, level)
        faults.append(unsettled)
    return dict(_points_within(system, flow, as_drive(system, flow, level))), diagnose(faults)


def _points_within(system: "System", flow: Any, drive: Any) -> Iterator[tuple[str, Point]]:
    now = system.moment(flow, drive)
    for name, part in system.parts.items():
        if isinstance(part, Hierarchy):
            own_flow, own_drive = now.arguments(name)
            yield name, (own_flow, _input_values(part, own_drive))
        elif hasattr(part, "moment"):  # It is a system too.
            inner: Any = part
            for path, point in _points_within(inner, *now.arguments(name)):
                yield joined(name, path), point


def _input_values(hierarchy: Hierarchy, drive: Any) -> Any:
    """A hierarchy's drive as a user would give it: without past, derivatives or own inputs."""
    values = values_of(as_recalled(drive).now)
    if not isinstance(values, dict):
        return values
    return {name: values[name] for name in hierarchy.input_shapes()}
