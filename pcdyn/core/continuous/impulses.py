# pyright: reportIncompatibleMethodOverride=false
"""Gives a run the kicks that `jumps` works out, at each discontinuity and at its start.

Only a model with a `Jet` in its drive has any. The variables at a discontinuity are those after its
kick, just as the input there is the one after its edge.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pcdyn.core.continuous.branching import only_if, where_tree
from pcdyn.core.continuous.discontinuities import PRESENT_INPUT, Cursor, Discontinuities
from pcdyn.core.continuous.flat import Flat, Scalar, Vector
from pcdyn.core.continuous.jumps import (
    Accuracy,
    JumpRule,
    Kick,
    Objection,
    Parted,
    parted,
    rejoined,
)
from pcdyn.core.continuous.wrappers import AbstractWrapper, Interpolant, StepContext, StepResult
from pcdyn.core.derivatives import constant
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.jets import is_jet
from pcdyn.core.model import Lag, Recalled, instantly
from pcdyn.core.model_input import are_values_stepwise, without_earlier_draws
from pcdyn.core.paths import leaves_by_path

# The size of each term of an input is judged at so many even times.
_SIZE_PROBES = 32

_SMOOTH_REMEDY = "Give a smooth input, such as lambda t: jax.nn.sigmoid((t - 1) / 0.01)"
_WORDINGS = {
    Objection.TOO_ROUGH: (
        "An input jumps or bends too sharply for the derivatives that the model reads. Unless a "
        "model is linear and has no delays, it can take a jump only at order 2, and a kink up to "
        "order 3",
        f"{_SMOOTH_REMEDY}, or use a lower order.",
    ),
    Objection.NOT_AFFINE: (
        "An input jumps, and the model is not linear in its derivative, as when a sigma adapts. "
        "Ever steeper ramps would have ever larger effects",
        f"{_SMOOTH_REMEDY}.",
    ),
    Objection.COINCIDES: (
        "An input whose derivative the model reads jumps at the same time as a sigma or another "
        "input, and the effect depends on which comes first",
        "Move one of the two a little earlier.",
    ),
    Objection.RUNS_AWAY: (
        "The model diverges, or moves too fast to follow, during a jump of an input whose "
        "derivative it reads",
        f"{_SMOOTH_REMEDY}, or a smaller jump.",
    ),
}


class Refusal(NamedTuple):
    """The first `Objection` of a run, and its time."""

    objection: Int[Array, ""]
    time: Scalar

    def then(self, objection: Int[Array, ""], time: Scalar) -> "Refusal":
        """The first refusal, after a further kick."""
        later = Refusal(objection, jax.lax.stop_gradient(time))
        return where_tree(self.objection == Objection.NONE, later, self)

    def faults(self) -> list[Fault]:
        return [
            Fault(self.objection == objection, cause, remedy, "at t = {:g}", (self.time,))
            for objection, (cause, remedy) in _WORDINGS.items()
        ]


@dataclasses.dataclass(eq=False)
class Impulses:
    """The kicks of one run.

    Attributes:
        flat: The model's first variables, and its vector field.
        lags: Its lags.
        drive: Its input.
        drive_at: All that the model takes beside its variables, at a point that a solver asks for.
        discontinuities: Those of the run.
        start: The first time.
        end: The last.
        earlier_jets: The `last_jets` of the run that this one continues, if any.
        accuracy: That of the run.
    """

    flat: Flat
    lags: Mapping[str, Lag]
    drive: AbstractInput
    drive_at: Callable[[Scalar, Vector, StepContext], Any]
    discontinuities: Discontinuities
    start: Scalar
    end: Scalar
    earlier_jets: Mapping[str, Array] | None
    accuracy: Accuracy

    def __post_init__(self) -> None:
        level = _largest_level(self.drive, self.start, self.end)
        past = instantly(self.lags, self.flat.unravel(self.flat.y), level)
        self._example = Recalled(level, past) if self.lags else level
        rule = JumpRule(
            self._slope,
            self.flat.y,
            parted(self._example),
            self.accuracy,
            has_lags=bool(self.lags),
            are_others_stepwise=are_values_stepwise(self.drive),
        )
        self._kick = jax.jit(rule.kick)  # It is called from several places.

    def first_kicks(self, history: Any) -> Kick:
        """The two kicks at the start of the run. See `kicks` for them.

        A new run begins with the input as it was just before. A continued one begins with the jets
        that the earlier run ended with.
        """
        start = self.start
        held = self.earlier_jets
        # An earlier run has had the kicks of all that happens at this very time.
        cursor = self._cursor_at(start, "left" if held is None else "right")
        before = self.drive_at(start, self.flat.y, StepContext(cursor, history))

        time, _ = self.discontinuities.position(PRESENT_INPUT, cursor, start)
        level = without_earlier_draws(self.drive, start)(time)
        if held is not None:
            level = _with_jets(level, held)
        before = before._replace(now=level) if self.lags else level
        return self._kicks_from(before, start, self.flat.y, self.discontinuities.first, history)

    def kicks(self, t: Scalar, y: Vector, cursor: Cursor, history: Any) -> Kick:
        """The kick of the discontinuity at `cursor`, and that of all which are left at its time.

        They are stacked along a first axis. They differ where ties are passed one by one, which a
        derivative by their times needs.
        """
        before = self.drive_at(t, y, StepContext(cursor, history))
        return self._kicks_from(before, t, y, self.discontinuities.successors[cursor], history)

    def last_jets(self) -> dict[str, Array]:
        """The terms of the jets at the end of the run by path, for a run that continues it."""
        return _jet_terms(self.drive(self.end))

    def _kicks_from(self, before: Any, t: Scalar, y: Vector, cursor: Cursor, history: Any) -> Kick:
        """The kicks that lead from a drive to `cursor`, and to the end of the ties at `t`."""

        def kick_to(cursor: Cursor) -> Kick:
            after = self.drive_at(t, y, StepContext(cursor, history))
            # A function such as a square root has no value before the start, and so no jump.
            known = jax.tree.map(lambda a, b: jnp.where(jnp.isfinite(a), a, b), before, after)
            after = jax.tree.map(lambda a, b: jnp.broadcast_to(b, a.shape), known, after)
            return self._kick(t, y, parted(known), parted(after))

        return jax.vmap(kick_to)(jnp.stack([cursor, self._cursor_at(t, "right")]))

    def _cursor_at(self, t: Scalar, side: str) -> Cursor:
        """The cursor before ("left") or after ("right") all the discontinuities at `t`."""
        times, t = jax.lax.stop_gradient((self.discontinuities.times, t))
        cursor = jnp.searchsorted(times, t, side, method="scan_unrolled")
        return cursor.astype(self.discontinuities.first.dtype)

    def _slope(self, y: Vector, parts: Parted) -> Vector:
        flat = self.flat
        drive = rejoined(parts, like=self._example)
        if not self.lags:
            return flat.slope(y, drive)

        # A lag of 0 reads the variables as they move during a kick.
        present = instantly(self.lags, flat.unravel(y), drive.now)
        past = {
            name: where_tree(lag.time == 0, present[name], drive.past[name])
            for name, lag in self.lags.items()
        }
        return flat.slope(y, Recalled(drive.now, past))


def _largest_level(drive: AbstractInput, start: Scalar, end: Scalar) -> Any:
    """A level with about the largest size that each of its arrays has in the run."""

    def largest(values: Array) -> Array:
        return jnp.max(abs(values), axis=0, where=jnp.isfinite(values), initial=0)

    times = jnp.linspace(start, end, _SIZE_PROBES)
    return constant(lambda: jax.tree.map(largest, jax.vmap(drive)(times)))


def _jet_terms(level: Any) -> dict[str, Array]:
    """The terms of the jets in a level, by path."""
    return leaves_by_path(jax.tree.map(lambda x: x if is_jet(x) else None, level, is_leaf=is_jet))


def _with_jets(level: Any, terms: Mapping[str, Array]) -> Any:
    """The level with those of its jets' terms replaced that are given by path."""
    leaves = [jnp.asarray(terms.get(path, x), float) for path, x in leaves_by_path(level).items()]
    return jax.tree.unflatten(jax.tree.structure(level), leaves)


class ImpulseState(NamedTuple):
    """What an `ImpulseSolver` keeps.

    Attributes:
        pending: The kick at the start of the run, until the first step has added it.
        settled: The variables after all the kicks at the time reached.
        refusal: The first kick that could not be given.
        inner: The inner solver's state.
    """

    pending: Vector
    settled: Vector
    refusal: Refusal
    inner: Any


class ImpulseSolver(AbstractWrapper):
    """Adds a kick to each step that ends on a discontinuity.

    It goes outside any `DelaySolver`. So the history has the variables before the kick at the end
    of that step, and those after it at the start of the next.
    """

    impulses: Impulses

    @property
    def interpolation_cls(self) -> Callable[..., Interpolant]:
        def interpolant(t0: Scalar, t1: Scalar, inner: Any, kick: Vector) -> Interpolant:
            smooth = self.inner.interpolation_cls(t0=t0, t1=t1, **inner)
            return Interpolant(t0, t1, lambda t: smooth.evaluate(t) + jnp.where(t < t1, 0, kick))

        return interpolant

    def init(
        self, terms: Any, t0: Scalar, t1: Scalar, y0: Vector, args: StepContext
    ) -> ImpulseState:
        inner = self.inner.init(terms, t0, t1, y0, args)
        kicks = self.impulses.first_kicks(self._history(inner))
        first, all_ties = _padded(kicks.change, like=y0)
        refusal = Refusal(kicks.objection.max(), jax.lax.stop_gradient(t0))
        return ImpulseState(first, jax.lax.stop_gradient(y0 + all_ties), refusal, inner)

    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: Scalar,
        t1: Scalar,
        y0: Vector,
        args: StepContext,
        solver_state: ImpulseState,
        made_jump: Any,
    ) -> StepResult:
        y0 = y0 + solver_state.pending
        step = self.inner_step(terms, t0, t1, y0, args, solver_state.inner, made_jump)

        impulses = self.impulses
        y = step.y1[: impulses.flat.y.size]

        def kicks_at_end() -> Kick:
            return impulses.kicks(t1, y, args.cursor, self._history(step.state))

        no_kicks = Kick(jnp.zeros((2, y.size), y.dtype), jnp.zeros(2, "int32"))
        is_reached = impulses.discontinuities.is_reached(args.cursor, t1)
        kicks = only_if(is_reached, kicks_at_end, no_kicks)
        own, all_ties = _padded(kicks.change, like=y0)

        # A step of no length leads to the next of several ties. One by one, they must come to the
        # same as all at once, or a derivative would change the result.
        settled = jax.lax.stop_gradient(step.y1 + all_ties)
        order_matters = (t1 == t0) & impulses.accuracy.differ(settled, solver_state.settled)
        objection = jnp.where(order_matters, Objection.COINCIDES, kicks.objection.max())
        refusal = solver_state.refusal.then(objection.astype("int32"), t1)

        return step._replace(
            y1=step.y1 + jnp.where(t1 < impulses.end, own, all_ties),  # No step follows the last.
            dense={"inner": step.dense, "kick": all_ties},
            state=ImpulseState(jnp.zeros_like(y0), settled, refusal, step.state),
        )

    def _history(self, inner_state: Any) -> Any:
        return inner_state.history if self.impulses.lags else None


def _padded(changes: Array, like: Vector) -> Array:
    """Each row with zeros for whatever a `DelaySolver` puts after the variables."""
    return jnp.pad(changes, [(0, 0), (0, like.size - changes.shape[1])])
