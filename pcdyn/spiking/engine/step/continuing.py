"""Reading the state that a run continues, and checking that it fits the circuit."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.model import State
from pcdyn.spiking.origin import Origin, changed_delay, continued_weights
from pcdyn.spiking.wired import Synapses

IN_FLIGHT = "in_flight"
"""A state's name for the spikes of a population that may not have arrived everywhere."""


class EarlierRun:
    """What a run takes over. Without a state it is empty, and the run starts at step 0.

    Attributes:
        state: The state, if any.
        clock: The step that it had reached.
        variables: Its variables, by path.
        origin: What it kept of each part of the circuit that ran.
        conflicts: Where it may disagree with the present circuit.
    """

    def __init__(self, state: State | None) -> None:
        self.state = state
        self.clock: Int[Array, ""] = jnp.int32(0) if state is None else state.clock
        self.variables = {} if state is None else state.variables()
        self.origin: dict[str, Origin] = {} if state is None else state.origin or {}
        self.conflicts: list[Fault] = []

    def variable(self, path: str, shape: tuple[int, ...], is_required: bool) -> Array | None:
        """The state's value of a variable, which must have this shape. None if it has none."""
        value = self.variables.get(path)
        if value is None and not is_required:
            return None
        if value is None or value.shape != shape:
            found = "is missing" if value is None else f"has shape {value.shape}"
            raise InputError(
                f"The state does not fit this circuit: {path} should have shape {shape}, but "
                f"{found}. Continue from a run of the same circuit."
            )
        return value

    def seed(self, population: str) -> Array:
        """The seed with which a population's draws go on."""
        return self.origin.get(population, {}).get("seed", jnp.uint32(0))

    def in_flight(self, population: str) -> Array | None:
        """A population's recent spikes, if the state has them. Row j was j + 1 steps ago."""
        return self.variables.get(f"{population}.{IN_FLIGHT}")

    def first_weights(self, name: str, synapses: Synapses, origin: Origin) -> Array:
        """The weights that a projection starts with. Any conflicts are noted.

        Args:
            name: The projection's name.
            synapses: The projection as it is now.
            origin: What this run's state will keep of it.
        """
        kept = self.variable(f"{name}.weight", synapses.weight.shape, is_required=False)
        weights = synapses.weight if kept is None else kept.astype(synapses.weight.dtype)
        old = self.origin.get(name)
        if old is None or "first_weights" not in old:
            return weights
        if kept is not None:
            weights, conflict = continued_weights(name, synapses, weights, old)
            self.conflicts.append(conflict)
        in_flight = self.in_flight(synapses.source)
        if in_flight is not None:
            self.conflicts.append(changed_delay(name, old, origin, in_flight))
        return weights
