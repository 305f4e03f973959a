"""A population of neurons, prepared for a run."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Fault
from pcdyn.core.in_place import Arrays
from pcdyn.core.stepping import whole_steps
from pcdyn.spiking.neurons import AbstractNeuron, Flow, PerNeuron


def solver_step(solver: diffrax.AbstractSolver, field: Any, flow: Arrays, dt: float) -> Arrays:
    """One step of ``field(flow)``. Inputs are held through it, so every stage sees one level."""
    term = diffrax.ODETerm(lambda t, flow, args: field(flow))
    span = jnp.zeros(()), jnp.full((), dt, float)
    return solver.step(term, *span, flow, None, solver.init(term, *span, flow, None), True)[0]


class Cells(eqx.Module):
    """Neurons with flat parameters, and what their step needs computed once.

    Their variables are a dictionary: the neuron's own, "refractory_steps" if it has a refractory
    period, and the "lowest" potential so far and its step if low potentials are unstable.

    Attributes:
        exactness: For each leaking variable, the factor on its rate that makes an Euler step
            land on exp(−dt/τ) and not on 1 − dt/τ.
    """

    neuron: AbstractNeuron
    exactness: Arrays
    solver: diffrax.AbstractSolver
    surrogate: Float[Array, ""] | None
    dt: float = eqx.field(static=True)

    def __init__(
        self,
        neuron: AbstractNeuron,
        dt: float,
        solver: diffrax.AbstractSolver,
        surrogate: Float[Array, ""] | None,
    ) -> None:
        self.neuron = neuron = jax.tree.map(lambda x: x.ravel() if jnp.ndim(x) else x, neuron)
        self.dt, self.solver, self.surrogate = dt, solver, surrogate
        leaks = neuron.time_constants() if isinstance(solver, diffrax.Euler) else {}
        self.exactness = {name: -jnp.expm1(-dt / tau) * tau / dt for name, tau in leaks.items()}
        if "v" not in neuron.initial_flow():
            raise InputError(f'{type(neuron).__name__} needs a membrane potential named "v".')

    @property
    def refractory_steps(self) -> int:
        return whole_steps(self.neuron.refractory, self.dt, "refractory")

    def at_rest(self) -> Arrays:
        """The variables that a reset restores."""
        values = self._full(self.neuron.initial_flow())
        if self.refractory_steps:
            values["refractory_steps"] = jnp.zeros(self.neuron.size, "int32")
        return values

    def watch(self) -> Arrays:
        """The variables that look out for instability."""
        if self.neuron.stable_above(self.dt) is None:
            return {}
        size = self.neuron.size
        return {"lowest": jnp.full(size, jnp.inf, float), "lowest_step": jnp.zeros(size, "int32")}

    def step(
        self, values: Arrays, current: PerNeuron, inbox: Arrays, clock: Int[Array, ""]
    ) -> tuple[Arrays, Float[Array, " neurons"]]:
        """Integrate, take voltage jumps, spike and reset. Gives the variables and the spikes."""
        neuron = self.neuron

        def field(flow: Arrays) -> Arrays:
            rates = self._full(neuron.vector_field(flow, current))
            return rates | {name: rates[name] * x for name, x in self.exactness.items()}

        flow = {name: values[name] for name in neuron.initial_flow()}
        flow = solver_step(self.solver, field, flow, self.dt)
        flow = self._full(neuron.receive(flow, inbox["jump"], inbox["events"]))
        held = {}
        if self.refractory_steps:
            waiting = values["refractory_steps"] > 0
            flow["v"] = jnp.where(waiting, values["v"], flow["v"])
        excess = neuron.above_threshold(flow)
        if self.refractory_steps:
            excess = jnp.where(waiting, -jnp.inf, excess)  # pyright: ignore[reportPossiblyUnboundVariable]
            left = jnp.maximum(values["refractory_steps"] - 1, 0)
            held["refractory_steps"] = jnp.where(excess >= 0, self.refractory_steps, left)
        if "lowest" in values:
            v = lax.stop_gradient(flow["v"])
            lower = v < values["lowest"]
            held["lowest"] = jnp.where(lower, v, values["lowest"])
            held["lowest_step"] = jnp.where(lower, clock, values["lowest_step"])
        for name, value in self._full(neuron.reset(flow)).items():
            if name not in flow:
                raise unknown("variable in the neuron's reset", name, flow)
            flow[name] = jnp.where(excess >= 0, value, flow[name])
        spikes = (excess >= 0).astype(float)
        if self.surrogate is not None:
            spikes = _with_surrogate(spikes, excess / self.surrogate)
        return flow | held, spikes

    def faults(self, name: str, values: Arrays) -> list[Fault]:
        """Whether any neuron went where its steps are unstable."""
        if (limit := self.neuron.stable_above(self.dt)) is None:
            return []
        worst = values["lowest"].argmin()
        return [
            Fault(
                values["lowest"][worst] < limit,
                f'Population "{name}" fell below {limit:g} mV, where steps of dt = {self.dt:g} ms '
                "are unstable and make false spikes",
                "Set v_floor=-85, or use a smaller dt.",
                "it reached {:.0f} mV at {:g} ms",
                (values["lowest"][worst], (values["lowest_step"][worst] + 1) * self.dt),
            )
        ]

    def _full(self, flow: Flow) -> Arrays:
        size = (self.neuron.size,)
        return {name: jnp.broadcast_to(jnp.asarray(x, float), size) for name, x in flow.items()}


@jax.custom_jvp
def _with_surrogate(spikes: Array, excess: Array) -> Array:
    return spikes


@_with_surrogate.defjvp
def _fast_sigmoid(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # The slope of Zenke and Ganguli (2018), scaled so that it integrates to one spike.
    spikes, excess = primals
    return spikes, tangents[1] / (2 * (1 + abs(excess)) ** 2)
