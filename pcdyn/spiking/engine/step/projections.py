"""The stages of a projection whose weights stay as they are: delivering its spikes."""

from collections.abc import Mapping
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
from pcdyn.spiking.engine.step.placed import Placed, floats_at
from pcdyn.spiking.engine.step.populations import PopulationPart
from pcdyn.spiking.engine.step.ports import StepCurrent
from pcdyn.spiking.engine.step.short_term import ShortTermStage
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, Stage
from pcdyn.spiking.engine.step.weighted_sums import AbstractWeightedSum, weighted_sum
from pcdyn.spiking.rounding import is_slow
from pcdyn.spiking.wired import Synapses


class ProjectionPart(Part):
    """A projection without a rule.

    With several delays, each source counts as one for each, and has that many of its variables.

    Args:
        name: The projection's name.
        synapses: The projection.
        first_weights: The weights that this run starts with, as users see them.
        source: The population that it hears.
        lags: How many steps ago the spikes that now arrive were fired.
        target: The population that it reaches.

    Attributes:
        packed_weights: The first weights, in the wiring's rows.
        arrivals: The loop over the sources whose spikes arrive.
        outgoing: The loop over their synapses.
        port: Where it enters its targets.
        filter: Turns spikes into a current at each target, if its kind of synapse does that.
        summed: Adds up what the sources send in every step, if it does that.
        receiver: The key of the targets' array to which a spike adds its weight, if any.
        recorded_current: The key of the variable that holds the current of `summed`.
        seen_current: The key of a copy of its signed current, if a rule reads that.
        decays: The decay of each variable of the filter, and of any trace.
    """

    learns = False

    def __init__(
        self,
        name: str,
        synapses: Synapses,
        first_weights: Array,
        source: PopulationPart,
        lags: tuple[int, ...],
        target: NeuronPart,
    ) -> None:
        super().__init__(name)
        self.synapses = synapses
        self.wiring = synapses.wiring
        self.target = target
        self.port = target.port(synapses.port)
        self.dt = target.dt
        self.weight_key = self.key("weight")
        self.first_weights = first_weights
        self.packed_weights = self.wiring.weights.pack(first_weights)
        self.arrivals = Loop("fired", source.size * len(lags), source.spikes, lags)
        self.outgoing = Loop("outgoing", target.size, source.spikes, lags, self.wiring)

        self.decays: dict[str, Decay] = {}
        self.filter: AbstractFilter | None = None
        self.summed: AbstractWeightedSum | None = None
        self.receiver: Key | None = None
        self.recorded_current: Key | None = None
        self.seen_current: Key | None = None
        self._connect(source)

        self.short_term: ShortTermStage | None = None
        if synapses.short_term is not None:
            kind = Placed(synapses.short_term, self.wiring).whole
            self.short_term = ShortTermStage(self, kind, self.arrivals, self.dt, self.new_key)

    def _connect(self, source: PopulationPart) -> None:
        """Prepare what carries its spikes, or its sources' values, to the targets."""
        synapses = self.synapses
        potential = self.port.potential
        if synapses.makes_jumps:
            self.inbox = self.target.open_inbox(potential)
            self.receiver = self.inbox.total
            return

        if synapses.sums_over_sources:
            self.summed = weighted_sum(self, source)
            if self.key("current") not in self.flow:  # A gate may have that name.
                self.flow[self.key("current")] = jnp.zeros(self.target.size)
                self.zeroed.add(self.key("current"))
                self.recorded_current = self.key("current")
        else:
            # Each target gets the filter's variables, which the target's own stage then steps.
            kind: Any = Placed(synapses.filter, self.wiring).whole
            leak = self.target.integrator.leak(potential)
            self.filter = filter_for(kind, synapses.stepwise, self.dt, leak)
            self.add_decaying(self.filter.decays, self.target.size)
            self.receiver = self.key(next(iter(self.filter.decays)))

        self.port.currents.append(self._current)
        if synapses.is_conductance:
            self.target.integrator.add_conductance(potential, synapses.stepwise)

    def new_key(self, name: str) -> Key:
        """The key for a new variable of its synapse kind, its rule or its short-term plasticity."""
        key = self.key(name)
        if key in self.flow or key in self.held or key == self.weight_key:
            raise InputError(f'Two parts of "{self.name}" have a variable "{name}". Rename one.')
        return key

    def add_decaying(self, decays: Mapping[str, Decay], size: int) -> None:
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
        if self.summed is not None:
            return [*self.short_term_stages(), *self.summed.on_arrival()]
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

        assert self.receiver is not None
        at.add_weighted(self.receiver, sent, self.packed_weights)
        self.count_jumps(at)

    def with_sign(self, amount: Array) -> Array:
        """An amount as `receiver` takes it. A filter holds magnitudes, and signs its current."""
        return -amount if self.synapses.makes_jumps and self.synapses.sign == -1 else amount

    def count_jumps(self, at: AbstractContext) -> None:
        """Tell the target how many spikes arrive, if they make voltage jumps."""
        if self.synapses.makes_jumps:
            at.add_weighted(self.inbox.events, lambda at: at.count(), weights=None)

    def _current(self, at: AbstractContext) -> StepCurrent:
        """In a target's stage: its current from this projection, during this step."""
        unsigned = self._step_filter(at) if self.summed is None else self.summed.read(at)
        signed = unsigned.negated() if self.synapses.sign == -1 else unsigned

        potential = at.target[self.target.key(self.port.potential)]
        if self.recorded_current is not None:
            at.target[self.recorded_current] = unsigned.mean(potential)
        if self.seen_current is not None:
            at.target[self.seen_current] = signed.mean(potential)
        return signed

    def _step_filter(self, at: AbstractContext) -> StepCurrent:
        """Advance the filter at a target, and give its current during that step."""
        linear = floats_at(at.target, self.filter)
        flow = {name: at.target[self.key(name)] for name in linear.decays}
        for name, value in linear.stepped(flow, self.dither(at)).items():
            at.target[self.key(name)] = value

        def current(coefficients: Any, v: Array) -> Array:
            return linear.kind.current(linear.averaged(flow, coefficients), v)

        return StepCurrent(partial(current, linear.mean), partial(current, linear.leaky_mean))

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
