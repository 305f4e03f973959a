"""The stepping loop: `diffrax.diffeqsolve`, and a shortcut for small models on a CPU.

A step of a small model takes about 0.1 µs, far less than XLA spends between the kernels of an
ordinary loop. The shortcut drives the same solver and controller from a loop that compiles to one
native function.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PyTree

from pcdyn.core.continuous.control import AbstractController, Outcome, Progress
from pcdyn.core.continuous.flat import Scalar, Span, Vector
from pcdyn.core.continuous.solvers import WithinStep
from pcdyn.core.in_place import get, put
from pcdyn.core.native import is_native, native

Mode = Literal["reverse", "forward"]

# Up to this many numbers, a native forward pass for each beats one checkpointed reverse pass.
_MOST_FORWARD_PASSES = 32


class Problem(NamedTuple):
    """An initial value problem, and how to step through it."""

    field: Callable[[Any, Vector, Span], Vector]
    y0: Vector
    start: Scalar
    ts: Float[Array, " samples"]
    solver: WithinStep
    controller: AbstractController


class Path(NamedTuple):
    """What was saved at each sample, the last variables, and how the loop ended."""

    saved: PyTree[Array]
    y1: Vector
    progress: Progress
    solver_failed: Bool[Array, ""]


def with_diffeqsolve(
    problem: Problem, mode: Mode, save: Callable[[Scalar, Vector], Any] | None = None
) -> Path:
    """Solve any problem, keeping the variables or what `save` makes of them."""
    field, y0, start, ts, solver, controller = problem
    samples = diffrax.SubSaveAt(ts=ts, fn=lambda t, y, _: y if save is None else save(t, y))
    reverse = diffrax.RecursiveCheckpointAdjoint(checkpoints=min(max(2**22 // y0.size, 16), 512))
    solution: Any = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        solver,
        t0=start,
        # The controller ends the run. diffrax would stretch a last step over any edge near t1.
        t1=float(jnp.finfo(y0.dtype).max),
        dt0=None,
        y0=y0,
        args=(start, start),
        saveat=diffrax.SaveAt(subs=[samples, diffrax.SubSaveAt(t1=True)], controller_state=True),
        stepsize_controller=controller,
        adjoint=diffrax.ForwardMode() if mode == "forward" else reverse,
        max_steps=None,
        throw=False,
        made_jump=jnp.array(True),
    )
    saved, (y1,) = solution.ys
    return Path(saved, y1, solution.controller_state, ~diffrax.is_okay(solution.result))


def with_shortcut(problem: Problem, mode: Mode) -> Path:
    """Solve a problem for the default solver natively if it allows, with the same result."""
    # A custom derivative sees only arguments, and the input may close over traced values.
    span = (problem.start, problem.start)
    field = eqx.filter_closure_convert(problem.field, problem.start, problem.y0, span)
    if jax.default_backend() != "cpu" or not is_native(
        problem.field, problem.start, problem.y0, span
    ):
        return with_diffeqsolve(problem, mode)
    arrays, rest = eqx.partition(problem._replace(field=field), eqx.is_array)
    fast = jax.jit(lambda arrays: _march(eqx.combine(arrays, rest)))
    if not is_native(fast, arrays):
        return with_diffeqsolve(problem, mode)
    return _natively(
        arrays, fast, lambda arrays: with_diffeqsolve(eqx.combine(arrays, rest), mode), mode
    )


def _march(problem: Problem) -> Path:
    field, y0, start, ts, solver, controller = problem
    term = diffrax.ODETerm(field)
    solver = WithinStep(dataclasses.replace(solver.solver, unroll=True))

    def advance(carry: Any) -> Any:
        now, t1, y, slope, on_edge, done, saved = carry
        t0 = now.time
        y1, error, dense, slope1, _ = solver.step(term, t0, t1, y, None, slope, on_edge)
        keep, _, t2, on_edge1, now = controller.adapt_step_size(
            t0, t1, y, y1, None, error, solver.error_order(term), now
        )[:5]
        curve = solver.interpolation_cls(t0=t0, t1=t1, **dense)
        done, saved = jax.lax.while_loop(
            lambda x: keep & (x[0] < ts.size) & (get(ts, x[0]) <= t1),
            lambda x: (x[0] + 1, put(x[1], curve.evaluate(get(ts, x[0])), x[0])),
            (done, saved),
        )
        pairs = ((y1, y), (slope1, slope), (on_edge1, on_edge))
        return now, t2, *(jnp.where(keep, new, old) for new, old in pairs), done, saved

    t1, now = controller.init(term, start, None, y0, None, None, None, None)
    slope = solver.init(term, start, t1, y0, None)
    carry = (now, t1, y0, slope, True, jnp.uint32(0), jnp.zeros((ts.size, y0.size)))
    now, _, y1, *_, saved = jax.lax.while_loop(
        lambda carry: carry[0].outcome == Outcome.RUNNING, advance, carry
    )
    return Path(saved, y1, now, jnp.array(False))


@eqx.filter_custom_jvp
def _natively(
    arrays: Any, fast: Callable[[Any], Any], general: Callable[[Any], Any], mode: Mode
) -> Any:
    """`fast(arrays)` as native code. `general` is the same function for wide derivatives."""
    return native(fast, arrays)


@_natively.def_jvp
def _natively_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """Build the Jacobian by columns. Multiplying by it is linear, so both modes can use it."""
    (arrays, fast, general, mode), tangent = primals, tangents[0]
    pushed = (functools.partial(_jvp, fast), functools.partial(_jvp, general), mode)
    if mode == "forward":
        # One pass per direction asked for. The value has its own, which `jacfwd` leaves unbatched.
        return _natively(*primals), _natively((arrays, tangent), *pushed)[1]
    direction, unravel = ravel_pytree(tangent)
    if not 0 < direction.size <= _MOST_FORWARD_PASSES:
        return _jvp(general, (arrays, tangent))
    push = jax.vmap(lambda basis: _natively((arrays, unravel(basis)), *pushed))
    outputs, columns = push(jnp.eye(direction.size))
    product = jax.tree.map(lambda column: jnp.tensordot(direction, column, 1), columns)
    return jax.tree.map(lambda x: x[0], outputs), product


def _jvp(function: Callable[[Any], Any], pair: tuple[Any, Any]) -> tuple[Any, Any]:
    return eqx.filter_jvp(function, pair[:1], pair[1:])
