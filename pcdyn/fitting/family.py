"""The models that a fit chooses from: one for each set of values of its free parameters."""

import abc
import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from pcdyn.core.continuous.flat import as_drive
from pcdyn.core.model import AbstractModel, State
from pcdyn.core.model_input import complete_input, with_own_inputs_over
from pcdyn.core.parameters import Numbers, parameters, replace
from pcdyn.fitting.temperature import without_noise

INPUTS = "inputs."
"""What the path of an input's parameter begins with."""
FACTOR = ".factor"
"""What the path of a number that multiplies one of the model's parameters ends with."""


class Realised(NamedTuple):
    """The arguments of one run. Without a state, it starts as `simulate` does by default."""

    model: Any
    inputs: Any
    state: State | None


class AbstractFamily(eqx.Module):
    """A model and its input, as a function of one condition's values."""

    @abc.abstractmethod
    def realise(self, values: Float[Numbers, " values"], inputs: Any) -> Realised:
        """What to run for these values, given the condition's input. It can be traced."""


class Slot(NamedTuple):
    """The next values, in this shape, go to the parameters at `paths`. A tied one has several."""

    paths: tuple[str, ...]
    shape: tuple[int, ...]


class Family(AbstractFamily):
    """A user's model, with some of its parameters and of its input's set free.

    Attributes:
        model: With its starting values.
        state: Where each run starts.
        slots: Where the values go.
        code: The trace hash of any code of the user's, so that changed code is compiled again.
        keeps_noise: Whether runs have the model's temperature. Only a seed says that a simulated
            path of noise is the one in the data.
        span: The start and the length of a time that holds all runs, if the model has random
            inputs of its own. Those need to know it, and the times of a run are traced.
    """

    model: Any
    state: State | None
    slots: tuple[Slot, ...] = eqx.field(static=True)
    code: Hashable = eqx.field(static=True, default=None)
    keeps_noise: bool = eqx.field(static=True, default=False)
    span: tuple[float, float] | None = eqx.field(static=True, default=None)

    def by_path(self, values: Float[Numbers, " values"]) -> dict[str, Any]:
        """The value of each free parameter."""
        found = {}
        start = 0
        for slot in self.slots:
            end = start + math.prod(slot.shape)
            found |= dict.fromkeys(slot.paths, values[start:end].reshape(slot.shape))
            start = end
        return found

    def model_with(self, values: Float[Numbers, " values"]) -> Any:
        """The user's model, with these values."""
        given = {p: x for p, x in self.by_path(values).items() if not p.startswith(INPUTS)}
        own = parameters(self.model)
        for factor in [path for path in given if path not in own]:
            path = factor.removesuffix(FACTOR)
            given[path] = given.pop(factor) * given.get(path, own[path])
        return replace(self.model, given)

    def inputs_with(self, values: Float[Numbers, " values"], inputs: Any) -> Any:
        """A condition's input, with these values."""
        given = {p: x for p, x in self.by_path(values).items() if p.startswith(INPUTS)}
        return replace({"inputs": inputs}, given)["inputs"]

    def realise(self, values: Float[Numbers, " values"], inputs: Any) -> Realised:
        model = jax.tree.map(in_precision, self.model_with(values))
        inputs = jax.tree.map(in_precision, self.inputs_with(values, inputs))
        if self.span is not None:
            model = with_own_inputs_over(model, *self.span)
        if not self.keeps_noise:
            model = without_noise(model)

        state = self.state
        if state is not None and isinstance(state.clock, int):
            state = dataclasses.replace(state, clock=np.int32(state.clock))
        return Realised(model, inputs, state)


def observables(model: AbstractModel, inputs: Any) -> dict[str, Any]:
    """All that a continuous model can record, at one moment."""
    flow = jax.tree.map(lambda x: jnp.asarray(x, float), model.initial_flow())
    level = complete_input(model, inputs)(jnp.zeros(()))
    return dict(model.observables(flow, as_drive(model, flow, level)))


def is_x64() -> bool:
    """Whether JAX's present precision is float64."""
    return jax.dtypes.canonicalize_dtype(float) == np.float64


def in_precision(leaf: Any) -> Any:
    """A float array in JAX's present precision. A model is often built in float32."""
    return jnp.asarray(leaf, float) if eqx.is_inexact_array(leaf) else leaf
