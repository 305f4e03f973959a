"""What a population is, and the interface of a kind of neuron. `cells` has those built in."""

import abc
import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.arrays import as_numbers
from pcdyn.core.counts import as_shape
from pcdyn.core.errors import InputError, returned_dict
from pcdyn.core.faults import is_traced
from pcdyn.core.parameters import Component, Numbers, parameters
from pcdyn.spiking import neuron_checks
from pcdyn.spiking.elementwise import depends_on_argument, is_elementwise

Flow = dict[str, Any]
"""The variables of a part that change continuously, by name."""
PerNeuron = Float[Numbers, "#neurons"]


def _as_static_times(times: Any) -> Any:
    """An array of times as tuples, which a static field can hold. One time stays as it is."""
    if is_traced(times) or not np.ndim(times):
        return times

    def as_tuples(entries: Any) -> Any:
        return tuple(map(as_tuples, entries)) if isinstance(entries, list) else entries

    return as_tuples(np.asarray(as_numbers(times, "refractory", "ms"), float).tolist())


class AbstractPopulation(Component):
    """Something that emits spikes. Units are numbered in row-major order over `shape`."""

    shape: tuple[int, ...] = eqx.field(static=True, converter=as_shape)

    @property
    def size(self) -> int:
        """The number of neurons."""
        return math.prod(self.shape)


class SpikeSource(AbstractPopulation):
    """Units that emit the events of their input, with their counts.

    Args:
        shape: The number of units, or (height, width, channels).
    """


class AbstractNeuron(AbstractPopulation):
    """A population of neurons. Subclass it to add your own.

    Write each method for one neuron, elementwise, with the membrane potential under "v". Each
    parameter is one number, or an array with the population's shape.

    Args:
        shape: The number of neurons, or (height, width, features).
        refractory: For so many ms after a spike, v stays at its reset value. Whole steps.
            One time, or one for each neuron.
        spikes_per_step: With 1, only the neuron furthest above its threshold fires in a step.
    """

    refractory: Any = eqx.field(static=True, default=0.0, kw_only=True, converter=_as_static_times)
    spikes_per_step: Literal[1] | None = eqx.field(static=True, default=None, kw_only=True)
    # `Circuit.learned` and `Circuit.freeze` set these two.
    learned_start: dict[str, Array] | None = eqx.field(default=None, init=False, repr=False)
    learning_frozen: bool = eqx.field(static=True, default=False, init=False, repr=False)

    synapse: ClassVar[Literal["current", "jump"]] = "current"
    """The kind of synapse that projections onto it have by default."""
    ports: ClassVar[tuple[str, ...]] = ()
    """The names of the places at which currents enter, such as ("soma", "dendrite").

    With any, `vector_field` gets a dictionary of currents. What names no port goes to the first.
    """
    learned: ClassVar[tuple[str, ...]] = ()
    """The variables that it learns. They are reset, frozen and kept as weights are."""
    exponential: ClassVar[tuple[str, ...]] = ()
    """The variables, like gates, whose time derivatives are linear in themselves.

    They are stepped by the exponential Euler method.
    """
    detached: ClassVar[tuple[str, ...]] = ("v",)
    """The variables through whose reset no surrogate gradient flows.

    A reset acts back on v so fast and so strongly that such a gradient would swing and explode.
    """

    def check(self) -> None:
        neuron_checks.check_members(self, AbstractNeuron)
        for name, value in parameters(self).items():
            if value.shape not in ((), self.shape, (self.size,)):
                raise InputError(
                    f"{type(self).__name__}'s {name} has shape {value.shape}. Give one number, "
                    f"or an array with the population's shape, {self.shape}."
                )
        neuron_checks.check_refractory(self)
        neuron_checks.check_ports(self)
        if self.spikes_per_step not in (None, 1):
            raise InputError(f"spikes_per_step must be 1 or None, not {self.spikes_per_step!r}.")
        # The test for misspelt methods lets this one through, since the name exists here.
        if callable(self.resets):
            raise InputError(f"{type(self).__name__} defines resets. Did you mean reset?")
        if not self.can_spike:
            neuron_checks.refuse_signs_of_spiking(self, AbstractNeuron)

    @abc.abstractmethod
    def initial_flow(self) -> Flow:
        """The variables at the start of a run."""

    @abc.abstractmethod
    def vector_field(self, flow: Flow, current: Any) -> Flow:
        """The time derivative of each variable, per ms. With `ports`, `current` is by port."""

    def diffusion(self, flow: Flow) -> Flow:
        """The standard deviation, per √ms, of the white noise on each variable that has any."""
        return {}

    def above_threshold(self, flow: Flow) -> PerNeuron:
        """How far above its threshold the neuron is. It spikes at 0 or more.

        Without this method or `hazard` it never spikes, and can serve as a readout or a rate unit.
        """
        return jnp.full_like(flow["v"], -jnp.inf)

    def hazard(self, flow: Flow) -> PerNeuron:
        """The rate at which it fires at random, in spikes per ms. It takes a threshold's place."""
        return jnp.zeros_like(flow["v"])

    def output(self, flow: Flow) -> PerNeuron:
        """What its graded synapses carry, such as a rate."""
        raise InputError(f"{type(self).__name__} needs output(flow), for its graded synapses.")

    def defines(self, method: str) -> bool:
        """Whether its class has a method of its own under this name of the interface."""
        member = getattr(type(self), method, None)
        return callable(member) and member is not getattr(AbstractNeuron, method)

    @property
    def has_hazard(self) -> bool:
        """Whether it fires at random."""
        return self.defines("hazard")

    @property
    def has_threshold(self) -> bool:
        """Whether it fires when it reaches a threshold."""
        return self.defines("above_threshold") and not self.has_hazard

    @property
    def can_spike(self) -> bool:
        """Whether it fires in either way."""
        return self.has_hazard or self.has_threshold

    @property
    def is_noisy(self) -> bool:
        """Whether its steps draw random numbers."""
        return self.has_hazard or self.defines("diffusion")

    def reset(self, flow: Flow) -> Flow:
        """The variables that a spike changes, with their new values.

        Without this method nothing is reset or held. A spike then counts when the threshold is
        crossed or, with a `refractory` time, whenever it is exceeded and that time has passed.
        """
        return {}

    @property
    def resets(self) -> bool:
        """Whether its class defines `reset`."""
        return self.defines("reset")

    def time_constants(self) -> dict[str, PerNeuron]:
        """The time constant in ms of each variable that leaks linearly.

        With the default Euler solver, that part of its motion is then exact.
        """
        return {}

    def receive(self, flow: Flow, jump: PerNeuron, events: PerNeuron) -> Flow:
        """Apply the summed voltage `jump` of so many `events`, and any bounds, after each step."""
        return flow | {"v": flow["v"] + jump}

    def stable_above(self, dt: float) -> float | None:
        """The potential below which steps of `dt` are unstable. A run that gets there fails."""
        return None

    def as_current(self, value: Any, port: str | None = None) -> Any:
        """What `vector_field` gets if this is the only current, by default at the first port."""
        if not self.ports:
            return value
        return dict.fromkeys(self.ports, jnp.zeros_like(value)) | {port or self.ports[0]: value}

    def potential_at(self, port: str | None) -> str | None:
        """The variable that a port's current charges: v, or else the only one that it acts on."""
        if not self.ports:
            return "v"
        neuron, flow = self.flattened()

        def is_charged(name: str) -> bool:
            return depends_on_argument(
                lambda current: neuron.vector_field(flow, self.as_current(current, port))[name]
            )

        charged = [name for name in flow if is_charged(name)]
        if "v" in charged:
            return "v"
        return charged[0] if len(charged) == 1 else None

    def readable(self) -> tuple[str, ...]:
        """The names of what a rule can read of it: its variables, and any output."""
        return (*self.initial_flow(), *(["output"] if self.defines("output") else []))

    def starting_from(self, learned: Mapping[str, Array]) -> Self:
        """A copy whose `learned` variables start from these values."""
        return _with_field(self, "learned_start", dict(learned))

    def without_learning(self) -> Self:
        """A copy whose `learned` variables stay as they are."""
        return _with_field(self, "learning_frozen", True)

    def flattened(self) -> tuple[Self, Flow]:
        """The population and its first variables as a run holds them, along one axis."""
        neuron = jax.tree.map(lambda x: x.ravel() if jnp.ndim(x) else x, self)
        flow = {}
        first = returned_dict(neuron.initial_flow) | (neuron.learned_start or {})
        for name, value in first.items():
            value = jnp.asarray(value, float)
            if value.shape == self.shape:
                value = value.ravel()
            if value.shape not in ((), (1,), (self.size,)):
                raise InputError(
                    f'{type(self).__name__} starts "{name}" with shape {value.shape}. Give one '
                    f"number, or an array with the population's shape, {self.shape}."
                )
            flow[name] = jnp.broadcast_to(value, self.size)
        return neuron, flow

    def probe(self) -> Any:
        """Call all that a subclass may define, so that `trace_hash` sees any change in it."""
        neuron, flow = self.flattened()
        neuron_checks.check_variable_names(self, flow)
        is_exponential = [name in self.exponential for name in flow]
        is_detached = [name in self.detached for name in flow]
        is_learned = [name in self.learned for name in flow]
        ports = {port: number for number, port in enumerate(self.ports)}
        settings = (is_exponential, is_detached, is_learned, ports)
        limits = (neuron.time_constants(), neuron.stable_above(1.0))
        return flow, settings, limits, _call_step_methods(neuron, flow)

    def is_elementwise(self) -> bool:
        """Whether its methods can be applied to one neuron at a time."""

        # The parameters are arguments, so that those with a value for each neuron are tested too.
        def step(arrays: Self, flow: Flow) -> Any:
            return _call_step_methods(eqx.combine(arrays, self), flow)

        flow_shapes = eqx.filter_eval_shape(lambda: self.flattened()[1])
        return is_elementwise(step, eqx.filter(self, eqx.is_array), flow_shapes)


def _with_field(neuron: Any, name: str, value: Any) -> Any:
    """A copy with one field changed. The constructor of a user's class may take other arguments."""
    changed = copy.copy(neuron)
    object.__setattr__(changed, name, value)
    return changed


def _call_step_methods(neuron: AbstractNeuron, flow: Flow) -> list[Any]:
    """Call each method that a step does, to be traced. The values mean nothing."""
    any_array = flow["v"]
    current = neuron_checks.CurrentsByPort.fromkeys(neuron.ports, any_array) or any_array
    defined = filter(neuron.defines, neuron_checks.OPTIONAL_METHODS)
    optional = {name: getattr(neuron, name)(flow) for name in defined}
    neuron_checks.check_single_values(neuron, optional)
    return [
        neuron.vector_field(flow, current),
        neuron.receive(flow, any_array, any_array),
        neuron.above_threshold(flow),
        neuron.reset(flow),
        optional,
    ]
