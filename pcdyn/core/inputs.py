"""Inputs: functions of time that declare their discontinuities."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pcdyn.core.derivatives import is_differentiated
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.parameters import Component, Numbers, as_floats, as_times, parameter, times

Sampler = Callable[[Int[Array, ""], int], Float[Array, "count ..."]]

NEVER = np.iinfo(np.int32).max
"""A step, or a time in ms, that no run reaches."""

# The share by which rounding may change the time between two edges.
MOST_BLUR = 0.005


class AbstractInput(Component):
    """A function of time. Subclass it and define `__call__` and `edges` to add your own."""

    @abc.abstractmethod
    def __call__(self, t: Float[Array, ""]) -> Any:
        """The value at time `t`. At an edge, the value just after it."""

    def edges(self) -> Float[Array, " edges"]:
        """The times at which the value or its slope jumps, in any order. Infinity is padding.

        A solver never steps across one, so it cannot miss a stimulus.
        """
        return jnp.zeros(0)

    @property
    def max_step(self) -> ArrayLike | None:
        """The longest solver step that cannot miss a feature between edges, if there is one."""
        return None

    def longest_step(self, duration: Float[Array, ""], samples: int) -> Float[Array, ""]:
        """A bound on an adaptive step. An input that declares nothing may hide any feature."""
        if self.max_step is not None:
            return jnp.asarray(self.max_step, duration.dtype)
        is_known = self.is_stepwise or (self.edges().size and not isinstance(self, Function))
        return jnp.full_like(duration, jnp.inf) if is_known else duration / max(1000, samples)

    def between_edges(self, t: Float[Array, ""], edge: Int[Array, ""]) -> Any:
        """The value at `t` if, of the edges at that very time, only those up to `edge` have passed.

        This gives tied edges a derivative each.
        """
        return self(t)

    def probe(self) -> Any:
        """Call all that a subclass may define, so that a change in any of it shows in a trace."""
        return self(jnp.zeros(())), self.edges(), self.max_step

    def check_clock(self) -> None:
        """Refuse times that a continuous run's clock cannot hold. Called outside compiled code."""

    def counted(self, dt: float) -> "AbstractInput":
        """This input for a circuit, with its edges as whole steps of `dt` if they are known."""
        return self

    def step_faults(self, dt: ArrayLike) -> list[Fault]:
        """Whether fixed steps of `dt` are longer than `max_step`."""
        if self.max_step is None:
            return []
        cause = "dt is longer than the input's max_step, so part of the input could be lost"
        return [Fault(jnp.greater(dt, self.max_step), cause, "Use a smaller dt.")]

    def sampler(self, dt: float) -> Sampler:
        """A function that gives the values held during `count` steps of `dt`, from step `first`.

        Each is taken at the middle of its step, where rounding cannot move an edge by a step.
        """
        return lambda first, count: jax.vmap(self)((first + jnp.arange(count) + 0.5) * dt)

    def stretches(self) -> tuple[Array, Array]:
        """The start and the end of each stretch between two edges."""
        edges = jnp.sort(self.edges())
        return edges[:-1], edges[1:]

    @property
    def is_stepwise(self) -> bool:
        """Whether the value changes only at edges."""
        return False

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        """What `sampler` would lose in a run from step `first` to step `last`."""
        starts, ends = self.stretches()
        lost = (_step_of(starts, dt) == _step_of(ends, dt)) & (ends > starts)
        edges = self.edges() / dt
        latest = jnp.max(edges, where=edges <= last, initial=0) if self.is_stepwise else last
        return [
            *self.step_faults(dt),
            _lost(lost & (starts >= first * dt) & (ends <= last * dt), dt),
            Fault(
                latest * jnp.finfo(edges.dtype).eps > 0.5,
                f"Late in this run, a {edges.dtype} time cannot tell steps of dt = {dt:g} apart, "
                "so the input would be read in the wrong step",
                "Use float64, with jax.enable_x64(), or give the input as Pulses, or as a Step or "
                "a held Sampled whose times are plain numbers. Those are exact at any time.",
            ),
        ]


class Step(AbstractInput):
    """`baseline`, plus `amplitude` from time `on` until time `off`, or for ever.

    Each argument is one number, or an array with an entry per unit. All are differentiable.
    """

    on: Float[Numbers, "..."] = times(0.0)
    off: Float[Numbers, "..."] | None = times(None)
    amplitude: Float[Numbers, "..."] = parameter(1.0)
    baseline: Float[Numbers, "..."] = parameter(0.0)

    @property
    def is_stepwise(self) -> bool:
        return True

    def check(self) -> None:
        shapes = [leaf.shape for leaf in jax.tree.leaves(self)]
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            raise InputError(f"A Step's arguments have shapes that differ: {shapes}.") from None
        if self.off is None or is_traced(self.on, self.off):
            return
        if (np.asarray(self.off) < np.asarray(self.on)).any():
            raise InputError(f"A Step ends (off={self.off}) before it starts (on={self.on}).")

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        return self.between_edges(t, NEVER)

    def between_edges(self, t: Float[Array, ""], edge: Any) -> Float[Array, "..."]:
        def passed(times: Array, first: int) -> Array:
            return has_passed(times, first + np.arange(times.size).reshape(times.shape), t, edge)

        active = passed(self.on, 0)
        if self.off is not None:
            active &= ~passed(self.off, self.on.size)
        return self.baseline + jnp.where(active, self.amplitude, 0)

    def edges(self) -> Float[Array, " edges"]:
        return jnp.concatenate([x.ravel() for x in (self.on, self.off) if x is not None])

    def stretches(self) -> tuple[Array, Array]:
        return (self.on, self.off) if self.off is not None else (jnp.zeros(0), jnp.zeros(0))

    def check_clock(self) -> None:
        if self.off is not None and not is_traced(self.on, self.off):
            require_resolved(self.on, self.off)

    def counted(self, dt: float) -> AbstractInput:
        if is_traced(self.on, self.off):
            return self
        off = np.inf if self.off is None else self.off
        on, off = (_whole_step_of(np.where(self.on < off, x, np.inf), dt) for x in (self.on, off))
        return _Counted(eqx.tree_at(lambda x: (x.on, x.off), self, (on, off), is_leaf=_is_none))


class Sampled(AbstractInput):
    """A recorded trace. It keeps its first value before `ts`, and its last value after.

    Args:
        ts: The sample times, increasing. They may be uneven.
        values: One row per sample.
        interpolation: "hold" keeps each value until the next sample; "linear" joins them.
    """

    ts: Float[Numbers, " samples"] = times()
    values: Float[Numbers, "samples ..."] = parameter()
    interpolation: Literal["hold", "linear"] = eqx.field(static=True, default="hold")

    def check(self) -> None:
        if self.interpolation not in ("hold", "linear"):
            raise unknown("interpolation", self.interpolation, ("hold", "linear"))
        if self.ts.ndim != 1 or self.ts.size == 0 or self.values.shape[:1] != self.ts.shape:
            raise InputError(
                "Sampled needs a list of times and one row of values for each, "
                f"but got shapes {self.ts.shape} and {self.values.shape}."
            )
        if not is_traced(self.ts) and (stalled := np.diff(self.ts) <= 0).any():
            raise InputError(
                f"Sampled times must increase, but sample {stalled.argmax() + 1} does not. "
                "Sort them."
            )

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        ts, last = jnp.asarray(self.ts), self.ts.size - 1
        before = jnp.clip(jnp.searchsorted(ts, t, side="right") - 1, 0, last)
        if self.interpolation == "hold" or last == 0:
            return self.values[before]
        before = jnp.minimum(before, last - 1)
        share = jnp.clip((t - ts[before]) / (ts[before + 1] - ts[before]), 0, 1)
        return (1 - share) * self.values[before] + share * self.values[before + 1]

    def edges(self) -> Float[Array, " samples"]:
        # Equal samples have different derivatives.
        return jnp.where(self._is_edge() | is_differentiated(self.values), self.ts, jnp.inf)

    def stretches(self) -> tuple[Array, Array]:
        is_edge = self._is_edge()
        latest = jax.lax.cummax(jnp.where(is_edge, self.ts, -NEVER))
        return jnp.where(is_edge[1:], latest[:-1], -NEVER), self.ts[1:]

    @property
    def is_stepwise(self) -> bool:
        return self.interpolation == "hold"

    def check_clock(self) -> None:
        if is_traced(self.ts) or self.ts.size < 2:
            return
        importance = 1.0
        if not is_traced(self.values):
            # A sample that hardly differs from a neighbour may as well be longer or shorter.
            values = np.asarray(self.values).reshape(self.ts.size, -1)
            jumps = abs(np.diff(values, axis=0, prepend=values[:1])).max(axis=1)
            importance = np.minimum(jumps[:-1], jumps[1:]) / (np.ptp(values, axis=0).max() or 1)
        require_resolved(self.ts[:-1], self.ts[1:], importance)

    def counted(self, dt: float) -> AbstractInput:
        if is_traced(self.ts) or not self.is_stepwise:
            return self
        return _Counted(eqx.tree_at(lambda x: x.ts, self, _whole_step_of(self.ts, dt)))

    def _is_edge(self) -> Bool[Array, " samples"]:
        changes = (jnp.diff(self.values, axis=0) != 0).any(tuple(range(1, self.values.ndim)))
        is_edge = jnp.append(False, changes)
        return is_edge if self.is_stepwise else is_edge | jnp.append(changes, False)


class Function(AbstractInput):
    """Your own function of time, written with `jax.numpy`.

    Args:
        function: Takes a time and returns the input's value.
        edges: The times at which it jumps.
        max_step: The width of its briefest feature. By default, a small fraction of the run.
    """

    function: Callable[[Float[Array, ""]], Any]
    jumps: Float[Numbers, " edges"] = times()
    briefest: Float[Numbers, ""] | None = parameter(above=0)

    def __init__(
        self,
        function: Callable[[Float[Array, ""]], Any],
        edges: Any = (),
        max_step: ArrayLike | None = None,
    ) -> None:
        if not callable(function):
            raise InputError(f"Function needs something that can be called, not {function!r}.")
        is_pytree = not jax.tree_util.all_leaves([function])
        self.function = function if is_pytree else jax.tree_util.Partial(function)
        self.jumps = as_times(edges, "edges")
        self.briefest = as_floats(max_step, "max_step")

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        return jnp.asarray(self.function(t), dtype=float)

    def edges(self) -> Float[Array, " edges"]:
        return self.jumps.ravel()

    @property
    def max_step(self) -> ArrayLike | None:
        return self.briefest

    def check_clock(self) -> None:
        if not is_traced(self.jumps):
            edges = np.sort(self.jumps, axis=None)
            require_resolved(edges[:-1], edges[1:])


class Constant(AbstractInput):
    """The same value at all times. A bare number or array becomes one."""

    value: Float[Numbers, "..."] = parameter()

    @property
    def is_stepwise(self) -> bool:
        return True

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        return self.value


def as_input(value: Any) -> AbstractInput:
    """Wrap a bare callable or a constant. None is zero."""
    if isinstance(value, AbstractInput):
        return value
    if isinstance(value, Mapping):
        raise InputError("Expected one input, not a dictionary of them. Pass the input itself.")
    if callable(value):
        return Function(value)
    return Constant(as_floats(0.0 if value is None else value, "The input"))


def has_passed(times: Any, numbers: Any, t: Any, edge: Any) -> Bool[Array, "..."]:
    """Whether the edges with these times and numbers have passed, as `between_edges` means it."""
    return jnp.less(times, t) | (jnp.equal(times, t) & (numbers <= edge))


def require_resolved(starts: Any, ends: Any, importance: Any = 1.0) -> None:
    """Refuse stretches of time whose lengths JAX's precision would change visibly."""
    precision = np.dtype(jax.dtypes.canonicalize_dtype(float))
    starts, ends = np.broadcast_arrays(np.asarray(starts, float), np.asarray(ends, float))
    length, rounded = ends - starts, ends.astype(precision).astype(float) - starts.astype(precision)
    moved = importance * abs(rounded - length) > MOST_BLUR * length
    if (moved := moved | ((rounded == 0) & (length > 0))).any():
        raise InputError(
            f"The input has edges {length[moved][0]:g} apart at t = {starts[moved][0]:g}, which a "
            f"{precision} clock would put {rounded[moved][0]:g} apart. Use float64, with "
            "jax.enable_x64(), or start the clock nearer to them."
        )


class _Counted(AbstractInput):
    """A stepwise input whose times are step numbers, which stay exact however long a run is."""

    source: AbstractInput

    def __call__(self, t: Int[Array, ""]) -> Any:
        return self.source(t)

    def probe(self) -> Any:
        return self.source.probe()

    def sampler(self, dt: float) -> Sampler:
        return lambda first, count: jax.vmap(self)(first + jnp.arange(count, dtype="int32"))

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        starts, ends = self.source.stretches()
        return [_lost((starts == ends) & (starts >= first) & (starts < last), dt)]


def _lost(occurred: ArrayLike, dt: float) -> Fault:
    cause = f"An input changes twice in one step of dt = {dt:g}, so part of it would be lost"
    return Fault(occurred, cause, "Use a smaller dt, or lengthen its briefest part.")


def _step_of(times: Any, dt: float) -> Any:
    """The first step whose middle is not before each time."""
    return -((0.5 - times / dt) // 1)


def _whole_step_of(times: Any, dt: float) -> Int[np.ndarray, "..."]:
    steps = _step_of(np.clip(np.asarray(times, float), -NEVER * dt, NEVER * dt), dt)
    return np.asarray(np.clip(steps, -NEVER, NEVER), "int32")


def _is_none(value: Any) -> bool:
    return value is None
