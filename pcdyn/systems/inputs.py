"""The inputs of a system: those that a user gives it, and those that its parts hold.

Every run calls these. They are functions, since equinox is slow to bind a method.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pcdyn.core.errors import InputError
from pcdyn.core.inputs import AbstractInput, Combined
from pcdyn.core.model import INPUT
from pcdyn.core.named_inputs import named_inputs
from pcdyn.systems.network import Network
from pcdyn.systems.plan import Plan
from pcdyn.systems.ports import Shape, joined, prefixed
from pcdyn.systems.signals import RUNNING, Running, input_signal


def given_inputs(network: Network, inputs: Any) -> AbstractInput:
    """What the user gave, as one input."""
    names = network.input_names
    if isinstance(inputs, Mapping):
        inputs = _by_input_name(network, inputs)

    def hint() -> str:
        if names:
            return f"It takes {names}, which nothing is connected to."
        return 'It takes none so far. Add one to a connection, as in Output("goal") + ....'

    by_name = named_inputs(inputs, names, partial(input_shapes, network), hint)
    return by_name[INPUT] if names == [INPUT] else Combined(by_name, "named")


def input_shapes(network: Network) -> dict[str, Shape]:
    """The shape of each input that a user gives."""
    return {name: network.shape(input_signal(name)) for name in network.input_names}


def own_inputs(network: Network, plan: Plan) -> dict[str, AbstractInput]:
    """The inputs that the parts hold by path, and `Running` if the plan reads that."""
    own = {}
    if plan.input_orders.keys() <= set(network.input_names):
        return own

    for name, part in network.parts.items():
        for path, held in prefixed(name, part.own_inputs()).items():
            # Two copies of a part would otherwise draw the same numbers.
            needs_own_draws = held.is_random and len(network.parts) > 1
            own[path] = (
                held.aimed(path, network.shape(input_signal(path))) if needs_own_draws else held
            )
    if RUNNING.name in plan.input_orders:
        own[RUNNING.name] = Running()
    return own


def recorded_path(name: str) -> str:
    """The path under which an input is recorded."""
    return INPUT if name == INPUT else f"{INPUT}.{name}"


def _by_input_name(network: Network, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A user's inputs under the system's names. A part's may be a dictionary of their own."""
    in_full = {joined(port.part, port.name): port.path for port in network.ports.values()}
    given = _flattened(inputs)
    by_name = {in_full.get(name, name): value for name, value in given.items()}
    if len(by_name) < len(given):
        raise InputError(f"Two of the inputs {list(given)} name the same one. Give it once.")
    return {name: x for name, x in by_name.items() if name not in network.ignored_inputs}


def _flattened(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dictionaries as one, with dotted keys."""
    flat = {}
    for name, value in inputs.items():
        flat |= prefixed(name, _flattened(value)) if isinstance(value, Mapping) else {name: value}
    return flat
