"""A population of neurons, prepared for a run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pcdyn.core.errors import InputError, returned_dict, unknown
from pcdyn.core.faults import Fault
from pcdyn.core.in_place import Arrays
from pcdyn.core.stepping import whole_steps
from pcdyn.spiking.neurons import AbstractNeuron, Flow, PerNeuron

# Added to the last step of the longest run, this still fits in 32 bits.
_LONGEST_REFRACTORY = 100_000_000


def solver_step(solver: diffrax.AbstractSolver, field: Any, flow: Any, dt: float) -> Any:
    """One step of ``field(flow)``. Inputs are held through it, so every stage sees one level."""
    term = diffrax.ODETerm(lambda t, flow, args: field(flow))
    span = jnp.zeros(()), jnp.full((), dt, float)
    return solver.step(term, *span, flow, None, solver.init(term, *span, flow, None), True)[0]


class Cells:
    """Neurons with flat parameters, and what their step needs computed once.

    Their variables are a dictionary. Besides the neuron's own, it may have:

    - "refractory_until": the first step in which each neuron may move again.
    - "unstable_v" and "unstable_step": where and when a neuron first fell into instability.
    """

    def __init__(self, neuron: AbstractNeuron, dt: float, solver: diffrax.AbstractSolver) -> None:
        neuron, self.first = neuron.flattened()
        self.neuron, self.dt, self.solver, self.names = neuron, dt, solver, tuple(self.first)
        self.refractory_steps = whole_steps(neuron.refractory, dt, "refractory")
        if self.refractory_steps > _LONGEST_REFRACTORY:
            raise InputError(f"refractory may be at most {_LONGEST_REFRACTORY:,} steps.")
        self.limit = neuron.stable_above(dt)
        # These factors on the rates make an Euler step land on exp(−dt/τ), not on 1 − dt/τ.
        leaks = neuron.time_constants() if isinstance(solver, diffrax.Euler) else {}
        self.exactness = {name: -jnp.expm1(-dt / tau) * tau / dt for name, tau in leaks.items()}

    def at_rest(self) -> Arrays:
        """The variables that a reset of the circuit restores."""
        values = dict(self.first)
        if self.refractory_steps:
            values["refractory_until"] = jnp.zeros(self.neuron.size, "int32")
        return values

    def watch(self) -> Arrays:
        """The variables that look out for instability."""
        unseen = {"unstable_v": jnp.zeros(()), "unstable_step": jnp.int32(-1)}
        return {} if self.limit is None else unseen

    def integrate(self, values: Arrays, current: PerNeuron, inbox: Arrays, clock: Array) -> Arrays:
        """The neuron's own variables after one step and its voltage jumps, before any spike."""

        def field(flow: Arrays) -> Arrays:
            rates = self._all(self.neuron.vector_field, flow, current)
            return rates | {name: rates[name] * x for name, x in self.exactness.items()}

        flow = solver_step(diffrax.Euler(), field, start := self.flow(values), self.dt)
        if not isinstance(self.solver, diffrax.Euler):
            flow = self._refined(field, start, flow)
        flow = self._all(self.neuron.receive, flow, inbox["jump"], inbox["events"])
        if self.refractory_steps:
            flow["v"] = jnp.where(clock < values["refractory_until"], values["v"], flow["v"])
        return flow

    def _refined(self, field: Callable[[Arrays], Arrays], start: Arrays, euler: Arrays) -> Arrays:
        """A Runge-Kutta step, or Euler's for a neuron that leaps as far as its threshold is.

        Its equations do not hold beyond that, and a stage in an exponential upswing would throw
        every variable far off, in either direction.
        """
        excess = self.neuron.above_threshold
        distance = -jnp.broadcast_to(excess(start), self.neuron.size)

        def guarded(both: tuple[Arrays, Array]) -> tuple[Arrays, Array]:
            leapt = ~(abs(excess(both[0]) + distance) < distance)
            safe = jax.tree.map(partial(jnp.where, leapt), start, both[0])
            return field(safe), jnp.where(leapt, jnp.nan, 0.0)  # No weighted sum cancels NaN.

        flow, mark = solver_step(self.solver, guarded, (start, jnp.zeros_like(distance)), self.dt)
        wrecked = jnp.isnan(mark) | (excess(flow) < -2 * distance)
        return jax.tree.map(partial(jnp.where, wrecked), euler, flow)

    def flow(self, values: Arrays) -> Arrays:
        """The neuron's own variables."""
        return {name: values[name] for name in self.names}

    def on_spike(self, neuron: AbstractNeuron, flow: Arrays, clock: Array) -> Flow:
        """The variables that a spike changes. `neuron` and `flow` hold all the cells, or one."""
        changed = returned_dict(neuron.reset, flow)
        for name in changed.keys() - flow.keys():
            raise unknown("variable in the neuron's reset", name, flow)
        if self.refractory_steps:
            changed["refractory_until"] = clock + 1 + self.refractory_steps
        return changed

    def watched(self, values: Arrays, v: Float[Array, ""], clock: Array) -> Arrays:
        """The variables of `watch`, after seeing the potential `v`."""
        if self.limit is None:
            return {}
        first = (v < self.limit) & (values["unstable_step"] < 0)
        return {
            "unstable_v": jnp.where(first, lax.stop_gradient(v), values["unstable_v"]),
            "unstable_step": jnp.where(first, clock, values["unstable_step"]),
        }

    def faults(self, name: str, values: Arrays) -> list[Fault]:
        """Whether any neuron went where its steps are unstable."""
        leaks = {} if self.exactness else self.neuron.time_constants()
        cause = f'Steps of dt = {self.dt:g} ms are unstable for a time constant of "{name}"'
        remedy = "Use a smaller dt, or leave out solver, since Euler steps make a leak exact."
        faults = [Fault(self.dt >= 2 * tau, cause, remedy) for tau in leaks.values()]
        if self.limit is None:
            return faults
        return [
            *faults,
            Fault(
                values["unstable_step"] >= 0,
                f'Population "{name}" fell below {self.limit:g} mV, where steps of '
                f"dt = {self.dt:g} ms are unstable and make false spikes",
                "Set v_floor=-85, or use a smaller dt.",
                "it reached {:.0f} mV at {:g} ms",
                (values["unstable_v"], (values["unstable_step"] + 1) * self.dt),
            ),
        ]

    def _all(self, method: Callable[..., Flow], *args: Any) -> Arrays:
        """Call a method of the neuron that must give a value for each variable."""
        flow = returned_dict(method, *args)
        if flow.keys() != set(self.names):
            raise InputError(
                f"{type(self.neuron).__name__}.{method.__name__} must return the variables "
                f"{list(self.names)}, but gave {list(flow)}."
            )
        return self._full(flow)

    def _full(self, flow: Flow) -> Arrays:
        size = (self.neuron.size,)
        return {name: jnp.broadcast_to(jnp.asarray(x, float), size) for name, x in flow.items()}
