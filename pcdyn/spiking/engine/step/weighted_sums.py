"""Synapses that act in every step: gates, gap junctions and graded synapses.

Each is a weighted sum over sources. One stage works out what each source sends, the next adds that
up at the targets, and a target's own stage turns its sums into a current.
"""

import abc
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.faults import Fault
from pcdyn.spiking.elementwise import depends_on_argument
from pcdyn.spiking.engine.step.filters import filter_for
from pcdyn.spiking.engine.step.keys import Arrays, Key
from pcdyn.spiking.engine.step.neurons import NeuronPart
from pcdyn.spiking.engine.step.placed import Placed, floats_at
from pcdyn.spiking.engine.step.populations import PopulationPart
from pcdyn.spiking.engine.step.ports import Current, StepCurrent
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, Stage
from pcdyn.spiking.neurons import Flow
from pcdyn.spiking.placement import with_single_numbers
from pcdyn.spiking.pooling import Pooling, Weighted
from pcdyn.spiking.synapses import AbstractSynapse
from pcdyn.spiking.wiring import Rows, Wiring

if TYPE_CHECKING:
    from pcdyn.spiking.engine.step.projections import ProjectionPart

Keys = dict[str, Key]


class AbstractWeightedSum(abc.ABC):
    """What the three kinds share.

    Args:
        part: The projection, to which it adds its arrays.
        names: The names of what each source sends.

    Attributes:
        sent: The keys of those.
        sums: The keys of their weighted sums at the targets.
    """

    def __init__(self, part: "ProjectionPart", names: list[str]) -> None:
        self.part = part
        self.sent = self._add_scratch("sent", names, part.wiring.n_groups)
        self.sums = self._add_scratch("sum", names, part.target.size)

    @abc.abstractmethod
    def send(self, at: AbstractContext) -> Flow:
        """What a source sends during this step."""

    @abc.abstractmethod
    def current(self, at: AbstractContext, sums: Flow) -> Current:
        """The current into a target that has these sums, before any sign."""

    def stages(self, pooling: Pooling | None, masked: bool) -> list[Stage]:
        """What must run before the targets' step."""

        def send(at: AbstractContext) -> None:
            sent = self.send(at)
            for name, key in self.sent.items():
                at.unit[key] = sent[name]

        sending = Stage(Loop("units", self.part.wiring.n_groups), send)
        if self.part.learns:
            return [sending, Stage(every_synapse(self.part.wiring), self._add_learned)]
        if pooling is not None:
            return [sending, *self._pooled_stages(pooling)]
        synapses = Weighted(self.part.wiring, self.part.packed_weights)
        if not masked:  # The kernel then reads the weights in order, which saves a third.
            synapses = Weighted(*self.part.wiring.stored_by_block(self.part.packed_weights))
        return [sending, _summing(synapses, self.sent, self.sums)]

    def on_arrival(self) -> list[Stage]:
        """The stages at which spikes arrive."""
        return []

    def read(self, at: AbstractContext) -> StepCurrent:
        """In a target's stage: its current during this step, before any sign."""
        sums = {name: at.target[key] for name, key in self.sums.items()}
        for key in self.sums.values():
            at.target[key] = 0
        current = self.current(at, sums)
        return StepCurrent(mean=current, effective=current)

    def _add_learned(self, at: AbstractContext) -> None:
        for name, key in self.sums.items():
            at.target.add(key, at.source[self.sent[name]] * at.weight[self.part.weight_key])

    def _pooled_stages(self, pooling: Pooling) -> list[Stage]:
        n_pools = pooling.gather.wiring.n_targets
        pools = self._add_scratch("pool", list(self.sent), n_pools)

        def clear(at: AbstractContext) -> None:
            for key in pools.values():
                at.unit[key] = 0

        stages = [
            Stage(Loop("units", n_pools), clear),
            _summing(pooling.gather, self.sent, pools),
            _summing(pooling.spread, pools, self.sums),
        ]
        if pooling.remainder is not None:
            stages.append(_summing(pooling.remainder, self.sent, self.sums))
        return stages

    def _add_scratch(self, label: str, names: list[str], size: int) -> Keys:
        return {name: self.part.add_scratch(label, size, detail=name) for name in names}


def every_synapse(wiring: Wiring) -> Loop:
    """The loop over all of a wiring's synapses, in each step."""
    return Loop("all_synapses", wiring.n_targets, wiring=wiring)


def _summing(synapses: Weighted, sent: Keys, sums: Keys) -> Stage:
    """The stage that adds what each source has sent, times a fixed weight, to its targets."""

    def read(key: Key, at: AbstractContext) -> Array:
        return at.source[key]

    def add(at: AbstractContext) -> None:
        for name, key in sums.items():
            at.add_weighted(key, partial(read, sent[name]), synapses.weights)

    return Stage(every_synapse(synapses.wiring), add)


class Graded(AbstractWeightedSum):
    """Each source sends its output, as it is at the start of the step."""

    def __init__(self, part: "ProjectionPart", source: NeuronPart) -> None:
        super().__init__(part, ["output"])
        self.source = source

    def send(self, at: AbstractContext) -> Flow:
        return {"output": self.source.read_output(at, self.source.read_flow(at))}

    def current(self, at: AbstractContext, sums: Flow) -> Current:
        return lambda v: sums["output"]


class Gap(AbstractWeightedSum):
    """Each source sends its potential.

    Both ends of a junction are read at the start of the step, so one cell gains just the charge
    that the other loses. If the target's end relaxed as under a conductance, coupled cells would
    lag even where they move together.

    Attributes:
        potential: The source's potential at a port of the same name, or else its v.
        conductance: The sum of the weights onto each target, unless they learn. Each source then
            sends a 1 too.
    """

    def __init__(self, part: "ProjectionPart", source: NeuronPart) -> None:
        super().__init__(part, ["v", "one"] if part.learns else ["v"])
        has_same_port = part.port.name in source.neuron.ports
        self.potential = source.key(source.port(part.port.name).potential if has_same_port else "v")
        self.conductance = self._total(part.packed_weights)

    def _total(self, weights: Array) -> Array:
        rows = Rows(self.part.wiring)
        return rows.sum_to_targets(rows.spread(weights))

    def send(self, at: AbstractContext) -> Flow:
        return {"v": at.unit[self.potential], "one": 1.0}

    def current(self, at: AbstractContext, sums: Flow) -> Current:
        conductance = sums["one"] if "one" in sums else at.target(self.conductance)
        start = at.target[self.part.target.key(self.part.port.potential)]
        return lambda v: sums["v"] - conductance * start

    def largest_conductance(self, variables: Arrays) -> Array:
        """The sum of the weights onto each target, at the start of a run or at its end."""
        if not self.part.learns:
            return self.conductance
        return jnp.maximum(self.conductance, self._total(variables[self.part.weight_key]))


def gap_faults(projections: Iterable["ProjectionPart"], variables: Arrays) -> list[Fault]:
    """Whether a step can carry a cell past its neighbours, which makes false spikes."""
    # All the junctions at one potential pull together, each at the rate g / C.
    rates: dict[tuple[NeuronPart, str], Array] = {}
    for part in projections:
        if isinstance(part.summed, Gap):
            gain = part.target.integrator.inverse_capacitance(part.target.first_flow(), part.port)
            end = (part.target, part.port.potential)
            rates[end] = rates.get(end, 0) + gain * part.summed.largest_conductance(variables)

    faults = []
    for (cells, potential), rate in rates.items():
        # Neighbours that swing against each other relax at twice that rate, plus their leak.
        fastest = jnp.max(rate + cells.integrator.inexact_leak(cells.first_flow(), potential) / 2)
        fault = Fault(
            cells.dt * fastest > 1,
            f'Steps of dt = {cells.dt:g} ms are too long for the gap junctions onto "{cells.name}"',
            "Use a smaller dt, or weaker junctions.",
            "they allow at most {:.2g} ms",
            (1 / fastest,),
        )
        faults.append(fault)
    return faults


class Gates(AbstractWeightedSum):
    """Each source has the variables of a kind of synapse, and sends their means over the step."""

    def __init__(self, part: "ProjectionPart", kind: AbstractSynapse) -> None:
        placed = Placed(kind, part.wiring)
        self.at_targets = placed.only("target")
        is_stepwise = part.synapses.stepwise
        self.filter = filter_for(placed.only("source"), is_stepwise, part.dt, leak=jnp.zeros(()))
        part.add_decaying(self.filter.decays, part.wiring.n_groups)

        # A variable that only drives another, as a transmitter does, need not be summed.
        self.at_rest = dict.fromkeys(self.filter.decays, jnp.zeros(()))
        super().__init__(part, [name for name in self.at_rest if self._is_used(kind, name)])

    def _is_used(self, kind: AbstractSynapse, name: str) -> bool:
        current = with_single_numbers(kind).current
        return depends_on_argument(lambda x: current(self.at_rest | {name: x}, jnp.zeros(())))

    def send(self, at: AbstractContext) -> Flow:
        gates = floats_at(at.unit, self.filter)
        flow = {name: at.unit[self.part.key(name)] for name in gates.decays}
        for name, value in gates.stepped(flow, self.part.dither(at)).items():
            at.unit[self.part.key(name)] = value
        return gates.averaged(flow, gates.mean)

    def current(self, at: AbstractContext, sums: Flow) -> Current:
        return partial(floats_at(at.target, self.at_targets).current, self.at_rest | sums)

    def on_arrival(self) -> list[Stage]:
        first = self.part.key(next(iter(self.filter.decays)))
        return [Stage(self.part.arrivals, lambda at: at.unit.add(first, self.part.released(at)))]


def weighted_sum(part: "ProjectionPart", source: PopulationPart) -> AbstractWeightedSum:
    """The kind of sum that a projection has."""
    if part.synapses.synapse is not None:
        return Gates(part, part.synapses.synapse)
    assert isinstance(source, NeuronPart)
    return Gap(part, source) if part.synapses.continuous == "gap" else Graded(part, source)
