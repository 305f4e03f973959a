"""What `simulate` needs from a model, and the state that it advances."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from pcdyn.core.errors import unknown
from pcdyn.core.parameters import Component
from pcdyn.core.paths import leaves_by_path


class State(eqx.Module):
    """Everything that changes in a run. Pass it back to `simulate` to continue.

    Index it by path: ``state["u1.state"]``, ``state["inhibition.weight"]``.

    Attributes:
        flow: What is integrated: states, velocities, voltages, traces and rate filters.
        held: What changes only at spikes: weights and per-synapse sums.
        clock: The time of a continuous model. A spiking model counts whole steps of `dt` instead,
            because a float32 time cannot resolve a step late in a long run.
        dt: The step of a spiking model, otherwise None.
    """

    flow: PyTree[Array]
    held: PyTree[Array] = None
    clock: Float[Array, ""] | Int[Array, ""] = eqx.field(default_factory=lambda: jnp.zeros(()))
    dt: float | None = eqx.field(static=True, default=None)

    @property
    def time(self) -> Float[Array, ""]:
        """The time that the run has reached."""
        return self.clock if self.dt is None else self.clock * self.dt

    def variables(self) -> dict[str, Array]:
        """Every variable under its path."""
        return leaves_by_path(self.flow) | leaves_by_path(self.held)

    def __getitem__(self, path: str) -> Array:
        variables = self.variables()
        if path not in variables:
            raise unknown("state variable", path, variables)
        return variables[path]


class AbstractModel(Component):
    """A system of differential equations with named observables. Subclass it to add your own."""

    default_record: ClassVar[tuple[str, ...]] = ("*",)
    """The observables that `simulate` records unless told otherwise."""

    @abc.abstractmethod
    def initial_flow(self) -> PyTree[Array]:
        """The variables at the start of a run."""

    @abc.abstractmethod
    def vector_field(self, flow: PyTree[Array], drive: Any) -> PyTree[Array]:
        """The time derivative of `flow`, given the input's present value."""

    def observables(self, flow: PyTree[Array], drive: Any) -> Mapping[str, Array]:
        """Everything that can be recorded, by path. By default, the variables themselves."""
        return leaves_by_path(flow)


class AbstractSteppedModel(Component):
    """A model that advances in fixed steps, each followed by a jump."""
