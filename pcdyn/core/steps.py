"""Inputs that are given by their levels: one step, or a recorded trace."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.derivatives import is_differentiated
from pcdyn.core.edges import has_passed, lost_stretch_fault, require_resolved, step_of
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.inputs import NEVER, AbstractInput, Sampler
from pcdyn.core.isolation import fresh_view
from pcdyn.core.parameters import Numbers, parameter, time_parameter


class Step(AbstractInput):
    """`baseline`, plus `amplitude` from time `on` until time `off`, or for ever.

    Each argument is one number, or an array with an entry per unit. All are differentiable.
    """

    on: Float[Numbers, "..."] = time_parameter(0.0)
    off: Float[Numbers, "..."] | None = time_parameter(None)
    amplitude: Float[Numbers, "..."] = parameter(1.0)
    baseline: Float[Numbers, "..."] = parameter(0.0)

    _shortcuts = ("is_stepwise", "between_edges", "counted")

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
        # Every edge at exactly `t` has passed. A subclass's `between_edges` may call this method.
        return Step.between_edges(self, t, NEVER)

    def edges(self) -> Float[Array, " edges"]:
        return jnp.concatenate([x.ravel() for x in (self.on, self.off) if x is not None])

    @property
    def is_stepwise(self) -> bool:
        return True

    def over(self, start: Any, duration: float | None) -> AbstractInput:
        if self.off is not None and not is_traced(self.on, self.off):
            require_resolved(self.on, self.off)
        return self

    def between_edges(self, t: Float[Array, ""], edge: Any) -> Float[Array, "..."]:
        def passed(times: Array, first_index: int) -> Array:
            indices = first_index + np.arange(times.size).reshape(times.shape)
            return has_passed(fresh_view(times), indices, t, edge)

        # `edges()` lists the onsets, and then the offsets.
        is_on = passed(self.on, first_index=0)
        if self.off is not None:
            is_on &= ~passed(self.off, first_index=self.on.size)
        return self.baseline + jnp.where(is_on, self.amplitude, 0)

    def counted(self, dt: float) -> AbstractInput:
        if is_traced(self.on, self.off):
            return self
        off = np.inf if self.off is None else self.off
        # A step of no length never starts. It would otherwise be reported as lost within a step.
        has_length = self.on < off
        on_step = _whole_step_of(np.where(has_length, self.on, np.inf), dt)
        off_step = _whole_step_of(np.where(has_length, off, np.inf), dt)
        in_steps = eqx.tree_at(
            lambda x: (x.on, x.off), self, (on_step, off_step), is_leaf=lambda x: x is None
        )
        return Counted(in_steps)

    def stretches(self) -> tuple[Array, Array]:
        if self.off is None:
            return jnp.zeros(0), jnp.zeros(0)
        return self.on, self.off


class Sampled(AbstractInput):
    """A recorded trace. It keeps its first value before `ts`, and its last value after.

    Args:
        ts: The sample times, increasing. They may be uneven.
        values: One row per sample.
        interpolation: "hold" keeps each value until the next sample; "linear" joins them.
    """

    ts: Float[Numbers, " samples"] = time_parameter()
    values: Float[Numbers, "samples ..."] = parameter()
    interpolation: Literal["hold", "linear"] = eqx.field(static=True, default="hold")

    _shortcuts = ("is_stepwise", "counted")

    def check(self) -> None:
        if self.interpolation not in ("hold", "linear"):
            raise unknown("interpolation", self.interpolation, ("hold", "linear"))
        if self.ts.ndim != 1 or self.ts.size == 0 or self.values.shape[:1] != self.ts.shape:
            raise InputError(
                "Sampled needs a list of times and one row of values for each, "
                f"but got shapes {self.ts.shape} and {self.values.shape}."
            )
        if is_traced(self.ts):
            return
        is_out_of_order = np.diff(self.ts) <= 0
        if is_out_of_order.any():
            raise InputError(
                f"Sampled times must increase, but sample {is_out_of_order.argmax() + 1} does not. "
                "Sort them."
            )

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        ts = jnp.asarray(fresh_view(self.ts))
        last = ts.size - 1
        before = jnp.clip(jnp.searchsorted(ts, t, side="right") - 1, 0, last)
        if self.interpolation == "hold" or last == 0:
            return self.values[before]

        before = jnp.minimum(before, last - 1)
        after = before + 1
        share = (t - ts[before]) / (ts[after] - ts[before])
        # On a sample, `clip` would give half of the slope, in place of the slope just after it.
        share = jnp.where(t < ts[0], 0, jnp.where(t >= ts[last], 1, share))
        return (1 - share) * self.values[before] + share * self.values[after]

    def edges(self) -> Float[Array, " samples"]:
        # Two equal samples still have different derivatives, so for those every sample is an edge.
        is_edge = self._is_edge() | is_differentiated(self.values)
        return jnp.where(is_edge, fresh_view(self.ts), jnp.inf)

    @property
    def is_stepwise(self) -> bool:
        return self.interpolation == "hold"

    def over(self, start: Any, duration: float | None) -> AbstractInput:
        if is_traced(self.ts) or self.ts.size < 2:
            return self
        importance = 1.0 if is_traced(self.values) else self._importance()
        require_resolved(self.ts[:-1], self.ts[1:], importance)
        return self

    def counted(self, dt: float) -> AbstractInput:
        if is_traced(self.ts) or not self.is_stepwise:
            return self
        in_steps = eqx.tree_at(lambda x: x.ts, self, _whole_step_of(self.ts, dt))
        return Counted(in_steps)

    def stretches(self) -> tuple[Array, Array]:
        # Shapes must not depend on values, so every sample but the first ends a stretch. Where it
        # is no edge, the stretch starts before any run, and no check takes it for a brief one.
        is_edge = self._is_edge()
        latest_edge = jax.lax.cummax(jnp.where(is_edge, self.ts, -NEVER))
        starts = jnp.where(is_edge[1:], latest_edge[:-1], -NEVER)
        return starts, self.ts[1:]

    def _is_edge(self) -> Bool[Array, " samples"]:
        """Whether the value, or the slope of a linear trace, may jump at each sample."""
        unit_axes = tuple(range(1, self.values.ndim))
        changes = (jnp.diff(self.values, axis=0) != 0).any(unit_axes)
        differs_from_previous = jnp.append(False, changes)
        if self.is_stepwise:
            return differs_from_previous
        differs_from_next = jnp.append(changes, False)
        return differs_from_previous | differs_from_next

    def _importance(self) -> Float[np.ndarray, " intervals"]:
        """How much each interval's length matters: the smaller jump at its ends, over the range.

        A sample that hardly differs from a neighbour may as well be longer or shorter.
        """
        values = np.asarray(self.values).reshape(self.ts.size, -1)
        jumps = abs(np.diff(values, axis=0, prepend=values[:1])).max(axis=1)
        value_range = np.ptp(values, axis=0).max() or 1
        return np.minimum(jumps[:-1], jumps[1:]) / value_range


class Counted(AbstractInput):
    """A stepwise input whose times are step numbers, which stay exact however long a run is.

    It is called with the number of a step, in place of a time.
    """

    source: AbstractInput

    def __call__(self, t: Int[Array, ""]) -> Any:
        return self.source(t)

    def probe(self) -> Any:
        return self.source.probe()

    def sampler(self, dt: float) -> Sampler:
        return lambda first, count: jax.vmap(self)(first + jnp.arange(count, dtype="int32"))

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        starts, ends = self.source.stretches()
        is_lost = (starts == ends) & (starts >= first) & (starts < last)
        return [lost_stretch_fault(is_lost, dt)]


def _whole_step_of(times: Any, dt: float) -> Int[np.ndarray, "..."]:
    """`step_of` as int32, worked out in float64. A time that no run reaches gives ±NEVER."""
    finite_times = np.clip(np.asarray(times, float), -NEVER * dt, NEVER * dt)
    steps = np.clip(step_of(finite_times, dt), -NEVER, NEVER)
    return np.asarray(steps, "int32")
