"""How a rule's changes reach the weights: bounds, sharing, and normalisation to a total.

A plain current is Σ weight × activation at each target, where the *activation* is each source's
decaying trace. Only that sum is stepped, so that a silent synapse costs nothing. Whenever a weight
moves, the sum is therefore corrected by the move times the activation.
"""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from pcdyn.spiking.engine.step.keys import Key, Kind
from pcdyn.spiking.engine.step.placed import Placed
from pcdyn.spiking.engine.step.projections import ProjectionPart
from pcdyn.spiking.engine.step.stages import AbstractContext, Indexer, Loop, SpikeBuffer, Stage
from pcdyn.spiking.placement import Owner
from pcdyn.spiking.rules import AbstractRule, Trace
from pcdyn.spiking.synapses import Current
from pcdyn.spiking.wired import scale_to

ACTIVATION = "activation"


class PlasticWeights:
    """Weights that each belong to one synapse, and keep no total.

    Args:
        part: Their projection.
        rule: Its rule, which bounds them.
        incoming: The loop over the synapses onto the targets that fired.

    Attributes:
        corrects_current: Whether the synapses make a plain current, which follows their weights.
    """

    owners: tuple[Owner, ...] | None = None
    """Whose parameters of the rule it can read where it bounds a weight. None is everyone's."""

    def __init__(self, part: ProjectionPart, rule: Placed[AbstractRule], incoming: Loop) -> None:
        self.part = part
        self.rule = rule
        self.incoming = incoming
        self.key = part.weight_key
        self.corrects_current = type(part.synapses.filter) is Current

    def traces(self) -> dict[str, Trace]:
        """The traces that it needs of each source."""
        tau = self.part.synapses.tau
        return {ACTIVATION: Trace(tau)} if self.corrects_current and tau is not None else {}

    def change(self, at: AbstractContext, change: Array) -> Array | None:
        """Take a change that the rule asks for. Gives the new weight, if it changes at once."""
        new = self._bounded(at, change)
        at.weight[self.key] = new
        return new

    def correct_current(self, at: AbstractContext, moved: Array) -> None:
        """Bring the target's current in line with a weight that has moved by so much."""
        if self.corrects_current:
            activation = at.source[self.part.key(ACTIVATION)]
            at.target.add(self.part.key("current"), moved * activation)

    # The projection calls these in turn, in each step. Here they have nothing to do.

    def after_changes(self, loop: Loop) -> list[Stage]:
        """The stages that follow the rule's changes between spikes, or at presynaptic ones."""
        return []

    def note_post_spike(self, at: AbstractContext, weight: Array) -> None:
        """Called at each synapse onto a target that fired, with the weight that the rule left."""

    def after_post_spikes(self) -> list[Stage]:
        """The stages that follow the rule's changes at postsynaptic spikes."""
        return []

    def clear_target(self, at: AbstractContext) -> None:
        """Called last, at each target that fired."""

    def _bounded(self, at: AbstractContext, change: Array) -> Array:
        """A weight after a change. One that starts beyond the rule's bound stays until it moves."""
        new = at.weight[self.key] + change
        largest = self.rule.at_synapse(at, self.owners).largest_weight()
        new = jnp.where((new > largest) & (change != 0), largest, new)
        if self.part.synapses.sign is not None:
            return jnp.where(new < 0, 0, new)
        return jnp.where((new < -largest) & (change != 0), -largest, new)  # pyright: ignore[reportOperatorIssue]

    def _rescale(
        self, at: AbstractContext, group: Indexer, sums: Key, total: ArrayLike | None, due: Array
    ) -> Array:
        """Scale a weight so that its group has a total again, where `due` is above 0.

        Returns:
            How far the weight has moved.
        """
        assert total is not None
        weight = at.weight[self.key]
        new = weight * jnp.where(due > 0, scale_to(group(total), group[sums]), 1)
        at.weight[self.key] = new
        return new - weight


class IncomingNormalised(PlasticWeights):
    """After a target fires, the weights onto it are scaled to `incoming_total`."""

    def __init__(self, part: ProjectionPart, rule: Placed[AbstractRule], incoming: Loop) -> None:
        super().__init__(part, rule, incoming)
        self.sums = part.add_scratch("weight sums", part.target.size)

    def note_post_spike(self, at: AbstractContext, weight: Array) -> None:
        at.target.add(self.sums, jnp.where(at.count() > 0, weight, 0))

    def after_post_spikes(self) -> list[Stage]:
        def normalise(at: AbstractContext) -> None:
            total = self.part.synapses.incoming_total
            moved = self._rescale(at, at.target, self.sums, total, due=at.count())
            self.correct_current(at, moved)

        return [Stage(self.incoming, normalise)]

    def clear_target(self, at: AbstractContext) -> None:
        at.unit[self.sums] = 0


class OutgoingNormalised(PlasticWeights):
    """After a target fires, the weights from each of its sources are scaled to `outgoing_total`.

    Attributes:
        due: The key of how many of each source's targets fired in this step.
        due_sources: The sources with any, as if they were spikes, so that loops can follow them.
    """

    def __init__(self, part: ProjectionPart, rule: Placed[AbstractRule], incoming: Loop) -> None:
        super().__init__(part, rule, incoming)
        n_sources = part.wiring.n_sources
        self.sums = part.add_scratch("weight sums", n_sources)
        self.due = part.add_scratch("due", n_sources)
        self.due_sources = SpikeBuffer(Key(Kind.SPIKES, part.name), n_sources)

    def note_post_spike(self, at: AbstractContext, weight: Array) -> None:
        at.source.add(self.due, jnp.where(at.exists(), at.count(), 0))

    def after_post_spikes(self) -> list[Stage]:
        def select(at: AbstractContext) -> None:
            at.emit(self.due_sources, at.unit[self.due] > 0)
            at.unit[self.due] = 0
            at.unit[self.sums] = 0

        def add_up(at: AbstractContext) -> None:
            at.source.add(self.sums, at.weight[self.key])

        def normalise(at: AbstractContext) -> None:
            total = self.part.synapses.outgoing_total
            moved = self._rescale(at, at.source, self.sums, total, due=at.count())
            self.correct_current(at, moved)

        their_synapses = self.part.outgoing._replace(spikes=self.due_sources, lags=(0,))
        return [
            Stage(Loop("units", self.due_sources.size), select),
            Stage(their_synapses, add_up),
            Stage(their_synapses, normalise),
        ]


class SharedWeights(PlasticWeights):
    """Weights that all positions of a receptive field share.

    The changes at all positions are summed before any is made, so that their order cannot matter.
    With an `incoming_total`, a feature's weights are scaled to it after it fires anywhere.

    Attributes:
        pending: The key of the summed changes.
        moved: The key of how far each weight then moved, for the correction of the currents.
    """

    owners = ("weight",)

    def __init__(self, part: ProjectionPart, rule: Placed[AbstractRule], incoming: Loop) -> None:
        super().__init__(part, rule, incoming)
        self.pending = part.add_scratch("pending changes", part.packed_weights.size)
        self.moved = part.add_scratch("moved", part.packed_weights.size)
        part.optional.add(self.moved)
        self.has_total = part.synapses.incoming_total is not None
        if self.has_total:
            self.sums = part.add_scratch("weight sums", part.wiring.width)
            self.due = part.add_scratch("due", part.wiring.width)

    def change(self, at: AbstractContext, change: Array) -> None:
        at.weight.add(self.pending, change)

    def after_changes(self, loop: Loop) -> list[Stage]:
        return self._commit_stages(loop, normalises=False)

    def note_post_spike(self, at: AbstractContext, weight: Array) -> None:
        if self.has_total:
            at.feature.add(self.due, at.count())

    def after_post_spikes(self) -> list[Stage]:
        return self._commit_stages(self.incoming, normalises=self.has_total)

    def _commit_stages(self, trigger: Loop, normalises: bool) -> list[Stage]:
        """Make the pending changes, in each step in which the trigger's loop has run."""
        n_rows = self.part.wiring.weights.shape[0]
        all_weights = trigger._replace(kind="shared_weights", size=n_rows)
        stages = [Stage(all_weights, partial(self._commit, normalises))]
        if normalises:
            each_feature = all_weights._replace(size=1)  # A row has one weight of each feature.
            stages.append(Stage(all_weights, self._normalise))
            stages.append(Stage(each_feature, self._clear_feature))
        if self.corrects_current:
            stages.append(Stage(trigger._replace(kind="all_synapses"), self._correct_by_moves))
        return stages

    def _commit(self, normalises: bool, at: AbstractContext) -> None:
        weight = at.weight[self.key]
        new = self._bounded(at, at.weight[self.pending])
        at.weight[self.key] = new
        at.weight[self.pending] = 0
        at.weight[self.moved] = new - weight
        if normalises:
            at.feature.add(self.sums, new)

    def _normalise(self, at: AbstractContext) -> None:
        total = self.part.synapses.incoming_total
        moved = self._rescale(at, at.feature, self.sums, total, due=at.feature[self.due])
        at.weight.add(self.moved, moved)

    def _clear_feature(self, at: AbstractContext) -> None:
        at.feature[self.sums] = 0
        at.feature[self.due] = 0

    def _correct_by_moves(self, at: AbstractContext) -> None:
        self.correct_current(at, at.weight[self.moved])


def plastic_weights(
    part: ProjectionPart, rule: Placed[AbstractRule], incoming: Loop
) -> PlasticWeights:
    """The kind of weights that a projection has."""
    if part.wiring.kernels is not None:
        return SharedWeights(part, rule, incoming)
    if part.synapses.incoming_total is not None:
        return IncomingNormalised(part, rule, incoming)
    if part.synapses.outgoing_total is not None:
        return OutgoingNormalised(part, rule, incoming)
    return PlasticWeights(part, rule, incoming)
