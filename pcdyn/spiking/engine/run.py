"""The choice of an engine for a run, and for each kind of derivative of it.

| Wanted | Engine |
|---|---|
| A run, its reverse derivative, or its forward derivative with the spikes held | The kernel |
| A forward derivative with a surrogate, or a second one | Masked, replaying the kernel's spikes |
| The reverse derivative of a large, dense batch, if every cell has a slope | The same |
| A derivative by the counts of input events | Masked |
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax

from pcdyn.core.containment import zero_unless
from pcdyn.core.derivatives import Modes, tangent_by_mode, undefined_tangent, without_derivatives
from pcdyn.core.faults import is_traced
from pcdyn.core.progress import QUIET
from pcdyn.core.stepping import Outcome, Plan, pass_over_kernel
from pcdyn.spiking.engine.kernel.run import Prepared, prepare, run_in_kernel
from pcdyn.spiking.engine.masked.matrices import suits_matrix
from pcdyn.spiking.engine.masked.run import run_masked
from pcdyn.spiking.engine.outcome import Simulation
from pcdyn.spiking.engine.step.recording import RASTER_STEPS
from pcdyn.spiking.members import named
from pcdyn.spiking.neurons import AbstractNeuron
from pcdyn.spiking.wired import Synapses

# Beyond both of these, a matrix product over the batch is quicker than the kernel's backward pass.
_MAX_DENSE_SYNAPSES = 1_000_000
_MAX_DENSE_MEMBERS = 64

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
    simulation: Simulation,
    *,
    plan: Plan,
    note_engine: NoteEngine = lambda name: None,
    is_reversible: bool = False,
) -> Outcome:
    prepared = _prepare_kernel(simulation, plan)
    if prepared is None:
        note_engine("masked")
        return run_masked(simulation, plan)
    note_engine("events")
    return run_in_kernel(simulation, plan, prepared, is_reversible)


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
    if _perturbs_events(simulation, tangent) or _prepare_kernel(simulation, plan) is None:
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
        outcome_tangent = tangent_by_mode(_modes(simulation, quiet), simulation, tangent, outcome)

    if simulation.surrogate is None:
        # With the spike times held, a count's derivative would be a misleading 0.
        for name in named(simulation.circuit.parts, AbstractNeuron):
            path = f"{name}.spikes"
            if path in outcome.recordings:
                undefined = undefined_tangent(path, outcome.recordings[path], tangent)
                outcome_tangent.recordings[path] = undefined
    return outcome, outcome_tangent


def _modes(simulation: Simulation, plan: Plan) -> Modes:
    """How to take each kind of derivative of a run in the kernel."""
    replay = partial(_replay, plan=plan)
    forward = partial(_run, plan=plan) if simulation.surrogate is None else replay
    reverse = partial(_run, plan=plan, is_reversible=True)
    max_members = _MAX_DENSE_MEMBERS if _suits_matrix_products(simulation) else math.inf
    return Modes(forward, reverse, replay, max_members)


def _suits_matrix_products(simulation: Simulation) -> bool:
    """Whether the kernel's backward pass would read many dense weights in every step."""
    if simulation.surrogate is None or simulation.surrogate.has_short_reach:
        return False
    parts = simulation.circuit.parts
    n_dense = 0
    for synapses in named(parts, Synapses).values():
        if synapses.active_rule is not None:
            return False  # Each member then has weights of its own.
        if isinstance(parts[synapses.source], AbstractNeuron) and suits_matrix(synapses.wiring):
            n_dense += synapses.wiring.synapses.places
    return n_dense > _MAX_DENSE_SYNAPSES


def _perturbs_events(simulation: Simulation, tangent: Any) -> bool:
    """Whether an input's silence has a derivative too, which the kernel would never visit."""
    of_events = [
        tangent.inputs[name] for name, given in simulation.inputs.items() if given.event_channels
    ]
    return bool(jax.tree.leaves(of_events))


def _replay(simulation: Simulation, plan: Plan) -> Outcome:
    """The kernel's run in a form that JAX can differentiate in any way.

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
