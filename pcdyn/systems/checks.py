"""What a system refuses when it is built, beyond the names and shapes that `network` checks."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pcdyn.core.continuous.flat import diffusion_of
from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.model import INPUT, AbstractModel, as_level
from pcdyn.core.own_code import is_from_library
from pcdyn.core.paths import leaves_by_path
from pcdyn.systems.network import Network
from pcdyn.systems.plan import Plan, make_plan
from pcdyn.systems.smoothness import refuse_rough_signal

# Any number and any time will do for a trial, unless a function is likely to leave it as it is.
_TRIAL_LEVEL = -1.375
_TRIAL_TIME = 0.625


def check_parts(parts: Mapping[str, Any]) -> None:
    """Refuse what is no continuous model, or has a name that cannot begin a path."""
    if not parts:
        raise InputError("A System needs a part, as in System(brain=Hierarchy(...)).")
    for name, part in parts.items():
        if isinstance(part, Mapping):
            raise InputError(f"{name} is no model. Give the connections as connect={{...}}.")
        if not isinstance(part, AbstractModel):
            raise InputError(
                f"{name} must be a Hierarchy, a System or an instance of your own AbstractModel, "
                f"not {part!r}. Put layers in a Hierarchy, and join a circuit to a model with "
                "Coupled."
            )
        if not name.isidentifier() or name == INPUT:
            raise InputError(
                f'Name parts with letters, digits and underscores, and not "input": {name!r}.'
            )


def refuse_changed_inputs(network: Network) -> None:
    """Refuse a part whose own `as_input` changes values. A connection does not pass through it."""
    for name, part in network.parts.items():
        if is_from_library(type(part).as_input):
            continue
        level = as_level({port.name: _TRIAL_LEVEL for port in network.ports_of(name)})
        taken = jax.tree.leaves(part.as_input(level)(jnp.asarray(_TRIAL_TIME)))
        if not is_traced(taken) and any(np.any(value != _TRIAL_LEVEL) for value in taken):
            raise InputError(
                f"The as_input of {name} changes its input, which a System cannot do for it. Make "
                "that change in its vector_field, or in the connection."
            )


def refuse_rough_derivatives(network: Network, plan: Plan) -> None:
    """Refuse a connection that takes the time derivative of a signal which has none."""
    for signal, order in plan.orders.items():
        if order > 1:
            refuse_rough_signal(network, signal, order)
    for variable in plan.differentiated:
        part = network.parts[variable.part]
        noise = leaves_by_path(diffusion_of(part))[variable.name]
        has_noise = not is_traced(noise) and np.any(noise)
        if has_noise or variable.name in part.algebraic_paths():
            cause = "White noise drives it" if has_noise else "It jumps"
            raise InputError(
                f"A generalised layer reads the time derivative of {variable.path}. {cause}, so it "
                "has none. Use a lower order, or connect a smoother variable."
            )


def refuse_instant_loops(network: Network, plan: Plan) -> None:
    """Refuse a loop whose delays are all 0, as `make_plan` does one that has none."""
    if plan.echoes:
        times = network.delay_times()
        instant = [name for name, time in times.items() if not is_traced(time) and float(time) == 0]
        make_plan(network, instant)
