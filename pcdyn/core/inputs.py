"""Inputs: functions of time that declare their discontinuities."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.parameters import Component, as_floats, parameter

Sampler = Callable[[Int[Array, ""], int], Float[Array, "count ..."]]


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

    def sampling_faults(self, start: Array, end: Array, dt: float) -> list[Fault]:
        """What `sampler` would lose in a run from `start` to `end`."""
        edges = jnp.sort(self.edges())
        if edges.size < 2:
            return self.step_faults(dt)
        step = jnp.ceil(edges / dt - 0.5)
        lost = (step[1:] == step[:-1]) & (edges[1:] > edges[:-1])
        lost &= (edges[:-1] >= start) & (edges[1:] <= end)
        return [
            *self.step_faults(dt),
            Fault(
                lost,
                f"An input changes twice in one step of dt = {dt:g}, so part of it would be lost",
                "Use a smaller dt, or resample the input.",
                "at t = {:g}",
                (edges[jnp.argmax(lost)],),
            ),
        ]


class Step(AbstractInput):
    """`baseline`, plus `amplitude` from time `on` until time `off`, or for ever.

    Each argument is one number, or an array with an entry per unit. All are differentiable.
    """

    on: Float[Array, "..."] = parameter(0.0)
    off: Float[Array, "..."] | None = parameter(None)
    amplitude: Float[Array, "..."] = parameter(1.0)
    baseline: Float[Array, "..."] = parameter(0.0)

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
        active = t >= self.on if self.off is None else (t >= self.on) & (t < self.off)
        return self.baseline + jnp.where(active, self.amplitude, 0)

    def edges(self) -> Float[Array, " edges"]:
        return jnp.concatenate([x.ravel() for x in (self.on, self.off) if x is not None])

    def sampling_faults(self, start: Array, end: Array, dt: float) -> list[Fault]:
        if self.off is None:
            return []
        unseen = jnp.ceil(self.on / dt - 0.5) == jnp.ceil(self.off / dt - 0.5)
        return [
            Fault(
                unseen & (self.off > self.on) & (self.on >= start) & (self.off <= end),
                f"A Step is shorter than one step of dt = {dt:g}, so it would be lost",
                "Use a smaller dt, or a longer Step.",
            )
        ]


class Sampled(AbstractInput):
    """A recorded trace. It keeps its first value before `ts`, and its last value after.

    Args:
        ts: The sample times, increasing. They may be uneven.
        values: One row per sample.
        interpolation: "hold" keeps each value until the next sample; "linear" joins them.
    """

    ts: Float[Array, " samples"] = parameter()
    values: Float[Array, "samples ..."] = parameter()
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
                f"Sampled times must increase, but sample {stalled.argmax() + 1} does not in "
                f"{self.ts.dtype}. Sort them, or use float64 if they are very close."
            )

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        last = self.ts.size - 1
        before = jnp.clip(jnp.searchsorted(self.ts, t, side="right") - 1, 0, last)
        if self.interpolation == "hold" or last == 0:
            return self.values[before]
        before = jnp.minimum(before, last - 1)
        share = jnp.clip((t - self.ts[before]) / (self.ts[before + 1] - self.ts[before]), 0, 1)
        return (1 - share) * self.values[before] + share * self.values[before + 1]

    def edges(self) -> Float[Array, " samples"]:
        changes = (jnp.diff(self.values, axis=0) != 0).any(tuple(range(1, self.values.ndim)))
        is_edge = jnp.append(False, changes)
        if self.interpolation == "linear":
            is_edge |= jnp.append(changes, False)
        return jnp.where(is_edge, self.ts, jnp.inf)


class Function(AbstractInput):
    """Your own function of time, written with `jax.numpy`.

    Args:
        function: Takes a time and returns the input's value.
        edges: The times at which it jumps.
        max_step: The width of its briefest feature. By default, a small fraction of the run.
    """

    function: Callable[[Float[Array, ""]], Any]
    jumps: Float[Array, " edges"] = parameter()
    longest_step: Float[Array, ""] | None = parameter(above=0)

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
        self.jumps = as_floats(edges)
        self.longest_step = as_floats(max_step)

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        return jnp.asarray(self.function(t), dtype=float)

    def edges(self) -> Float[Array, " edges"]:
        return self.jumps.ravel()

    @property
    def max_step(self) -> ArrayLike | None:
        return self.longest_step


class Constant(AbstractInput):
    """The same value at all times. A bare number or array becomes one."""

    value: Float[Array, "..."] = parameter()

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
    return Constant(as_floats(0.0 if value is None else value))
