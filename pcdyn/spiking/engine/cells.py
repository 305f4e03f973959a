"""The stages of a population."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pcdyn.core.errors import InputError, returned_dict, unknown
from pcdyn.core.faults import Fault
from pcdyn.core.stepping import whole_steps
from pcdyn.spiking.engine.feeds import Feed
from pcdyn.spiking.engine.part import Part
from pcdyn.spiking.engine.stages import AbstractPlace, Arrays, Loop, Stage, Train, fitted
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation, Flow

Drive = Callable[[Array], Array]
"""The current at a membrane potential."""

# Added to the last step of the longest run, this still fits in 32 bits.
_LONGEST_REFRACTORY = 100_000_000


def solver_step(solver: diffrax.AbstractSolver, field: Any, flow: Any, dt: float) -> Any:
    """One step of ``field(flow)``. Inputs are held through it, so every stage sees one level."""
    term = diffrax.ODETerm(lambda t, flow, args: field(flow))
    span = jnp.zeros(()), jnp.full((), dt, float)
    return solver.step(term, *span, flow, None, solver.init(term, *span, flow, None), True)[0]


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
        is_shunted: Whether any of those currents may depend on v.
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
        self.is_shunted = False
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
        # These factors on the rates make an Euler step land on exp(−dt/τ), not on 1 − dt/τ.
        leaks = self.neuron.time_constants() if isinstance(solver, diffrax.Euler) else {}
        leaks = {name: tau for name, tau in leaks.items() if name not in neuron.exponential}
        self.exactness = {name: -jnp.expm1(-dt / tau) * tau / dt for name, tau in leaks.items()}

    def hear_jumps(self) -> tuple[str, ...]:
        self.inbox = self.scratch("jump", self.size), self.scratch("events", self.size)
        return self.inbox

    def loggable(self) -> dict[str, int]:
        return super().loggable() | {self.key("current"): self.size}

    def _step(self, logged: set[str], at: AbstractPlace) -> None:
        """Integrate the currents that the last step left, take the jumps, then spike and reset."""
        neuron, start = at.unit(self.neuron), {name: at.unit[self.key(name)] for name in self.names}
        level = jnp.zeros(()) if self.feed is None else self.feed.level(at)
        currents, zeros = [read(at) for read in self.synaptic], jnp.zeros_like(start["v"])

        def current(v: Array) -> Array:
            return jnp.broadcast_to(sum((each(v) for each in currents), level), zeros.shape)

        flow = self._integrated(neuron, start, current, at.unit(self.exactness))
        inbox = [at.unit[key] for key in self.inbox] or [zeros, zeros]
        flow = self._all(neuron.receive, flow, *inbox)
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
            at.unit[self.key("current")] = current(start["v"])
        if self.fired in logged:
            at.unit[self.fired] = 2 * at.unit[self.fired] + fired

    def _integrated(
        self, neuron: AbstractNeuron, start: Arrays, current: Drive, exactness: Arrays
    ) -> Arrays:
        def field(flow: Arrays) -> Arrays:
            rates = self._all(neuron.vector_field, flow, current(flow["v"]))
            return rates | {name: rates[name] * x for name, x in exactness.items()}

        is_euler = isinstance(self.solver, diffrax.Euler)
        exponential = neuron.exponential if is_euler else ()
        factors = {name: _exact_factor(field, start, name, self.dt) for name in exponential}
        if self.is_shunted and "v" not in factors:
            # A step that took v past the conductances' reversal could swing into false spikes.
            pull = _slope(lambda v: neuron.vector_field(start, current(v))["v"], start["v"])
            factors["v"] = exactness.get("v", 1) / jnp.maximum(1, -self.dt * pull)
        exactness = exactness | factors
        if is_euler:
            return solver_step(diffrax.Euler(), field, start, self.dt)
        return self._refined(neuron, field, start)

    def _refined(
        self, neuron: AbstractNeuron, field: Callable[[Arrays], Arrays], start: Arrays
    ) -> Arrays:
        """A Runge-Kutta step, or Euler's for a neuron that leaps as far as its threshold is.

        Its equations do not hold beyond that, and a stage in an exponential upswing would throw
        every variable far off, in either direction.
        """
        if not neuron.resets:
            return solver_step(self.solver, field, start, self.dt)
        excess = neuron.above_threshold
        distance = -fitted(excess(start), start["v"].shape)

        def guarded(both: tuple[Arrays, Array]) -> tuple[Arrays, Array]:
            leapt = ~(abs(fitted(excess(both[0]), distance.shape) + distance) < distance)
            safe = jax.tree.map(partial(jnp.where, leapt), start, both[0])
            return field(safe), jnp.where(leapt, jnp.nan, 0.0)  # No weighted sum cancels NaN.

        flow, mark = solver_step(self.solver, guarded, (start, jnp.zeros_like(distance)), self.dt)
        wrecked = jnp.isnan(mark) | (excess(flow) < -2 * distance)
        euler = solver_step(diffrax.Euler(), field, start, self.dt)
        return jax.tree.map(partial(jnp.where, wrecked), euler, flow)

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

    def _all(self, method: Callable[..., Flow], flow: Arrays, *args: Any) -> Arrays:
        """Call a method of the neuron that must give a value for each variable."""
        found = returned_dict(method, flow, *args)
        if found.keys() != set(self.names):
            raise InputError(
                f"{type(self.neuron).__name__}.{method.__name__} must return the variables "
                f"{list(self.names)}, but gave {list(found)}."
            )
        return {name: fitted(jnp.asarray(x, float), flow["v"].shape) for name, x in found.items()}


def _slope(function: Callable[[Array], Any], x: Array) -> Array:
    """The derivative of an elementwise function."""
    rate = lambda x: fitted(jnp.asarray(function(x), float), x.shape)  # noqa: E731
    return jax.jvp(rate, (x,), (jnp.ones_like(x),))[1]


def _exact_factor(field: Callable[[Arrays], Arrays], flow: Arrays, name: str, dt: float) -> Array:
    """The factor on a variable's rate that makes an Euler step exact, if it is linear."""
    z = dt * _slope(lambda x: field(flow | {name: x})[name], flow[name])
    is_tiny = abs(z) < 1e-2
    safe = jnp.where(is_tiny, 1, z)
    return jnp.where(is_tiny, 1 + z * (1 / 2 + z * (1 / 6 + z / 24)), (jnp.exp(safe) - 1) / safe)


@jax.custom_jvp
def _with_surrogate(spikes: Array, excess: Array) -> Array:
    return spikes


@_with_surrogate.defjvp
def _fast_sigmoid(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # The slope of Zenke and Ganguli (2018), scaled so that it integrates to one spike.
    spikes, excess = primals
    return spikes, tangents[1] / (2 * (1 + abs(excess)) ** 2)
