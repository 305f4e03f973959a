"""One solver step of a population's equations, before any jump, threshold or reset."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.core.errors import InputError, returned_dict
from pcdyn.spiking.engine.step.stages import AbstractContext, broadcast
from pcdyn.spiking.neurons import AbstractNeuron, Flow
from pcdyn.spiking.rounding import Dither, is_slow, where_needed

Current = Callable[[Array], Array]
"""The current at a membrane potential."""
Field = Callable[[Flow], Flow]

# A potential that relaxes by less than this share in a step moves in a nearly straight line.
_MIN_CURVED = 0.05
# Below this, exp(z) − 1 would cancel in float32, and its series is used.
_MAX_SERIES_EXPONENT = 1e-2


class Integrator:
    """A population's equations, prepared for steps of one size.

    Attributes:
        leak: dt over the membrane's time constant, or 0 if the neuron declares none.
        conductances: The kinds of those that it gets, if any. "exact" if at least one is.
        exactness: The factors on the rates that make an Euler step land on exp(−dt/τ), and not on
            1 − dt/τ, by variable.
    """

    def __init__(self, neuron: AbstractNeuron, dt: float, solver: diffrax.AbstractSolver) -> None:
        self.neuron = neuron
        self.dt = dt
        self.solver = solver
        self.is_euler = isinstance(solver, diffrax.Euler)
        self.conductances: Literal["stepwise", "exact"] | None = None

        taus = neuron.time_constants()
        self.leak = dt / jnp.asarray(taus.get("v", jnp.inf), float)
        self.exactness = {
            name: -jnp.expm1(-dt / tau) * tau / dt
            for name, tau in taus.items()
            if self.is_euler and name not in neuron.exponential
        }

    def add_conductance(self, is_stepwise: bool) -> None:
        """Note that one of the currents depends on the potential."""
        if self.conductances != "exact":
            self.conductances = "stepwise" if is_stepwise else "exact"

    def has_slow_variables(self, first: Flow) -> Bool[Array, ""]:
        """Whether any variable relaxes so slowly that it needs dither.

        Without a time constant, it does if its rate hardly depends on it on either side of `first`.
        """

        def rates(flow: Flow) -> Flow:
            return every_variable(self.neuron, "vector_field", flow, jnp.zeros_like(flow["v"]))

        taus = self.neuron.time_constants()
        slopes = [1 / jnp.asarray(tau, float) for tau in taus.values()]
        undeclared = [name for name in first if name not in taus]
        middle = rates(first) if undeclared else {}
        for name in undeclared:
            above = rates(first | {name: first[name] + 1})[name] - middle[name]
            below = rates(first | {name: first[name] - 1})[name] - middle[name]
            slopes.append(jnp.fmax(abs(above), abs(below)))
        return is_slow(self.dt * reduce(jnp.fmin, slopes)).any()

    def step(
        self, at: AbstractContext, start: Flow, current: Current, dither: Dither | None
    ) -> Flow:
        """The variables one step later."""
        if dither is not None:  # It is added to the rates, so it works with any solver.
            dither = dither._replace(noise=dither.noise / self.dt)
        neuron = at.unit(self.neuron)
        factors = self._factors(at, start, current)
        slowing = self._slowing(at, start, current)

        def field(flow: Flow) -> Flow:
            rates = every_variable(neuron, "vector_field", flow, current(flow["v"]))
            rates |= {name: rates[name] * factor for name, factor in factors.items()}
            if slowing is not None:
                rates["v"] /= slowing
            return {name: where_needed(dither, rate, start[name]) for name, rate in rates.items()}

        if self.is_euler:
            return solver_step(diffrax.Euler(), field, start, self.dt)
        end = self._runge_kutta(neuron, field, start)
        if self.conductances != "exact":
            return end
        # Where conductances are faster than the step, the exponential Euler step is the better.
        is_stiff = self._shunt(neuron, start, current) > 1
        euler = solver_step(diffrax.Euler(), field, start, self.dt)
        return jax.tree.map(partial(jnp.where, is_stiff), euler, end)

    def mean_potential(
        self, at: AbstractContext, start: Flow, change: Array, current: Current
    ) -> Array:
        """The mean of v over a step that changed it by so much.

        A conductance's current at this potential is the charge that the cell took, over dt.
        """
        neuron = at.unit(self.neuron)

        def rate(v: Array) -> Array:
            return every_variable(neuron, "vector_field", start | {"v": v}, current(v))["v"]

        # The rate of a linear cell falls as v moves. The mean rate is that at the mean potential.
        relaxation = -self.dt * _slope(rate, start["v"])
        shortfall = self.dt * rate(start["v"]) - change
        curved = shortfall / jnp.maximum(relaxation, _MIN_CURVED)
        curved = jnp.clip(curved, jnp.minimum(change, 0), jnp.maximum(change, 0))
        return start["v"] + jnp.where(relaxation > _MIN_CURVED, curved, change / 2)

    def _factors(self, at: AbstractContext, start: Flow, current: Current) -> Flow:
        """The factors on the rates that make a step exact for what is linear, by variable."""
        neuron = at.unit(self.neuron)
        factors = dict(at.unit(self.exactness))

        def own_rate(name: str, value: Array) -> Array:
            flow = start | {name: value}
            return every_variable(neuron, "vector_field", flow, current(flow["v"]))[name]

        # The exponential Euler method, for the variables that ask for it.
        exponential = neuron.exponential if self.is_euler else ()
        for name in exponential:
            slope = _slope(partial(own_rate, name), start[name])
            factors[name] = _exponential_euler_factor(self.dt * slope)
        if self.conductances is None or "v" in exponential:
            return factors
        if self.conductances == "exact":
            factors.pop("v", None)  # `_slowing` covers the leak too.
            return factors
        # A step that took v past the conductances' reversal could swing into false spikes, so it
        # is cut to end there.
        pull = _slope(lambda v: neuron.vector_field(start, current(v))["v"], start["v"])
        return factors | {"v": factors.get("v", 1) / jnp.maximum(1, -self.dt * pull)}

    def _slowing(self, at: AbstractContext, start: Flow, current: Current) -> Array | None:
        """The divisor of v's rate that makes a step exact under conductances, if one is needed."""
        neuron = at.unit(self.neuron)
        if self.conductances != "exact" or (self.is_euler and "v" in neuron.exponential):
            return None
        shunt = self._shunt(neuron, start, current)
        slowing = _inverse_mean_decay(at.unit(self.leak) + shunt)
        return slowing if self.is_euler else jnp.where(shunt > 1, slowing, 1)

    def _shunt(self, neuron: AbstractNeuron, start: Flow, current: Current) -> Array:
        """The step over the time constant that all conductances together give v: g dt / C."""
        # As two factors, the one that is the same at every step is worked out once.
        gain = _slope(lambda total: neuron.vector_field(start, total)["v"], current(start["v"]))
        return _slope(current, start["v"]) * (-self.dt * gain)

    def _runge_kutta(self, neuron: AbstractNeuron, field: Field, start: Flow) -> Flow:
        """A Runge-Kutta step, or Euler's for a neuron that leaps as far as its threshold is.

        Its equations do not hold beyond that, and a stage in an exponential upswing would throw
        every variable far off, in either direction.
        """
        if not neuron.resets:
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


def _slope(function: Callable[[Array], Any], x: Array) -> Array:
    """The derivative of an elementwise function."""

    def value(x: Array) -> Array:
        return broadcast(jnp.asarray(function(x), float), x.shape)

    _, slope = jax.jvp(value, (x,), (jnp.ones_like(x),))
    return slope


def _exponential_euler_factor(z: Array) -> Array:
    """(exp(z) − 1) / z, which makes an Euler step exact for a linear rate of slope z / dt."""
    is_tiny = abs(z) < _MAX_SERIES_EXPONENT
    safe = jnp.where(is_tiny, 1, z)
    series = 1 + z * (1 / 2 + z * (1 / 6 + z / 24))
    return jnp.where(is_tiny, series, (jnp.exp(safe) - 1) / safe)


def _inverse_mean_decay(x: Array) -> Array:
    """x / (1 − exp(−x)), to 10⁻⁶ at x = 0.01, and to 0.15 % at any x above 0.

    An exponential would double the time of the kernel's loop over neurons. The function starts
    as 1 + x/2 + x²/12 and tends to x. Its cubic here is a minimax fit, and it is never below x, so
    that a step never overshoots.
    """
    cubic = 1 + x * (1 / 2 + x * (0.0892 - 0.00552 * x))
    return jnp.where(cubic > x, cubic, x)
