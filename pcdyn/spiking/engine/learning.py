"""The stages of a projection that learns."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import InputError, returned_dict, unknown
from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.filters import Decay
from pcdyn.spiking.engine.link import Link
from pcdyn.spiking.engine.stages import AbstractPlace, Loop, Side, Stage, Train
from pcdyn.spiking.projection import scale_to
from pcdyn.spiking.rules import Changes, Synapse, Trace
from pcdyn.spiking.synapses import Current


class LearningLink(Link):
    """A projection with a rule.

    A plain current is Σ weight × activation at each target, where the activation is each source's
    decaying trace. It is corrected as weights change, so that a silent synapse costs nothing.

    Attributes:
        modulation: Gives a modulator's factor on the rule's changes, if there is one.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        synapses, wiring, cells = self.synapses, self.wiring, self.cells
        assert synapses.rule is not None
        self.rule, self.weights = synapses.rule, self.key("weight")
        self.modulation: Callable[[AbstractPlace], Array] | None = None
        self.incoming = Loop("incoming", cells.size, cells.train, wiring=wiring)
        self.pre_traces, self.post_traces = self.rule.pre_traces(), self.rule.post_traces()
        self.is_corrected = type(synapses.filter) is Current
        self.activation = {"activation": Trace(synapses.tau)} if self.is_corrected else {}  # pyright: ignore[reportArgumentType]
        self.at_sources = self.pre_traces | self.activation
        for traces, size in (self.at_sources, self.arrivals.size), (self.post_traces, cells.size):
            self.add_decaying({name: Decay(x.tau, self.dt) for name, x in traces.items()}, size)
        self.held |= {
            self.claim(name): jnp.zeros(wiring.synapses.places) for name in self.rule.variables
        }
        self.zeroed |= set(map(self.key, self.rule.variables))

        self.is_shared = wiring.kernels is not None
        if self.is_shared:  # A step's changes are summed before any is made.
            self.change = self.scratch("change", self.weight.size)
            self.moved = self.scratch("moved", self.weight.size)
        if synapses.incoming_total is not None:
            size = wiring.width if self.is_shared else cells.size
            self.sum, self.due = self.scratch("sum", size), self.scratch("due", size)
        if synapses.outgoing_total is not None:
            size = wiring.n_sources
            self.sum, self.due = self.scratch("sum", size), self.scratch("due", size)
            self.reached = Train(f"{self.name}:reached", size)

    def on_pre(self) -> list[Stage]:
        stages = self._decaying(self.at_sources, self.arrivals.size)
        stages += self._decaying(self.post_traces, self.cells.size)
        stages += [*self.releasing(), Stage(self.outgoing, self._arrive)]
        if self.at_sources:
            stages.append(Stage(self.arrivals, lambda at: self._rise(at, self.at_sources)))
        (reaction, *_), *_ = self.rule.probe(self.cells.names, jnp.zeros(()))
        if self.is_shared and "change" in reaction:
            stages += self._committing(self.outgoing, normalises=False)
        return stages

    def on_post(self) -> list[Stage]:
        stages = [Stage(self.incoming, self._answer)]
        has_total = self.synapses.incoming_total is not None
        if self.is_shared:
            stages += self._committing(self.incoming, normalises=has_total)
        elif has_total:
            stages.append(Stage(self.incoming, self._normalise_target))
        elif self.synapses.outgoing_total is not None:
            stages += self._normalising_sources()

        def finish(at: AbstractPlace) -> None:
            self._rise(at, self.post_traces)
            if has_total and not self.is_shared:
                at.unit[self.sum] = 0

        return [*stages, Stage(self.incoming._replace(kind="fired", wiring=None), finish)]

    def _decaying(self, traces: dict[str, Trace], size: int) -> list[Stage]:
        def decay(at: AbstractPlace) -> None:
            for name in traces:
                key = self.key(name)
                at.unit[key] = self.decays[name](at.unit[key], self.dither(at))

        return [Stage(Loop("units", size), decay)] if traces else []

    def _rise(self, at: AbstractPlace, traces: dict[str, Trace]) -> None:
        for name, trace in traces.items():
            old = at.unit[self.key(name)]
            count = self.released(at) if name in self.activation else at.count()
            at.unit[self.key(name)] = jnp.where(count > 0, 1, old) if trace.nearest else old + count

    def _arrive(self, at: AbstractPlace) -> None:
        released, weight = self.released(at), at.weight[self.weights]
        amount, new = released * weight, self._react(at, self.rule.on_pre)
        if new is not None and self.is_corrected:
            amount += (new - weight) * (at.source[self.key("activation")] + released)
        self.transmit(at, amount)

    def _answer(self, at: AbstractPlace) -> None:
        new, here = self._react(at, self.rule.on_post), jnp.where(at.exists(), at.count(), 0)
        if new is not None:
            self._correct(at, new - at.weight[self.weights])
        if self.synapses.outgoing_total is not None:
            at.source.add(self.due, here)
        elif self.synapses.incoming_total is not None and self.is_shared:
            at.feature.add(self.due, at.count())
        elif self.synapses.incoming_total is not None:
            weight = at.weight[self.weights] if new is None else new
            at.target.add(self.sum, jnp.where(at.count() > 0, weight, 0))

    def _react(self, at: AbstractPlace, method: Callable[[Synapse], Changes]) -> Array | None:
        """Call the rule where there are spikes. Gives the new weight, if it changes at once."""
        weight, count = at.weight[self.weights], at.count()
        seen = {name: at.synapse[self.key(name)] for name in self.rule.variables}
        seen |= {name: at.source[self.key(name)] for name in self.pre_traces}
        seen |= {name: at.target[self.key(name)] for name in self.post_traces}
        target = {name: at.target[self.cells.key(name)] for name in self.cells.names}
        synapse = Synapse(**seen, weight=weight, count=count, time=at.clock() * self.dt)
        vars(synapse).setdefault("target", target)
        changes, where = returned_dict(method, synapse), at.exists() & (count > 0)
        change = changes.pop("change", None)
        for name, value in changes.items():
            if name not in self.rule.variables:
                raise unknown("variable of the rule", name, ("change", *self.rule.variables))
            at.synapse[self.key(name)] = jnp.where(where, value, seen[name])
        if change is None:
            return None
        factor: Any = self.synapses.plasticity
        factor = factor if self.modulation is None else factor * self.modulation(at)
        change = jnp.where(where, change * factor, 0)
        if self.is_shared:
            return at.weight.add(self.change, change)
        new = at.weight[self.weights] = self._changed(weight, change)
        return new

    def _changed(self, weight: Array, change: Array) -> Array:
        """A weight after a change, clipped to the rule's bounds if that moved it."""
        new, top = weight + change, self.rule.largest_weight()
        new = jnp.where((new > top) & (change != 0), top, new)
        if self.synapses.sign is None:
            return jnp.where((new < -top) & (change != 0), -top, new)  # pyright: ignore[reportOperatorIssue]
        return jnp.where(new < 0, 0, new)

    def _correct(self, at: AbstractPlace, moved: Array) -> None:
        """Bring the target's current in line with a weight that has moved."""
        if self.is_corrected:
            at.target.add(self.key("current"), moved * at.source[self.key("activation")])

    def _rescale(self, at: AbstractPlace, side: Side, total: Any, due: Array) -> Array:
        """Restore a total from the weights' sum. Gives how far the weight has moved."""
        weight = at.weight[self.weights]
        new = weight * jnp.where(due > 0, scale_to(side(total), side[self.sum]), 1)
        at.weight[self.weights] = new
        return new - weight

    def _normalise_target(self, at: AbstractPlace) -> None:
        self._correct(at, self._rescale(at, at.target, self.synapses.incoming_total, at.count()))

    def _normalising_sources(self) -> list[Stage]:
        """Restore the outgoing total of each source of a target that fired."""

        def select(at: AbstractPlace) -> None:
            at.emit(self.reached, at.unit[self.due] > 0)
            at.unit[self.due] = at.unit[self.sum] = 0

        def rescale(at: AbstractPlace) -> None:
            self._correct(
                at, self._rescale(at, at.source, self.synapses.outgoing_total, at.count())
            )

        rows = self.outgoing._replace(train=self.reached, lags=(0,))
        return [
            Stage(Loop("units", self.reached.size), select),
            Stage(rows, lambda at: at.source.add(self.sum, at.weight[self.weights])),
            Stage(rows, rescale),
        ]

    def _committing(self, spikes: Loop, normalises: bool) -> list[Stage]:
        """Make the summed changes to shared kernels, and normalise the features that fired."""

        def commit(at: AbstractPlace) -> None:
            weight = at.weight[self.weights]
            new = at.weight[self.weights] = self._changed(weight, at.weight[self.change])
            at.weight[self.change], at.weight[self.moved] = 0, new - weight
            if normalises:
                at.feature.add(self.sum, new)

        def rescale(at: AbstractPlace) -> None:
            total, due = self.synapses.incoming_total, at.feature[self.due]
            at.weight.add(self.moved, self._rescale(at, at.feature, total, due))

        def clear(at: AbstractPlace) -> None:
            at.feature[self.sum] = at.feature[self.due] = 0

        kernels = spikes._replace(kind="kernels", size=self.wiring.weights.shape[0])
        stages = [Stage(kernels, commit)]
        if normalises:
            stages += [Stage(kernels, rescale), Stage(kernels._replace(size=1), clear)]
        if self.is_corrected:
            everywhere = spikes._replace(kind="everywhere")
            stages.append(Stage(everywhere, lambda at: self._correct(at, at.weight[self.moved])))
        return stages

    def clock_faults(self, last: Array) -> list[Fault]:
        """Whether the rule reads a time that no longer resolves a step, by the last one."""
        if not self.rule.reads_time(self.cells.names):
            return []
        resolved = 1 / float(jnp.finfo(jnp.result_type(float)).eps)
        cause = f"{type(self.rule).__name__} reads synapse.time, which float32 cannot resolve"
        remedy = f"Use a Trace or jax.enable_x64(), or stay within {resolved:,.0f} steps."
        return [Fault(last > resolved, cause, remedy, error=InputError)]

    def packed(self, key: str, value: Array) -> Array:
        return self.wiring.synapses.pack(value) if self._is_per_synapse(key) else value

    def published(self, key: str, values: Array) -> Array:
        return (
            self.wiring.synapses.unpack(values)
            if self._is_per_synapse(key)
            else super().published(key, values)
        )

    def _is_per_synapse(self, key: str) -> bool:
        return key in map(self.key, self.rule.variables)
