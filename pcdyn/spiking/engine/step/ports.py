"""Where currents and voltage jumps enter a neuron."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxtyping import Array

from pcdyn.spiking.engine.step.keys import Key
from pcdyn.spiking.engine.step.stages import AbstractContext, broadcast
from pcdyn.spiking.neurons import Flow

Current = Callable[[Array], Array]
"""The current at a potential."""


class StepCurrent(NamedTuple):
    """A current during one step, as a function of the potential where it enters.

    Attributes:
        mean: Its mean, which is recorded.
        effective: The constant current that would move the potential as far, given the leak.
    """

    mean: Current
    effective: Current

    @classmethod
    def constant(cls, current: Array) -> "StepCurrent":
        """One that holds through the step, at any potential."""
        return cls(mean=lambda v: current, effective=lambda v: current)

    def negated(self) -> "StepCurrent":
        """The opposite current."""
        return StepCurrent(lambda v: -self.mean(v), lambda v: -self.effective(v))


class JumpInbox(NamedTuple):
    """The keys under which a step's voltage jumps are summed and counted, for each neuron."""

    total: Key
    events: Key


@dataclass(eq=False)
class Port:
    """One of a neuron's `ports`. A neuron that names none has one, whose name is None.

    Attributes:
        name: Its name.
        potential: The variable that its conductances see and its jumps move.
        inputs: For each input of `simulate` that enters here, what gives its value.
        currents: For each projection or modulator that does, what gives this step's current.
    """

    name: str | None
    potential: str
    inputs: list[Callable[[AbstractContext], Array]] = field(default_factory=list)
    currents: list[Callable[[AbstractContext], StepCurrent]] = field(default_factory=list)

    def read(self, at: AbstractContext, zeros: Array) -> StepCurrent:
        """The total current in this step. Call it once, since it also advances the synapses."""
        inputs = [read(at) for read in self.inputs]
        external = sum(inputs[1:], inputs[0]) if inputs else zeros
        terms = [read(at) for read in self.currents]

        def total(currents: list[Current]) -> Current:
            return lambda v: broadcast(sum((x(v) for x in currents), external), zeros.shape)

        return StepCurrent(total([x.mean for x in terms]), total([x.effective for x in terms]))


class Drive(dict[Port, Current]):
    """The current at each port of a neuron, during one step."""

    def at(self, flow: Flow) -> Any:
        """What the neuron's `vector_field` gets, while it has these variables."""
        by_name = {port.name: current(flow[port.potential]) for port, current in self.items()}
        return by_name.get(None, by_name)

    def with_current(self, port: Port, value: Array) -> "Drive":
        """The same, but for a constant current at one port."""
        return Drive({**self, port: lambda v: value})
