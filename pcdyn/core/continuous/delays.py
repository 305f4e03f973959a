"""Delay equations, which diffrax lacks: a solver that remembers its steps, and reads them back.

No step is longer than the shortest lag, so all that it reads is known. Each is remembered as a
quartic through five points, which is differentiable in the lag and as accurate as Tsit5's own
interpolation. The input is remembered too, for the signals that a later run will find in flight.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from pcdyn.core.continuous.flat import Flat, Scalar, Vector
from pcdyn.core.continuous.solvers import AbstractAdapter, Curve, SideSteps
from pcdyn.core.continuous.timetable import Times, Timetable, Window, just_before
from pcdyn.core.derivatives import is_differentiated
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput, Constant, is_term
from pcdyn.core.model import Lag, Recalled, instantly
from pcdyn.core.paths import leaves_by_path

# Chebyshev's points in a step, and the coefficients of the polynomial that is 1 at each.
_NODES = (1 - np.cos(np.linspace(0, np.pi, 5))) / 2
_LAGRANGE = np.linalg.inv(np.vander(2 * _NODES - 1))[:, 1:]
_LONG_AGO = -1e30
_MAX_KINKS = 4096
FORGOT = diffrax.RESULTS.max_steps_rejected
"""The result of a step that needed to forget something that will still be read."""


class History(NamedTuple):
    """The latest steps, oldest first, and whether each began on an edge."""

    starts: Float[Array, " steps"]
    ends: Float[Array, " steps"]
    values: Float[Array, "steps 5 remembered"]
    jumps: Bool[Array, " steps"]

    def at(self, t: Scalar) -> Any:
        """A function from a range of what is remembered to its values at `t`."""
        later = jnp.searchsorted(
            self.starts, jax.lax.stop_gradient(t), "right", method="scan_unrolled"
        )
        step = jnp.maximum(later - 1, 0)
        share = (t - self.starts[step]) / (self.ends[step] - self.starts[step])
        weights = jnp.polyval(jnp.asarray(_LAGRANGE, t.dtype), 2 * share - 1)

        def read(span: slice) -> Array:
            corner = step, jnp.zeros_like(step), jnp.full_like(step, span.start)
            (values,) = jax.lax.dynamic_slice(self.values, corner, (1, 5, span.stop - span.start))
            return values[0] + jnp.sum(weights[:, None] * (values[1:] - values[0]), axis=0)

        return read


class Memory:
    """What a run remembers for a model's lags, and how it reads that back."""

    def __init__(
        self,
        lags: Mapping[str, Lag],
        flat: Flat,
        drive: AbstractInput,
        start: Scalar,
        given: Mapping[str, Array] | None,
        steps: int | None,
        is_pinned: bool,
    ) -> None:
        """`is_pinned` says whether the steps are those of a `Pinned` solver."""
        self.is_pinned = is_pinned
        self.lags, self.flat, self.drive, self.start = lags, flat, drive, start
        self.times = jnp.stack([lag.time for lag in lags.values()])
        self.readers = [name for name, lag in lags.items() if lag.reads_input]
        variables = leaves_by_path(flat.unravel(flat.y))
        self.paths = list(dict.fromkeys(path for lag in lags.values() for path in lag.paths))
        self.shapes = {path: variables[path].shape for path in self.paths}
        ends = np.cumsum([0, *(variables[path].size for path in self.paths)]).tolist()
        self.spans = dict(zip(self.paths, map(slice, ends, ends[1:]), strict=True))
        first = self.remembered(flat.y, drive(start))
        self.input_span, self.as_level = slice(ends[-1], first.size), ravel_pytree(drive(start))[1]

        # Each step copies the history, so a wide model starts with a shorter one.
        steps = steps or int(np.clip(2**13 // first.size, 64, 512))
        self.is_continued = given is not None
        if given is None:
            past = self._before_start(steps)
        elif given["values"].shape[2:] != first.shape:
            raise InputError(
                "This state remembers other variables or inputs than the model's delays read. Pass "
                "the state of the same model, and inputs of the same shapes."
            )
        else:
            past = History(**given)
        spare = np.maximum(np.arange(min(len(past.starts) - steps, 0), len(past.starts)), 0)
        self.first = jax.tree.map(lambda x: jnp.asarray(x)[spare], past)
        self.room, self.as_past = ravel_pytree(self._instant(flat.y, drive(start)))

    def _before_start(self, steps: int) -> History:
        """The past of a new run: the variables at their first values, and the input as it was.

        The input is followed back over any edges that a lag reaches, and is constant before those.
        So a jump at the start, or just before it, arrives as late as any other.
        """
        start = jax.lax.stop_gradient(self.start)
        drive = _without_earlier_draws(self.drive, self.start)
        edges = drive.edges() if self.readers else jnp.zeros(0)
        edges = jax.lax.stop_gradient(edges).astype(start.dtype)
        is_reached = (edges < start) & (edges > start - self.times.max())
        latest = jax.lax.top_k(jnp.where(is_reached, edges, -jnp.inf), min(edges.size, steps))[0]
        starts = jnp.maximum(jnp.append(_LONG_AGO, latest[::-1]), _LONG_AGO)
        is_edge = starts > _LONG_AGO
        # Rows that no edge needs repeat the oldest.
        oldest_end = jnp.min(starts, where=is_edge, initial=start)
        ends = jnp.where(is_edge, jnp.append(starts[1:], start), oldest_end)
        nodes = starts[:, None] + (ends - starts)[:, None] * jnp.asarray(_NODES, start.dtype)
        nodes = jnp.minimum(jnp.where(is_edge[:, None], nodes, jnp.inf), just_before(ends)[:, None])

        read = jax.vmap(jax.vmap(lambda t: self.remembered(self.flat.y, drive(t))))
        # A function such as a square root has no value before the start, so it keeps its first.
        is_defined = jnp.isfinite(jax.lax.stop_gradient(read(nodes))).all(axis=-1)
        return History(starts, ends, read(jnp.where(is_defined, nodes, start)), is_edge)

    def padded(self, y: Vector) -> Vector:
        """The variables, and room for the past. See `Remembering`."""
        return jnp.append(y, jnp.zeros_like(self.room))

    def unpadded(self, t: Scalar, padded: Vector) -> tuple[Vector, Recalled]:
        """The variables and the drive at a saved sample."""
        y, past = jnp.split(padded, [self.flat.y.size])
        return y, Recalled(self.drive(t), self.as_past(past))

    def _instant(self, y: Vector, level: Any) -> Any:
        return instantly(self.lags, self.flat.unravel(y), level)

    def remembered(self, y: Vector, level: Any) -> Float[Array, " remembered"]:
        variables = leaves_by_path(self.flat.unravel(y))
        chosen = [variables[path] for path in self.paths], level if self.readers else None
        return ravel_pytree(chosen)[0].astype(y.dtype)

    def edges(self, edges: Times) -> tuple[list[tuple[Times, Scalar]], Times]:
        """The input's edges as each lag reads them, and the kinks that those leave in the past."""
        edges = all_edges = jnp.append(edges, self.start)
        if self.is_continued:
            all_edges = jnp.append(edges, jnp.where(self.first.jumps, self.first.starts, jnp.inf))
        sources = [(all_edges, self.lags[name].time) for name in self.readers]
        kinks = jnp.concatenate([edges, *(edges + lag for _, lag in sources)])
        if kinks.size * self.times.size > _MAX_KINKS:  # The error control finds the others.
            kinks = self.start[None]
        return sources, (kinks[:, None] + self.times).ravel()

    def past(self, timetable: Timetable, window: Window, t: Scalar, y: Vector, now: Any) -> Any:
        """Each lag's variables and input. A lag of 0 reads the present."""
        present, past = self._instant(y, now), {}
        history = window.history
        if self.is_pinned:  # Its times keep their derivatives only for the edges of a later run.
            starts, ends = jax.lax.stop_gradient((history.starts, history.ends))
            history = history._replace(starts=starts, ends=ends)
        for name, lag in self.lags.items():
            then, edge, level = t - lag.time, window.cursor, None
            if lag.reads_input:
                then, edge = timetable.inside(1 + self.readers.index(name), window.cursor, then)
            read = history.at(then)
            values = {p: read(self.spans[p]).reshape(self.shapes[p]) for p in lag.paths}
            if lag.reads_input:
                earlier = self.as_level(read(self.input_span))
                later = self.drive.between_edges(then, edge)
                level = _where(then < self.start, earlier, later)
            past[name] = _where(lag.time == 0, present[name], (values, level))
        return past

    @property
    def shortest(self) -> Scalar:
        """The shortest lag above 0."""
        return jax.lax.stop_gradient(jnp.min(self.times, where=self.times > 0, initial=jnp.inf))

    def faults(self, dt: Scalar | None) -> list[Fault]:
        """What cannot be run. List them before the solver's own."""
        return [
            Fault(
                is_differentiated(self.times) & (self.times == 0),
                "A delay of 0 has no derivative",
                "Start from a delay above 0, or leave the delay out.",
                error=InputError,
            ),
            Fault(
                dt is not None and dt > self.shortest * (1 + 1e-6),
                "dt is longer than the shortest delay",
                "Use a smaller dt, or leave it out.",
                error=InputError,
            ),
            Fault(
                self.is_continued & (self.first.starts[0] > self.start - self.times.max()),
                "This state does not remember as far back as the model's delays reach",
                "Continue with the delays that it ran with, or from State(state.flow, clock=...).",
                error=InputError,
            ),
        ]


class Remembering(AbstractAdapter):
    """Keeps a `History` of its steps, and gives it to its own terms.

    diffrax shows a saved sample only the variables. So those are followed by room for the past,
    which is 0 between steps, and which the interpolation fills. diffrax's terms go unused.
    """

    terms: Any
    memory: Memory
    timetable: Timetable

    @property
    def term_structure(self) -> Any:
        return diffrax.AbstractTerm

    @property
    def term_compatible_contr_kwargs(self) -> Any:
        return {}

    @property
    def interpolation_cls(self) -> Any:
        def curve(t0: Any, t1: Any, inner: Any, window: Window) -> Curve:
            def at(t: Scalar) -> Vector:
                y = self.inner.interpolation_cls(t0=t0, t1=t1, **inner).evaluate(t)
                past = self.memory.past(self.timetable, window, t, y, self.memory.drive(t))
                return jnp.append(y, ravel_pytree(past)[0])

            return Curve(t0, t1, at)

        return curve

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        window = Window(args.cursor, self.memory.first)
        return window.history, self.inner.init(self.terms, t0, t1, self.memory.flat.y, window)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        (history, state), memory = solver_state, self.memory
        window, y0 = Window(args.cursor, history), y0[: memory.flat.y.size]
        y1, error, dense, state, result = self.inner.step(
            self.terms, t0, t1, y0, window, state, made_jump
        )

        def remembered(t: Scalar, y: Vector) -> Array:
            level = memory.drive.between_edges(*self.timetable.inside(0, args.cursor, t))
            return memory.remembered(y, level)

        times = t0 + (t1 - t0) * jnp.asarray(_NODES, y0.dtype)
        first, last = y0, y1
        if memory.is_pinned:
            times = jax.lax.stop_gradient(times)
            first, last = dense["y0"], dense["y1"]
        inner = self.inner
        if isinstance(inner, SideSteps):  # The past must not depend on how often it is sampled.
            inner = dataclasses.replace(inner, terms=self.terms)
        within = jax.vmap(inner.interpolation_cls(t0=t0, t1=t1, **dense).evaluate)(times[1:-1])
        values = jax.vmap(remembered)(times, jnp.vstack([first, within, last]))
        new = History(t0, t1, values, made_jump)
        longer = jax.tree.map(lambda x, row: jnp.concatenate([x[1:], row[None]]), history, new)
        history = _where(t1 > t0, longer, history)
        result = diffrax.RESULTS.where(history.starts[0] > t1 - memory.times.max(), FORGOT, result)
        error = None if error is None else memory.padded(error)
        return (
            memory.padded(y1),
            error,
            {"inner": dense, "window": window},
            (history, state),
            result,
        )


def _without_earlier_draws(drive: AbstractInput, start: Scalar) -> AbstractInput:
    """A random input begins with the run, and has its first value before that."""

    def first_draw(term: Any) -> Any:
        return Constant(term(start)) if is_term(term) and term.is_random else term

    return jax.tree.map(first_draw, drive, is_leaf=is_term)


def _where(condition: Array, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)
