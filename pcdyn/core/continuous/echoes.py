"""When the variables themselves jump, for models whose lags read such variables.

A kick makes them jump when an edge of the input arrives. An algebraic variable jumps then too, and
again each time that its own jump comes back round a delayed loop, which is an *echo*. A step must
end where a lag reads a jump, or the derivative by the delay would miss it.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pcdyn.core.continuous.delays import Delays
from pcdyn.core.continuous.discontinuities import EdgeSource, Times
from pcdyn.core.continuous.flat import Scalar
from pcdyn.core.derivatives import is_differentiated
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.model_input import differentiated_parts

# A run has room for so many echoes, and for so many more of each jump that starts them. Several
# delays make far more, since a jump may pass through them in any combination.
_ECHOES_OF_ONE_DELAY = 2**11
_ECHOES_OF_SEVERAL_DELAYS = 2**14
_ECHOES_PER_JUMP = 16


def jump_sources(
    delays: Delays, input_edges: Times, algebraic_paths: Collection[str], end: Scalar
) -> tuple[list[EdgeSource], list[Fault]]:
    """An `EdgeSource` for every lag, and what may be wrong with those."""
    edges = delays.edges(input_edges)
    times = delays.reading_times

    # Nothing that came before the longest lag can still arrive.
    recent = jnp.where(edges >= delays.start - delays.times.max(), edges, jnp.inf)
    jumps = _delayed(recent, times[delays.memory.input_lags])
    faults = [_tied_edges_fault(input_edges)]

    reads_echo = [not set(lag.paths).isdisjoint(algebraic_paths) for lag in delays.lags.values()]
    if any(reads_echo):
        echo_lags = np.flatnonzero(reads_echo)
        # An algebraic variable also jumps where it reads any other variable's kick.
        kicks = _delayed(jumps, times) if differentiated_parts(delays.drive) else jnp.zeros(0)
        first_jumps = jnp.concatenate([recent, jumps, kicks])
        echoes = _find_echoes(first_jumps, times[echo_lags], delays.start, end)
        jumps = echoes.times
        faults += _loop_faults(delays.times[echo_lags], echoes, delays.is_differentiated)

    # The input's own edges come first, since `between_edges` knows them by their places.
    return [EdgeSource(jnp.append(edges, jumps), time) for time in times], faults


def _delayed(jumps: Times, delays: Times) -> Times:
    """Each jump after each delay."""
    return (jumps[:, None] + delays).ravel()


def _tied_edges_fault(input_edges: Times) -> Fault:
    ordered = jnp.sort(jax.lax.stop_gradient(input_edges))
    are_tied = (ordered[1:] == ordered[:-1]) & jnp.isfinite(ordered[1:])
    return Fault(
        is_differentiated(input_edges) & are_tied.any(),
        "Two edges of the input are at the same time and make one jump in what a delay reads, so "
        "their derivatives cannot be told apart",
        "Move one of them a little.",
        error=InputError,
    )


def _loop_faults(delays: Times, echoes: "_Echoes", has_derivative: Bool[Array, ""]) -> list[Fault]:
    instant = Fault(
        delays == 0,
        "A delay in a loop of errors is 0",
        "Make it longer, or leave it out if the loop has another.",
        error=InputError,
    )
    too_many = Fault(
        has_derivative & ~echoes.are_complete,
        "Jumps go round a loop of errors more often than a derivative by a delay or an onset can "
        "follow",
        "Use a shorter run, or an input with fewer edges.",
    )
    too_close = Fault(
        has_derivative & echoes.have_met,
        "Two jumps in a loop of errors fall on one time of the clock, so their derivatives by a "
        "delay or an onset cannot be told apart",
        "Use float64, with jax.enable_x64(), or a shorter run.",
    )
    return [instant, too_many, too_close]


class _Echoes(NamedTuple):
    """The times of jumps in order, padded with infinity.

    Attributes:
        times: Those times.
        are_complete: Whether there was room for all.
        have_met: Whether two that passed through different delays fell on one time.
    """

    times: Times
    are_complete: Bool[Array, ""]
    have_met: Bool[Array, ""]


class _Merge(NamedTuple):
    """The state of the search in `_find_echoes`.

    Attributes:
        found: How many times have been found.
        times: Those times.
        origins: For each, the index of the jump that started it.
        passes: For each, how often it has passed through each delay.
        next_jump: The rank of the first jump that has not been taken.
        parents: For each delay, the first of `times` that has not been sent through it.
        have_met: As in `_Echoes`.
    """

    found: Int[Array, ""]
    times: Times
    origins: Int[Array, " times"]
    passes: Int[Array, "times delays"]
    next_jump: Int[Array, ""]
    parents: Int[Array, " delays"]
    have_met: Bool[Array, ""]


def _find_echoes(jumps: Times, delays: Times, start: Scalar, end: Scalar) -> _Echoes:
    """Every time up to `end` that is one of the `jumps`, plus any multiples of the `delays`.

    This is Dijkstra's merge for Hamming's numbers: the next time is the least of the next jump and,
    for each delay, the first time so far that has not yet been sent through it. Each sum is rounded
    just as the end of the step that lands on it is.
    """
    usual = _ECHOES_OF_ONE_DELAY if delays.size == 1 else _ECHOES_OF_SEVERAL_DELAYS
    capacity = usual + _ECHOES_PER_JUMP * jumps.size
    plain_jumps, plain_delays, start, end = jax.lax.stop_gradient((jumps, delays, start, end))
    order = jnp.argsort(plain_jumps).astype("int32")
    sorted_jumps = jnp.append(plain_jumps[order], jnp.inf)

    def candidates(merge: _Merge) -> Times:
        return jnp.append(sorted_jumps[merge.next_jump], merge.times[merge.parents] + plain_delays)

    def has_more(merge: _Merge) -> Bool[Array, ""]:
        return candidates(merge).min() <= end

    def take_least(merge: _Merge) -> _Merge:
        next_times = candidates(merge)
        least = jnp.argmin(next_times)
        time = next_times[least]
        is_jump = least == 0
        delay_taken = jax.nn.one_hot(least - 1, delays.size, dtype="int32")  # All 0 for a jump.
        parent = merge.parents[jnp.maximum(least - 1, 0)]
        origin = jnp.where(is_jump, order[merge.next_jump], merge.origins[parent])
        passes = jnp.where(is_jump, 0, merge.passes[parent] + delay_taken)

        # Echoes before the start are among the jumps, if they happened at all. A time that is not
        # new leaves the slot free.
        slot = merge.found
        is_wanted = is_jump | (time >= start)
        is_new = is_wanted & ((slot == 0) | (time > merge.times[slot - 1]))
        meets_another = is_wanted & ~is_new & (passes != merge.passes[slot - 1]).any()
        return _Merge(
            found=jnp.where(is_new, slot + 1, slot),
            times=merge.times.at[slot].set(jnp.where(is_new, time, jnp.inf)),
            origins=merge.origins.at[slot].set(origin),
            passes=merge.passes.at[slot].set(passes),
            next_jump=jnp.where(is_jump, merge.next_jump + 1, merge.next_jump),
            parents=merge.parents + delay_taken,
            have_met=merge.have_met | meets_another,
        )

    empty = _Merge(
        found=jnp.int32(0),
        times=jnp.full(capacity + 1, jnp.inf, jumps.dtype),  # A parent may be the last, still free.
        origins=jnp.zeros(capacity + 1, "int32"),
        passes=jnp.zeros((capacity + 1, delays.size), "int32"),
        next_jump=jnp.int32(0),
        parents=jnp.zeros(delays.size, "int32"),
        have_met=jnp.array(False),
    )
    merge = jax.lax.while_loop(lambda x: has_more(x) & (x.found < capacity), take_least, empty)

    # Each time gets the derivative of the sum that it is.
    finite_jumps = jnp.where(jnp.isfinite(jumps), jumps, 0)
    sums = finite_jumps[merge.origins] + jnp.sum(merge.passes * delays, axis=1)
    times = merge.times + (sums - jax.lax.stop_gradient(sums))
    return _Echoes(times, are_complete=~has_more(merge), have_met=merge.have_met)
