"""The event-driven engine: each step visits only the synapses of neurons that fired.

These are plain loops over spikes and rows, which `pcdyn.core.native` compiles to one function.
Nothing has a fixed capacity, so nothing can overflow.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pcdyn.core.in_place import Add, Arrays, Edits, Put, add, edited, get, put, sweep, total, when
from pcdyn.spiking.link import Link, Moment, Reaction, scale_to
from pcdyn.spiking.spike_list import Index, Spikes, gather
from pcdyn.spiking.wiring import Wiring

__all__ = ["gather", "on_post", "on_pre", "raise_traces"]


class _Place(NamedTuple):
    """A whole row of synapses, or one of them, as indices into each kind of array."""

    shape: tuple[int, ...]
    source: Index
    target: Index
    synapse: tuple[Index, Index]
    weight: tuple[Index, Index]

    @classmethod
    def of_row(cls, wiring: Wiring, row: Index, source: Index) -> "_Place":
        first = get(wiring.block, row) * wiring.width
        shape = () if wiring.width == 1 else (wiring.width,)
        return cls(shape, source, first, *_indices(wiring, row, jnp.int32(0)))

    @classmethod
    def onto(cls, wiring: Wiring, k: Index, target: Index) -> "_Place":
        """The synapse onto `target` in the row at `k` of the rows sorted by block."""
        row, lane = get(wiring.block_rows, k), lax.rem(target, jnp.int32(wiring.width))
        return cls((), get(wiring.source, row), target, *_indices(wiring, row, lane))

    def read_weight(self, arrays: Arrays) -> Array:
        return get(arrays["weight"], *self.weight, shape=self.shape)

    def exists(self, wiring: Wiring) -> Array | None:
        present = wiring.synapses.present
        return None if present is None else get(present, *self.synapse, shape=self.shape)


def _indices(wiring: Wiring, row: Index, lane: Index) -> tuple[tuple[Index, Index], ...]:
    return (row, lane), (row if wiring.kernel_row is None else get(wiring.kernel_row, row), lane)


def _outgoing(wiring: Wiring, source: Index) -> tuple[Index, Index]:
    return get(wiring.source_starts, source), get(wiring.source_starts, source + 1)


def _incoming(wiring: Wiring, target: Index) -> tuple[Index, Index]:
    block = lax.div(target, jnp.int32(wiring.width))
    return get(wiring.block_starts, block), get(wiring.block_starts, block + 1)


def raise_traces(values: Arrays, nearest: dict[str, bool], spikes: Spikes) -> Arrays:
    """Add spikes to the named traces. Those marked as nearest go to 1."""

    def rise(neuron: Index, count: Array, traces: Arrays) -> Arrays:
        return {
            name: put(trace, 1, neuron) if nearest[name] else add(trace, count, neuron)
            for name, trace in traces.items()
        }

    return values | spikes.for_each(rise, {name: values[name] for name in nearest})


def on_pre(link: Link, values: Arrays, spikes: Spikes, moment: Moment) -> Arrays:
    """Deliver presynaptic spikes, and let the rule react."""
    wiring, rule = link.wiring, link.rule

    def from_source(source: Index, count: Array, arrays: Arrays) -> Arrays:
        def visit(row: Index, arrays: Arrays) -> Edits:
            place = _Place.of_row(wiring, row, source)
            delivered, edits = count * place.read_weight(arrays), {}
            if rule is not None:
                edits, moved = _react(link, rule.on_pre, place, arrays, count, moment)
                delivered += moved
            if link.is_current:
                return edits | {"current": Add(delivered, (place.target,))}
            exists = place.exists(wiring)
            events = jnp.broadcast_to(count, place.shape) if exists is None else count * exists
            jump = link.synapses.sign * delivered
            return edits | {
                "jump": Add(jump, (place.target,)),
                "events": Add(events, (place.target,)),
            }

        if rule is None:
            deliver = lambda row, arrays: edited(arrays, visit(row, arrays))  # noqa: E731
            return lax.fori_loop(*_outgoing(wiring, source), deliver, arrays)
        return sweep(*_outgoing(wiring, source), visit, arrays)

    values = spikes.for_each(from_source, values)
    if rule is not None and wiring.kernels is not None and link.changes_weights(rule.on_pre):
        values = when(spikes.length > 0, lambda values: _commit_kernels(link, values, None), values)
    return values


def on_post(link: Link, values: Arrays, spikes: Spikes, moment: Moment) -> Arrays:
    """Let the rule react to postsynaptic spikes, then normalise."""
    wiring, rule, synapses = link.wiring, link.rule, link.synapses
    assert rule is not None

    def onto_target(target: Index, count: Array, arrays: Arrays) -> Arrays:
        def learn(k: Index, arrays: Arrays) -> Edits:
            place = _Place.onto(wiring, k, target)
            edits, moved = _react(link, rule.on_post, place, arrays, count, moment)
            weight = edits["weight"].value if "weight" in edits else place.read_weight(arrays)
            return edits | {"sum": Add(weight), "moved": Add(moved)}

        span = _incoming(wiring, target)
        arrays = sweep(*span, learn, arrays | {"sum": jnp.zeros(()), "moved": jnp.zeros(())})
        if synapses.incoming_total is not None and wiring.kernels is None:
            scale = scale_to(_own(synapses.incoming_total, target), arrays["sum"])

            def rescale(k: Index, arrays: Arrays) -> Edits:
                place = _Place.onto(wiring, k, target)
                edit, moved = _rewrite(link, place, arrays, lambda weight: weight * scale)
                return {"weight": edit, "moved": Add(moved)}

            arrays = sweep(*span, rescale, arrays)
        if link.is_current:
            arrays["current"] = add(arrays["current"], arrays["moved"], target)
        return {name: arrays[name] for name in values}

    values = spikes.for_each(onto_target, values)
    if wiring.kernels is not None:
        return when(spikes.length > 0, lambda values: _commit_kernels(link, values, spikes), values)
    if synapses.outgoing_total is not None:
        return spikes.for_each(lambda target, _, xs: _normalise_sources(link, target, xs), values)
    return values


def _react(
    link: Link, method: Reaction, place: _Place, arrays: Arrays, count: Array, moment: Moment
) -> tuple[Edits, Array]:
    """The edits that the rule makes at one place, and what they add to the targets' currents."""
    seen = {name: get(arrays[name], *place.synapse, shape=place.shape) for name in link.variables}
    seen |= {name: get(arrays[name], place.source) for name in link.pre_traces}
    seen |= {name: get(arrays[name], place.target, shape=place.shape) for name in link.post_traces}
    seen |= {"weight": place.read_weight(arrays), "count": count}
    change, variables = link.react(method, seen, moment, place.exists(link.wiring))
    edits: Edits = {name: Put(value, place.synapse) for name, value in variables.items()}
    moved = jnp.zeros(place.shape)
    if change is not None and link.wiring.kernels is not None:
        edits["change"] = Add(change, place.weight)
    elif change is not None:
        edits["weight"], moved = _rewrite(link, place, arrays, lambda w: link.changed(w, change))
    return edits, moved


def _rewrite(
    link: Link, place: _Place, arrays: Arrays, function: Callable[[Array], Array]
) -> tuple[Put, Array]:
    """The edit that maps the weights at one place, and what it adds to the targets' currents."""
    old = place.read_weight(arrays)
    new = function(old)
    if not link.is_current:
        return Put(new, place.weight), jnp.zeros(place.shape)
    return Put(new, place.weight), (new - old) * get(arrays["activation"], place.source)


def _own(totals: Array, neuron: Index) -> Array:
    return get(totals, neuron) if totals.ndim else totals


def _normalise_sources(link: Link, target: Index, arrays: Arrays) -> Arrays:
    """Restore the outgoing total of each of a target's sources."""
    wiring, totals = link.wiring, link.synapses.outgoing_total
    assert totals is not None

    def normalise(k: Index, arrays: Arrays) -> Arrays:
        synapse = _Place.onto(wiring, k, target)
        source, exists = synapse.source, synapse.exists(wiring)
        start, stop = _outgoing(wiring, source)
        if exists is not None:
            stop = jnp.where(exists, stop, start)
        add_row = lambda row, sums: sums + get(arrays["weight"], row)  # noqa: E731
        present_sum = total(lax.fori_loop(start, stop, add_row, jnp.zeros(wiring.width)))
        scale = scale_to(_own(totals, source), present_sum)

        def rescale(row: Index, arrays: Arrays) -> Edits:
            place = _Place.of_row(wiring, row, source)
            edit, moved = _rewrite(link, place, arrays, lambda weight: weight * scale)
            current = {"current": Add(moved, (place.target,))} if link.is_current else {}
            return {"weight": edit, **current}

        return sweep(start, stop, rescale, arrays)

    return lax.fori_loop(*_incoming(wiring, target), normalise, arrays)


def _commit_kernels(link: Link, arrays: Arrays, fired: Spikes | None) -> Arrays:
    """Apply the summed changes to shared kernels, and normalise the features that `fired`."""
    wiring, totals = link.wiring, link.synapses.incoming_total
    weight = link.changed(arrays["weight"], arrays["change"])
    if fired is not None and totals is not None:
        mark = lambda target, _, due: put(due, True, lax.rem(target, jnp.int32(len(due))))  # noqa: E731
        due = fired.for_each(mark, jnp.zeros(wiring.width, bool))
        weight *= jnp.where(due, scale_to(totals, total(weight)), 1)
    arrays = arrays | {"change": jnp.zeros_like(weight)}
    if link.is_current:
        moved = weight - arrays["weight"]

        def adjust(row: Index, current: Array) -> Array:
            place = _Place.of_row(wiring, row, get(wiring.source, row))
            activation = get(arrays["activation"], place.source)
            return add(current, place.read_weight({"weight": moved}) * activation, place.target)

        rows = jnp.int32(0), jnp.int32(len(wiring.source))
        arrays["current"] = lax.fori_loop(*rows, adjust, arrays["current"])
    return arrays | {"weight": weight}
