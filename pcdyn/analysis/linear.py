"""A model linearised about one point, with a term for the present and one for each lag."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.compiling import trace_hash
from pcdyn.core.continuous.equilibrium import check_linearisable, equilibrium
from pcdyn.core.continuous.flat import flatten, inertial_slope, starting_flow
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput, as_input
from pcdyn.core.model import AbstractModel, Recalled, State, instantly
from pcdyn.core.parameters import parameters
from pcdyn.spiking.neurons import AbstractNeuron


def drive_of(model: Any, inputs: Any) -> AbstractInput:
    """The inputs of a model or a population, checked. Anything else is refused."""
    if not isinstance(model, AbstractModel | AbstractNeuron):
        raise InputError(
            f"Cannot linearise a {type(model).__name__}. Give a Hierarchy, or one population."
        )
    return model.as_input(inputs) if isinstance(model, AbstractModel) else as_input(inputs)


def trace_hash_of(model: Any, level: Any) -> Hashable:
    """The trace hash of any code of the user's."""
    return trace_hash(type(model).probe, model, *[level] * isinstance(model, AbstractModel))


class Linear:
    """ẏ(t) = Σ jacobians[k] y(t − times[k]) + …, near `state` or the equilibrium under `level`."""

    def __init__(self, model: Any, level: Any, state: State | None) -> None:
        self.model, self.faults = model, []
        flow = starting_flow(model, state)
        if isinstance(model, AbstractNeuron):
            shapes = (x.shape for x in parameters(model).values())
            shape = jnp.broadcast_shapes(level.shape, *shapes)
            flow = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), flow)
        self.lags = model.lags() if isinstance(model, AbstractModel) else {}
        check_linearisable(sum(x.size for x in jax.tree.leaves(flow)), "Analyse a smaller model.")
        if state is None:
            flow, unsettled = equilibrium(model, flow, level)
            self.faults.append(unsettled)
        self.flow, self.flat = flow, flatten(model, flow)
        self.times = jnp.array([0.0, *(lag.time for lag in self.lags.values())])
        self.point = jax.tree.map(lambda x: jnp.stack([x] * len(self.times)), (self.flat.y, level))
        self.jacobians = jnp.moveaxis(jax.jacfwd(self.slope)(*self.point), 1, 0)
        cause = "The model has no finite derivative at this point"
        remedy = "Linearise at another input or state."
        self.faults.append(Fault(~jnp.isfinite(self.jacobians), cause, remedy))

    def slope(self, ys: Float[Array, "times variables"], levels: Any) -> Float[Array, " variables"]:
        """The time derivative, given the variables and the input at each of `times`."""
        return self.flat.slope(ys[0], self._drive(ys, levels))

    def inertial_slope(
        self, ys: Float[Array, "times variables"], levels: Any
    ) -> tuple[Float[Array, " variables"], Float[Array, " variables"]]:
        """The same as f and the diagonal of M in M ẏ = f, which keep a tiny mass's derivative."""
        return inertial_slope(self.model, self.flow)(ys[0], self._drive(ys, levels))

    def observables(self, ys: Float[Array, "times variables"], levels: Any) -> Any:
        """What can be recorded, given the same."""
        flow = self.flat.unravel(ys[0])
        if isinstance(self.model, AbstractModel):
            return self.model.observables(flow, self._drive(ys, levels))
        return flow

    def _drive(self, ys: Array, levels: Any) -> Any:
        now, *earlier = (jax.tree.map(lambda x, k=k: x[k], levels) for k in range(len(ys)))
        past = {}
        for (name, lag), y, level in zip(self.lags.items(), ys[1:], earlier, strict=True):
            past |= instantly({name: lag}, self.flat.unravel(y), level)
        return Recalled(now, past) if past else now
