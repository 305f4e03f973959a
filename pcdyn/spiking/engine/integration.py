"""One solver step of a population's equations, before any jump, threshold or reset."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.core.errors import InputError, returned_dict
from pcdyn.spiking.engine.stages import AbstractPlace, Arrays, fitted
from pcdyn.spiking.neurons import AbstractNeuron, Flow
from pcdyn.spiking.rounding import Dither, is_slow, where_needed

Current = Callable[[Array], Array]
"""The current at a membrane potential."""
Field = Callable[[Arrays], Arrays]

# A potential that relaxes by less than this share in a step moves in a nearly straight line.
_MIN_CURVED = 0.05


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

    def has_slow_variables(self, first: Arrays) -> Bool[Array, ""]:
        """Whether any variable relaxes so slowly that it needs dither.

        Without a time constant, it does if its rate hardly depends on it on either side of `first`.
        """

        def rates(flow: Arrays) -> Arrays:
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
        self, at: AbstractPlace, start: Arrays, current: Current, dither: Dither | None
    ) -> Arrays:
        """The variables one step later."""
        if dither is not None:  # It is added to the rates, so it works with any solver.
            dither = dither._replace(noise=dither.noise / self.dt)
        neuron = at.unit(self.neuron)
        factors = self._factors(at, start, current)
        slowing = self._slowing(at, start, current)

        def field(flow: Arrays) -> Arrays:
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
        self, at: AbstractPlace, start: Arrays, change: Array, current: Current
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

    def _factors(self, at: AbstractPlace, start: Arrays, current: Current) -> Arrays:
        """The factors on the rates that make a step exact for what is linear, by variable."""
        neuron = at.unit(self.neuron)
        factors = dict(at.unit(self.exactness))

        def own_rate(name: str, value: Array) -> Array:
            flow = start | {name: value}
            return every_variable(neuron, "vector_field", flow, current(flow["v"]))[name]

        exponential = neuron.exponential if self.is_euler else ()
        for name in exponential:
            slope = _slope(partial(own_rate, name), start[name])
            factors[name] = _exponential_euler_factor(self.dt * slope)
        if self.conductances is None or "v" in exponential:
            return factors
        if self.conductances == "exact":
            factors.pop("v", None)  # `_slowing` covers the leak too.
            return factors
        # A step that took v past the conductances' reversal could swing into false spikes.
        pull = _slope(lambda v: neuron.vector_field(start, current(v))["v"], start["v"])
        return factors | {"v": factors.get("v", 1) / jnp.maximum(1, -self.dt * pull)}

    def _slowing(self, at: AbstractPlace, start: Arrays, current: Current) -> Array | None:
        """The divisor of v's rate that makes a step exact under conductances, if one is needed."""
        neuron = at.unit(self.neuron)
        if self.conductances != "exact" or (self.is_euler and "v" in neuron.exponential):
            return None
        shunt = self._shunt(neuron, start, current)
        slowing = _inverse_mean_decay(at.unit(self.leak) + shunt)
        return slowing if self.is_euler else jnp.where(shunt > 1, slowing, 1)

    def _shunt(self, neuron: AbstractNeuron, start: Arrays, current: Current) -> Array:
        """g dt / C, for all conductances together."""
        # As two factors, the one that is the same at every step is worked out once.
        gain = _slope(lambda total: neuron.vector_field(start, total)["v"], current(start["v"]))
        return _slope(current, start["v"]) * (-self.dt * gain)

    def _runge_kutta(self, neuron: AbstractNeuron, field: Field, start: Arrays) -> Arrays:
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


def every_variable(neuron: AbstractNeuron, method: str, flow: Arrays, *args: Any) -> Arrays:
    """Call a method of the neuron that must give a value for each variable."""
    found: Flow = returned_dict(getattr(neuron, method), flow, *args)
    if found.keys() != flow.keys():
        raise InputError(
            f"{type(neuron).__name__}.{method} must return the variables {list(flow)}, "
            f"but gave {list(found)}."
        )
    return {name: fitted(jnp.asarray(x, float), flow["v"].shape) for name, x in found.items()}


def solver_step(solver: diffrax.AbstractSolver, field: Any, flow: Any, dt: float) -> Any:
    """One step of ``field(flow)``. Inputs are held through it, so every stage sees one level."""
    term = diffrax.ODETerm(lambda t, flow, args: field(flow))
    span = jnp.zeros(()), jnp.full((), dt, float)
    return solver.step(term, *span, flow, None, solver.init(term, *span, flow, None), True)[0]


def _slope(function: Callable[[Array], Any], x: Array) -> Array:
    """The derivative of an elementwise function."""

    def value(x: Array) -> Array:
        return fitted(jnp.asarray(function(x), float), x.shape)

    return jax.jvp(value, (x,), (jnp.ones_like(x),))[1]


def _exponential_euler_factor(z: Array) -> Array:
    """(exp(z) − 1) / z, which makes an Euler step exact for a linear rate of slope z / dt."""
    is_tiny = abs(z) < 1e-2
    safe = jnp.where(is_tiny, 1, z)
    return jnp.where(is_tiny, 1 + z * (1 / 2 + z * (1 / 6 + z / 24)), (jnp.exp(safe) - 1) / safe)


def _inverse_mean_decay(x: Array) -> Array:
    """x / (1 − exp(−x)), to 10⁻⁶ at x = 0.01, and to 0.15 % at any x above 0.

    An exponential would double the time of the kernel's loop over neurons. The function starts
    as 1 + x/2 + x²/12 and tends to x. Its cubic here is a minimax fit, and it is never below x, so
    that a step never overshoots.
    """
    cubic = 1 + x * (1 / 2 + x * (0.0892 - 0.00552 * x))
    return jnp.where(cubic > x, cubic, x)
