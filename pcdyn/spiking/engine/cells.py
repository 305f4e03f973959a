"""The stages of a population."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pcdyn.core.errors import InputError, returned_dict, unknown
from pcdyn.core.faults import Fault
from pcdyn.core.stepping import whole_steps
from pcdyn.spiking.engine.feeds import Feed
from pcdyn.spiking.engine.integration import Current, Integrator, every_variable
from pcdyn.spiking.engine.part import Part
from pcdyn.spiking.engine.stages import AbstractPlace, Arrays, Loop, Stage, Train, fitted
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation

# Added to the last step of the longest run, this still fits in 32 bits.
_LONGEST_REFRACTORY = 100_000_000


class Drive(NamedTuple):
    """A current during one step.

    Attributes:
        mean: Its mean, which is recorded.
        effective: The constant current that would move the potential as far, given the leak.
    """

    mean: Current
    effective: Current


class Units(Part):
    """A population that emits the events of its input.

    Attributes:
        train: Its recent spikes.
        feed: Its input, if any.
        kept: The key of the table that says whose spikes are kept, if it is thinned.
    """

    def __init__(self, name: str, population: AbstractPopulation, train: Train) -> None:
        super().__init__(name)
        self.shape, self.size, self.train = population.shape, population.size, train
        self.feed: Feed | None = None
        self.kept: str | None = None

    def loggable(self) -> dict[str, int]:
        """The sizes of what can be recorded of steps, as opposed to the states between them."""
        return {self.key("spikes"): self.size}

    def stages(self, logged: set[str]) -> list[Stage]:
        """Its step. Those of `loggable` that are `logged` are variables."""
        if type(self) is Units and self.feed is not None and self.feed.is_unchecked:
            self.scratch("invalid", self.size, bool)
        return [
            Stage(Loop("units", self.size), partial(self._step, logged)),
            Stage(Loop("fired", self.size, self.train), partial(self._after_spike, logged)),
        ]

    def _step(self, logged: set[str], at: AbstractPlace) -> None:
        count = jnp.zeros(()) if self.feed is None else self.feed.level(at)
        if (key := f"{self.name}:invalid") in self.working:
            at.unit[key] |= ~(count >= 0)
        at.emit(self.train, self._thinned(at, count))

    def _thinned(self, at: AbstractPlace, count: Array) -> Array:
        return count if self.kept is None else count * at.table(self.kept)

    def _after_spike(self, logged: set[str], at: AbstractPlace) -> None:
        if self.key("spikes") in logged:
            at.unit.add(self.key("spikes"), at.count())

    def published(self, key: str, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], *self.shape)

    def faults(self, variables: Arrays) -> list[Fault]:
        if (key := f"{self.name}:invalid") not in variables:
            return []
        cause = (
            f'The input to "{self.name}" has a count or a rate that is negative, NaN or too high'
        )
        return [
            Fault(variables[key], cause, "Keep it from 0 to 50 events a step.", error=InputError)
        ]


class Cells(Units):
    """A population of neurons.

    Attributes:
        synaptic: For each projection that drives a current, what gives it and steps its filter.
        integrator: Takes the solver's step.
        inbox: The keys of the summed voltage jumps and of their number, after `hear_jumps`.
        surrogate: The width of the threshold's surrogate derivative, if any.
        fired: The key of a bit for each recent step, which says whether the neuron fired.
        is_replayed: Whether a table under that key says who fires, in place of the threshold.
    """

    def __init__(
        self, name: str, neuron: AbstractNeuron, train: Train, dt: float, solver: Any
    ) -> None:
        super().__init__(name, neuron, train)
        self.neuron, first = neuron.flattened()
        self.dt, self.solver, self.names = dt, solver, tuple(first)
        self.flow = {self.key(variable): x for variable, x in first.items()}
        self.synaptic: list[Callable[[AbstractPlace], Drive]] = []
        self.integrator = Integrator(self.neuron, dt, solver)
        self.inbox: tuple[str, ...] = ()
        self.surrogate: Array | None = None
        self.is_replayed, self.fired = False, f"{name}:fired"

        self.refractory_steps = whole_steps(neuron.refractory, dt, "refractory")
        if self.refractory_steps > _LONGEST_REFRACTORY:
            raise InputError(f"refractory may be at most {_LONGEST_REFRACTORY:,} steps.")
        if self.refractory_steps:  # The first step in which each neuron may move again.
            self.held[self.key("refractory_until")] = jnp.zeros(self.size, "int32")
        self.limit = self.neuron.stable_above(dt)
        if self.limit is not None:  # Where each first fell below it, and after how many steps.
            self.fell = (
                self.scratch("fell to", self.size),
                self.scratch("fell at", self.size, "int32"),
            )

    def has_slow_variables(self) -> Array:
        first = {name: self.flow[self.key(name)] for name in self.names}
        return self.integrator.has_slow_variables(first)

    def hear_jumps(self) -> tuple[str, ...]:
        self.inbox = self.scratch("jump", self.size), self.scratch("events", self.size)
        return self.inbox

    def loggable(self) -> dict[str, int]:
        return super().loggable() | {self.key("current"): self.size}

    def _step(self, logged: set[str], at: AbstractPlace) -> None:
        """Integrate the currents that the last step left, take the jumps, then spike and reset."""
        neuron, start = at.unit(self.neuron), {name: at.unit[self.key(name)] for name in self.names}
        level = jnp.zeros(()) if self.feed is None else self.feed.level(at)
        drives = [read(at) for read in self.synaptic]
        zeros = jnp.zeros_like(start["v"])

        def total(currents: list[Current], v: Array) -> Array:
            return jnp.broadcast_to(sum((current(v) for current in currents), level), zeros.shape)

        effective = partial(total, [drive.effective for drive in drives])
        integrated = self.integrator.step(at, start, effective, self.dither(at))
        inbox = [at.unit[key] for key in self.inbox] or [zeros, zeros]
        flow = every_variable(neuron, "receive", integrated, *inbox)
        is_free = True
        if self.refractory_steps:
            is_free = at.clock() >= at.unit[self.key("refractory_until")]
            flow["v"] = jnp.where(is_free | (not neuron.resets), flow["v"], start["v"])

        excess = neuron.above_threshold(flow)
        fired = (excess >= 0) & (is_free | neuron.resets)
        if not neuron.resets and not self.refractory_steps:
            fired &= neuron.above_threshold(start) < 0
        fired = at.table(self.fired) if self.is_replayed else fired
        count = fitted(fired, zeros.shape).astype(float)
        if self.surrogate is not None:
            count = _with_surrogate(count, (excess + zeros) / self.surrogate)
        count = self._thinned(at, count)
        # Listing unstable neurons too spares a pass over all of them. Such a run fails anyway.
        at.emit(
            self.train, count if self.limit is None else jnp.where(flow["v"] < self.limit, 1, count)
        )

        for name, new in returned_dict(neuron.reset, flow).items():
            if name not in flow:
                raise unknown("variable in the neuron's reset", name, flow)
            flow = flow | {name: jnp.where(fired, new, flow[name])}
        for name, value in flow.items():
            at.unit[self.key(name)] = value
        if self.kept is not None:  # Otherwise it is cheaper after the spike.
            self._hold(at, fired)
        for key in self.inbox:
            at.unit[key] = 0
        if self.key("current") in logged:
            v = self._mean_potential(at, start, integrated, effective, is_free)
            at.unit[self.key("current")] = total([drive.mean for drive in drives], v)
        if self.fired in logged:
            at.unit[self.fired] = 2 * at.unit[self.fired] + fired

    def _mean_potential(
        self, at: AbstractPlace, start: Arrays, integrated: Arrays, current: Current, is_free: Any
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

    def _hold(self, at: AbstractPlace, fired: Array) -> None:
        if self.refractory_steps:
            key, until = self.key("refractory_until"), at.clock() + 1 + self.refractory_steps
            at.unit[key] = jnp.where(fired, until, at.unit[key])

    def _after_spike(self, logged: set[str], at: AbstractPlace) -> None:
        super()._after_spike(logged, at)
        if self.kept is None:
            self._hold(at, at.count() > 0)
        if self.limit is None:
            return
        v, (depth, step) = lax.stop_gradient(at.unit[self.key("v")]), self.fell
        is_first = (v < self.limit) & (at.unit[step] == 0)
        at.unit[depth] = jnp.where(is_first, v, at.unit[depth])
        at.unit[step] = jnp.where(is_first, at.clock() + 1, at.unit[step])

    def faults(self, variables: Arrays) -> list[Fault]:
        """Whether any neuron went where its steps are unstable."""
        leaks = {} if isinstance(self.solver, diffrax.Euler) else self.neuron.time_constants()
        cause = f'Steps of dt = {self.dt:g} ms are unstable for a time constant of "{self.name}"'
        remedy = "Use a smaller dt, or leave out solver, since Euler steps make a leak exact."
        faults = [Fault(self.dt >= 2 * tau, cause, remedy) for tau in leaks.values()]
        if self.limit is None:
            return faults
        depths, steps = (variables[key] for key in self.fell)
        first = jnp.argmin(steps.astype("uint32") - 1)
        return [
            *faults,
            Fault(
                steps[first] > 0,
                f'Population "{self.name}" fell below {self.limit:g} mV, where steps of '
                f"dt = {self.dt:g} ms are unstable and make false spikes",
                "Set v_floor=-85, or use a smaller dt.",
                "it reached {:.0f} mV at {:g} ms",
                (depths[first], steps[first] * self.dt),
            ),
        ]


@jax.custom_jvp
def _with_surrogate(spikes: Array, excess: Array) -> Array:
    return spikes


@_with_surrogate.defjvp
def _fast_sigmoid(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # The slope of Zenke and Ganguli (2018), scaled so that it integrates to one spike.
    spikes, excess = primals
    return spikes, tangents[1] / (2 * (1 + abs(excess)) ** 2)
