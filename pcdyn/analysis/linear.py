"""A model linearised about one point, with a term for the present and one for each lag."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from pcdyn.core.compiling import trace_hash
from pcdyn.core.continuous.equilibrium import check_linearisable, equilibrium
from pcdyn.core.continuous.flat import as_drive, starting_flow
from pcdyn.core.continuous.lagged import Lagged, Level
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput, as_input
from pcdyn.core.model import AbstractModel, State
from pcdyn.core.model_input import complete_input
from pcdyn.core.parameters import parameters
from pcdyn.spiking.neurons import AbstractNeuron

Linearisable = AbstractModel | AbstractNeuron

# How fast an algebraic variable is taken to follow the others, times the longest lag.
_ALGEBRAIC_RATE = 1e12


class History(NamedTuple):
    """All that a model's equations read: a row for the present, and then one for each lag.

    Attributes:
        ys: The flattened variables.
        levels: The input, with the same first axis on each of its arrays.
    """

    ys: Float[Array, "times variables"]
    levels: Level


def checked_input(model: Linearisable, inputs: Any) -> AbstractInput:
    """`inputs` as the input of a model or a population. Any other kind of `model` is refused."""
    if isinstance(model, AbstractModel):
        return complete_input(model, model.as_input(inputs))
    if isinstance(model, AbstractNeuron):
        return as_input(inputs)
    raise InputError(
        f"Cannot linearise a {type(model).__name__}. Give a Hierarchy, or one population."
    )


def trace_hash_of(model: Linearisable, level: Level) -> Hashable:
    """A value that changes whenever the user's code in `model` does.

    Compiled functions take it as a static argument, so that they compile again after such a change.
    """
    probe = type(model).probe
    if isinstance(model, AbstractModel):
        return trace_hash(probe, model, level)
    return trace_hash(probe, model)


class Linear(Lagged):
    """A model's linearisation: ẏ(t) = Σ jacobians[k] y(t − times[k]), plus terms for the input.

    Args:
        model: A model, or a population of neurons.
        level: The input, which is taken to have been constant.
        state: Where to linearise. If None, at the equilibrium under `level`.

    Attributes:
        flow: The variables at that point, as the model's own tree.
        point: The `History` of a model that has always been at that point.
        jacobians: The derivative of ẏ by the variables at each of `times`.
        faults: What may have gone wrong. This runs in compiled code, so the caller reports them.
    """

    def __init__(self, model: Linearisable, level: Level, state: State | None) -> None:
        self.faults: list[Fault] = []

        flow = starting_flow(model, state)
        if isinstance(model, AbstractNeuron):
            flow = _for_each_neuron(flow, model, level)
        size = sum(variable.size for variable in jax.tree.leaves(flow))
        check_linearisable(size, "Analyse a smaller model.")

        if isinstance(model, AbstractModel):
            self.faults += model.drive_faults(flow, as_drive(model, flow, level))
        if state is None:
            flow, no_equilibrium = equilibrium(model, flow, level)
            self.faults.append(no_equilibrium)
        super().__init__(model, flow)

        self.point = History(ys=self._at_all_times(self.flat.y), levels=self._at_all_times(level))

        derivative = jax.jacfwd(self.slope)(*self.point)  # As [variables, times, variables].
        self.jacobians = jnp.moveaxis(derivative, 1, 0)
        if self.algebraic is not None:
            # To the search for poles, following at once is the same as following very fast.
            rates = jnp.where(self.algebraic.mask, _ALGEBRAIC_RATE / self.times.max(), 1)
            self.jacobians *= rates[:, None]
        not_finite = Fault(
            ~jnp.isfinite(self.jacobians),
            "The model has no finite derivative at this point",
            "Linearise at another input or state.",
        )
        self.faults.append(not_finite)

    def _at_all_times(self, values: PyTree[Array]) -> PyTree[Array]:
        """`values`, repeated along a new first axis for each of `times`."""
        return jax.tree.map(lambda value: jnp.stack([value] * len(self.times)), values)


def _for_each_neuron(flow: PyTree[Array], neurons: AbstractNeuron, level: Array) -> PyTree[Array]:
    """The variables, broadcast so that neurons with other parameters or inputs have their own."""
    parameter_shapes = [value.shape for value in parameters(neurons).values()]
    shape = jnp.broadcast_shapes(level.shape, *parameter_shapes)
    return jax.tree.map(lambda variable: jnp.broadcast_to(variable, shape), flow)
