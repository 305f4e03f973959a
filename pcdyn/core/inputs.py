"""Inputs: functions of time that declare their discontinuities."""

import abc
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pcdyn.core.counts import stream
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.isolation import isolated
from pcdyn.core.parameters import Component, Numbers, as_floats, as_times, parameter, times

Sampler = Callable[[Int[Array, ""], int], Float[Array, "count ..."]]

NEVER = np.iinfo(np.int32).max
"""A step, or a time in ms, that no run reaches."""

# The share by which rounding may change the time between two edges.
MAX_BLUR = 0.005


class AbstractInput(Component):
    """A function of time. Subclass it and define `__call__` and `edges` to add your own.

    Inputs add, subtract and multiply, with each other and with numbers: ``2 * step + noise``.
    """

    __array_ufunc__ = None  # So that an array on the left defers to the methods below.

    def __add__(self, other: Any) -> "Combined":
        return Combined.of("sum", self, other)

    def __radd__(self, other: Any) -> "Combined":
        return Combined.of("sum", other, self)

    def __mul__(self, other: Any) -> "Combined":
        return Combined.of("product", self, other)

    def __rmul__(self, other: Any) -> "Combined":
        return Combined.of("product", other, self)

    def __truediv__(self, other: Any) -> "Combined":
        return self * (1 / as_floats(other, "A divisor"))

    def __neg__(self) -> "Combined":
        return -1 * self

    def __sub__(self, other: Any) -> "Combined":
        return self + -as_input(other)

    def __rsub__(self, other: Any) -> "Combined":
        return other + -self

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

    def aimed(self, name: str | None, shape: tuple[int, ...]) -> "AbstractInput":
        """This input for one target, with random draws of its own for each of those units."""
        return self

    def over(self, start: Any, duration: float | None) -> "AbstractInput":
        """This input for a continuous run, whose duration is None if it is traced.

        It is called outside compiled code, and refuses times that the run's clock cannot hold.
        """
        return self

    @property
    def is_random(self) -> bool:
        """Whether `aimed` has anything to do."""
        return False

    @property
    def event_channels(self) -> int | None:
        """For an input that counts events, as a `SpikeSource` takes, its number of channels."""
        return None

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
        lost = (step_of(starts, dt) == step_of(ends, dt)) & (ends > starts)
        edges = self.edges() / dt
        latest = jnp.max(edges, where=edges <= last, initial=0) if self.is_stepwise else last
        return [
            *self.step_faults(dt),
            lost_fault(lost & (starts >= first * dt) & (ends <= last * dt), dt),
            Fault(
                latest * jnp.finfo(edges.dtype).eps > 0.5,
                f"Late in this run, a {edges.dtype} time cannot tell steps of dt = {dt:g} apart, "
                "so the input would be read in the wrong step",
                "Use float64, with jax.enable_x64(), or give the input as Pulses, or as a Step or "
                "a held Sampled whose times are plain numbers. Those are exact at any time.",
            ),
        ]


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
        return jnp.asarray(isolated(self.function)(t), dtype=float)

    def edges(self) -> Float[Array, " edges"]:
        return self.jumps.ravel()

    @property
    def max_step(self) -> ArrayLike | None:
        return self.briefest

    def over(self, start: Any, duration: float | None) -> AbstractInput:
        if not is_traced(self.jumps):
            edges = np.sort(self.jumps, axis=None)
            require_resolved(edges[:-1], edges[1:])
        return self


class Constant(AbstractInput):
    """The same value at all times. A bare number or array becomes one."""

    value: Float[Numbers, "..."] = parameter()

    @property
    def is_stepwise(self) -> bool:
        return True

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        return self.value


class Combined(AbstractInput):
    """A sum or a product of inputs, whose parts are named "0", "1", …; or inputs by name."""

    parts: dict[str, AbstractInput]
    operation: Literal["sum", "product", "named"] = eqx.field(static=True)

    @classmethod
    def of(cls, operation: Literal["sum", "product"], *given: Any) -> "Combined":
        parts = []
        for one in map(as_input, given):
            is_alike = isinstance(one, Combined) and one.operation == operation
            parts += one.parts.values() if isinstance(one, Combined) and is_alike else [one]
        return cls(OrderedDict((str(n), part) for n, part in enumerate(parts)), operation)

    def check(self) -> None:
        channels = {part.event_channels for part in self.parts.values()}
        if channels - {None} and (self.operation != "sum" or len(channels) > 1):
            raise InputError(
                "Events can only be added to events with as many channels. "
                "To make a signal of them, use Pulses(events, width)."
            )

    def __call__(self, t: Float[Array, ""]) -> Any:
        return self.joined([part(t) for part in self.parts.values()])

    def between_edges(self, t: Float[Array, ""], edge: Any) -> Any:
        firsts = accumulate((part.edges().size for part in self.parts.values()), initial=0)
        pairs = zip(self.parts.values(), firsts, strict=False)
        return self.joined([part.between_edges(t, edge - first) for part, first in pairs])

    def edges(self) -> Float[Array, " edges"]:
        return jnp.concatenate([jnp.zeros(0), *(part.edges() for part in self.parts.values())])

    def longest_step(self, duration: Float[Array, ""], samples: int) -> Float[Array, ""]:
        bounds = [part.longest_step(duration, samples) for part in self.parts.values()]
        return jnp.array([jnp.inf, *bounds], duration.dtype).min()

    def probe(self) -> Any:
        return [part.probe() for part in self.parts.values()]

    def aimed(self, name: str | None, shape: tuple[int, ...]) -> AbstractInput:
        """Terms with equal seeds would repeat their draws, so each later one gets another."""
        seeds = []

        def aim(term: Any) -> AbstractInput:
            if not (term := term.aimed(name, shape)).is_random or not hasattr(term, "seed"):
                return term
            is_taken = jnp.array([term.seed == seed for seed in seeds], bool).any()
            seeds.append(jnp.where(is_taken, stream(term.seed, f"{len(seeds)}"), term.seed))
            return eqx.tree_at(lambda x: x.seed, term, seeds[-1]) if len(seeds) > 1 else term

        return jax.tree.map(aim, self, is_leaf=is_term)

    def over(self, start: Any, duration: float | None) -> AbstractInput:
        return self._each(lambda part: part.over(start, duration))

    def counted(self, dt: float) -> AbstractInput:
        return self._each(lambda part: part.counted(dt))

    @property
    def is_random(self) -> bool:
        return any(part.is_random for part in self.parts.values())

    @property
    def event_channels(self) -> int | None:
        return None if self.operation == "named" else self.parts["0"].event_channels

    def step_faults(self, dt: ArrayLike) -> list[Fault]:
        return [fault for part in self.parts.values() for fault in part.step_faults(dt)]

    def sampler(self, dt: float) -> Sampler:
        samplers = [part.sampler(dt) for part in self.parts.values()]
        return lambda first, n: self.joined([f(first, n).reshape(n, -1) for f in samplers])

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        return [x for part in self.parts.values() for x in part.sampling_faults(first, last, dt)]

    def _each(self, change: Callable[[AbstractInput], AbstractInput]) -> "Combined":
        return Combined(OrderedDict((n, change(x)) for n, x in self.parts.items()), self.operation)

    def joined(self, values: list[Any]) -> Any:
        """Its value, from those of its parts."""
        if self.operation == "named":
            return dict(zip(self.parts, values, strict=True))
        try:
            return functools.reduce(jnp.add if self.operation == "sum" else jnp.multiply, values)
        except (TypeError, ValueError):
            shapes = list(map(jnp.shape, values))
            raise InputError(f"The inputs in a {self.operation} have shapes {shapes}.") from None


def is_term(node: Any) -> bool:
    """Whether a node of a pytree is an input that is not made of others."""
    return isinstance(node, AbstractInput) and not isinstance(node, Combined)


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
    moved = importance * abs(rounded - length) > MAX_BLUR * length
    if (moved := moved | ((rounded == 0) & (length > 0))).any():
        raise InputError(
            f"The input has edges {length[moved][0]:g} apart at t = {starts[moved][0]:g}, which a "
            f"{precision} clock would put {rounded[moved][0]:g} apart. Use float64, with "
            "jax.enable_x64(), or start the clock nearer to them."
        )


def lost_fault(occurred: ArrayLike, dt: float) -> Fault:
    cause = f"An input changes twice in one step of dt = {dt:g}, so part of it would be lost"
    return Fault(occurred, cause, "Use a smaller dt, or lengthen its briefest part.")


def step_of(times: Any, dt: float) -> Any:
    """The first step whose middle is not before each time."""
    return -((0.5 - times / dt) // 1)
