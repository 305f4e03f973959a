"""From `simulate`'s arguments to a result."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from pcdyn.core.faults import Fault, diagnose
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractModel, State
from pcdyn.core.parameters import as_floats
from pcdyn.core.paths import select
from pcdyn.core.result import Result


def integrate(
    model: AbstractModel,
    drive: AbstractInput,
    *,
    state: Any,
    until: Any,
    duration: Any,
    ts: Any,
    every: Any,
    record: Any,
    dt: Any,
    solver: Any,
    rtol: Any,
    atol: Any,
    max_steps: Any,
    mode: Any,
) -> Result:
    """Run a continuous model."""
    state = state or State(model.initial_flow())
    ts = as_floats(ts)
    end = state.time + duration if duration is not None else ts[-1] if until is None else until
    if ts is None:
        ts = jnp.linspace(
            state.time, end, 501 if every is None else round(float(end - state.time) / every) + 1
        )
    default = 1e-10 if ts.dtype == jnp.float64 else 1e-5
    numbers = map(as_floats, (end, dt, rtol or default, atol or default))
    result, diagnosis = _run(model, drive, state, ts, *numbers, record, solver, max_steps, mode)
    return diagnosis.enforce(result)


@eqx.filter_jit
def _run(
    model: Any,
    drive: Any,
    state: Any,
    ts: Any,
    end: Any,
    dt: Any,
    rtol: Any,
    atol: Any,
    record: Any,
    solver: Any,
    max_steps: Any,
    mode: Any,
) -> Any:
    edges = drive.edges()
    adaptive = diffrax.PIDController(rtol, atol, jump_ts=edges if edges.size else None)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, flow, _: model.vector_field(flow, drive(t))),
        solver or diffrax.Tsit5(),
        state.time,
        end,
        dt,
        state.flow,
        saveat=diffrax.SaveAt(ts=ts, t1=True),
        stepsize_controller=adaptive if dt is None else diffrax.ConstantStepSize(),
        adjoint=diffrax.ForwardMode()
        if mode == "forward"
        else diffrax.RecursiveCheckpointAdjoint(),
        max_steps=max_steps or 2**16,
        throw=False,
    )
    seen = jax.vmap(lambda flow, t: model.observables(flow, drive(t)))(
        jax.tree.map(lambda y: y[:-1], solution.ys), ts
    )
    recordings = {
        p: seen[p]
        for p in select(model.default_record if record is None else record, seen, "observable")
    }
    final = State(jax.tree.map(lambda y: y[-1], solution.ys), clock=end)
    failed = Fault(
        solution.result != diffrax.RESULTS.successful, "The solve failed", "Raise max_steps."
    )
    return Result(ts, recordings, final, {"steps": solution.stats["num_steps"]}), diagnose([failed])
