"""Modulators, which follow a circuit and act back on it, and the deletion of spikes."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.compiling import trace
from pcdyn.core.continuous.stability import excess_growth, instability
from pcdyn.core.counts import as_seed
from pcdyn.core.errors import InputError, returned_dict
from pcdyn.core.faults import Fault
from pcdyn.core.holding import holding
from pcdyn.core.parameters import Component, Numbers, parameter, require_scalars
from pcdyn.spiking.elementwise import depends_on_argument
from pcdyn.spiking.neurons import Flow
from pcdyn.spiking.rounding import dithered
from pcdyn.spiking.rules import Scalar

CURRENT = "current."
"""Begins the name of an output that is a population's current."""

# 2³² over the golden ratio, which sets the seeds of a circuit's thinnings far apart.
_SEED_SPACING = 0x9E3779B9


class Reading(NamedTuple):
    """Something that a modulator follows.

    Attributes:
        path: A population's name for its rate, or a path such as "cells.current" or "cells.v".
            None is the signal that `simulate` has under the modulator's name.
        shape: By default it is one number: the population's mean, or with `per_cell` the value of
            the copy's own cell. Otherwise it is an array of this shape, with one for each cell.
    """

    path: str | None
    shape: tuple[int, ...] = ()

    @property
    def population(self) -> str:
        """The name of the population, or "" for the signal."""
        return "" if self.path is None else self.path.partition(".")[0]

    @property
    def variable(self) -> str:
        """What is read of it: "rate", "current" or a neuron's variable, or "" for the signal."""
        if self.path is None:
            return ""
        return self.path.partition(".")[2] or "rate"


class AbstractModulator(Component):
    """A continuous system in a circuit, which follows its activity and acts back on it.

    A subclass needs `initial_flow`, `vector_field` and `multiplier`. It then follows one
    population's rate, and scales the weight changes of the projections that name it.

    Args:
        population: The name of the population to follow.
        per_cell: Whether each cell has a copy that follows it alone, and acts on that target.
    """

    population: str = eqx.field(static=True)
    per_cell: bool = eqx.field(static=True, default=False, kw_only=True)

    def check(self) -> None:
        require_scalars(self)

    @abc.abstractmethod
    def initial_flow(self) -> Flow:
        """The variables at the start of a run."""

    @abc.abstractmethod
    def vector_field(self, flow: Flow, rate: Scalar) -> Flow:
        """Their time derivatives, given each of the `readings` in this step.

        A rate is in spikes per ms per neuron.
        """

    @abc.abstractmethod
    def multiplier(self, flow: Flow) -> Float[Array, "*#targets"]:
        """The factor on weight changes."""

    def readings(self) -> list[Reading]:
        """What it follows: the rate, and the signal if `vector_field` has an argument for that."""
        readings = [Reading(self.population)]
        arguments = inspect.signature(self.vector_field).parameters
        if len(arguments) > 2:  # The first two are the flow and the rate.
            readings.append(Reading(None))
        return readings

    def currents(self, flow: Flow) -> Flow:
        """By population, a current to add: one number, or one for each cell."""
        return {}

    def observables(self, flow: Flow) -> Flow:
        """Other values that can be recorded, by name."""
        return {}

    def next_flow(self, flow: Flow, heard: Sequence[Array], dt: float, noise: Array | None) -> Flow:
        """The variables one step later, by Euler's method.

        Args:
            flow: The variables now.
            heard: The value of each of the `readings` in this step.
            dt: The step in ms.
            noise: The step's dither, which keeps slow variables moving in float32, or None.
        """
        try:
            inspect.signature(self.vector_field).bind(flow, *heard)
        except TypeError:
            raise InputError(
                f"{type(self).__name__}.vector_field must take the flow and {len(heard)} readings."
            ) from None

        slopes = returned_dict(self.vector_field, flow, *heard)
        if slopes.keys() != flow.keys():
            raise InputError(
                f"{type(self).__name__}.vector_field must return the variables {list(flow)}, "
                f"but gave {list(slopes)}."
            )
        return {
            name: value + dithered(dt * slopes[name], value, noise) for name, value in flow.items()
        }

    def learned_variables(self) -> tuple[str, ...]:
        """The variables that learn, which `reset_every` leaves alone."""
        return ()

    def watched_changes(self, flow: Flow, dt: float) -> Flow:
        """What a step would add to each variable whose stability can change during a run."""
        return {}

    def step_faults(self, flows: Sequence[Flow], dt: float, steps: Array) -> list[Fault]:
        """What may have gone wrong in so many steps.

        `flows` has the first variables, any from within the stiffest step, and the last.
        """
        has_own_step = type(self).next_flow is not AbstractModulator.next_flow
        if has_own_step or not flows[0]:
            return []
        return _linear_instability(self, flows[0], dt, steps)

    @property
    def has_gate(self) -> bool:
        """Whether a projection may obey it."""
        return True

    @property
    def takes_input(self) -> bool:
        """Whether it reads a signal that `simulate` has under its name."""
        return any(reading.path is None for reading in self.readings())

    def first_flow(self) -> dict[str, Array]:
        """`initial_flow` as arrays."""
        flow = returned_dict(self.initial_flow)
        return {name: jnp.asarray(value, float) for name, value in flow.items()}

    def stepped(
        self, flow: Flow, heard: Sequence[Array], dt: float, noise: Array | None
    ) -> dict[str, Array]:
        """`next_flow`, with each variable in its own shape."""
        moved = self.next_flow(flow, heard, dt, noise)
        return {
            name: jnp.reshape(jnp.asarray(moved[name], float), old.shape)
            for name, old in flow.items()
        }

    def all_outputs(self, flow: Flow) -> dict[str, Array]:
        """All that it computes from its variables, by the path under which that is recorded.

        These are its observables, "current.POPULATION" for each current, and "multiplier".
        """
        observables = returned_dict(self.observables, flow)
        outputs = {name: value for name, value in observables.items() if name not in flow}
        for name in [*outputs, *flow]:
            if name.startswith(CURRENT):
                raise InputError(f'Paths like "{name}" are kept for driven currents. Rename it.')

        for population, current in returned_dict(self.currents, flow).items():
            outputs[CURRENT + population] = current
        outputs["multiplier"] = self.multiplier(flow)
        return {name: jnp.asarray(value, float) for name, value in outputs.items()}

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of `all_outputs`."""
        shapes = {}

        def note_shapes() -> None:
            for name, value in self.all_outputs(self.first_flow()).items():
                shapes[name] = value.shape

        # Unlike `jax.eval_shape`, this explains to users why their code cannot be compiled.
        trace(note_shapes)
        return shapes

    def probe(self) -> Any:
        """Call all that a subclass may define, so that `trace_hash` sees any change in it."""
        flow = self.first_flow()
        heard = [jnp.zeros(reading.shape) for reading in self.readings()]
        with holding(self):  # This refuses a model inside it whose delays or noise would be lost.
            return flow, self.stepped(flow, heard, 1.0, None), self.all_outputs(flow)


def _linear_instability(
    modulator: AbstractModulator, flow: Flow, dt: float, steps: Array
) -> list[Fault]:
    """Whether Euler's steps were unstable, if the modulator's Jacobian is the same at all times.

    Any other Jacobian may depend on what the modulator heard, which a run does not keep.
    """
    variables, unravel = ravel_pytree(flow)

    def slopes(y: Array, level: Array) -> Array:
        heard = [jnp.full(reading.shape, level) for reading in modulator.readings()]
        given = modulator.vector_field(unravel(y), *heard)
        return ravel_pytree({name: jnp.zeros_like(flow[name]) + given[name] for name in flow})[0]

    def jacobian_product(level: Array) -> Array:
        _, product = jax.jvp(lambda y: slopes(y, level), (level * variables,), (variables,))
        return product

    def euler_step(field: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda y: y + dt * field(y)

    try:
        if depends_on_argument(jacobian_product):
            return []
    except TypeError:  # A `custom_vjp` has no forward derivative.
        return []

    step = jnp.asarray(dt, float)
    growth = excess_growth(lambda y: slopes(y, jnp.zeros(())), variables, euler_step, step)
    fault = dataclasses.replace(
        instability(growth[None], step, steps),
        cause=f"Steps of dt are unstable for the {type(modulator).__name__} in this circuit",
        remedy="Its time is in ms. Use a smaller dt, or longer time constants.",
    )
    return [fault]


class Surprise(AbstractModulator):
    """Faster learning when a population fires more than it has lately, and slower when less.

        surprise = clip((fast + ε) / (slow + ε), 0, ceiling)
        multiplier = max(0, 1 + gain (surprise − 1))

    `fast` and `slow` are running means of the rate, over the time since the run began.

    Args:
        population: The name of the population to follow.
        gain: The strength. At 0 the rule runs unchanged, bit for bit.
        tau_fast: The time constant of the recent rate, in ms.
        tau_slow: The time constant of the expected rate, in ms.
        epsilon: A small rate, in spikes per ms, that keeps the ratio defined in silence.
        ceiling: The largest surprise.
        from_silence: Count the time before the run as silence, as jaxfne does. Any firing is then
            a surprise for the first few `tau_slow`.
    """

    gain: Float[Numbers, ""] = parameter(1.0)
    tau_fast: Float[Numbers, ""] = parameter(2_000.0, above=0)
    tau_slow: Float[Numbers, ""] = parameter(20_000.0, above=0)
    epsilon: Float[Numbers, ""] = parameter(1e-4, above=0)
    ceiling: Float[Numbers, ""] = parameter(5.0, above=0)
    from_silence: bool = eqx.field(static=True, default=False, kw_only=True)

    def initial_flow(self) -> Flow:
        # Each mean is the filtered rate, divided by the share of the filter's window that has been
        # seen, which is the same filter applied to 1. This is the bias correction of Adam.
        seen = 1.0 if self.from_silence else 0.0
        return {"fast": 0.0, "slow": 0.0, "fast_seen": seen, "slow_seen": seen}

    def vector_field(self, flow: Flow, rate: Scalar) -> Flow:
        return {
            "fast": (rate - flow["fast"]) / self.tau_fast,
            "slow": (rate - flow["slow"]) / self.tau_slow,
            "fast_seen": (1 - flow["fast_seen"]) / self.tau_fast,
            "slow_seen": (1 - flow["slow_seen"]) / self.tau_slow,
        }

    def multiplier(self, flow: Flow) -> Scalar:
        def mean(name: str) -> Scalar:
            seen = flow[f"{name}_seen"]
            return flow[name] / jnp.where(seen > 0, seen, 1)

        ratio = (mean("fast") + self.epsilon) / (mean("slow") + self.epsilon)
        surprise = jnp.clip(ratio, 0, self.ceiling)
        return jnp.maximum(0, 1 + self.gain * (surprise - 1))

    def step_faults(self, flows: Sequence[Flow], dt: float, steps: Array) -> list[Fault]:
        # A longer step overshoots: a mean goes below 0 after each spike, and past 2 tau it grows.
        is_too_short = jnp.minimum(self.tau_fast, self.tau_slow) < dt
        cause = "A time constant of Surprise is shorter than a step"
        remedy = "They are in ms. Make them at least dt."
        return [Fault(is_too_short, cause, remedy, error=InputError)]


class Thinning(Component):
    """Random deletion of a population's spikes. `Circuit.thinned` adds one."""

    population: str = eqx.field(static=True)
    keep: Float[Numbers, ""] = parameter(at_least=0, at_most=1)
    seed: Int[Array, ""] = eqx.field(default=0, converter=as_seed)

    def check(self) -> None:
        require_scalars(self)

    def kept(self, order: int, size: int, first: Array, count: int) -> Bool[Array, "count size"]:
        """Whose spikes are kept, in each of some steps.

        A step's draws depend only on its number, so a split run equals the whole.

        Args:
            order: The number of this thinning among its circuit's. Each has draws of its own.
            size: The number of neurons.
            first: The number of the first step.
            count: The number of steps.
        """
        key = jax.random.key(self.seed + jnp.uint32(order * _SEED_SPACING % 2**32))

        def draw(step: Int[Array, ""]) -> Float[Array, " size"]:
            return jax.random.uniform(jax.random.fold_in(key, step), (size,))

        steps = first + jnp.arange(count, dtype="int32")
        return jax.vmap(draw)(steps) < self.keep
