"""The stages of a projection that learns: its traces, and the calls of its rule."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import InputError, returned_dict
from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.step.filters import Decay
from pcdyn.spiking.engine.step.keys import Key
from pcdyn.spiking.engine.step.neurons import NeuronPart
from pcdyn.spiking.engine.step.placed import Placed
from pcdyn.spiking.engine.step.populations import PopulationPart
from pcdyn.spiking.engine.step.projections import ProjectionPart
from pcdyn.spiking.engine.step.relaxation import relaxed_change, slope_of
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, Stage
from pcdyn.spiking.engine.step.weighted_sums import every_synapse
from pcdyn.spiking.engine.step.weights import ACTIVATION, plastic_weights
from pcdyn.spiking.placement import with_single_numbers
from pcdyn.spiking.probes import ends_of
from pcdyn.spiking.rounding import dithered, is_slow, where_needed
from pcdyn.spiking.rules import Changes, Synapse, Trace, reactions_of
from pcdyn.spiking.wired import Synapses


class LearningPart(ProjectionPart):
    """A projection with a rule. It takes the arguments of `ProjectionPart`.

    Attributes:
        reactions: What the rule's methods read and change.
        incoming: The loop over the synapses onto the targets that fired.
        weights: Makes the changes that the rule asks for.
        source_traces: The traces that each source has: the rule's, and any that `weights` needs.
        post_traces: Those that each target has.
        gate: Gives a modulator's factor on the rule's changes, if there is one.
        source_copies: If the rule reads its source, the key of a copy of each variable. Within one
            population, a backward pass could not write to the variable itself at both ends.
    """

    learns = True

    def __init__(
        self,
        name: str,
        synapses: Synapses,
        first_weights: Array,
        source: PopulationPart,
        lags: tuple[int, ...],
        target: NeuronPart,
    ) -> None:
        super().__init__(name, synapses, first_weights, source, lags, target)
        assert synapses.rule is not None
        self.rule = Placed(synapses.rule, self.wiring)
        self.plasticity: Placed[Any] = Placed(synapses.plasticity, self.wiring)
        self.variables = synapses.rule.variables
        self.gate: Callable[[AbstractContext], Array] | None = None
        self.incoming = Loop("incoming", target.size, target.spikes, wiring=self.wiring)
        self.weights = plastic_weights(self, self.rule, self.incoming)

        self.pre_traces = self.rule.only("source").pre_traces()
        self.post_traces = self.rule.only("target").post_traces()
        self.source_traces = self.pre_traces | self.weights.traces()
        self._add_traces(self.source_traces, self.arrivals.size)
        self._add_traces(self.post_traces, target.size)

        self.per_synapse = {self.new_key(variable) for variable in self.variables}
        for variable in self.variables:
            self.held[self.key(variable)] = jnp.zeros(self.wiring.synapses.places)
        self.zeroed |= self.per_synapse

        self.source = source
        self.ends = ends_of(
            source.neuron if isinstance(source, NeuronPart) else None, target.neuron
        )
        self.reactions = reactions_of(with_single_numbers(synapses.rule), self.ends, jnp.zeros(()))
        self.source_copies: dict[str, Key] = {}
        if "source" in self.reactions.were_read:
            self._add_source_copies(self.ends.source)
        if "current" in self.reactions.were_read:
            if synapses.makes_jumps:
                raise InputError(
                    f'The rule of "{name}" reads synapse.current, but jumps make none.'
                )
            self.seen_current = self.add_scratch("seen current", target.size)

    def _add_source_copies(self, names: tuple[str, ...]) -> None:
        if self.wiring.lags > 1:
            raise InputError(
                f'The rule of "{self.name}" reads synapse.source, which needs one delay for all '
                "its synapses. Use a Trace of the spikes, or a projection for each delay."
            )
        for name in names:
            self.source_copies[name] = self.add_scratch("source", self.source.size, detail=name)
        self.optional.update(self.source_copies.values())

    def _add_traces(self, traces: dict[str, Trace], size: int) -> None:
        self.add_decaying({name: Decay(trace.tau, self.dt) for name, trace in traces.items()}, size)

    def has_slow_variables(self) -> Array:
        """The rule's variables are judged by how fast they relax when all that it reads is 0."""
        has_slow = super().has_slow_variables()
        drifting = [x for x in self.variables if x in self.reactions.changes["vector_field"]]
        if drifting and self.rule.owners:  # Arrays of different owners meet only at a synapse.
            return jnp.array(True)

        def rate(name: str, value: Array) -> Any:
            reactions = reactions_of(self.rule.whole, self.ends, jnp.zeros(()), **{name: value})
            return reactions.changes["vector_field"][name]

        for name in drifting:
            slope = slope_of(partial(rate, name), jnp.zeros(()))
            has_slow |= is_slow(self.dt * slope) | jnp.isnan(slope)
        return has_slow

    def on_pre(self) -> list[Stage]:
        stages = self._decay_stages(self.source_traces, self.arrivals.size)
        stages += self._decay_stages(self.post_traces, self.target.size)
        stages += self._copying_stages()
        if self.reactions.changes["vector_field"]:
            stages.append(Stage(every_synapse(self.wiring), self._between_spikes))
        if "change" in self.reactions.changes["vector_field"]:
            stages += self.weights.after_changes(every_synapse(self.wiring))

        stages += self.short_term_stages()
        stages.append(Stage(self.outgoing, self._on_pre_spike))
        if self.summed is not None:
            stages += self.summed.on_arrival()
        if self.source_traces:
            stages.append(Stage(self.arrivals, partial(self._raise_traces, self.source_traces)))
        if "change" in self.reactions.changes["on_pre"]:
            stages += self.weights.after_changes(self.outgoing)
        return stages

    def on_post(self) -> list[Stage]:
        def at_fired_target(at: AbstractContext) -> None:
            self._raise_traces(self.post_traces, at)
            self.weights.clear_target(at)

        return [
            # Jumps arrive before the neurons' step, so the copies that they saw are out of date.
            *(self._copying_stages() if self.synapses.makes_jumps else []),
            Stage(self.incoming, self._on_post_spike),
            *self.weights.after_post_spikes(),
            Stage(Loop("fired", self.target.size, self.target.spikes), at_fired_target),
        ]

    def _copying_stages(self) -> list[Stage]:
        def copy(at: AbstractContext) -> None:
            assert isinstance(self.source, NeuronPart)
            for name, value in self.source.read_all(at).items():
                at.unit[self.source_copies[name]] = value

        return [Stage(Loop("units", self.source.size), copy)] if self.source_copies else []

    def _decay_stages(self, traces: dict[str, Trace], size: int) -> list[Stage]:
        def decay(at: AbstractContext) -> None:
            for name in traces:
                key = self.key(name)
                at.unit[key] = at.unit(self.decays[name])(at.unit[key], self.dither(at))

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

    def _between_spikes(self, at: AbstractContext) -> None:
        """Take a step along the rule's vector field."""
        rule = self.rule.at_synapse(at)
        seen = self._as_rule_sees(at)
        rates = returned_dict(rule.vector_field, Synapse(**seen))
        dither = self.dither(at)

        def own_rate(name: str, value: Array) -> Array:
            return jnp.asarray(rule.vector_field(Synapse(**seen | {name: value}))[name], float)

        for name in self.variables:
            if name in rates:
                change = relaxed_change(partial(own_rate, name), seen[name], self.dt)
                moved = seen[name] + where_needed(dither, change, seen[name])
                at.synapse[self.key(name)] = jnp.where(at.exists(), moved, seen[name])
        if "change" not in rates:
            return

        def weight_rate(weight: Array) -> Array:
            rates = rule.vector_field(Synapse(**seen | {"weight": weight}))
            return self._factor(at) * rates["change"]

        weight = seen["weight"]
        change = jnp.where(at.exists(), relaxed_change(weight_rate, weight, self.dt), 0)
        # Nothing says beforehand how slowly a weight will drift, so it always gets the dither.
        noise = None if dither is None else dither.noise
        new_weight = self.weights.change(at, dithered(change, weight, noise))
        if new_weight is not None:
            self.weights.correct_current(at, new_weight - weight)

    def _on_pre_spike(self, at: AbstractContext) -> None:
        """Deliver a spike, and let the rule react to it."""
        released = self.released(at)
        weight = at.weight[self.weight_key]
        amount = released * weight
        new_weight = self._react(at, self.rule.at_synapse(at).on_pre)
        if new_weight is not None and self.weights.corrects_current:
            # As in `correct_current`, but this spike is not yet in the activation.
            activation = at.source[self.key(ACTIVATION)] + released
            amount += (new_weight - weight) * activation
        if self.receiver is not None:
            at.target.add(self.receiver, self.with_sign(amount))
            self.count_jumps(at)

    def _on_post_spike(self, at: AbstractContext) -> None:
        weight = at.weight[self.weight_key]
        new_weight = self._react(at, self.rule.at_synapse(at).on_post)
        if new_weight is not None:
            self.weights.correct_current(at, new_weight - weight)
            weight = new_weight
        self.weights.note_post_spike(at, weight)

    def _react(self, at: AbstractContext, method: Callable[[Synapse], Changes]) -> Array | None:
        """Make the changes that a method of the rule asks for, where there are spikes.

        Returns:
            The new weight, if it has changed at once.
        """
        changes = returned_dict(method, Synapse(**self._as_rule_sees(at), count=at.count()))
        is_active = at.exists() & (at.count() > 0)
        change = changes.pop("change", None)
        for name, value in changes.items():
            key = self.key(name)
            at.synapse[key] = jnp.where(is_active, value, at.synapse[key])
        if change is None:
            return None
        return self.weights.change(at, jnp.where(is_active, change * self._factor(at), 0))

    def _factor(self, at: AbstractContext) -> Array:
        """The factor on the changes in weight that the rule asks for."""
        factor = self.plasticity.at_synapse(at)
        return factor if self.gate is None else factor * self.gate(at)

    def _as_rule_sees(self, at: AbstractContext) -> dict[str, Any]:
        """The attributes of a `Synapse`, but for its count."""
        seen = {
            "weight": at.weight[self.weight_key],
            "time": at.clock() * self.dt,
            "source": {name: at.source[key] for name, key in self.source_copies.items()},
            "target": self.target.read_all(at),
        }
        if self.seen_current is not None:
            seen["current"] = at.target[self.seen_current]
        # A rule may call a trace of its own "target", which then hides the neuron's variables.
        seen |= {name: at.synapse[self.key(name)] for name in self.variables}
        seen |= {name: at.source[self.key(name)] for name in self.pre_traces}
        return seen | {name: at.target[self.key(name)] for name in self.post_traces}

    def clock_faults(self, last_step: Array) -> list[Fault]:
        """Whether the rule reads a time that no longer resolves a step, by the last one."""
        if "time" not in self.reactions.were_read:
            return []
        max_steps = 1 / float(jnp.finfo(jnp.result_type(float)).eps)
        cause = f"{type(self.rule.whole).__name__} reads synapse.time, which float32 cannot resolve"
        remedy = f"Use a Trace or jax.enable_x64(), or stay within {max_steps:,.0f} steps."
        return [Fault(last_step > max_steps, cause, remedy, error=InputError)]

    def pack(self, key: Key, value: Array) -> Array:
        return self.wiring.synapses.pack(value) if key in self.per_synapse else value

    def unpack(self, key: Key, values: Array) -> Array:
        if key in self.per_synapse:
            return self.wiring.synapses.unpack(values)
        return super().unpack(key, values)
