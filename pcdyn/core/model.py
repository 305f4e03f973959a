"""What `simulate` needs from a model, and the state that it advances."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Fault
from pcdyn.core.holding import add_reports
from pcdyn.core.inputs import AbstractInput, as_input
from pcdyn.core.parameters import Component, internal_fields
from pcdyn.core.paths import leaves_by_path
from pcdyn.core.printing import brief

INPUT = "input"
"""The name of a model's input, if it has only the usual one."""


@internal_fields("origin", "dithered")
class State(eqx.Module):
    """Everything that changes in a run. Pass it back to `simulate` to continue.

    Index it by path: ``state["u1.state"]``, ``state["inhibition.weight"]``.

    Attributes:
        flow: What is integrated: states, velocities, voltages, traces and rate filters.
        held: What is not integrated: a circuit's weights and per-synapse sums, or a hierarchy's
            recent past and its source of noise.
        clock: The time of a continuous model. A spiking model counts whole steps of `dt` instead,
            because a float32 time cannot resolve a step late in a long run.
        dt: The step of a spiking model, otherwise None.
        origin: The first weights, the delays and the seed of the circuit that ran, by part. A
            continued run tells from them what has been changed since.
        dithered: Whether a circuit's slow variables are rounded without bias. It is False in
            states that 0.2 saved, so that they go on as they did.
    """

    flow: PyTree[Array]
    held: PyTree[Array] = None
    clock: Float[Array, ""] | Int[Array, ""] = eqx.field(default_factory=lambda: jnp.zeros(()))
    dt: float | None = eqx.field(static=True, default=None)
    origin: PyTree[Array] = None
    dithered: bool = eqx.field(static=True, default=True)

    def __check_init__(self) -> None:
        counts_steps = jnp.issubdtype(jnp.result_type(self.clock), jnp.integer)
        if self.dt is not None and not (self.dt > 0 and counts_steps):
            raise InputError("This state does not count whole steps. Use one as a run left it.")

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

    def __contains__(self, path: str) -> bool:
        return path in self.variables()

    __iter__ = None  # Python would otherwise iterate by asking for item 0.

    def __repr__(self) -> str:
        # Inside JAX's transformations, the clock can be a placeholder that cannot be multiplied.
        time = brief(self.time if eqx.is_array(self.clock) else self.clock)
        lines = [f"  {path}: {brief(value)}" for path, value in self.variables().items()]
        return "\n".join([f"State at time {time}", *lines])


def as_state(state: Any) -> State:
    """Refuse anything but a `State`, such as the whole run."""
    if not isinstance(state, State):
        raise InputError(f"state must be a run's .state, not a {type(state).__name__}.")
    return state


class Lag(NamedTuple):
    """What a model needs of one earlier moment: variables by path, and perhaps the input.

    Attributes:
        time: How long ago that moment is.
        paths: The variables to read at it.
        reads_input: Whether to read the input at it too.
    """

    time: Float[Array, ""]
    paths: tuple[str, ...]
    reads_input: bool = False


class Recalled(NamedTuple):
    """The drive of a model with lags: the input now, and for each lag its variables and input.

    Attributes:
        now: The input's present value.
        past: By the name of each `Lag`, a pair: its variables by path, and the input's value at
            that moment, or None if it does not read the input.
    """

    now: Any
    past: dict[str, tuple[dict[str, Array], Any]]


def as_recalled(drive: Any) -> Recalled:
    """Any drive as its present and its past. That of a model without lags has an empty past."""
    return drive if isinstance(drive, Recalled) else Recalled(drive, past={})


def as_level(values: Mapping[str, Any]) -> Any:
    """The inputs' values by name, as a model takes them: bare if there is only the usual one."""
    return values[INPUT] if list(values) == [INPUT] else dict(values)


def instantly(lags: Mapping[str, Lag], flow: PyTree[Array], level: Any) -> dict[str, Any]:
    """The `Recalled.past` of a model whose variables and input had always had these values."""
    variables = leaves_by_path(flow)
    past = {}
    for name, lag in lags.items():
        earlier_variables = {path: variables[path] for path in lag.paths}
        earlier_input = level if lag.reads_input else None
        past[name] = (earlier_variables, earlier_input)
    return past


class AbstractModel(Component):
    """A system of differential equations with named observables. Subclass it to add your own.

    One that runs another model inside it must pass on that model's `lags` and `diffusion`.
    """

    default_record: ClassVar[tuple[str, ...]] = ("*",)
    """The observables that `simulate` records unless told otherwise."""
    reports_use: ClassVar[bool] = False
    """Whether its equations tell `pcdyn.core.holding` when another model runs them."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.reports_use:
            add_reports(cls)

    @abc.abstractmethod
    def initial_flow(self) -> PyTree[Array]:
        """The variables at the start of a run."""

    @abc.abstractmethod
    def vector_field(self, flow: PyTree[Array], drive: Any) -> PyTree[Array]:
        """The time derivative of `flow`, given the input's present value."""

    def observables(self, flow: PyTree[Array], drive: Any) -> Mapping[str, Array]:
        """Everything that can be recorded, by path. By default, the variables themselves."""
        return leaves_by_path(flow)

    def as_input(self, inputs: Any) -> AbstractInput:
        """Check what the user gave as inputs, and wrap bare functions and constants."""
        return as_input(inputs)

    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each input by name, or under "input". A circuit assumes scalars without."""
        return {}

    def input_orders(self) -> dict[str, int]:
        """For each input whose time derivatives it reads, the number of terms of its `Jet`."""
        return {}

    def own_inputs(self) -> dict[str, AbstractInput]:
        """Inputs that the model holds, by path. A run gives it their values beside the others'."""
        return {}

    def drive_faults(self, flow: PyTree[Array], drive: Any) -> list[Fault]:
        """The limits that a drive must keep to. Beyond them, the equations must give NaN."""
        return []

    def adapting_paths(self) -> tuple[str, ...]:
        """The variables that are parameters being learned, by path."""
        return ()

    def algebraic_paths(self) -> tuple[str, ...]:
        """The variables that follow the others at once, and that only a lag may read.

        For each, the vector field gives its true value minus the one in `flow`.
        """
        return ()

    def lags(self) -> dict[str, Lag]:
        """The earlier moments that the model reads, by name. With any, its drive is `Recalled`."""
        return {}

    @property
    def is_stochastic(self) -> bool:
        """Whether the model has a `diffusion`."""
        return type(self).diffusion is not AbstractModel.diffusion

    def diffusion(self) -> PyTree[Array]:
        """The size of the independent white noise on each variable's derivative."""
        return jax.tree.map(lambda x: jnp.zeros_like(x, float), self.initial_flow())

    def probe(self, drive: Any) -> Any:
        """Call all that a subclass may define, so that `trace_hash` sees any change in it."""
        flow = jax.tree.map(lambda x: jnp.asarray(x, float), self.initial_flow())
        lags = self.lags()
        if lags:
            drive = Recalled(drive, instantly(lags, flow, drive))
        diffusion = self.diffusion()
        return flow, self.vector_field(flow, drive), self.observables(flow, drive), lags, diffusion


class AbstractDampedModel(AbstractModel):
    """A model of positions and velocities, whose friction has a cheap implicit step."""

    @abc.abstractmethod
    def positions(self) -> PyTree[Array]:
        """The flow with 1 for each variable that a velocity moves, and 0 for the others."""

    @abc.abstractmethod
    def coasting(self, flow: PyTree[Array]) -> PyTree[Array]:
        """The time derivative under friction and no force. It is linear in `flow`."""

    @abc.abstractmethod
    def coast(self, flow: PyTree[Array], dt: Float[Array, ""]) -> PyTree[Array]:
        """One implicit Euler step of `coasting`."""

    @abc.abstractmethod
    def fastest_decay(self) -> Float[Array, ""]:
        """The highest rate at which friction slows a variable, per unit of the model's time."""


class AbstractSteppedModel(Component):
    """A model that advances in fixed steps, each followed by a jump."""

    @abc.abstractmethod
    def as_inputs(self, inputs: Any) -> PyTree:
        """Check what the user gave as inputs, and wrap bare functions and constants."""

    @abc.abstractmethod
    def probe(self) -> Any:
        """Call all that users may define, so that `trace_hash` sees any change in it."""

    @abc.abstractmethod
    def needs_masks(self) -> str | None:
        """Why the model needs the masked engine and cannot run event by event, if it does."""

    @abc.abstractmethod
    def advance(
        self, inputs: PyTree, state: State | None, surrogate: Any, seed: Any, plan: Any
    ) -> Any:
        """The `stepping.Outcome` of a run with a `stepping.Plan`, and the engine that ran it."""
