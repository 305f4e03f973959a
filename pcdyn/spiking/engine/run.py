"""The choice of an engine for a run, and for each kind of derivative of it.

| Wanted | Engine |
|---|---|
| A run, or its forward derivative with the spike times held | The kernel |
| The reverse derivative with the spike times held | Masked, replaying the kernel's spikes |
| A surrogate derivative, or one by the counts of input events | Masked |
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax

from pcdyn.core.containment import zero_unless
from pcdyn.core.derivatives import tangent_by_mode, undefined_tangent, without_derivatives
from pcdyn.core.faults import is_traced
from pcdyn.core.progress import QUIET
from pcdyn.core.stepping import Outcome, Plan, pass_over_kernel
from pcdyn.spiking.engine.kernel.run import Prepared, prepare, run_in_kernel
from pcdyn.spiking.engine.masked.run import run_masked
from pcdyn.spiking.engine.outcome import Simulation
from pcdyn.spiking.engine.step.recording import RASTER_STEPS
from pcdyn.spiking.members import named
from pcdyn.spiking.neurons import AbstractNeuron

NoteEngine = Callable[[str], None]
"""Is told the name of the engine that ran. A function and its custom derivative must return
alike, but may use different engines, so the name cannot be one of their results."""


def advance(simulation: Simulation, plan: Plan) -> tuple[Outcome, str]:
    """Run a circuit, and name the engine. What the kernel cannot take goes to the masked one."""
    engines: list[str] = []
    run = _differentiable_run if is_traced(simulation) else _run
    outcome = run(simulation, plan=plan, note_engine=engines.append)
    return outcome, engines[0]


def _run(
    simulation: Simulation, *, plan: Plan, note_engine: NoteEngine = lambda name: None
) -> Outcome:
    prepared = _prepare_kernel(simulation, plan)
    if prepared is None:
        note_engine("masked")
        return run_masked(simulation, plan)
    note_engine("events")
    return run_in_kernel(simulation, plan, prepared)


def _prepare_kernel(simulation: Simulation, plan: Plan) -> Prepared | None:
    """The kernel for a run, or None if the run needs the masked engine."""
    if plan.stepping.masked:
        return None
    prepared = prepare(simulation, plan.stepping)
    if isinstance(prepared, str):
        pass_over_kernel(prepared, plan.needs_kernel)
        return None
    return prepared


_differentiable_run = eqx.filter_custom_jvp(_run)


@_differentiable_run.def_jvp
def _run_with_tangents(
    primals: tuple[Simulation], tangents: tuple[Any], *, plan: Plan, note_engine: NoteEngine
) -> tuple[Outcome, Outcome]:
    (simulation,) = primals
    (tangent,) = tangents
    quiet = dataclasses.replace(plan, report=QUIET)  # Only the run itself shows its progress.
    if _needs_tangents_of_spikes(simulation, tangent) or _prepare_kernel(simulation, plan) is None:
        note_engine("masked")
        if not plan.throw:
            trial = run_masked(without_derivatives(simulation), quiet)
            tangent = zero_unless(trial.diagnosis.succeeded, tangent)
        run = partial(run_masked, plan=plan)
        outcome, outcome_tangent = eqx.filter_jvp(run, primals, (tangent,))
    else:
        outcome, engine = advance(simulation, plan)
        note_engine(engine)
        if not plan.throw:
            tangent = zero_unless(outcome.diagnosis.succeeded, tangent)
        forward = partial(_run, plan=quiet)
        reverse = partial(_replay, plan=quiet)
        outcome_tangent = tangent_by_mode(forward, reverse, simulation, tangent, outcome)

    if simulation.surrogate_width is None:
        # With the spike times held, a count's derivative would be a misleading 0.
        for name in named(simulation.circuit.parts, AbstractNeuron):
            path = f"{name}.spikes"
            if path in outcome.recordings:
                undefined = undefined_tangent(path, outcome.recordings[path], tangent)
                outcome_tangent.recordings[path] = undefined
    return outcome, outcome_tangent


def _needs_tangents_of_spikes(simulation: Simulation, tangent: Any) -> bool:
    """Whether silence has a derivative too, which the kernel would never visit."""
    if simulation.surrogate_width is not None:
        return True
    of_events = [
        tangent.inputs[name] for name, given in simulation.inputs.items() if given.event_channels
    ]
    return bool(jax.tree.leaves(of_events))


def _replay(simulation: Simulation, plan: Plan) -> Outcome:
    """The kernel's run in a form that JAX can reverse, which the kernel's loops are not.

    The masked engine is told which neurons fire, since its own spikes could differ by rounding.
    """
    raster_plan = dataclasses.replace(
        plan,
        stepping=dataclasses.replace(plan.stepping, record=(), records_raster=True),
        steps=math.ceil(plan.steps / RASTER_STEPS) * RASTER_STEPS,
        stride=RASTER_STEPS,
        chosen=None,
    )
    rasters = _run(without_derivatives(simulation), plan=raster_plan).recordings
    return run_masked(simulation, plan, rasters)
