"""Fitting any model's named parameters to data."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import ArrayLike

from pcdyn.core.errors import InputError, SimulationError, unknown
from pcdyn.core.model import AbstractModel, AbstractSteppedModel
from pcdyn.fitting.optimisers import Outcome, Status, gradient_descent, levenberg_marquardt
from pcdyn.fitting.posing import check_data, pose, take, unbatched
from pcdyn.fitting.problem import Loss, Problem
from pcdyn.fitting.result import MOST_COORDINATES, Fit, has_room_for_jacobian

Observed = Mapping[str, ArrayLike]
_OPTIONS = [
    "state",
    "dt",
    "solver",
    "rtol",
    "atol",
    "max_steps",
    "reset_every",
    "surrogate",
    "engine",
]


def fit(
    model: AbstractModel | AbstractSteppedModel,
    inputs: Any,
    ts: Any,
    observed: Observed | Sequence[Observed],
    *,
    free: str | Iterable[str] = (),
    separate: str | Iterable[str] = (),
    tied: str | Iterable[str] = (),
    weights: Mapping[str, float] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    steps: int | None = None,
    batch: bool = False,
    **options: Any,
) -> Fit | list[Fit]:
    """Fit named parameters, starting from the model's own values.

    Parameters stay inside their domains. Hierarchies are fitted in float64. Circuits keep JAX's
    precision, so that they fire as they do in `simulate`.

    Example:
        >>> result = fit(model, step, ts, {"u1.state": data}, free=["*.mass", "*.friction"])

    Args:
        model: Anything that `simulate` runs.
        inputs: As for `simulate`, or a list with one entry for each condition.
        ts: The sample times, which may be uneven, or a list of them for each condition.
        observed: Data by recording path, with NaN for a missing sample, and an extra first axis
            for repeated trials. For several conditions, a list of such dictionaries.
        free: The parameters to fit, shared by all conditions. `*` is a wildcard.
        separate: Parameters that take a value in each condition. An input's parameters, named
            like "inputs.on", always do.
        tied: Patterns such as "*.mass", for each of which one number is fitted. Every parameter
            that it matches takes that number, starting from the first one's mean.
        weights: A factor for the loss of each observed path, such as 1 / its noise variance.
        optimizer: An optax optimiser, in place of Levenberg-Marquardt. It sees coordinates in
            which 1 is a large change, such as a factor e in a mass, so 0.05 is a fair rate.
        loss: With an optimiser: ``loss(predicted, observed)`` for each sample, such as
            `optax.huber_loss`. By default, the squared error.
        steps: The most steps that the optimiser may take: 200 by default, or 1,000 for optax.
        batch: Whether the first axis of all observed data counts independent recordings. Each
            then gets a fit of its own.
        **options: Passed to `simulate`, such as `dt`, `state`, `rtol` or `surrogate`.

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
    x64 = (
        not isinstance(model, AbstractSteppedModel)
        or jax.dtypes.canonicalize_dtype(float) == np.float64
    )
    least_squares = loss is None and options.get("surrogate") is None

    with jax.enable_x64(x64):
        problem = pose(model, inputs, ts, observed, free, separate, tied, weights or {}, options)
        problems = unbatched(problem) if batch else [problem]
        for one in problems:
            check_data(one)
        if optimizer is not None:
            loss = loss or optax.squared_error
            outcomes = [gradient_descent(one, optimizer, loss, steps) for one in problems]
        elif not has_room_for_jacobian(problems[0]):
            raise InputError(
                f"{problem.size:,} free numbers are too many for Levenberg-Marquardt on these data "
                f"(at most {MOST_COORDINATES}, and 10⁸ with samples). "
                "Pass optimizer=optax.adam(0.05)."
            )
        elif batch:
            stacked = jax.device_get(_solve_each(problem, np.int32(steps)))
            outcomes = [take(stacked, index) for index in range(len(problems))]
        else:
            outcomes = [jax.tree.map(np.asarray, _solve(problem, np.int32(steps)))]
        for one, outcome in zip(problems, outcomes, strict=True):
            _check_start(one, outcome)
    fits = [Fit(p, o, x64, least_squares) for p, o in zip(problems, outcomes, strict=True)]
    return fits if batch else fits[0]


_solve = eqx.filter_jit(levenberg_marquardt)


@eqx.filter_jit
def _solve_each(problem: Problem, steps: Any) -> Outcome:
    # One after another, and not by vmap, so that each recording takes only the steps it needs.
    def solve(observed: Any) -> Outcome:
        return levenberg_marquardt(dataclasses.replace(problem, observed=observed), steps)

    return jax.lax.map(solve, problem.observed)


def _check_start(problem: Problem, outcome: Outcome) -> None:
    status = int(outcome.status)
    if status == Status.FAILED_AT_START:
        for index in range(len(problem.conditions)):
            problem.run(outcome.values, index)  # Outside compiled code, this names the cause.
        raise SimulationError(
            "The loss or its gradient is not finite at the starting values. "
            "Check the loss and the size of the data, or start elsewhere."
        )
    if status == Status.NO_GRADIENT:
        remedy = "Free other parameters, or observe something that they affect."
        if isinstance(problem.model, AbstractSteppedModel):
            remedy += " Spikes have no exact gradient: surrogate=5.0 (mV) gives a biased one."
        paths = ", ".join(free.path for free in problem.free)
        raise InputError(f"The gradient is identically zero for {paths}. {remedy}")
