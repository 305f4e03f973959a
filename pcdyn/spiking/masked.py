"""The masked engine: each step visits every synapse, so it can be differentiated in reverse."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pcdyn.core.in_place import Arrays
from pcdyn.spiking.link import Link, Moment, Reaction, scale_to
from pcdyn.spiking.projection import Synapses
from pcdyn.spiking.rules import Scalar


class Spikes(NamedTuple):
    """A population's spikes in one step. `fired` is the other engine's list, left unused."""

    counts: Float[Array, " neurons"]
    fired: Array

    @property
    def total(self) -> Scalar:
        return self.counts.sum()


def gather(counts: Float[Array, " neurons"], scratch: Array) -> Spikes:
    """Spikes, in the form that this engine reads."""
    return Spikes(counts, scratch)


def raise_traces(values: Arrays, nearest: dict[str, bool], spikes: Spikes) -> Arrays:
    """Add spikes to the named traces. Those marked as nearest go to 1."""
    counts = spikes.counts
    return values | {
        name: jnp.where(counts > 0, 1, values[name]) if is_nearest else values[name] + counts
        for name, is_nearest in nearest.items()
    }


def on_pre(link: Link, values: Arrays, spikes: Spikes, moment: Moment) -> Arrays:
    """Deliver presynaptic spikes, and let the rule react."""
    wiring = link.wiring
    counts = wiring.from_sources(spikes.counts)
    delivered = wiring.sum_to_targets(wiring.spread(values["weight"]) * counts)
    if link.is_current:
        values = values | {"current": values["current"] + delivered}
    else:
        events = wiring.sum_to_targets(_existing(link, jnp.array(True)) * counts)
        jump = link.synapses.sign * delivered
        values = values | {"jump": values["jump"] + jump, "events": values["events"] + events}
    if link.rule is None:
        return values
    return _reweighted(link, *_react(link, link.rule.on_pre, values, counts, moment))


def on_post(link: Link, values: Arrays, spikes: Spikes, moment: Moment) -> Arrays:
    """Let the rule react to postsynaptic spikes, then normalise."""
    assert link.rule is not None
    counts = link.wiring.from_targets(spikes.counts)
    values, weight = _react(link, link.rule.on_post, values, counts, moment)
    return _reweighted(link, values, normalised(link.synapses, weight, spikes.counts > 0))


def normalised(
    synapses: Synapses, weight: Float[Array, "rows width"], fired: Bool[Array, " targets"]
) -> Float[Array, "rows width"]:
    """Restore the totals that spikes of these targets call for."""
    wiring = synapses.wiring
    if (total := synapses.incoming_total) is not None:
        if wiring.kernels is not None:
            due = fired.reshape(-1, wiring.width).any(0)
            return weight * jnp.where(due, scale_to(total, weight.sum(0)), 1)
        scale = jnp.where(fired, scale_to(total, wiring.sum_to_targets(weight)), 1)
        return weight * wiring.from_targets(scale)
    if (total := synapses.outgoing_total) is not None:
        reached = jnp.broadcast_to(wiring.from_targets(fired), weight.shape)
        if wiring.synapses.present is not None:
            reached &= wiring.synapses.present
        due = wiring.sum_to_sources(reached.astype(int)) > 0
        scale = jnp.where(due, scale_to(total, wiring.sum_to_sources(weight)), 1)
        return weight * wiring.from_sources(scale)
    return weight


def _existing(link: Link, where: Bool[Array, "#rows #width"]) -> Bool[Array, "rows width"]:
    layout = link.wiring.synapses
    return (
        jnp.broadcast_to(where, layout.shape) if layout.present is None else where & layout.present
    )


def _react(
    link: Link, method: Reaction, values: Arrays, counts: Array, moment: Moment
) -> tuple[Arrays, Array]:
    """The variables and the weights after the rule has run where there are spikes."""
    wiring, weight = link.wiring, values["weight"]
    seen = {name: values[name] for name in link.variables}
    seen |= {name: wiring.from_sources(values[name]) for name in link.pre_traces}
    seen |= {name: wiring.from_targets(values[name]) for name in link.post_traces}
    seen |= {"weight": wiring.spread(weight), "count": counts}
    where = _existing(link, counts > 0)
    change, variables = link.react(method, seen, moment, where)
    if change is not None:
        if wiring.kernel_row is not None:
            change = jax.ops.segment_sum(change, wiring.kernel_row, len(weight))
        weight = link.changed(weight, change)
    return values | variables, weight


def _reweighted(link: Link, values: Arrays, weight: Array) -> Arrays:
    """Take new weights, and bring the currents in line with them."""
    if link.is_current and weight is not values["weight"]:
        wiring = link.wiring
        moved = wiring.spread(weight - values["weight"]) * wiring.from_sources(values["activation"])
        values = values | {"current": values["current"] + wiring.sum_to_targets(moved)}
    return values | {"weight": weight}
