"""From `simulate`'s arguments to a result."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from pcdyn.core.compiling import trace_hash
from pcdyn.core.containment import Diagnosed, batched_like, blanked, contained
from pcdyn.core.continuous.flat import Vector, as_drive, ravel, starting_flow
from pcdyn.core.continuous.history import HISTORY_GROWTH, MAX_HISTORY, History
from pcdyn.core.continuous.method import ContinuousOptions
from pcdyn.core.continuous.problem import InitialValueProblem
from pcdyn.core.continuous.solve import Needs, solve
from pcdyn.core.continuous.stiffness import StepKinds, is_choice_open
from pcdyn.core.continuous.timing import Timing, read_times, sampled_run
from pcdyn.core.faults import Diagnosis, Fault, diagnose, is_staged, is_traced
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.internals import is_forward_mode_refusal
from pcdyn.core.model import AbstractModel, State
from pcdyn.core.model_input import complete_input
from pcdyn.core.parameters import domain_faults
from pcdyn.core.paths import select
from pcdyn.core.result import Result, check_size
from pcdyn.core.run_times import RunTimes

# These let the shortest default history grow to the longest.
_MAX_ATTEMPTS = 5
# So many numbers, over all variables and samples, are few enough to save whatever is recorded.
_FEW_NUMBERS = 2**22


class _Attempt(NamedTuple):
    """A result that has not yet been checked, what may be wrong with it, and what would help."""

    result: Result
    diagnosis: Diagnosis
    needs: Needs


def integrate(
    model: AbstractModel,
    inputs: Any,
    state: State | None,
    times: RunTimes,
    record: tuple[str, ...] | None,
    options: ContinuousOptions,
) -> Result:
    """Run a continuous model with checked options. `simulate` documents the arguments.

    Implicit steps and a long history are costly, so a run starts without them if it can see how
    it went. It is then repeated with whatever it needed.
    """
    given = type(model).as_input(model, inputs)  # As in `complete_input`, binding it is slow.
    drive = complete_input(model, given)
    timing, span = read_times(times, state, drive)
    drive = drive.over(span.start, span.length)
    code = trace_hash(probe, model, drive)

    is_open = is_choice_open(model, options.solver, options.controller, options.dt)
    if is_open and not is_staged(model, drive, options, state, timing):
        options = dataclasses.replace(options, step_kinds=StepKinds.EXPLICIT)
    may_grow_history = options.history is None
    compiled = _attempt if options.throw else _contained_attempt

    def run_with(options: ContinuousOptions) -> _Attempt:
        try:
            return compiled(model, drive, options, state, record, timing, code)
        except TypeError as error:
            if is_forward_mode_refusal(error):
                error.add_note('Pass mode="forward" to simulate.')
            raise

    attempt = run_with(options)
    for _ in range(_MAX_ATTEMPTS - 1):
        better = _options_for_retry(attempt, options, may_grow_history)
        if better is None:
            break
        options = better
        attempt = run_with(options)
    return attempt.diagnosis.enforce(attempt.result) if options.throw else attempt.result


def probe(model: AbstractModel, drive: AbstractInput) -> Any:
    """Call all that users may have defined of a model and its input."""
    return drive.probe(), model.probe(drive(jnp.zeros(())))


def _options_for_retry(
    attempt: _Attempt, options: ContinuousOptions, may_grow_history: bool
) -> ContinuousOptions | None:
    """Options that give a run what this attempt lacked, or None if the attempt is final."""
    if is_traced(attempt.needs):
        if options.step_kinds is StepKinds.BOTH:
            return None
        # No argument was traced, but a `jit` had closed over them all.
        return dataclasses.replace(options, step_kinds=StepKinds.BOTH)

    if options.step_kinds is StepKinds.EXPLICIT and attempt.needs.implicit_steps:
        return dataclasses.replace(options, step_kinds=StepKinds.IMPLICIT)

    # Reading a flag takes time, so a run without a history does not look at this one.
    held = attempt.result.state.held
    if held is not None and may_grow_history and attempt.needs.longer_history:
        capacity = History(**held["past"]).capacity
        return dataclasses.replace(options, history=min(HISTORY_GROWTH * capacity, MAX_HISTORY))
    return None


@eqx.filter_jit
def _attempt(
    model: AbstractModel,
    drive: AbstractInput,
    options: ContinuousOptions,
    state: State | None,
    record: tuple[str, ...] | None,
    timing: Timing,
    code: Hashable,
) -> _Attempt:
    """All the compiled work of a run. `code` has it compiled again when users' code changes."""
    flow = starting_flow(model, state)
    y0, unravel = ravel_pytree(flow)
    start = jnp.asarray(timing.start, float)

    @jax.jit
    def observe_all(y: Vector, level: Any) -> dict[str, Array]:
        flow = unravel(y)
        return dict(model.observables(flow, as_drive(model, flow, level)))

    shapes = jax.eval_shape(lambda: observe_all(y0, drive(start)))
    paths = select(model.default_record if record is None else record, shapes, "observable")
    recorded = {path: shapes[path] for path in paths}
    check_size(timing.samples, {"time": start} | recorded)

    def observe(y: Vector, level: Any) -> dict[str, Array]:
        return {path: value for path, value in observe_all(y, level).items() if path in recorded}

    # Saving every variable is affordable if that at most doubles the recordings, or is little.
    recorded_size = sum(shape.size for shape in recorded.values())
    can_save_all = y0.size <= 2 * recorded_size or y0.size * timing.samples < _FEW_NUMBERS

    end, ts, timing_faults = sampled_run(start, timing, options.dt)
    faults = domain_faults(model) + domain_faults(drive, "The input's ") + domain_faults(flow)
    problem = InitialValueProblem(
        model=model,
        drive=drive,
        flow=flow,
        held={} if state is None or state.held is None else state.held,
        start=start,
        end=end,
        ts=ts,
        observe=observe,
        observes_afterwards=can_save_all,
        options=options,
        domain_faults=list(faults),
    )
    solution = solve(problem)

    overflow = Fault(
        ~jnp.isfinite(ravel(solution.recordings)),
        "A recording holds NaN or infinity",
        "Check that the input is finite at every sample, and of a size that can be squared.",
    )
    faults += [*timing_faults, *solution.faults, overflow]

    last_state = State(unravel(solution.y), solution.held or None, end)
    result = Result(ts, solution.recordings, last_state, solution.stats)
    return _Attempt(result, diagnose(faults), solution.needs)


@eqx.filter_jit
def _contained_attempt(
    model: AbstractModel, drive: AbstractInput, options: ContinuousOptions, *others: Any
) -> _Attempt:
    """`_attempt` for ``throw=False``: a failure gives NaN, and derivatives of 0."""

    def run() -> Diagnosed[tuple[Result, Needs]]:
        result, diagnosis, needs = _attempt(model, drive, options, *others)
        found = (result, needs), diagnosis
        (batched, needs), diagnosis = batched_like((model, drive, options, others, found), found)
        # The times stay as they are, so that a continued run may count its samples.
        batched = eqx.tree_at(_times_of, batched, _times_of(result))
        return (batched, needs), diagnosis

    if isinstance(options.adjoint, diffrax.ForwardMode):
        (result, needs), diagnosis = run()
    else:
        allows_forward_mode = isinstance(options.adjoint, diffrax.DirectAdjoint)
        (result, needs), diagnosis = contained(run, allows_forward_mode)
    return _Attempt(blanked(result, diagnosis), diagnosis, needs)


def _times_of(result: Result) -> tuple[Any, Any]:
    return result.ts, result.state.clock
