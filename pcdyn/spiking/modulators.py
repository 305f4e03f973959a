"""Modulators, which scale learning by a population's activity, and the deletion of spikes."""

import abc
import inspect
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.counts import as_seed
from pcdyn.core.errors import returned_dict
from pcdyn.core.parameters import Component, Numbers, parameter, require_scalars
from pcdyn.spiking.neurons import Flow
from pcdyn.spiking.rules import Scalar


class AbstractModulator(Component):
    """A signal that follows a population's rate and scales the weight changes of projections.

    Subclass it to add your own. A projection names the modulator that it obeys.

    Args:
        population: The name of the population to follow.
        per_cell: Whether it follows each cell's own rate, and has a factor for that target.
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
        """Their time derivatives, given this step's rate in spikes per ms per neuron.

        With a third argument, it also gets the input that `simulate` has under its name.
        """

    @property
    def takes_input(self) -> bool:
        return len(inspect.signature(self.vector_field).parameters) > 2

    @abc.abstractmethod
    def multiplier(self, flow: Flow) -> Scalar:
        """The factor on weight changes."""

    def probe(self, rate: Any) -> Any:
        """Call all that a subclass may define, so that a change in any of it shows in a trace."""
        flow = dict.fromkeys(first := returned_dict(self.initial_flow), rate)
        return (
            first,
            self.vector_field(flow, *[rate] * (1 + self.takes_input)),
            self.multiplier(flow),
        )


class Surprise(AbstractModulator):
    """Faster learning when a population fires more than it has lately, and slower when less.

        surprise = clip((fast + ε) / (slow + ε), 0, ceiling)
        multiplier = max(0, 1 + gain (surprise − 1))

    `fast` and `slow` are running means of the rate, from 0.

    Args:
        population: The name of the population to follow.
        gain: The strength. At 0 the rule runs unchanged, bit for bit.
        tau_fast: The time constant of the recent rate, in ms.
        tau_slow: The time constant of the expected rate, in ms.
        epsilon: A small rate, per ms, that keeps the ratio defined in silence.
        ceiling: The largest surprise.
    """

    gain: Float[Numbers, ""] = parameter(1.0)
    tau_fast: Float[Numbers, ""] = parameter(2_000.0, above=0)
    tau_slow: Float[Numbers, ""] = parameter(20_000.0, above=0)
    epsilon: Float[Numbers, ""] = parameter(1e-4, above=0)
    ceiling: Float[Numbers, ""] = parameter(5.0, above=0)

    def initial_flow(self) -> Flow:
        return {"fast": 0.0, "slow": 0.0}

    def vector_field(self, flow: Flow, rate: Scalar) -> Flow:
        return {
            "fast": (rate - flow["fast"]) / self.tau_fast,
            "slow": (rate - flow["slow"]) / self.tau_slow,
        }

    def multiplier(self, flow: Flow) -> Scalar:
        ratio = (flow["fast"] + self.epsilon) / (flow["slow"] + self.epsilon)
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
