"""The masked engine: each step visits every synapse, so it can be differentiated in reverse."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pcdyn.core.in_place import Arrays, get, put
from pcdyn.spiking.cells import Cells
from pcdyn.spiking.link import Link, Moment, Reaction, scale_to
from pcdyn.spiking.projection import Synapses
from pcdyn.spiking.rules import Scalar


class Spikes(NamedTuple):
    """A population's spikes in one step."""

    counts: Float[Array, " neurons"]

    @property
    def total(self) -> Scalar:
        return self.counts.sum()

    @property
    def length(self) -> int:
        return len(self.counts)


class History(NamedTuple):
    """A population's recent spikes. Step k is in row k modulo the number of rows."""

    counts: Float[Array, "steps neurons"]

    @classmethod
    def empty(cls, steps: int, neurons: int, counted: bool) -> "History":
        return cls(jnp.zeros((steps, neurons)))

    def with_step(self, step: Array, counts: Float[Array, " neurons"]) -> "History":
        return History(put(self.counts, counts, step % len(self.counts)))

    def at(self, step: Array) -> Spikes:
        return Spikes(get(self.counts, step % len(self.counts)))

    def thinned(self, step: Array, kept: Bool[Array, " neurons"]) -> "History":
        return self.with_step(step, self.at(step).counts * kept)

    def cleared(self) -> "History":
        return History(jnp.zeros_like(self.counts))


def cleared(array: Array) -> Array:
    """Zeros in place of an array."""
    return jnp.zeros_like(array)


def when(condition: Bool[Array, ""], function: Callable[[Any], Any], operand: Any) -> Any:
    """Apply `function` if `condition` holds."""
    return jax.lax.cond(condition, function, lambda unchanged: unchanged, operand)


def if_any(spikes: list[Spikes], function: Callable[[Any], Any], operand: Any) -> Any:
    """Apply `function` regardless of the spikes, since silence has a surrogate gradient too."""
    return function(operand)


def fire(
    cells: Cells, values: Arrays, history: History, clock: Array, surrogate: Any, event: Any
) -> tuple[Arrays, History]:
    """Find the neurons that are above threshold, note their spikes, and reset them."""
    flow = cells.flow(values)
    excess = cells.neuron.above_threshold(flow)
    spikes = (excess >= 0).astype(float)
    if surrogate is not None:
        spikes = _with_surrogate(spikes, excess / surrogate)
    values = values | cells.watched(values, flow["v"].min(), clock)
    for name, new in cells.on_spike(cells.neuron, flow, clock).items():
        values[name] = jnp.where(excess >= 0, new, values[name])
    return values, history.with_step(clock, spikes)


@jax.custom_jvp
def _with_surrogate(spikes: Array, excess: Array) -> Array:
    return spikes


@_with_surrogate.defjvp
def _fast_sigmoid(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # The slope of Zenke and Ganguli (2018), scaled so that it integrates to one spike.
    spikes, excess = primals
    return spikes, tangents[1] / (2 * (1 + abs(excess)) ** 2)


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
