"""The stages of a population: one for every unit, and one for those that fired."""

import abc
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import diffrax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.stepping import whole_steps
from pcdyn.core.surrogates import AbstractSurrogate
from pcdyn.spiking.engine.step.firing import Firing
from pcdyn.spiking.engine.step.inputs import InputSource
from pcdyn.spiking.engine.step.integration import Current, Integrator, every_variable
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind
from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, SpikeBuffer, Stage, broadcast
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation, Flow

# Added to the last step of the longest run, this still fits in 32 bits.
_MAX_REFRACTORY_STEPS = 100_000_000


class StepCurrent(NamedTuple):
    """A current during one step, as a function of the membrane potential.

    Attributes:
        mean: Its mean, which is recorded.
        effective: The constant current that would move the potential as far, given the leak.
    """

    mean: Current
    effective: Current


class JumpInbox(NamedTuple):
    """The keys under which a step's voltage jumps are summed and counted, for each neuron."""

    total: Key
    events: Key


class PopulationPart(Part, abc.ABC):
    """What all populations have.

    Attributes:
        spikes: Its recent spikes.
        spike_counts: The key under which they are summed between samples, if they are recorded.
        input: Its input, if any.
        kept_spikes: The key of the table that says whose spikes are kept, if it is thinned.
    """

    def __init__(self, name: str, population: AbstractPopulation, spikes: SpikeBuffer) -> None:
        super().__init__(name)
        self.shape = population.shape
        self.size = population.size
        self.spikes = spikes
        self.spike_counts = self.key("spikes")
        self.input: InputSource | None = None
        self.kept_spikes: Key | None = None

    def attach(self, source: InputSource) -> None:
        """Give it its input."""
        self.input = source

    def loggable(self) -> dict[Key, int]:
        """The variables that exist only on request, with their sizes.

        They tell what happened during a step, where a state tells how things stand after it.
        """
        return {self.spike_counts: self.size}

    def stages(self, logged: Collection[Key]) -> list[Stage]:
        """Its step, given which of the `loggable` variables exist."""
        return [
            Stage(Loop("units", self.size), partial(self._step, logged)),
            Stage(Loop("fired", self.size, self.spikes), partial(self._after_spike, logged)),
        ]

    @abc.abstractmethod
    def _step(self, logged: Collection[Key], at: AbstractContext) -> None:
        """Advance a unit, and emit its spikes."""

    def _after_spike(self, logged: Collection[Key], at: AbstractContext) -> None:
        if self.spike_counts in logged:
            at.unit.add(self.spike_counts, at.count())

    def _read_input(self, at: AbstractContext) -> Array:
        return jnp.zeros(()) if self.input is None else self.input.read(at)

    def _thinned(self, at: AbstractContext, count: Array) -> Array:
        return count if self.kept_spikes is None else count * at.table(self.kept_spikes)

    def unpack(self, key: Key, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], *self.shape)


class SpikeSourcePart(PopulationPart):
    """A population that emits the events of its input.

    Attributes:
        invalid: The key of whether each unit has been given an impossible count, if it can be.
    """

    invalid: Key | None = None

    def attach(self, source: InputSource) -> None:
        super().attach(source)
        if source.may_be_invalid:
            self.invalid = self.add_scratch("invalid", self.size, bool)

    def _step(self, logged: Collection[Key], at: AbstractContext) -> None:
        count = self._read_input(at)
        if self.invalid is not None:
            # Written so, NaN is invalid too. That is how an input marks a rate that is too high.
            at.unit[self.invalid] |= ~(count >= 0)
        at.emit(self.spikes, self._thinned(at, count))

    def faults(self, variables: Arrays) -> list[Fault]:
        if self.invalid is None:
            return []
        fault = Fault(
            variables[self.invalid],
            f'The input to "{self.name}" has a count or a rate that is negative, NaN or too high',
            "Keep it from 0 to 50 events a step.",
            error=InputError,
        )
        return [fault]


class NeuronPart(PopulationPart):
    """A population of neurons.

    Attributes:
        neuron: Its equations, with its parameters along one axis.
        variable_names: The names of its variables.
        integrator: Takes the solver's step.
        currents: For each projection or modulator that drives it, what gives that step's current.
        inbox: Where voltage jumps arrive, if any projection makes them.
        stable_above: The potential below which its steps are unstable, if there is one.
        surrogate: The slope of its threshold, if it is given one.
        raster: The key of a bit for each of the last 32 steps: whether the neuron fired.
        replayed: The key of a table that says who fires in place of the threshold, if any does.
    """

    def __init__(
        self,
        name: str,
        neuron: AbstractNeuron,
        spikes: SpikeBuffer,
        dt: float,
        solver: diffrax.AbstractSolver,
        surrogate: AbstractSurrogate | None,
    ) -> None:
        self.surrogate = surrogate if neuron.has_threshold else None
        super().__init__(name, neuron, spikes._replace(has_slopes=self.surrogate is not None))
        self.dt = dt
        self.neuron, first = neuron.flattened()
        self.variable_names = tuple(first)
        self.flow = {self.key(variable): value for variable, value in first.items()}
        self.integrator = Integrator(self.neuron, dt, solver)
        self.currents: list[Callable[[AbstractContext], StepCurrent]] = []
        self.inbox: JumpInbox | None = None
        self.raster = Key(Kind.SCRATCH, name, "raster")
        self.replayed: Key | None = None

        self.refractory_steps = whole_steps(neuron.refractory, dt, "refractory")
        if self.refractory_steps > _MAX_REFRACTORY_STEPS:
            raise InputError(f"refractory may be at most {_MAX_REFRACTORY_STEPS:,} steps.")
        # The first step in which each neuron is free again.
        self.refractory_until = self.key("refractory_until")
        if self.refractory_steps:
            self.held[self.refractory_until] = jnp.zeros(self.size, "int32")

        self.stable_above = self.neuron.stable_above(dt)
        if self.stable_above is not None:
            # Where each neuron first fell below it, and after how many steps. 0 stands for never.
            self.unstable_potential = self.add_scratch("unstable potential", self.size)
            self.unstable_after = self.add_scratch("unstable after", self.size, "int32")

    def open_inbox(self) -> JumpInbox:
        """Let projections make voltage jumps. They all share one inbox."""
        self.inbox = JumpInbox(
            total=self.add_scratch("jumps", self.size),
            events=self.add_scratch("jump events", self.size),
        )
        self.optional.add(self.inbox.events)  # Most neurons never ask how many there were.
        return self.inbox

    def has_slow_variables(self) -> Array:
        first = {name: self.flow[self.key(name)] for name in self.variable_names}
        return self.integrator.has_slow_variables(first)

    def loggable(self) -> dict[Key, int]:
        return super().loggable() | {self.key("current"): self.size}

    def read_flow(self, at: AbstractContext) -> Flow:
        """The variables of the neuron at this place, which at a synapse is its target."""
        return {name: at.unit[self.key(name)] for name in self.variable_names}

    def _step(self, logged: Collection[Key], at: AbstractContext) -> None:
        """Integrate the currents that the last step left, take the jumps, then spike and reset."""
        neuron = at.unit(self.neuron)
        start = self.read_flow(at)
        external = self._read_input(at)
        currents = [read(at) for read in self.currents]

        def total(terms: list[Current], v: Array) -> Array:
            summed = sum((term(v) for term in terms), external)
            return jnp.broadcast_to(summed, start["v"].shape)

        effective = partial(total, [current.effective for current in currents])
        integrated = self.integrator.step(at, start, effective, self.dither(at))
        flow = self._receive_jumps(at, neuron, integrated)

        is_free = at.clock() >= at.unit[self.refractory_until] if self.refractory_steps else True
        if self.refractory_steps and neuron.resets:
            flow["v"] = jnp.where(is_free, flow["v"], start["v"])

        excess = broadcast(neuron.above_threshold(flow), flow["v"].shape)
        fired = broadcast(self._fires(at, neuron, start, excess, is_free), excess.shape)
        # A refractory cell could not fire at any potential, so its count has no slope.
        slope = None if self.surrogate is None else jnp.where(is_free, self.surrogate(excess), 0)
        firing = Firing(fired, excess, slope)
        self._emit(at, firing, flow["v"])
        for name, value in firing.reset(neuron, flow).items():
            at.unit[self.key(name)] = value
        if self.kept_spikes is not None:
            # `_after_spike` would be cheaper, but it does not see the spikes that are deleted.
            self._start_refractory_period(at, fired)

        if self.key("current") in logged:
            v = self._mean_potential(at, start, integrated, effective, is_free)
            at.unit[self.key("current")] = total([current.mean for current in currents], v)
        if self.raster in logged:
            at.unit[self.raster] = 2 * at.unit[self.raster] + jnp.asarray(fired, "uint32")

    def _receive_jumps(self, at: AbstractContext, neuron: AbstractNeuron, flow: Flow) -> Flow:
        """Empty the inbox into the neuron. It is asked even without one, to apply its bounds."""
        if self.inbox is None:
            zeros = jnp.zeros_like(flow["v"])
            return every_variable(neuron, "receive", flow, zeros, zeros)
        total = at.unit[self.inbox.total]
        events = at.unit[self.inbox.events]
        at.unit[self.inbox.total] = 0
        at.unit[self.inbox.events] = 0
        return every_variable(neuron, "receive", flow, total, events)

    def _fires(
        self,
        at: AbstractContext,
        neuron: AbstractNeuron,
        start: Flow,
        excess: Array,
        is_free: ArrayLike,
    ) -> Array:
        """Whether the neuron spikes in this step, given how far it ends above its threshold."""
        if self.replayed is not None:
            return at.table(self.replayed)
        is_above = excess >= 0
        if neuron.resets:
            return is_above
        # Without a reset it stays above for many steps, of which only one may count.
        if self.refractory_steps:
            return is_above & is_free
        return is_above & (neuron.above_threshold(start) < 0)

    def _emit(self, at: AbstractContext, firing: Firing, v: Array) -> None:
        count = self._thinned(at, firing.spike_count())
        if self.stable_above is not None:
            # A false spike lets `_after_spike` note an unstable neuron, which spares a pass over
            # all of them. It does no harm, since such a run fails anyway.
            count = jnp.where(v < self.stable_above, 1, count)
        at.emit(self.spikes, count, has_slope=firing.slope is not None and firing.slope != 0)

    def _mean_potential(
        self,
        at: AbstractContext,
        start: Flow,
        integrated: Flow,
        current: Current,
        is_free: ArrayLike,
    ) -> Array:
        """The potential at which conductances give their mean current over the step."""
        if self.integrator.conductances != "exact":
            return start["v"]
        neuron = at.unit(self.neuron)
        change = integrated["v"] - start["v"]
        if neuron.resets:
            # The equations do not hold beyond the threshold, nor while v is kept at its reset.
            distance = jnp.maximum(-neuron.above_threshold(start), 0)
            crosses = neuron.above_threshold(integrated) >= 0
            change = jnp.where(crosses, jnp.minimum(change, distance), change)
            change = jnp.where(is_free, change, 0)
        return self.integrator.mean_potential(at, start, change, current)

    def _after_spike(self, logged: Collection[Key], at: AbstractContext) -> None:
        super()._after_spike(logged, at)
        if self.kept_spikes is None:
            self._start_refractory_period(at, at.count() > 0)
        if self.stable_above is not None:
            self._note_instability(at, self.stable_above)

    def _start_refractory_period(self, at: AbstractContext, fired: Array) -> None:
        if self.refractory_steps:
            until = at.clock() + 1 + self.refractory_steps
            at.unit[self.refractory_until] = jnp.where(fired, until, at.unit[self.refractory_until])

    def _note_instability(self, at: AbstractContext, limit: float) -> None:
        v = lax.stop_gradient(at.unit[self.key("v")])
        potential = at.unit[self.unstable_potential]
        after = at.unit[self.unstable_after]
        is_first = (v < limit) & (after == 0)
        at.unit[self.unstable_potential] = jnp.where(is_first, v, potential)
        at.unit[self.unstable_after] = jnp.where(is_first, at.clock() + 1, after)

    def faults(self, variables: Arrays) -> list[Fault]:
        """Whether any neuron's steps were unstable."""
        faults = []
        if not self.integrator.is_euler:
            cause = (
                f'Steps of dt = {self.dt:g} ms are unstable for a time constant of "{self.name}"'
            )
            remedy = "Use a smaller dt, or leave out solver, since Euler steps make a leak exact."
            for tau in self.neuron.time_constants().values():
                faults.append(Fault(self.dt >= 2 * tau, cause, remedy))
        if self.stable_above is not None:
            faults.append(self._fell_too_low(variables))
        return faults

    def _fell_too_low(self, variables: Arrays) -> Fault:
        after = variables[self.unstable_after]
        # The 0 of a neuron that never fell wraps round to the largest number.
        earliest = jnp.argmin(after.astype("uint32") - 1)
        return Fault(
            after[earliest] > 0,
            f'Population "{self.name}" fell below {self.stable_above:g} mV, where steps of '
            f"dt = {self.dt:g} ms are unstable and make false spikes",
            "Set v_floor=-85, or use a smaller dt.",
            "it reached {:.0f} mV at {:g} ms",
            (variables[self.unstable_potential][earliest], after[earliest] * self.dt),
        )
