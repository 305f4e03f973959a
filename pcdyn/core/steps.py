"""Inputs that are given by their levels: one step, or a recorded trace."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.derivatives import is_differentiated
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.inputs import (
    NEVER,
    AbstractInput,
    Sampler,
    has_passed,
    lost_fault,
    require_resolved,
    step_of,
)
from pcdyn.core.parameters import Numbers, parameter, times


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

    def over(self, start: Any, duration: float | None) -> AbstractInput:
        if self.off is not None and not is_traced(self.on, self.off):
            require_resolved(self.on, self.off)
        return self

    def counted(self, dt: float) -> AbstractInput:
        if is_traced(self.on, self.off):
            return self
        off = np.inf if self.off is None else self.off
        on, off = (_whole_step_of(np.where(self.on < off, x, np.inf), dt) for x in (self.on, off))
        return Counted(eqx.tree_at(lambda x: (x.on, x.off), self, (on, off), is_leaf=_is_none))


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

    def over(self, start: Any, duration: float | None) -> AbstractInput:
        if is_traced(self.ts) or self.ts.size < 2:
            return self
        importance = 1.0
        if not is_traced(self.values):
            # A sample that hardly differs from a neighbour may as well be longer or shorter.
            values = np.asarray(self.values).reshape(self.ts.size, -1)
            jumps = abs(np.diff(values, axis=0, prepend=values[:1])).max(axis=1)
            importance = np.minimum(jumps[:-1], jumps[1:]) / (np.ptp(values, axis=0).max() or 1)
        require_resolved(self.ts[:-1], self.ts[1:], importance)
        return self

    def counted(self, dt: float) -> AbstractInput:
        if is_traced(self.ts) or not self.is_stepwise:
            return self
        return Counted(eqx.tree_at(lambda x: x.ts, self, _whole_step_of(self.ts, dt)))

    def _is_edge(self) -> Bool[Array, " samples"]:
        changes = (jnp.diff(self.values, axis=0) != 0).any(tuple(range(1, self.values.ndim)))
        is_edge = jnp.append(False, changes)
        return is_edge if self.is_stepwise else is_edge | jnp.append(changes, False)


class Counted(AbstractInput):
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
        return [lost_fault((starts == ends) & (starts >= first) & (starts < last), dt)]


def _whole_step_of(times: Any, dt: float) -> Int[np.ndarray, "..."]:
    steps = step_of(np.clip(np.asarray(times, float), -NEVER * dt, NEVER * dt), dt)
    return np.asarray(np.clip(steps, -NEVER, NEVER), "int32")


def _is_none(value: Any) -> bool:
    return value is None
