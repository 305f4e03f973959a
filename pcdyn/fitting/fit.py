"""Fitting any model's named parameters to data."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax

from pcdyn.core.compiling import trace_hash
from pcdyn.core.continuous.stiffness import explicit_first
from pcdyn.core.errors import InputError, SimulationError, unknown
from pcdyn.core.model import AbstractModel, AbstractSteppedModel
from pcdyn.fitting.coordinates import Coordinates
from pcdyn.fitting.experiment import By, levels_by, recordings
from pcdyn.fitting.optimisers import Optimum, Status, gradient_descent, least_squares
from pcdyn.fitting.posing import Posed, as_conditions, free_parameters, pose, unbatched
from pcdyn.fitting.problem import READOUT, Loss, Problem
from pcdyn.fitting.result import MAX_COORDINATES, Fit, has_room_for_jacobian, linearise
from pcdyn.fitting.temperature import check_noise
from pcdyn.fitting.uncertainty import is_used
from pcdyn.predictive.learning import probe_optimizer

Observed = Mapping[str, Any]
Optimiser = Callable[[Coordinates], Optimum]
_OPTIONS = ["state", "dt", "solver", "stepsize_controller", "rtol", "atol", "max_steps"]
_OPTIONS += ["seed", "history", "reset_every", "surrogate", "engine"]


def fit(
    model: AbstractModel | AbstractSteppedModel,
    inputs: Any,
    ts: Any,
    observed: Observed | Sequence[Observed],
    *,
    free: str | Iterable[str] = (),
    separate: str | Iterable[str] = (),
    tied: str | Iterable[str] = (),
    by: By | None = None,
    design: Any = None,
    data: Any = None,
    weights: Mapping[str, float] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    steps: int | None = None,
    batch: bool = False,
    **options: Any,
) -> Fit | Any:
    """Fit named parameters, starting from the model's own values.

    Parameters stay inside their domains. Hierarchies are fitted in float64. Circuits keep JAX's
    precision, so that they fire as they do in `simulate`.

    Example:
        >>> result = fit(model, step, ts, {"u1.state": data}, free=["*.mass", "*.friction"])

    Args:
        model: Anything that `simulate` runs.
        inputs: As for `simulate`, or a list with one entry for each condition.
        ts: The sample times, which may be uneven, or a list of them for each condition. A hierarchy
            starts at 0, or at the first of them if that is earlier.
        observed: Data by recording path, with NaN for a missing sample, and an extra first axis
            for repeated trials. For several conditions, a list of such dictionaries.
        free: The parameters to fit, shared by all conditions. `*` is a wildcard. "gain" and
            "offset" are those of a readout for each observed signal.
        separate: Parameters that take a value in each condition. An input's parameters, named
            like "inputs.on", do unless they are `tied` or in `by`.
        tied: Patterns such as "*.mass", for each of which one number is fitted. Every parameter
            that it matches takes that number, starting from the first one's mean.
        by: Parameters that take a value for each label in a column, or in a list of columns, as in
            ``{"gain": "subject", "u1.friction": "condition"}``.
        design: Those columns, with a row for each condition: a DataFrame, or lists by name.
        data: A long table, with a row for each sample and those columns. `ts`, the values of
            `observed` and any text among the `inputs` are then the names of its columns.
        weights: A factor for the loss of each observed path, such as 1 / its noise variance.
        optimizer: An optax optimiser, in place of Levenberg-Marquardt. It sees coordinates in
            which 1 is a large change, such as a factor e in a mass, so 0.05 is a fair rate.
        loss: With an optimiser: ``loss(predicted, observed)`` for each sample, such as
            `optax.huber_loss`. By default, the squared error.
        steps: The most steps that the optimiser may take: 200 by default, or 1,000 for optax.
        batch: Whether the first axis of all observed data counts independent recordings. Each
            then gets a fit of its own.
        **options: Passed to `simulate`, such as `dt`, `state`, `rtol` or `surrogate`. A model with
            a temperature is fitted by its response without noise, unless `seed` names the path.

    Returns:
        A `Fit`, or with `batch`, a list of them.

    Raises:
        InputError: If an argument cannot be used, or if no free parameter has any gradient.
        SimulationError: If the model cannot be run from its starting values.
    """
    for name in options.keys() - _OPTIONS:
        raise unknown("option", name, [*_OPTIONS, "optimizer", "separate", "weights", "steps"])
    if steps is None:
        steps = 200 if optimizer is None else 1000
    if not isinstance(steps, int | np.integer) or steps < 1:
        raise InputError(f"steps must be a whole number above 0, not {steps!r}.")
    if loss is not None and optimizer is None:
        raise InputError("A loss needs an optimiser too, such as optimizer=optax.lbfgs().")
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(
            f"optimizer must be one of optax's, like optax.adam(0.05), not {optimizer!r}."
        )
    if data is not None and (batch or design is not None):
        raise InputError("A long table holds its own design. Leave out design and batch.")
    x64 = (
        not isinstance(model, AbstractSteppedModel)
        or jax.dtypes.canonicalize_dtype(float) == np.float64
    )
    has_intervals = loss is None and options.get("surrogate") is None

    with jax.enable_x64(x64):
        if data is not None:
            inputs, ts, observed, design = recordings(data, inputs, ts, observed, by or {})
        conditions = as_conditions(model, inputs, ts, observed)
        levels = levels_by(by or {}, design, len(conditions))
        chosen = free_parameters(model, conditions, free, separate, tied, levels)
        free_paths = [path for one in chosen[0] for path in one.targets]
        check_noise(model, free_paths, has_seed=options.get("seed") is not None)
        fits = []
        for own in unbatched(conditions) if batch else [conditions]:
            posed = _with_readout_solved(pose(model, own, *chosen, weights or {}, options))
            optimum = _search(posed, _optimiser(posed, steps, optimizer, loss))
            fits.append(Fit(posed, optimum, x64, has_intervals))
    return fits if batch else fits[0]


def _with_readout_solved(posed: Posed) -> Posed:
    """Start any gains and offsets at their best values, since data can be in any unit."""
    linear = [posed.places[f.path] for f in posed.problem.free if f.targets[0].startswith(READOUT)]
    if not (linear and has_room_for_jacobian(posed)):
        return posed
    here = jax.device_get(_optimiser(posed, -1, None, None)(posed.coordinates).linearised)
    start, places = posed.coordinates.start.copy(), np.concatenate(linear, axis=None)
    if np.isfinite(here.steps + here.jacobian.sum()):
        lengths = np.linalg.norm(here.jacobian[places], axis=1) + 1e-30
        step = np.linalg.lstsq(here.jacobian[places].T / lengths, -here.residuals)[0]
        start[places] += step / lengths
    return posed._replace(coordinates=posed.coordinates._replace(start=start))


def _optimiser(posed: Posed, steps: int, optimizer: Any, loss: Any) -> Optimiser:
    start = posed.coordinates.start
    if optimizer is not None:
        loss = loss or optax.squared_error
        code = trace_hash(lambda o, f, x: (probe_optimizer(o, x), f(x, x)), optimizer, loss, start)
        return lambda space: gradient_descent(posed.problem, space, steps, optimizer, loss, code)
    if not has_room_for_jacobian(posed):
        raise InputError(
            f"{start.size:,} free numbers are too many for Levenberg-Marquardt on these data (at "
            f"most {MAX_COORDINATES}, and 10⁸ with samples). Pass optimizer=optax.adam(0.05)."
        )
    return functools.partial(_levenberg_marquardt, posed.problem, np.asarray(steps))


def _levenberg_marquardt(problem: Problem, steps: Any, space: Coordinates) -> Optimum:
    """Search from `space`, leaving it to the core whether implicit steps are compiled."""

    def search(options: dict[str, Any]) -> Optimum:
        return least_squares(dataclasses.replace(problem, options=options), space, steps)

    def unfinished_steps(found: Optimum) -> float:
        return 0 if int(found.status) == Status.CONVERGED else float(found.linearised.steps)

    leaves = jax.tree.leaves([(stack.ts, stack.inputs) for stack in problem.stacks])
    stops = sum(stacked[0].size for stacked in leaves if eqx.is_array(stacked))
    model = problem.as_run(problem.model)
    return explicit_first(search, unfinished_steps, model, problem.options, stops)


def _search(posed: Posed, optimise: Optimiser) -> Optimum:
    """Optimise, and again from further out where a value was too near 0, or a bound, to move.

    Coordinates take their scale from the start, so an optimiser cannot see that.
    """
    space = posed.coordinates
    best = jax.tree.map(np.asarray, optimise(space))
    _check_start(posed, best)
    for share in (0.25, 0.25, 0.01):
        if not (leap := _unseen_step(posed, best)).any():
            break
        space = space._replace(start=np.where(leap, best.values + share * leap, space.start))
        other = jax.tree.map(np.asarray, optimise(space))
        if other.status < Status.NO_GRADIENT and other.loss < best.loss:
            best = other._replace(steps=best.steps + other.steps)
    return best


def _unseen_step(posed: Posed, at: Optimum) -> np.ndarray:
    """The Gauss-Newton step, for the values that it would move by many times their scale."""
    here, (_, low, high) = at.linearised, posed.coordinates
    if here is None and abs(at.scales).min() < 1e-4 and has_room_for_jacobian(posed):
        here = jax.device_get(linearise(posed.problem, at.values))
    if here is None or at.status == Status.OUT_OF_STEPS:
        return np.zeros_like(at.values)
    lengths = np.linalg.norm(here.jacobian, axis=1)
    used = is_used(here, at.values)
    if (lengths * abs(at.scales) > np.linalg.norm(here.residuals) / 10)[used].all():
        return np.zeros_like(at.values)
    lengths = np.where(used, lengths, np.inf)
    step = np.linalg.lstsq(here.jacobian.T / lengths, -here.residuals, rcond=1e-6)[0] / lengths
    step = np.clip(step, low - at.values, high - at.values)
    matters = (step * np.where(used, lengths, 0)) ** 2 > 1e-2 * np.mean(here.residuals**2)
    return np.where(matters & (abs(step) > 10 * abs(at.scales)), step, 0)


def _check_start(posed: Posed, optimum: Optimum) -> None:
    problem, status = posed.problem, optimum.status
    if status == Status.FAILED_AT_START:
        for *_, one in posed.each():  # Outside compiled code, a run names the cause.
            problem.run(posed.coordinates.start[one.places], one)
        raise SimulationError(
            "The loss or its gradient is not finite at the starting values. "
            "Check the loss and the size of the data, or start elsewhere. Long delays may need "
            "history=4096 or more."
        )
    if status == Status.NO_GRADIENT:
        remedy = "Free other parameters, or observe something that they affect."
        if isinstance(problem.model, AbstractSteppedModel):
            remedy += " Spikes have no exact gradient: surrogate=5.0 (mV) gives a biased one."
        paths = ", ".join(free.path for free in problem.free)
        raise InputError(f"The gradient is identically zero for {paths}. {remedy}")
