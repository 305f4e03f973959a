"""The one entry point that runs every model."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import diffrax
from jaxtyping import ArrayLike

from pcdyn.core import stepping
from pcdyn.core.continuous import run as continuous
from pcdyn.core.continuous.method import ContinuousOptions
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.model import AbstractModel, AbstractSteppedModel, State, as_state
from pcdyn.core.model_input import complete_input
from pcdyn.core.paths import listed
from pcdyn.core.progress import ProgressOption, check_progress
from pcdyn.core.result import Result
from pcdyn.core.run_progress import report_finished
from pcdyn.core.run_times import RunTimes
from pcdyn.core.stepping import SteppedOptions


def simulate(
    model: AbstractModel | AbstractSteppedModel,
    inputs: Any = None,
    *,
    until: ArrayLike | None = None,
    duration: ArrayLike | None = None,
    ts: Any = None,
    every: float | None = None,
    record: str | Iterable[str] | None = None,
    state: State | None = None,
    dt: float | None = None,
    solver: diffrax.AbstractSolver | None = None,
    stepsize_controller: diffrax.AbstractStepSizeController | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int | None = None,
    mode: Literal["reverse", "forward"] = "reverse",
    seed: Any = None,
    history: int | None = None,
    reset_every: float | None = None,
    surrogate: float | Callable[[Any], Any] | None = None,
    engine: Literal["auto", "events", "masked"] = "auto",
    progress: ProgressOption = False,
    max_spikes: int | None = None,
    throw: bool = True,
) -> Result:
    """Run a hierarchy or a circuit. This works under `jit`, `vmap`, `grad` and `jacfwd`.

    Args:
        model: A `Hierarchy`, a `System`, a `Circuit`, or your own `AbstractModel`.
        inputs: An input, a function of time or a constant. A circuit takes a dictionary of them
            by population name, and a hierarchy one by the names that its layers predict. A bare
            input goes to the first population, or to a hierarchy's only input. "cells.dendrite"
            names a port, and events under "cells.spikes" are imposed on the cells.
        until: The time at which to stop.
        duration: How long to run, in place of `until`.
        ts: The times at which to record. The run stops at the last, unless `until` is later.
            A hierarchy without a `state` starts at 0, or at the first of them if that is earlier.
        every: The time between samples. Spikes are summed between samples, never dropped.
        record: The paths to record, such as "u1.state" or "*.spikes". By default a hierarchy
            records its main observables and a circuit records nothing.
        state: The state of an earlier run, to continue from.
        dt: A fixed step. Circuits need one (in ms); hierarchies adapt theirs by default.
        solver: A diffrax solver. Hierarchies default to Tsit5, with implicit steps for tiny
            masses. Circuits take explicit ones, and default to Euler.
        stepsize_controller: Hierarchies: a diffrax controller, in place of `rtol` and `atol`. Its
            steps still end on the input's edges. If it is adaptive, `dt` is its first step.
        adjoint: Hierarchies: diffrax's `RecursiveCheckpointAdjoint`, `ForwardMode` or
            `DirectAdjoint`, in place of `mode`.
        rtol: Hierarchies: the relative tolerance. The default suits JAX's precision.
        atol: Hierarchies: the absolute tolerance.
        max_steps: Hierarchies: the most solver steps to allow.
        mode: "forward" lets `jax.jacfwd` and `jax.jvp` through a hierarchy. Circuits allow
            both kinds of derivative in either mode.
        seed: Picks the Brownian path of a hierarchy with a temperature, or the draws of neurons
            with a `diffusion` or a `hazard`. By default the state's, or 0.
        history: Hierarchies with a delay: how many solver steps to remember. Outside `jit` and
            `vmap`, this grows as needed.
        reset_every: Circuits: reset everything but what is learned at each multiple of this
            time, so that one call runs many sequences.
        surrogate: Circuits: a slope for the threshold, for gradients through spikes. Give a
            `Triangle`, the width in mV of a fast sigmoid, or a function from the distance above
            the threshold to the slope. Without it, gradients are exact with the spikes held.
        engine: Circuits: "events" visits only the synapses of neurons that fired, and "masked"
            visits all. "auto" takes events on a CPU if all code is elementwise.
        progress: True for a progress bar, or a function to call with the steps done and their
            total. A circuit reports as it runs. A hierarchy reports once, at its end.
        max_spikes: Circuits: the room in each "spike_times" under a JAX transformation or on the
            masked engine. By default enough for 100 Hz. Elsewhere a list grows as needed.
        throw: If False, a run that fails, or has a parameter outside its domain, raises nothing.
            Its recordings and variables are NaN, its derivatives are 0, `succeeded` is False and
            `failure` says why. The other members of a `vmap` are not affected.

    Returns:
        The recordings, their times, the final state and the solver's statistics.

    Raises:
        InputError: If an argument cannot be used.
        SimulationError: If the solve fails or becomes unstable, unless `throw` is False.
    """
    times = RunTimes(until, duration, ts, every)
    times.check()
    paths = _as_paths(record)
    if mode not in ("reverse", "forward"):
        raise unknown("mode", mode, ("reverse", "forward"))
    if state is not None:
        state = as_state(state)
    check_progress(progress)
    if not isinstance(throw, bool):
        raise InputError(f"throw must be True or False, not {throw!r}.")

    if isinstance(model, AbstractSteppedModel):
        _refuse_if_given(
            "hierarchies",
            stepsize_controller=stepsize_controller,
            adjoint=adjoint,
            rtol=rtol,
            atol=atol,
            max_steps=max_steps,
            history=history,
        )
        stepped_options = SteppedOptions(
            dt=dt,
            solver=solver,
            reset_every=reset_every,
            surrogate=surrogate,
            seed=seed,
            engine=engine,
            max_spikes=max_spikes,
            progress=progress,
            throw=throw,
        )
        return stepping.integrate(model, inputs, state, times, paths, stepped_options)

    if isinstance(model, AbstractModel):
        _refuse_if_given(
            "circuits",
            engine=None if engine == "auto" else engine,
            reset_every=reset_every,
            surrogate=surrogate,
            max_spikes=max_spikes,
        )
        continuous_options = ContinuousOptions(
            solver=solver,
            controller=stepsize_controller,
            adjoint=adjoint,
            dt=dt,
            rtol=rtol,
            atol=atol,
            max_steps=max_steps,
            seed=seed,
            history=history,
            throw=throw,
        ).checked(model, mode)
        result = continuous.integrate(model, inputs, state, times, paths, continuous_options)
        report_finished(progress, result.stats["steps"])
        return result

    raise InputError(
        f"Cannot simulate a {type(model).__name__}. Put layers in a Hierarchy, and neurons in a "
        "Circuit."
    )


def probe(model: AbstractModel | AbstractSteppedModel, inputs: Any) -> Any:
    """Call all that users may have defined of a model and its inputs, for `trace_hash`."""
    if isinstance(model, AbstractSteppedModel):
        return stepping.probe(model, inputs)
    return continuous.probe(model, complete_input(model, inputs))


def _as_paths(record: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if record is None:
        return None
    if not isinstance(record, Iterable):
        raise InputError(f'record must list paths, such as ["*.spikes"], not {record!r}.')
    return tuple(listed(record))


def _refuse_if_given(family: str, **options: Any) -> None:
    """Refuse any of these options, which belong to the other family of models."""
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name} applies only to {family}. Leave it out.")
