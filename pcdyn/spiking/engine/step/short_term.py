"""The stage of short-term plasticity, which scales each spike by its source's recent history."""

from collections.abc import Callable

import jax.numpy as jnp

from pcdyn.core.errors import InputError, returned_dict
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import NEVER
from pcdyn.spiking.engine.step.keys import Arrays, Key
from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.placed import floats_at
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, Stage
from pcdyn.spiking.synapses import AbstractShortTerm

# The most spikes of one unit in one step that are followed. The loop over them is unrolled,
# so each one adds to the stage's code.
_MAX_SIMULTANEOUS = 6


class ShortTermStage:
    """A projection's short-term plasticity. Its variables change only when a spike arrives.

    Args:
        part: The projection, to which it adds those variables, one of each for each source.
        kind: Its equations, with any arrays laid out by source.
        arrivals: The loop over the sources whose spikes arrive.
        dt: The step.
        new_key: Gives the key for a new variable of the projection.

    Attributes:
        efficacy: The key of the mean factor on each source's spikes in this step.
    """

    def __init__(
        self,
        part: Part,
        kind: AbstractShortTerm,
        arrivals: Loop,
        dt: float,
        new_key: Callable[[str], Key],
    ) -> None:
        self.name = part.name
        self.kind = kind
        self.arrivals = arrivals
        self.dt = dt

        first = returned_dict(kind.initial_flow)
        self.keys = {name: new_key(name) for name in first}
        for name, value in first.items():
            part.flow[self.keys[name]] = jnp.full(arrivals.size, value, float)
        self.last_spike = part.key("last_spike")
        part.held[self.last_spike] = jnp.full(arrivals.size, -NEVER, "int32")
        self.efficacy = part.add_scratch("efficacy", arrivals.size)
        self.had_too_many = part.add_scratch("had too many", arrivals.size, bool)

    def stage(self) -> Stage:
        """The stage that works out `efficacy`."""
        return Stage(self.arrivals._replace(visits_near=True), self._release)

    def _release(self, at: AbstractContext) -> None:
        count = at.count()
        kind = floats_at(at.unit, self.kind)
        flow = {name: at.unit[key] for name, key in self.keys.items()}
        last_spike = at.unit[self.last_spike]
        # Before any spike, the interval is capped at 2³¹ steps, so that it cannot overflow.
        steps_since = at.clock() - jnp.maximum(last_spike, at.clock() - NEVER)
        interval = steps_since.astype(float) * self.dt

        assert self.arrivals.spikes is not None
        n_followed = _MAX_SIMULTANEOUS if self.arrivals.spikes.has_counts else 1
        total = 0
        for spike in range(n_followed):
            occurs = count > spike
            changed = returned_dict(kind.on_spike, flow, interval)
            efficacy = kind.efficacy(flow | changed)
            # Silent sources are visited too, if their count of 0 has a surrogate derivative. That
            # must be scaled by the efficacy that a first spike would have.
            total += efficacy if spike == 0 else jnp.where(occurs, efficacy, 0)
            for name, value in changed.items():
                flow = flow | {name: jnp.where(occurs, value, flow[name])}
            interval = jnp.zeros_like(interval)  # Spikes that share a step follow at once.

        for name, value in flow.items():
            at.unit[self.keys[name]] = value
        at.unit[self.last_spike] = jnp.where(count > 0, at.clock(), last_spike)
        # An input may give a fractional count. For 1.5, the loop above has added up two spikes.
        n_added = jnp.maximum(jnp.ceil(count), 1)
        at.unit[self.efficacy] = total / n_added
        at.unit[self.had_too_many] |= count > _MAX_SIMULTANEOUS

    def faults(self, variables: Arrays) -> list[Fault]:
        """Whether a step had more spikes than were followed."""
        fault = Fault(
            variables[self.had_too_many],
            f'Over {_MAX_SIMULTANEOUS} spikes of one unit reached "{self.name}" in one step',
            "Short-term plasticity cannot follow those. Use more units, or a smaller dt.",
            error=InputError,
        )
        return [fault]
