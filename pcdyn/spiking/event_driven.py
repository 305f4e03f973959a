"""The event-driven engine: each step visits only the synapses of neurons that fired.

These are plain loops over spikes and rows, which `pcdyn.core.native` compiles to one function.
Nothing has a fixed capacity, so nothing can overflow.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pcdyn.core.in_place import (
    Add,
    Arrays,
    Edits,
    Put,
    add,
    cleared,
    edited,
    get,
    put,
    sweep,
    total,
    unrolled,
    when,
)
from pcdyn.core.native import isolated
from pcdyn.spiking.cells import Cells
from pcdyn.spiking.link import Link, Moment, Reaction, scale_to
from pcdyn.spiking.place import Place, Places, incoming, outgoing
from pcdyn.spiking.spike_list import History, Index, Spikes

__all__ = ["History", "cleared", "fire", "if_any", "on_post", "on_pre", "raise_traces", "when"]

# Along a row, a synapse costs this many times less than down a column.
_ROW_SPEEDUP = 32
_LEAST_CROWD = 24


def if_any(spikes: list[Spikes], function: Callable[[Any], Any], operand: Any) -> Any:
    """Apply `function` if there are any of these spikes."""
    return when(sum(x.length for x in spikes) > 0, function, operand)


def fire(
    cells: Cells, values: Arrays, history: History, clock: Array, surrogate: Any, event: Any
) -> tuple[Arrays, History]:
    """Find the neurons that are above threshold, list them after `event`, and reset them."""

    def fired(part: slice) -> Array:
        everyone = cells.neuron, cells.flow(values)
        neuron, flow = jax.tree.map(lambda x: x[part] if jnp.ndim(x) else x, everyone)
        above = neuron.above_threshold(flow) >= 0
        # Listing unstable neurons too spares a pass over all of them. Such a run fails anyway.
        return above if cells.limit is None else above | (flow["v"] < cells.limit)

    history = history.listed(clock, fired, event)
    spikes = history.at(clock)

    def reset(k: Index, values: Arrays) -> Edits:
        i = spikes.neuron(k)
        neuron, flow = jax.tree.map(lambda x: _own(x, i), (cells.neuron, cells.flow(values)))
        changed = cells.on_spike(neuron, flow, clock)
        edits: Edits = {name: Put(jnp.asarray(x), (i,)) for name, x in changed.items()}
        return edits | {name: Put(x) for name, x in cells.watched(values, flow["v"], clock).items()}

    return sweep(0, spikes.length, reset, values), history


def raise_traces(values: Arrays, nearest: dict[str, bool], spikes: Spikes) -> Arrays:
    """Add spikes to the named traces. Those marked as nearest go to 1."""

    def rise(neuron: Index, count: Array, traces: Arrays) -> Arrays:
        return {
            name: put(trace, 1, neuron) if nearest[name] else add(trace, count, neuron)
            for name, trace in traces.items()
        }

    if not nearest:
        return values
    return values | spikes.for_each(rise, {name: values[name] for name in nearest})


def on_pre(link: Link, values: Arrays, spikes: Spikes, moment: Moment) -> Arrays:
    """Deliver presynaptic spikes, and let the rule react."""
    wiring, rule = link.wiring, link.rule

    def from_source(source: Index, count: Array, arrays: Arrays) -> Arrays:
        start, stop, nth = outgoing(wiring, source, one_by_one=rule is None)

        def visit(k: Index, arrays: Arrays) -> Edits:
            place = nth(k)
            delivered, edits = place.only(count * place.at_weight(arrays["weight"])), {}
            if rule is not None:
                edits, moved = _react(link, rule.on_pre, place, arrays, count, moment)
                delivered += moved
            if link.is_current:
                return edits | {"current": Add(delivered, (place.target,))}
            edits["jump"] = Add(link.synapses.sign * delivered, (place.target,))
            edits["events"] = Add(place.only(jnp.full(place.shape, count)), (place.target,))
            return edits

        if rule is not None:
            return sweep(start, stop, visit, arrays)
        loop = unrolled if wiring.width == 1 else lax.fori_loop
        return loop(start, stop, lambda k, arrays: edited(arrays, visit(k, arrays)), arrays)

    values = spikes.for_each(from_source, values)
    if rule is not None and wiring.kernels is not None and link.changes_weights(rule.on_pre):
        values = when(spikes.length > 0, partial(_commit_kernels, link, None), values)
    return values


def on_post(link: Link, values: Arrays, spikes: Spikes, moment: Moment) -> Arrays:
    """Let the rule react to postsynaptic spikes, then normalise."""
    wiring, totals = link.wiring, link.synapses.incoming_total

    def down_column(target: Index, count: Array, arrays: Arrays) -> Arrays:
        own = None if totals is None else _own(totals, target)
        return _learn(link, incoming(wiring, target), target, (), own, moment, arrays)

    def along_rows(arrays: Arrays) -> Arrays:
        """Visit every synapse under a mask, which is faster if many targets of a block fired."""
        fired = spikes.for_each(lambda j, _, x: put(x, True, j), jnp.zeros(wiring.width, bool))

        def masked(row: Index) -> Place:
            place = Place.of_row(wiring, row, get(wiring.source, row))
            return place._replace(exists=place.only(fired, False))

        rows = jnp.int32(0), jnp.int32(len(wiring.source)), masked
        return _learn(link, rows, jnp.int32(0), fired.shape, totals, moment, arrays)

    one_by_one = spikes
    if wiring.n_blocks == 1 and wiring.kernels is None and wiring.width >= _LEAST_CROWD:
        crowded = spikes.length * _ROW_SPEEDUP > wiring.width
        values = when(crowded, along_rows, values)
        one_by_one = spikes._replace(length=jnp.where(crowded, 0, spikes.length))
    values = one_by_one.for_each(down_column, values)
    if wiring.kernels is not None:
        return when(spikes.length > 0, partial(_commit_kernels, link, spikes), values)
    if link.synapses.outgoing_total is not None:
        return spikes.for_each(lambda target, _, xs: _normalise_sources(link, target, xs), values)
    return values


def _learn(
    link: Link,
    places: Places,
    target: Index,
    shape: tuple[int, ...],
    incoming_total: Array | None,
    moment: Moment,
    values: Arrays,
) -> Arrays:
    """Apply a postsynaptic spike to the synapses onto `shape` targets, and restore their total."""
    start, stop, nth = places
    rule = link.rule
    assert rule is not None

    def per_target(each: Array) -> Add:
        return Add(each if shape else each.sum())

    def react(k: Index, arrays: Arrays) -> Edits:
        place = nth(k)
        edits, moved = _react(link, rule.on_post, place, arrays, jnp.ones(()), moment)
        weight = edits["weight"].value if "weight" in edits else place.at_weight(arrays["weight"])
        return edits | {"sum": per_target(place.only(weight)), "moved": per_target(moved)}

    def rescale(scale: Array, k: Index, arrays: Arrays) -> Edits:
        edit, moved = _rewrite(link, nth(k), arrays, lambda weight: weight * scale)
        return {"weight": edit, "moved": per_target(moved)}

    arrays = sweep(start, stop, react, values | dict.fromkeys(("sum", "moved"), jnp.zeros(shape)))
    if incoming_total is not None and link.wiring.kernels is None:
        scale = scale_to(incoming_total, arrays["sum"])
        arrays = sweep(start, stop, partial(rescale, scale), arrays)
    if link.is_current:
        arrays["current"] = add(arrays["current"], arrays["moved"], target)
    return {name: arrays[name] for name in values}


def _react(
    link: Link, method: Reaction, place: Place, arrays: Arrays, count: Array, moment: Moment
) -> tuple[Edits, Array]:
    """The edits that the rule makes at one place, and what they add to the targets' currents."""
    seen = {name: place.at_synapse(arrays[name]) for name in link.variables}
    seen |= {name: place.at_source(arrays[name]) for name in link.pre_traces}
    seen |= {name: place.at_target(arrays[name]) for name in link.post_traces}
    seen |= {"weight": place.at_weight(arrays["weight"]), "count": count}
    change, variables = link.react(method, seen, moment, place.exists)
    edits: Edits = {name: Put(value, place.synapse) for name, value in variables.items()}
    moved = jnp.zeros(place.shape)
    if change is not None and link.wiring.kernels is not None:
        edits["change"] = Add(change, place.weight)
    elif change is not None:
        edits["weight"], moved = _rewrite(link, place, arrays, lambda w: link.changed(w, change))
    return edits, moved


def _rewrite(
    link: Link, place: Place, arrays: Arrays, function: Callable[[Array], Array]
) -> tuple[Put, Array]:
    """The edit that maps the weights at one place, and what it adds to the targets' currents."""
    old = place.at_weight(arrays["weight"])
    new = place.only(function(old), old)
    if not link.is_current:
        return Put(new, place.weight), jnp.zeros(place.shape)
    return Put(new, place.weight), (new - old) * place.at_source(arrays["activation"])


def _own(values: Array, neuron: Index) -> Array:
    """A neuron's value, from one number for all or an array with one for each."""
    return get(values, neuron) if jnp.ndim(values) else values


def _normalise_sources(link: Link, target: Index, arrays: Arrays) -> Arrays:
    """Restore the outgoing total of each of a target's sources."""
    wiring, totals = link.wiring, link.synapses.outgoing_total
    assert totals is not None
    first, last, synapse = incoming(wiring, target, one_by_one=True)

    def normalise(k: Index, arrays: Arrays) -> Arrays:
        source = synapse(k).source
        start, stop, row = outgoing(wiring, source, one_by_one=True)
        stop = synapse(k).only(stop, start)

        def add_row(k: Index, sums: Array) -> Array:
            return sums + row(k).at_weight(arrays["weight"])

        def rescale(k: Index, arrays: Arrays) -> Edits:
            place = row(k)
            edit, moved = _rewrite(link, place, arrays, lambda weight: weight * scale)
            current = {"current": Add(moved, (place.target,))} if link.is_current else {}
            return {"weight": edit, **current}

        present_sum = total(lax.fori_loop(start, stop, add_row, jnp.zeros(wiring.width)))
        scale = scale_to(_own(totals, source), present_sum)
        return sweep(start, stop, rescale, arrays)

    return lax.fori_loop(first, last, normalise, arrays)


def _commit_kernels(link: Link, fired: Spikes | None, arrays: Arrays) -> Arrays:
    """Apply the summed changes to shared kernels, and normalise the features that `fired`."""
    wiring, totals = link.wiring, link.synapses.incoming_total
    weight = isolated(link.changed, arrays["weight"], arrays["change"])
    if fired is not None and totals is not None:

        def mark(target: Index, count: Array, due: Array) -> Array:
            return put(due, True, target % wiring.width)

        due = fired.for_each(mark, jnp.zeros(wiring.width, bool))
        weight = isolated(jnp.multiply, weight, jnp.where(due, scale_to(totals, total(weight)), 1))
    arrays = arrays | {"change": isolated(jnp.zeros_like, weight)}
    if link.is_current:
        moved = isolated(jnp.subtract, weight, arrays["weight"])

        def adjust(row: Index, current: Array) -> Array:
            place = Place.of_row(wiring, row, get(wiring.source, row))
            gain = place.at_weight(moved) * place.at_source(arrays["activation"])
            return add(current, gain, place.target)

        rows = jnp.int32(0), jnp.int32(len(wiring.source))
        arrays["current"] = lax.fori_loop(*rows, adjust, arrays["current"])
    return arrays | {"weight": weight}
