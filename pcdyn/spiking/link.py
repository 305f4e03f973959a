"""What both engines share: a projection prepared for a run, and its variables."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.errors import returned_dict, unknown
from pcdyn.core.in_place import Arrays, after, apart
from pcdyn.spiking.projection import Synapses
from pcdyn.spiking.rules import AbstractRule, Changes, Scalar, Synapse, Trace
from pcdyn.spiking.wiring import Wiring

Reaction = Callable[[Synapse], Changes]


class Moment(NamedTuple):
    """What a rule needs to know of the present step."""

    time: Scalar
    multiplier: Scalar | None


class Link:
    """A projection, prepared for steps of one size.

    Its variables are a dictionary. Besides the rule's traces and per-synapse variables, it has:

    - "weight", in rows.
    - "current": for current synapses, Σ weight × activation at each target. It is kept up to
      date as weights change, so that a step costs nothing for a silent synapse.
    - "activation": each source's decaying trace, which only plastic current synapses need.
    - "change": for shared kernels, the changes of one step while they are summed.
    - "jump" and "events": the target's summed input, while voltage jumps are delivered.

    Attributes:
        lag: How many steps before the present one the spikes that now arrive were fired.
        decay: The factor by which each flowing variable shrinks in a step.
    """

    def __init__(self, synapses: Synapses, lag: int, dt: float) -> None:
        self.synapses, self.lag = synapses, lag
        taus: dict[str, Any] = {}
        if synapses.tau is not None:
            taus["current"] = synapses.tau
        if (rule := synapses.active_rule) is not None:
            taus |= {name: x.tau for name, x in (rule.pre_traces() | rule.post_traces()).items()}
            if synapses.tau is not None:
                taus["activation"] = synapses.tau
        self.decay = {name: jnp.exp(-dt / jnp.asarray(tau, float)) for name, tau in taus.items()}

    @property
    def wiring(self) -> Wiring:
        return self.synapses.wiring

    @property
    def rule(self) -> AbstractRule | None:
        return self.synapses.active_rule

    @property
    def is_current(self) -> bool:
        return self.synapses.tau is not None

    @property
    def pre_traces(self) -> dict[str, Trace]:
        return self.rule.pre_traces() if self.rule else {}

    @property
    def post_traces(self) -> dict[str, Trace]:
        return self.rule.post_traces() if self.rule else {}

    @property
    def variables(self) -> tuple[str, ...]:
        return self.rule.variables if self.rule else ()

    def at_rest(self) -> Arrays:
        """Every variable but the weights, before any spike."""
        at_targets = {"current", *self.post_traces}
        sizes = {True: self.wiring.n_targets, False: self.wiring.n_sources}
        traces = {name: jnp.zeros(sizes[name in at_targets]) for name in self.decay}
        values = traces | {name: jnp.zeros(self.wiring.synapses.shape) for name in self.variables}
        if self.rule is not None and self.wiring.kernels is not None:
            values["change"] = jnp.zeros(self.wiring.kernels.shape)
        return values

    def decayed(self, values: Arrays, event: ArrayLike = 0) -> Arrays:
        """The variables one step later, if nothing fires. They change only after `event`."""
        return values | {
            name: apart(jnp.multiply, values[name], after(event, factor))
            for name, factor in self.decay.items()
        }

    def react(
        self, method: Reaction, seen: Arrays, moment: Moment, where: Any
    ) -> tuple[Array | None, Arrays]:
        """Call the rule. Gives its change in weight, if any, and its variables' new values.

        Outside `where` (None for everywhere), nothing changes.
        """
        changes = returned_dict(method, Synapse(**seen, time=moment.time))
        change = changes.pop("change", None)
        for name in changes:
            if name not in self.variables:
                raise unknown("variable of the rule", name, ("change", *self.variables))
        shape = seen["weight"].shape

        def fill(new: ArrayLike, old: ArrayLike) -> Array:
            new = jnp.broadcast_to(jnp.asarray(new, float), shape)
            return new if where is None else jnp.where(where, new, old)

        if change is not None:
            change = fill(jnp.multiply(change, moment.multiplier), 0)  # pyright: ignore[reportArgumentType]
        return change, {name: fill(new, seen[name]) for name, new in changes.items()}

    def changes_weights(self, method: Reaction) -> bool:
        """Whether one of the rule's methods changes weights at all."""
        names = ("weight", "count", "time", *self.variables, *self.pre_traces, *self.post_traces)
        return "change" in method(Synapse(**dict.fromkeys(names, jnp.zeros(()))))

    def changed(self, weight: Array, change: Array) -> Array:
        """Weights after a change, clipped to the rule's bounds if it moved them."""
        assert self.rule is not None
        new, top = weight + change, self.rule.largest_weight()
        return jnp.where(new < 0, 0, jnp.where((new > top) & (change != 0), top, new))


def scale_to(total: ArrayLike, present_sum: Float[Array, "..."]) -> Float[Array, "..."]:
    """The factor that brings weights to a total. Weights that are all 0 stay so."""
    usable = present_sum > 0
    return jnp.where(usable, total / jnp.where(usable, present_sum, 1), 1)
