"""One solver step of a population's equations, before any jump, threshold or reset."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from pcdyn.core.errors import InputError, returned_dict
from pcdyn.spiking.engine.step.ports import Drive, Port
from pcdyn.spiking.engine.step.relaxation import inverse_mean_decay, slope_of
from pcdyn.spiking.engine.step.stages import AbstractContext, broadcast
from pcdyn.spiking.neurons import AbstractNeuron, Flow
from pcdyn.spiking.rounding import Dither, is_slow, where_needed

Field = Callable[[Flow], Flow]

# A potential that relaxes by less than this share in a step moves in a nearly straight line.
_MIN_CURVED = 0.05
# Below this, exp(z) − 1 would cancel in float32, and its series is used.
_MAX_SERIES_EXPONENT = 1e-2


class Integrator:
    """A population's equations, prepared for steps of one size.

    Attributes:
        conductances: For each potential that has any, their kind. "exact" if at least one is.
        exactness: The factors on the rates that make an Euler step land on exp(−dt/τ), and not on
            1 − dt/τ, by variable.
    """

    def __init__(self, neuron: AbstractNeuron, dt: float, solver: diffrax.AbstractSolver) -> None:
        self.neuron = neuron
        self.dt = dt
        self.solver = solver
        self.is_euler = isinstance(solver, diffrax.Euler)
        self.conductances: dict[str, Literal["stepwise", "exact"]] = {}

        taus = neuron.time_constants()
        self.leaks = {name: dt / jnp.asarray(tau, float) for name, tau in taus.items()}
        self.exactness = {
            name: -jnp.expm1(-dt / tau) * tau / dt
            for name, tau in taus.items()
            if self.is_euler and name not in neuron.exponential
        }

    def leak(self, potential: str) -> Array:
        """dt over a potential's time constant, or 0 if the neuron declares none."""
        return self.leaks[potential] if potential in self.leaks else jnp.zeros(())

    def add_conductance(self, potential: str, is_stepwise: bool) -> None:
        """Note that one of the currents depends on a potential."""
        if self.conductances.get(potential) != "exact":
            self.conductances[potential] = "stepwise" if is_stepwise else "exact"

    def has_slow_variables(self, first: Flow) -> Bool[Array, ""]:
        """Whether any variable relaxes so slowly that it needs dither.

        Without a time constant, it does if its rate hardly depends on it on either side of `first`.
        """

        def rates(flow: Flow) -> Flow:
            no_current = self.neuron.as_current(jnp.zeros_like(flow["v"]))
            return every_variable(self.neuron, "vector_field", flow, no_current)

        taus = self.neuron.time_constants()
        slopes = [1 / jnp.asarray(tau, float) for tau in taus.values()]
        undeclared = [name for name in first if name not in taus]
        middle = rates(first) if undeclared else {}
        for name in undeclared:
            above = rates(first | {name: first[name] + 1})[name] - middle[name]
            below = rates(first | {name: first[name] - 1})[name] - middle[name]
            slopes.append(jnp.fmax(abs(above), abs(below)))
        return is_slow(self.dt * reduce(jnp.fmin, slopes)).any()

    def inverse_capacitance(self, flow: Flow, port: Port) -> Array:
        """How fast a unit of current at a port moves each neuron's potential there."""

        def rate(current: Array) -> Array:
            rates = self.neuron.vector_field(flow, self.neuron.as_current(current, port.name))
            return rates[port.potential]

        return slope_of(rate, jnp.zeros_like(flow["v"]))

    def inexact_leak(self, flow: Flow, name: str) -> Array:
        """The rate at which a variable leaks, or 0 if its steps are exact for that."""
        if name in self.exactness or name in self._exponential():
            return jnp.zeros(())
        no_current = self.neuron.as_current(jnp.zeros_like(flow["v"]))

        def rate(value: Array) -> Array:
            return self.neuron.vector_field(flow | {name: value}, no_current)[name]

        return jnp.maximum(-slope_of(rate, flow[name]), 0)

    def step(self, at: AbstractContext, start: Flow, drive: Drive, dither: Dither | None) -> Flow:
        """The variables one step later."""
        if dither is not None:  # It is added to the rates, so it works with any solver.
            dither = dither._replace(noise=dither.noise / self.dt)
        neuron = at.unit(self.neuron)
        factors = self._factors(at, start, drive)
        shunts = {name: self._shunt(neuron, start, drive, name) for name in self._shunted()}
        slowings = {name: self._slowing(at, name, shunt) for name, shunt in shunts.items()}

        def field(flow: Flow) -> Flow:
            rates = every_variable(neuron, "vector_field", flow, drive.at(flow))
            rates |= {name: rates[name] * factor for name, factor in factors.items()}
            rates |= {name: rates[name] / slowing for name, slowing in slowings.items()}
            return {name: where_needed(dither, rate, start[name]) for name, rate in rates.items()}

        if self.is_euler:
            return solver_step(diffrax.Euler(), field, start, self.dt)
        end = self._runge_kutta(neuron, field, start)
        if not shunts:
            return end
        # Where conductances are faster than the step, the exponential Euler step is the better.
        is_stiff = reduce(jnp.maximum, shunts.values()) > 1
        euler = solver_step(diffrax.Euler(), field, start, self.dt)
        return jax.tree.map(partial(jnp.where, is_stiff), euler, end)

    def mean_potential(
        self,
        at: AbstractContext,
        port: Port,
        drive: Drive,
        start: Flow,
        end: Flow,
        is_free: ArrayLike,
    ) -> Array:
        """The mean of a port's potential over a step, in which the neuron may be refractory.

        A conductance's current at this potential is the charge that the cell took, over dt.
        """
        name = port.potential
        if self.conductances.get(name) != "exact":
            return start[name]
        neuron = at.unit(self.neuron)
        change = end[name] - start[name]
        if name == "v" and neuron.resets:
            # The equations do not hold beyond the threshold, nor while v is kept at its reset.
            if neuron.has_threshold:
                distance = jnp.maximum(-neuron.above_threshold(start), 0)
                crosses = neuron.above_threshold(end) >= 0
                change = jnp.where(crosses, jnp.minimum(change, distance), change)
            change = jnp.where(is_free, change, 0)

        # The rate of a linear cell falls as v moves. The mean rate is that at the mean potential.
        rate = partial(_own_rate, neuron, start, drive, name)
        relaxation = -self.dt * slope_of(rate, start[name])
        shortfall = self.dt * rate(start[name]) - change
        curved = shortfall / jnp.maximum(relaxation, _MIN_CURVED)
        curved = jnp.clip(curved, jnp.minimum(change, 0), jnp.maximum(change, 0))
        return start[name] + jnp.where(relaxation > _MIN_CURVED, curved, change / 2)

    def without_runaway(self, at: AbstractContext, flow: Flow) -> Flow:
        """The variables of a neuron that may not fire yet, with v no higher than its threshold.

        That applies only to one whose v would otherwise grow without bound, as in an upswing.
        """
        neuron = at.unit(self.neuron)
        if not (neuron.has_threshold and neuron.resets):
            return flow
        zero = jnp.zeros_like(flow["v"])

        def excess(v: Array) -> Array:
            return broadcast(neuron.above_threshold(flow | {"v": v}), zero.shape)

        def rate(v: Array) -> Array:
            return neuron.vector_field(flow | {"v": v}, neuron.as_current(zero))["v"]

        # One Newton step. It starts from 0, since v may be too large for an accurate difference.
        threshold = -excess(zero) / slope_of(excess, zero)
        runs_away = (flow["v"] > threshold) & (slope_of(rate, threshold) > 0)
        return flow | {"v": jnp.where(runs_away, threshold, flow["v"])}

    def _exponential(self) -> tuple[str, ...]:
        """The variables that take the exponential Euler step."""
        return self.neuron.exponential if self.is_euler else ()

    def _shunted(self) -> list[str]:
        """The other potentials that have exact conductances, and so need `_slowing`."""
        exact = [name for name, kind in self.conductances.items() if kind == "exact"]
        return [name for name in exact if name not in self._exponential()]

    def _factors(self, at: AbstractContext, start: Flow, drive: Drive) -> Flow:
        """The factors on the rates that make a step exact for what is linear, by variable."""
        neuron = at.unit(self.neuron)
        factors = dict(at.unit(self.exactness))
        for name in self._exponential():
            slope = slope_of(partial(_own_rate, neuron, start, drive, name), start[name])
            factors[name] = _exponential_euler_factor(self.dt * slope)

        for name, kind in self.conductances.items():
            if name in self._exponential():
                continue
            if kind == "exact":
                factors.pop(name, None)  # `_slowing` covers the leak too.
                continue
            # A step that took v past the conductances' reversal could swing into false spikes, so
            # it is cut to end there.
            pull = slope_of(partial(_pulled_rate, neuron, start, drive, name), start[name])
            factors[name] = factors.get(name, 1) / jnp.maximum(1, -self.dt * pull)
        return factors

    def _slowing(self, at: AbstractContext, name: str, shunt: Array) -> Array:
        """The divisor of a potential's rate that makes a step exact under conductances."""
        slowing = inverse_mean_decay(at.unit(self.leak(name)) + shunt)
        return slowing if self.is_euler else jnp.where(shunt > 1, slowing, 1)

    def _shunt(self, neuron: AbstractNeuron, start: Flow, drive: Drive, name: str) -> Array:
        """The step over the time constant that all its conductances give a potential: g dt / C."""

        def rate(port: Port, current: Array) -> Array:
            return neuron.vector_field(start, drive.with_current(port, current).at(start))[name]

        terms = []
        for port, current in drive.items():
            if port.potential == name:
                # As two factors, the one that is the same at every step is worked out once.
                gain = slope_of(partial(rate, port), current(start[name]))
                terms.append(slope_of(current, start[name]) * (-self.dt * gain))
        return sum(terms[1:], terms[0])

    def _runge_kutta(self, neuron: AbstractNeuron, field: Field, start: Flow) -> Flow:
        """A Runge-Kutta step, or Euler's for a neuron that leaps as far as its threshold is.

        Its equations do not hold beyond that, and a stage in an exponential upswing would throw
        every variable far off, in either direction.
        """
        if not (neuron.resets and neuron.has_threshold):
            return solver_step(self.solver, field, start, self.dt)
        excess = neuron.above_threshold
        distance = -broadcast(excess(start), start["v"].shape)

        def guarded_field(state: tuple[Flow, Array]) -> tuple[Flow, Array]:
            """The field, and the rate of one more variable, which marks a leap by becoming NaN."""
            flow, _ = state
            moved = broadcast(excess(flow), distance.shape) + distance
            has_leapt = ~(abs(moved) < distance)
            safe = jax.tree.map(partial(jnp.where, has_leapt), start, flow)
            # Any other mark could cancel in the solver's weighted sum of its stages.
            return field(safe), jnp.where(has_leapt, jnp.nan, 0.0)

        unmarked = jnp.zeros_like(distance)
        end, mark = solver_step(self.solver, guarded_field, (start, unmarked), self.dt)
        has_leapt = jnp.isnan(mark) | (excess(end) < -2 * distance)
        euler = solver_step(diffrax.Euler(), field, start, self.dt)
        return jax.tree.map(partial(jnp.where, has_leapt), euler, end)


def every_variable(neuron: AbstractNeuron, method: str, flow: Flow, *args: Any) -> Flow:
    """Call a method of the neuron that must give a value for each variable."""
    found: Flow = returned_dict(getattr(neuron, method), flow, *args)
    if found.keys() != flow.keys():
        raise InputError(
            f"{type(neuron).__name__}.{method} must return the variables {list(flow)}, "
            f"but gave {list(found)}."
        )
    return {name: broadcast(jnp.asarray(x, float), flow["v"].shape) for name, x in found.items()}


def solver_step(solver: diffrax.AbstractSolver, field: Any, flow: Any, dt: float) -> Any:
    """One step of ``field(flow)``. Inputs are held through it, so every stage sees one level."""
    term = diffrax.ODETerm(lambda t, flow, args: field(flow))
    t0 = jnp.zeros(())
    t1 = jnp.full((), dt, float)
    solver_state = solver.init(term, t0, t1, flow, args=None)
    # Each step follows a jump, so the solver may reuse no slope of the last.
    end, *_ = solver.step(term, t0, t1, flow, None, solver_state, made_jump=True)
    return end


def _own_rate(neuron: AbstractNeuron, start: Flow, drive: Drive, name: str, value: Array) -> Array:
    """A variable's rate if it had this value, and the others those at the start."""
    flow = start | {name: value}
    return every_variable(neuron, "vector_field", flow, drive.at(flow))[name]


def _pulled_rate(neuron: AbstractNeuron, start: Flow, drive: Drive, name: str, v: Array) -> Array:
    """The same for a potential, where only the conductances see the new value."""
    return neuron.vector_field(start, drive.at(start | {name: v}))[name]


def _exponential_euler_factor(z: Array) -> Array:
    """(exp(z) − 1) / z, which makes an Euler step exact for a linear rate of slope z / dt."""
    is_tiny = abs(z) < _MAX_SERIES_EXPONENT
    safe = jnp.where(is_tiny, 1, z)
    series = 1 + z * (1 / 2 + z * (1 / 6 + z / 24))
    return jnp.where(is_tiny, series, (jnp.exp(safe) - 1) / safe)
