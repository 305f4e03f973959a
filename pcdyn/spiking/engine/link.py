"""The stages of a projection: delivering its spikes, and what surrounds its rule."""

from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import InputError, returned_dict
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import NEVER
from pcdyn.spiking.engine.cells import Cells, Drive
from pcdyn.spiking.engine.filters import AbstractFilter, Decay, filter_for
from pcdyn.spiking.engine.part import Part
from pcdyn.spiking.engine.stages import AbstractPlace, Arrays, Loop, Stage, Train
from pcdyn.spiking.projection import Synapses
from pcdyn.spiking.rounding import is_slow

_MAX_TOGETHER = 6  # Spikes of one unit in one step that short-term plasticity follows.


class Link(Part):
    """A projection whose weights stay as they are.

    With several delays, each source counts as one for each, and has that many of its variables.

    Args:
        name: The projection's name.
        synapses: The projection.
        weight: Its first weights, as users see them.
        source: The spikes that it hears.
        lags: How many steps before the present one the spikes that now arrive were fired.
        target: The population that it reaches.
    """

    def __init__(
        self,
        name: str,
        synapses: Synapses,
        weight: Array,
        source: Train,
        lags: tuple[int, ...],
        target: Cells,
    ) -> None:
        super().__init__(name)
        self.synapses = synapses
        self.wiring = synapses.wiring
        self.cells = target
        self.dt = target.dt
        self.first_weight, self.weight = weight, self.wiring.weights.pack(weight)
        self.arrivals = Loop("fired", source.size * len(lags), source, lags)
        self.outgoing = Loop("outgoing", target.size, source, lags, self.wiring)

        self.decays: dict[str, Decay] = {}
        self.filter: AbstractFilter | None = None
        if (kind := synapses.filter) is None:
            self.inbox = target.hear_jumps()
        else:
            integrator = target.integrator
            self.filter = filter_for(kind, synapses.stepwise, self.dt, integrator.leak)
            self.add_decaying(self.filter.decays, target.size)
            target.synaptic.append(self._filtering)
            if self.filter.is_conductance() and integrator.conductances != "exact":
                integrator.conductances = "stepwise" if synapses.stepwise else "exact"
        if (short_term := synapses.short_term) is not None:
            first, size = returned_dict(short_term.initial_flow), self.arrivals.size
            self.resources = tuple(first)
            self.flow |= {self.claim(n): jnp.full(size, x, float) for n, x in first.items()}
            self.held[self.key("last_spike")] = jnp.full(size, -NEVER, "int32")
            self.efficacy = self.scratch("efficacy", size)
            self.crowded = self.scratch("crowded", size, bool)

    def claim(self, name: str) -> str:
        """The key of a new variable."""
        if (key := self.key(name)) in self.flow | self.held or name == "weight":
            raise InputError(f'Two parts of "{self.name}" have a variable "{name}". Rename one.')
        return key

    def add_decaying(self, decays: dict[str, Decay], size: int) -> None:
        for name in decays:
            key = self.claim(name)
            self.flow[key] = jnp.zeros(size)
            self.zeroed.add(key)
        self.decays |= decays

    def has_slow_variables(self) -> Array:
        exponents = [decay.exponent.min() for decay in self.decays.values()]
        return is_slow(reduce(jnp.minimum, exponents, jnp.inf))

    def on_pre(self) -> list[Stage]:
        """The stages at which spikes arrive."""
        if self.wiring.is_one_to_one and self.synapses.short_term is None:
            return [Stage(self.outgoing._replace(kind="units"), self._deliver)]
        return [*self.releasing(), Stage(self.outgoing, self._deliver)]

    def on_post(self) -> list[Stage]:
        """The stages that follow the spikes of its targets."""
        return []

    def _filtering(self, at: AbstractPlace) -> Drive:
        """Read the filter at a target, and step it."""
        linear = self.filter
        assert linear is not None
        flow = {name: at.target[self.key(name)] for name in linear.decays}
        for name, value in linear.stepped(flow, self.dither(at)).items():
            at.target[self.key(name)] = value

        def current(coefficients: Any, v: Array) -> Array:
            size = linear.kind.current(linear.averaged(flow, coefficients), v)
            return -size if self.synapses.sign == -1 else size

        return Drive(partial(current, linear.mean), partial(current, at.target(linear.leaky_mean)))

    def _deliver(self, at: AbstractPlace) -> None:
        self.transmit(at, self.released(at) * at.weight(self.weight))

    def transmit(self, at: AbstractPlace, amount: Array) -> None:
        """Give the target the weight of the spikes that arrive."""
        if self.filter is None:
            at.target.add(self.inbox[0], (self.synapses.sign or 1) * amount)
            at.target.add(self.inbox[1], jnp.where(at.exists(), at.count(), 0))
        else:
            first = next(iter(self.filter.decays))
            at.target.add(self.key(first), amount)

    def released(self, at: AbstractPlace) -> Array:
        """The spikes that arrive, as far as short-term plasticity lets them count."""
        is_plain = self.synapses.short_term is None
        return at.count() if is_plain else at.count() * at.source[self.efficacy]

    def releasing(self) -> list[Stage]:
        """The stage that `released` needs, if any."""
        return [] if self.synapses.short_term is None else [Stage(self.arrivals, self._release)]

    def _release(self, at: AbstractPlace) -> None:
        short_term, count, key = self.synapses.short_term, at.count(), self.key("last_spike")
        assert short_term is not None and self.arrivals.train is not None
        flow, last = {name: at.unit[self.key(name)] for name in self.resources}, at.unit[key]
        # Before any spike, the gap is 2³¹ steps.
        gap, total = (at.clock() - jnp.maximum(last, at.clock() - NEVER)).astype(float) * self.dt, 0
        for k in range(_MAX_TOGETHER if self.arrivals.train.counted else 1):
            changed = returned_dict(short_term.on_spike, flow, gap * (k == 0))
            total += jnp.where((count > k) | (k == 0), short_term.efficacy(flow | changed), 0)
            flow = flow | {n: jnp.where(count > k, x, flow[n]) for n, x in changed.items()}
        for name, value in flow.items():
            at.unit[self.key(name)] = value
        at.unit[key] = jnp.where(count > 0, at.clock(), last)
        at.unit[self.efficacy] = total / jnp.maximum(jnp.ceil(count), 1)
        at.unit[self.crowded] |= count > _MAX_TOGETHER

    def faults(self, variables: Arrays) -> list[Fault]:
        cause = f'A time constant of "{self.name}" is negative'
        growing = [decay.exponent < 0 for decay in self.decays.values()]
        faults = [Fault(x, cause, "Make it positive.", error=InputError) for x in growing]
        if self.filter is not None:
            faults += self.filter.faults()
        if self.synapses.short_term is None:
            return faults
        cause = f'Over {_MAX_TOGETHER} spikes of one unit reached "{self.name}" in one step'
        remedy = "Short-term plasticity cannot follow those. Use more units, or a smaller dt."
        return [*faults, Fault(variables[self.crowded], cause, remedy, error=InputError)]

    def published(self, key: str, values: Array) -> Array:
        return self.wiring.weights.unpack(values) if key == self.key("weight") else values
