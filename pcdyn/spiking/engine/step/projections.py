"""The stages of a projection whose weights stay as they are: delivering its spikes."""

from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.step.filters import AbstractFilter, Decay, filter_for
from pcdyn.spiking.engine.step.keys import Arrays, Key
from pcdyn.spiking.engine.step.neurons import NeuronPart
from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.ports import StepCurrent
from pcdyn.spiking.engine.step.short_term import ShortTermStage
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, SpikeBuffer, Stage
from pcdyn.spiking.projection import Synapses
from pcdyn.spiking.rounding import is_slow
from pcdyn.spiking.synapses import AbstractSynapse


class ProjectionPart(Part):
    """A projection without a rule.

    With several delays, each source counts as one for each, and has that many of its variables.

    Args:
        name: The projection's name.
        synapses: The projection.
        first_weights: The weights that this run starts with, as users see them.
        source_spikes: The spikes that it hears.
        lags: How many steps ago the spikes that now arrive were fired.
        target: The population that it reaches.

    Attributes:
        packed_weights: The first weights, in the wiring's rows.
        arrivals: The loop over the sources whose spikes arrive.
        outgoing: The loop over their synapses.
        filter: Turns spikes into a current, or None if they make voltage jumps.
        receiver: The key of the targets' array to which a spike adds its weight.
        decays: The decay of each variable of the filter, and of any trace.
    """

    def __init__(
        self,
        name: str,
        synapses: Synapses,
        first_weights: Array,
        source_spikes: SpikeBuffer,
        lags: tuple[int, ...],
        target: NeuronPart,
    ) -> None:
        super().__init__(name)
        self.synapses = synapses
        self.wiring = synapses.wiring
        self.target = target
        self.dt = target.dt
        self.weight_key = self.key("weight")
        self.first_weights = first_weights
        self.packed_weights = self.wiring.weights.pack(first_weights)
        self.arrivals = Loop("fired", source_spikes.size * len(lags), source_spikes, lags)
        self.outgoing = Loop("outgoing", target.size, source_spikes, lags, self.wiring)

        self.decays: dict[str, Decay] = {}
        self.filter: AbstractFilter | None = None
        if synapses.filter is None:
            self.inbox = target.open_inbox("v")
            self.receiver = self.inbox.total
        else:
            self.filter = self._connect_filter(synapses.filter)
            self.receiver = self.key(next(iter(self.filter.decays)))

        self.short_term: ShortTermStage | None = None
        if synapses.short_term is not None:
            self.short_term = ShortTermStage(
                self, synapses.short_term, self.arrivals, self.dt, self.new_key
            )

    def _connect_filter(self, kind: AbstractSynapse) -> AbstractFilter:
        """Give each target the filter's variables, which the target's own stage then steps."""
        integrator = self.target.integrator
        linear = filter_for(kind, self.synapses.stepwise, self.dt, integrator.leak("v"))
        self.add_decaying(linear.decays, self.target.size)
        self.target.port(None).currents.append(partial(self._step_filter, linear))
        if linear.is_conductance():
            integrator.add_conductance("v", self.synapses.stepwise)
        return linear

    def new_key(self, name: str) -> Key:
        """The key for a new variable of its synapse kind, its rule or its short-term plasticity."""
        key = self.key(name)
        if key in self.flow or key in self.held or key == self.weight_key:
            raise InputError(f'Two parts of "{self.name}" have a variable "{name}". Rename one.')
        return key

    def add_decaying(self, decays: dict[str, Decay], size: int) -> None:
        """Add variables that start at 0 and decay."""
        for name in decays:
            key = self.new_key(name)
            self.flow[key] = jnp.zeros(size)
            self.zeroed.add(key)
        self.decays |= decays

    def has_slow_variables(self) -> Array:
        exponents = [decay.exponent.min() for decay in self.decays.values()]
        return is_slow(reduce(jnp.minimum, exponents, jnp.inf))

    def on_pre(self) -> list[Stage]:
        """The stages at which spikes arrive."""
        if self.wiring.is_one_to_one and self.short_term is None:
            # Each target can look up its one source, in a loop that the compiler vectorises.
            return [Stage(self.outgoing._replace(kind="units"), self._deliver)]
        return [*self.short_term_stages(), Stage(self.outgoing, self._deliver)]

    def on_post(self) -> list[Stage]:
        """The stages that follow the spikes of its targets."""
        return []

    def short_term_stages(self) -> list[Stage]:
        """What must run before `released` is called."""
        return [] if self.short_term is None else [self.short_term.stage()]

    def released(self, at: AbstractContext) -> Array:
        """The spikes that arrive, as far as short-term plasticity lets them count."""
        if self.short_term is None:
            return at.count()
        return at.count() * at.source[self.short_term.efficacy]

    def _deliver(self, at: AbstractContext) -> None:
        def sent(at: AbstractContext) -> Array:
            return self.with_sign(self.released(at))

        at.add_weighted(self.receiver, sent, self.packed_weights)
        self.count_jumps(at)

    def with_sign(self, amount: Array) -> Array:
        """An amount as `receiver` takes it. A filter holds magnitudes, and signs its current."""
        return -amount if self.filter is None and self.synapses.sign == -1 else amount

    def count_jumps(self, at: AbstractContext) -> None:
        """Tell the target how many spikes arrive, if they make voltage jumps."""
        if self.filter is None:
            at.add_weighted(self.inbox.events, lambda at: at.count(), weights=None)

    def _step_filter(self, linear: AbstractFilter, at: AbstractContext) -> StepCurrent:
        """Advance the filter at a target, and give its current during that step."""
        flow = {name: at.target[self.key(name)] for name in linear.decays}
        for name, value in linear.stepped(flow, self.dither(at)).items():
            at.target[self.key(name)] = value

        def current(coefficients: Any, v: Array) -> Array:
            unsigned = linear.kind.current(linear.averaged(flow, coefficients), v)
            return -unsigned if self.synapses.sign == -1 else unsigned

        return StepCurrent(
            mean=partial(current, linear.mean),
            effective=partial(current, at.target(linear.leaky_mean)),
        )

    def faults(self, variables: Arrays) -> list[Fault]:
        cause = f'A time constant of "{self.name}" is negative'
        faults = [
            Fault(decay.exponent < 0, cause, "Make it positive.", error=InputError)
            for decay in self.decays.values()
        ]
        if self.filter is not None:
            faults += self.filter.faults()
        if self.short_term is not None:
            faults += self.short_term.faults(variables)
        return faults

    def unpack(self, key: Key, values: Array) -> Array:
        return self.wiring.weights.unpack(values) if key == self.weight_key else values
