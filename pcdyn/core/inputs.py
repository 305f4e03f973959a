"""The protocol of inputs, the two that wrap a bare value, and their sums and products.

An input is a function of time that declares its edges, which are its discontinuities. The two
families of models read it in different ways:

- A continuous run prepares it with `over`, ends a solver step on each of its `edges`, and reads
  it with `between_edges`.
- A circuit prepares it with `counted`, and reads blocks of steps from its `sampler`.
"""

import abc
import contextlib
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from pcdyn.core.counts import seed_for
from pcdyn.core.edges import lost_stretch_fault, require_resolved, step_of
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.isolation import fresh_view, isolated
from pcdyn.core.own_code import is_from_library
from pcdyn.core.parameters import Component, Numbers, as_floats, as_times, parameter, time_parameter

Sampler = Callable[[Int[Array, ""], int], Float[Array, "count ..."]]
"""From a first step and a count of steps to an input's value in each."""

NEVER = np.iinfo(np.int32).max
"""A step, or a time in ms, that no run reaches."""

# An adaptive solver takes at least this many steps over an input that may hide any feature.
_MIN_STEPS_OVER_UNKNOWN = 1000


class AbstractInput(Component):
    """A function of time. Subclass it and define `__call__` and `edges` to add your own.

    Inputs add, subtract and multiply, with each other and with numbers: ``2 * step + noise``.
    """

    # The members in which a built-in kind relies on its own values, and does not use `__call__`.
    _shortcuts: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if is_from_library(cls.__call__) and is_from_library(cls.sampler):
            return
        # A user has changed the values, so an inherited shortcut would give the parent's.
        for name in cls._shortcuts:
            owner = next(base for base in cls.__mro__ if name in vars(base))
            if is_from_library(owner):
                setattr(cls, name, vars(AbstractInput)[name])

    # What a subclass says about its values.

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

    @property
    def is_stepwise(self) -> bool:
        """Whether the value changes only at edges."""
        return False

    @property
    def is_random(self) -> bool:
        """Whether it draws random numbers, so that `aimed` must give each target its own."""
        return False

    @property
    def event_channels(self) -> int | None:
        """For an input that counts events, as a `SpikeSource` takes, its number of channels."""
        return None

    # What every run uses.

    def probe(self) -> Any:
        """Call all that a subclass may define, so that `trace_hash` sees any change in it."""
        return self(jnp.zeros(())), self.edges(), self.max_step, self._probe_sampler()

    def _probe_sampler(self) -> Any:
        """A first step from the sampler, if that is a user's."""
        if not is_from_library(type(self).sampler):
            with contextlib.suppress(ValueError):  # The run's dt is not known, and this may not do.
                return self.sampler(1.0)(jnp.int32(0), 1)
        return None

    def aimed(self, name: str | None, shape: tuple[int, ...]) -> "AbstractInput":
        """This input for a target of this name and shape, with random draws for each unit."""
        return self

    def step_faults(self, dt: ArrayLike) -> list[Fault]:
        """Whether fixed steps of `dt` are longer than `max_step`."""
        if self.max_step is None:
            return []
        cause = "dt is longer than the input's max_step, so part of the input could be lost"
        return [Fault(jnp.greater(dt, self.max_step), cause, "Use a smaller dt.")]

    # What a continuous run uses.

    def over(self, start: Any, duration: float | None) -> "AbstractInput":
        """This input for a continuous run, whose duration is None if it is traced.

        It is called outside compiled code, and refuses times that the run's clock cannot hold.
        """
        return self

    def between_edges(self, t: Float[Array, ""], edge: Int[Array, ""]) -> Any:
        """The value at `t` if, of the edges at that very time, only those up to `edge` have passed.

        `edge` is an index into `edges()`. Passing tied edges one by one gives each a derivative.
        """
        return self(t)

    def longest_step(self, duration: Float[Array, ""], samples: int) -> Float[Array, ""]:
        """A bound on an adaptive step, in a run of this duration and number of samples."""
        if self.max_step is not None:
            return jnp.asarray(self.max_step, duration.dtype)
        # A `Function` may have features between its edges too.
        if self.is_stepwise or (self.edges().size and not isinstance(self, Function)):
            return jnp.full_like(duration, jnp.inf)
        return duration / max(_MIN_STEPS_OVER_UNKNOWN, samples)

    # What a circuit uses.

    def counted(self, dt: float) -> "AbstractInput":
        """This input for a circuit, with its edges as whole steps of `dt` if they are known."""
        return self

    def sampler(self, dt: float) -> Sampler:
        """A function that gives the values held during `count` steps of `dt`, from step `first`.

        Each is taken at the middle of its step, where rounding cannot move an edge by a step.
        """

        def sample(first: Array, count: int) -> Array:
            midpoints = (first + jnp.arange(count) + 0.5) * dt
            return jax.vmap(self)(midpoints)

        return sample

    def stretches(self) -> tuple[Array, Array]:
        """The start and the end of each stretch between two edges."""
        edges = jnp.sort(self.edges())
        return edges[:-1], edges[1:]

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        """What `sampler` would lose in a run from step `first` to step `last`."""
        starts, ends = self.stretches()
        is_within_a_step = (step_of(starts, dt) == step_of(ends, dt)) & (ends > starts)
        is_lost = is_within_a_step & (starts >= first * dt) & (ends <= last * dt)

        # The rounding of a time matters only up to the last step in which the value changes.
        edge_steps = self.edges() / dt
        last_change = last
        if self.is_stepwise:
            last_change = jnp.max(edge_steps, where=edge_steps <= last, initial=0)
        precision = edge_steps.dtype
        rounding_in_steps = last_change * jnp.finfo(precision).eps
        unresolved = Fault(
            rounding_in_steps > 0.5,
            f"Late in this run, a {precision} time cannot tell steps of dt = {dt:g} apart, "
            "so the input would be read in the wrong step",
            "Use float64, with jax.enable_x64(), or give the input as Pulses, or as a Step or "
            "a held Sampled whose times are plain numbers. Those are exact at any time.",
        )
        return [*self.step_faults(dt), lost_stretch_fault(is_lost, dt), unresolved]

    # Arithmetic.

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


class Function(AbstractInput):
    """Your own function of time, written with `jax.numpy`.

    Args:
        function: Takes a time and returns the input's value.
        edges: The times at which it jumps.
        max_step: The width of its briefest feature. By default, a small fraction of the run.
    """

    function: Callable[[Float[Array, ""]], Any]
    # These hold `edges` and `max_step`, whose names the protocol has taken.
    jumps: Float[Numbers, " edges"] = time_parameter()
    briefest: Float[Numbers, ""] | None = parameter(above=0)

    def __init__(
        self,
        function: Callable[[Float[Array, ""]], Any],
        edges: Any = (),
        max_step: ArrayLike | None = None,
    ) -> None:
        if not callable(function):
            raise InputError(f"Function needs something that can be called, not {function!r}.")
        # JAX refuses a bare function as a leaf, so it is wrapped. A module is a pytree already.
        is_leaf = jax.tree_util.all_leaves([function])
        self.function = jax.tree_util.Partial(function) if is_leaf else function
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

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        return self.value

    @property
    def is_stepwise(self) -> bool:
        return True


class Combined(AbstractInput):
    """A sum or a product of inputs, whose parts are named "0", "1", …; or inputs by name.

    The parts are an `OrderedDict`, since JAX would sort the keys of a plain one.
    """

    parts: dict[str, AbstractInput]
    operation: Literal["sum", "product", "named"] = eqx.field(static=True)

    @classmethod
    def of(cls, operation: Literal["sum", "product"], *operands: Any) -> "Combined":
        """The sum or the product of inputs and numbers. A sum of sums becomes one flat sum."""
        parts: list[AbstractInput] = []
        for operand in map(as_input, operands):
            if isinstance(operand, Combined) and operand.operation == operation:
                parts.extend(operand.parts.values())
            else:
                parts.append(operand)
        numbered = OrderedDict((str(number), part) for number, part in enumerate(parts))
        return cls(numbered, operation)

    def check(self) -> None:
        channels = {part.event_channels for part in self.parts.values()}
        has_events = any(count is not None for count in channels)
        if has_events and (self.operation != "sum" or len(channels) > 1):
            raise InputError(
                "Events can only be added to events with as many channels. "
                "To make a signal of them, use Pulses(events, width)."
            )

    def joined(self, values: list[Any]) -> Any:
        """Its value, from those of its parts."""
        if self.operation == "named":
            return dict(zip(self.parts, values, strict=True))
        combine = jnp.add if self.operation == "sum" else jnp.multiply
        try:
            return functools.reduce(combine, values)
        except (TypeError, ValueError):
            shapes = [jnp.shape(value) for value in values]
            raise InputError(f"The inputs in a {self.operation} have shapes {shapes}.") from None

    def __call__(self, t: Float[Array, ""]) -> Any:
        return self.joined([part(t) for part in self.parts.values()])

    def edges(self) -> Float[Array, " edges"]:
        of_parts = [part.edges() for part in self.parts.values()]
        return jnp.concatenate([jnp.zeros(0), *of_parts])  # There may be no parts.

    @property
    def is_random(self) -> bool:
        return any(part.is_random for part in self.parts.values())

    @property
    def event_channels(self) -> int | None:
        return None if self.operation == "named" else self.parts["0"].event_channels

    def probe(self) -> Any:
        return [part.probe() for part in self.parts.values()]

    def aimed(self, name: str | None, shape: tuple[int, ...]) -> AbstractInput:
        """Terms with equal seeds would repeat their draws, so each later one gets another."""
        seeds: list[Array] = []

        def aim(term: Any) -> AbstractInput:
            term = term.aimed(name, shape)
            if not (term.is_random and hasattr(term, "seed")):
                return term
            # Seeds may be traced, so JAX makes the choice.
            is_taken = jnp.array([term.seed == seed for seed in seeds], bool).any()
            another = seed_for(term.seed, str(len(seeds)))
            seeds.append(jnp.where(is_taken, another, term.seed))
            if len(seeds) == 1:
                return term
            return eqx.tree_at(lambda x: x.seed, term, seeds[-1])

        return jax.tree.map(aim, self, is_leaf=is_term)

    def step_faults(self, dt: ArrayLike) -> list[Fault]:
        return [fault for part in self.parts.values() for fault in part.step_faults(dt)]

    def over(self, start: Any, duration: float | None) -> AbstractInput:
        # Every run calls this, and equinox is slow to bind a method.
        return _map_parts(self, lambda part: type(part).over(part, start, duration))

    def between_edges(self, t: Float[Array, ""], edge: Any) -> Any:
        values = []
        offset = 0  # Where a part's edges begin in `edges()`.
        for part in self.parts.values():
            values.append(part.between_edges(t, edge - offset))
            offset += part.edges().size
        return self.joined(values)

    def longest_step(self, duration: Float[Array, ""], samples: int) -> Float[Array, ""]:
        bounds = [part.longest_step(duration, samples) for part in self.parts.values()]
        return jnp.array([jnp.inf, *bounds], duration.dtype).min()

    def counted(self, dt: float) -> AbstractInput:
        return _map_parts(self, lambda part: part.counted(dt))

    def sampler(self, dt: float) -> Sampler:
        samplers = [part.sampler(dt) for part in self.parts.values()]

        def sample(first: Array, count: int) -> Array:
            # As rows, a part with one value broadcasts against a part with one for each unit.
            tables = [sampler(first, count).reshape(count, -1) for sampler in samplers]
            return self.joined(tables)

        return sample

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        faults = []
        for part in self.parts.values():
            faults += part.sampling_faults(first, last, dt)
        return faults


def _map_parts(whole: Combined, change: Callable[[AbstractInput], AbstractInput]) -> Combined:
    parts = OrderedDict((name, change(part)) for name, part in whole.parts.items())
    if all(parts[name] is part for name, part in whole.parts.items()):
        return whole  # Building a module takes a noticeable share of a short run.
    return dataclasses.replace(whole, parts=parts)


def is_term(node: Any) -> bool:
    """Whether a node of a pytree is an input that is not made of others."""
    return isinstance(node, AbstractInput) and not isinstance(node, Combined)


def as_input(value: Any) -> AbstractInput:
    """Wrap a bare callable or a constant. None is zero."""
    if isinstance(value, AbstractInput):
        # The times of edges are NumPy's arrays, and one input may serve runs in both precisions.
        return jax.tree.map(fresh_view, value)
    if isinstance(value, Mapping):
        raise InputError("Expected one input, not a dictionary of them. Pass the input itself.")
    if callable(value):
        return Function(value)
    return Constant(as_floats(0.0 if value is None else value, "The input"))
