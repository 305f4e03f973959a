"""The stages of a projection that learns: its traces, and the calls of its rule."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import InputError, returned_dict, unknown
from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.step.filters import Decay
from pcdyn.spiking.engine.step.keys import Key
from pcdyn.spiking.engine.step.neurons import NeuronPart
from pcdyn.spiking.engine.step.projections import ProjectionPart
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, SpikeBuffer, Stage
from pcdyn.spiking.engine.step.weights import ACTIVATION, plastic_weights
from pcdyn.spiking.projection import Synapses
from pcdyn.spiking.rules import Changes, Synapse, Trace


class LearningPart(ProjectionPart):
    """A projection with a rule. It takes the arguments of `ProjectionPart`.

    Attributes:
        incoming: The loop over the synapses onto the targets that fired.
        weights: Makes the changes that the rule asks for.
        source_traces: The traces that each source has: the rule's, and any that `weights` needs.
        post_traces: Those that each target has.
        gate: Gives a modulator's factor on the rule's changes, if there is one.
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
        super().__init__(name, synapses, first_weights, source_spikes, lags, target)
        assert synapses.rule is not None
        self.rule = synapses.rule
        self.gate: Callable[[AbstractContext], Array] | None = None
        self.incoming = Loop("incoming", target.size, target.spikes, wiring=self.wiring)
        self.weights = plastic_weights(self, self.rule, self.incoming)

        self.pre_traces = self.rule.pre_traces()
        self.post_traces = self.rule.post_traces()
        self.source_traces = self.pre_traces | self.weights.traces()
        self._add_traces(self.source_traces, self.arrivals.size)
        self._add_traces(self.post_traces, target.size)

        self.per_synapse = {self.new_key(variable) for variable in self.rule.variables}
        for variable in self.rule.variables:
            self.held[self.key(variable)] = jnp.zeros(self.wiring.synapses.places)
        self.zeroed |= self.per_synapse

    def _add_traces(self, traces: dict[str, Trace], size: int) -> None:
        self.add_decaying({name: Decay(trace.tau, self.dt) for name, trace in traces.items()}, size)

    def on_pre(self) -> list[Stage]:
        stages = self._decay_stages(self.source_traces, self.arrivals.size)
        stages += self._decay_stages(self.post_traces, self.target.size)
        stages += self.short_term_stages()
        stages.append(Stage(self.outgoing, self._on_pre_spike))
        if self.source_traces:
            stages.append(Stage(self.arrivals, partial(self._raise_traces, self.source_traces)))
        if self._changes_weights_on_pre():
            stages += self.weights.after_pre_spikes()
        return stages

    def on_post(self) -> list[Stage]:
        def at_fired_target(at: AbstractContext) -> None:
            self._raise_traces(self.post_traces, at)
            self.weights.clear_target(at)

        return [
            Stage(self.incoming, self._on_post_spike),
            *self.weights.after_post_spikes(),
            Stage(Loop("fired", self.target.size, self.target.spikes), at_fired_target),
        ]

    def _changes_weights_on_pre(self) -> bool:
        reactions, *_ = self.rule.probe(self.target.variable_names, jnp.zeros(()))
        changes_on_pre = reactions[0]
        return "change" in changes_on_pre

    def _decay_stages(self, traces: dict[str, Trace], size: int) -> list[Stage]:
        def decay(at: AbstractContext) -> None:
            for name in traces:
                key = self.key(name)
                at.unit[key] = self.decays[name](at.unit[key], self.dither(at))

        return [Stage(Loop("units", size), decay)] if traces else []

    def _raise_traces(self, traces: dict[str, Trace], at: AbstractContext) -> None:
        for name, trace in traces.items():
            key = self.key(name)
            if trace.nearest:
                at.unit[key] = jnp.where(at.count() > 0, 1, at.unit[key])
            elif name == ACTIVATION and self.weights.corrects_current:
                # The current follows what was released. A rule's traces follow the spikes.
                at.unit[key] += self.released(at)
            else:
                at.unit[key] += at.count()

    def _on_pre_spike(self, at: AbstractContext) -> None:
        """Deliver a spike, and let the rule react to it."""
        released = self.released(at)
        weight = at.weight[self.weight_key]
        amount = released * weight
        new_weight = self._call_rule(at, self.rule.on_pre)
        if new_weight is not None and self.weights.corrects_current:
            # As in `correct_current`, but this spike is not yet in the activation.
            activation = at.source[self.key(ACTIVATION)] + released
            amount += (new_weight - weight) * activation
        at.target.add(self.receiver, self.with_sign(amount))
        self.count_jumps(at)

    def _on_post_spike(self, at: AbstractContext) -> None:
        weight = at.weight[self.weight_key]
        new_weight = self._call_rule(at, self.rule.on_post)
        if new_weight is not None:
            self.weights.correct_current(at, new_weight - weight)
            weight = new_weight
        self.weights.note_post_spike(at, weight)

    def _call_rule(self, at: AbstractContext, method: Callable[[Synapse], Changes]) -> Array | None:
        """Make the changes that a method of the rule asks for, where there are spikes.

        Returns:
            The new weight, if it has changed at once.
        """
        changes = returned_dict(method, self._as_rule_sees(at))
        is_active = at.exists() & (at.count() > 0)
        change = changes.pop("change", None)
        for name, value in changes.items():
            if name not in self.rule.variables:
                raise unknown("variable of the rule", name, ("change", *self.rule.variables))
            key = self.key(name)
            at.synapse[key] = jnp.where(is_active, value, at.synapse[key])
        if change is None:
            return None

        factor = self.synapses.plasticity
        assert factor is not None
        if self.gate is not None:
            factor = factor * self.gate(at)
        return self.weights.change(at, jnp.where(is_active, change * factor, 0))

    def _as_rule_sees(self, at: AbstractContext) -> Synapse:
        own = {name: at.synapse[self.key(name)] for name in self.rule.variables}
        own |= {name: at.source[self.key(name)] for name in self.pre_traces}
        own |= {name: at.target[self.key(name)] for name in self.post_traces}
        # A rule may call a trace of its own "target", which then hides the neuron's variables.
        visible = {"target": self.target.read_flow(at)} | own
        return Synapse(
            weight=at.weight[self.weight_key],
            count=at.count(),
            time=at.clock() * self.dt,
            **visible,
        )

    def clock_faults(self, last_step: Array) -> list[Fault]:
        """Whether the rule reads a time that no longer resolves a step, by the last one."""
        if not self.rule.reads_time(self.target.variable_names):
            return []
        max_steps = 1 / float(jnp.finfo(jnp.result_type(float)).eps)
        cause = f"{type(self.rule).__name__} reads synapse.time, which float32 cannot resolve"
        remedy = f"Use a Trace or jax.enable_x64(), or stay within {max_steps:,.0f} steps."
        return [Fault(last_step > max_steps, cause, remedy, error=InputError)]

    def pack(self, key: Key, value: Array) -> Array:
        return self.wiring.synapses.pack(value) if key in self.per_synapse else value

    def unpack(self, key: Key, values: Array) -> Array:
        if key in self.per_synapse:
            return self.wiring.synapses.unpack(values)
        return super().unpack(key, values)
