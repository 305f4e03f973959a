"""Modulators, which follow a circuit and act back on it, and the deletion of spikes."""

import abc
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.compiling import trace
from pcdyn.core.counts import as_seed
from pcdyn.core.errors import InputError, returned_dict
from pcdyn.core.faults import Fault
from pcdyn.core.holding import holding
from pcdyn.core.parameters import Component, Numbers, parameter, require_scalars
from pcdyn.spiking.neurons import Flow
from pcdyn.spiking.rounding import dithered
from pcdyn.spiking.rules import Scalar

CURRENT = "current."
"""Begins the name of an output that is a population's current."""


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
        return (self.path or "").partition(".")[0]

    @property
    def variable(self) -> str:
        return "" if self.path is None else self.path.partition(".")[2] or "rate"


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
        takes_signal = len(inspect.signature(self.vector_field).parameters) > 2
        return [Reading(self.population)] + [Reading(None)] * takes_signal

    def currents(self, flow: Flow) -> Flow:
        """By population, a current to add: one number, or one for each cell."""
        return {}

    def observables(self, flow: Flow) -> Flow:
        """Other values that can be recorded, by name."""
        return {}

    def next_flow(self, flow: Flow, heard: Sequence[Array], dt: float, noise: Array | None) -> Flow:
        """The variables one step later, by Euler's method. `noise` is the step's dither, if any."""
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
        return {name: x + dithered(dt * slopes[name], x, noise) for name, x in flow.items()}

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
        return []

    @property
    def has_gate(self) -> bool:
        """Whether a projection may obey it."""
        return True

    @property
    def takes_input(self) -> bool:
        return any(reading.path is None for reading in self.readings())

    def first_flow(self) -> dict[str, Array]:
        """`initial_flow` as arrays."""
        return {n: jnp.asarray(x, float) for n, x in returned_dict(self.initial_flow).items()}

    def stepped(
        self, flow: Flow, heard: Sequence[Array], dt: float, noise: Array | None
    ) -> dict[str, Array]:
        """`next_flow`, with each variable in its own shape."""
        moved = self.next_flow(flow, heard, dt, noise)
        return {n: jnp.reshape(jnp.asarray(moved[n], float), x.shape) for n, x in flow.items()}

    def all_outputs(self, flow: Flow) -> dict[str, Array]:
        """The observables that are no variables, "multiplier", and `CURRENT` with a population."""
        found = {n: x for n, x in returned_dict(self.observables, flow).items() if n not in flow}
        if taken := [name for name in [*found, *flow] if name.startswith(CURRENT)]:
            raise InputError(f'Paths like "{taken[0]}" are kept for driven currents. Rename it.')
        found |= {CURRENT + n: x for n, x in returned_dict(self.currents, flow).items()}
        found["multiplier"] = self.multiplier(flow)
        return {name: jnp.asarray(x, float) for name, x in found.items()}

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}

        def note() -> None:
            shapes.update({n: x.shape for n, x in self.all_outputs(self.first_flow()).items()})

        trace(note)
        return shapes

    def probe(self) -> Any:
        """Call all that a subclass may define, so that a change in any of it shows in a trace."""
        flow, heard = self.first_flow(), [jnp.zeros(x.shape) for x in self.readings()]
        with holding(self):
            return flow, self.stepped(flow, heard, 1.0, None), self.all_outputs(flow)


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
        epsilon: A small rate, per ms, that keeps the ratio defined in silence.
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
        # Each mean is a filter of the rate over the same filter of 1, which is how much of its
        # window has been seen. This is the bias correction of Adam.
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
        return jnp.maximum(0, 1 + self.gain * (jnp.clip(ratio, 0, self.ceiling) - 1))


class Thinning(Component):
    """Random deletion of a population's spikes. `Circuit.thinned` adds one."""

    population: str = eqx.field(static=True)
    keep: Float[Numbers, ""] = parameter(at_least=0, at_most=1)
    seed: Int[Array, ""] = eqx.field(default=0, converter=as_seed)

    def check(self) -> None:
        require_scalars(self)

    def kept(self, order: int, size: int, first: Array, count: int) -> Bool[Array, "count size"]:
        """Whose spikes are kept in some steps. Each `order` of thinning has draws of its own."""
        key = jax.random.key(self.seed + jnp.uint32(order * 0x9E3779B9 % 2**32))
        draw = lambda step: jax.random.uniform(jax.random.fold_in(key, step), (size,))  # noqa: E731
        return jax.vmap(draw)(first + jnp.arange(count, dtype="int32")) < self.keep
