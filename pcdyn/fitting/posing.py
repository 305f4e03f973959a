"""From `fit`'s arguments to a checked problem."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pcdyn.core.arrays import Unit, as_numbers
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import is_traced
from pcdyn.core.inputs import as_input
from pcdyn.core.model import AbstractSteppedModel, State
from pcdyn.core.parameters import parameters
from pcdyn.core.paths import listed, select
from pcdyn.fitting.problem import INPUTS, Condition, Free, Problem

Paths = str | Iterable[str]


def pose(
    model: Any,
    inputs: Any,
    ts: Any,
    observed: Any,
    free: Paths,
    separate: Paths,
    tied: Paths,
    weights: Mapping[str, float],
    options: dict[str, Any],
) -> Problem:
    """Gather the arguments of `fit`, which documents them."""
    if is_traced(model, inputs, ts, observed):
        raise InputError(
            "fit compiles itself, so call it outside jit, vmap and grad. See batch=True."
        )
    if isinstance(observed, list | tuple) and observed:
        inputs = _each(inputs, isinstance(inputs, list | tuple), len(observed), "inputs")
        several = isinstance(ts, list | tuple) and any(np.ndim(row) for row in ts)
        ts = _each(ts, several, len(observed), "ts")
    else:
        inputs, ts, observed = [inputs], [ts], [observed]
    signals = tuple(map(_signals, observed))
    if not isinstance(weights, Mapping):
        raise InputError('weights must be a dictionary by path, as in {"u1.state": 400.0}.')
    for path, weight in weights.items():
        if path not in (known := [p for own in signals for p in own]):
            raise unknown("observed path", path, known)
        if np.ndim(weight) or not 0 < weight < np.inf:
            raise InputError(f"The weight of {path} must be one number above 0, not {weight!r}.")

    if isinstance(model, AbstractSteppedModel):
        # A circuit counts its steps while it is traced, so its times must be constants.
        times = [(row.tobytes(), row.dtype.str) for row in (_series(x, "ts", "ms") for x in ts)]
        inputs = [model.as_inputs(x) for x in inputs]
        if isinstance(state := options.get("state"), State) and state.dt is not None:
            options = options | {"state": dataclasses.replace(state, clock=int(state.clock))}
    else:
        times, inputs = (
            [_series(row, "ts").astype(float) for row in ts],
            [as_input(x) for x in inputs],
        )
    return Problem(
        model=model,
        conditions=tuple(map(Condition, inputs, times)),
        observed=signals,
        weights={path: np.asarray(weight, float) for path, weight in weights.items()},  # pyright: ignore[reportArgumentType]
        options=options,
        free=_free(model, inputs, free, separate, tied),
    )


def _each(value: Any, several: bool, count: int, name: str) -> Sequence[Any]:
    if several and len(value) != count:
        raise InputError(
            f"There are {count} conditions in observed, but {len(value)} in {name}. "
            "Give one for each, or one for all."
        )
    return value if several else [value] * count


def _series(value: Any, name: str, unit: Unit = None, gaps: bool = False) -> np.ndarray:
    if not (numbers := np.asarray(as_numbers(value, name, unit, gaps))).ndim:
        raise InputError(f"{name} must be an array of numbers, with time along an axis.")
    return numbers


def _signals(observed: Any) -> dict[str, Any]:
    if not isinstance(observed, Mapping) or not observed:
        raise InputError('observed must name what was measured, as in {"u1.state": values}.')
    # JAX sorts a dictionary's keys, and residuals keep that order outside compiled code too.
    return {
        path: _series(observed[path], f"The observed {path}", gaps=True).astype(float)
        for path in sorted(observed)
    }


def _free(
    model: Any, inputs: Sequence[Any], free: Paths, separate: Paths, tied: Paths
) -> tuple[Free, ...]:
    known, chosen = parameters(model), {}
    for patterns, is_separate in (free, False), (separate, True):
        for pattern in listed(patterns):
            if isinstance(pattern, str) and pattern.startswith(INPUTS):
                chosen |= _of_inputs(inputs, pattern)
                continue
            for path in select([pattern], known, "parameter"):
                shape = (len(inputs),) * is_separate + known[path].shape
                chosen[path] = Free(path, (path,), shape, is_separate)
    for pattern in listed(tied):
        targets = tuple(select([pattern], known, "parameter"))
        if twice := [
            path for other in chosen.values() for path in other.targets if path in targets
        ]:
            raise InputError(
                f"{twice[0]} is tied by {pattern!r} and also named apart. Name it once."
            )
        chosen[pattern] = Free(pattern, targets, (), separate=False)
    if not chosen:
        raise InputError(
            f'Name the parameters to fit, as in free=["{next(iter(known), "*")}"]. '
            "pcdyn.parameters(model) lists them."
        )
    return tuple(chosen.values())


def _of_inputs(inputs: Sequence[Any], pattern: str) -> dict[str, Free]:
    each, chosen = [parameters({"inputs": x}) for x in inputs], {}
    for path in select(pattern, each[0], "parameter"):
        shape = each[0][path].shape
        if any(path not in own or own[path].shape != shape for own in each):
            raise InputError(
                f"To fit {path}, give every condition an input that has it, in one shape."
            )
        several = len(inputs) > 1
        chosen[path] = Free(path, (path,), (len(inputs),) * several + shape, several)
    return chosen


def take(tree: Any, index: int) -> Any:
    """One member of a batch."""
    return jax.tree.map(lambda x: x[index], tree)


def unbatched(problem: Problem) -> list[Problem]:
    """A problem for each recording along the first axis of the observed data."""
    shapes = [data.shape for data in jax.tree.leaves(problem.observed)]
    if len({shape[0] for shape in shapes}) > 1 or min(map(len, shapes)) < 2 or not shapes[0][0]:
        raise InputError(
            f"With batch=True, all observed data need one first axis for recordings, not {shapes}."
        )
    each = (take(problem.observed, index) for index in range(shapes[0][0]))
    return [dataclasses.replace(problem, observed=observed) for observed in each]


def check_data(problem: Problem) -> None:
    """Refuse observations that cannot be fitted."""
    for observed in problem.observed:
        for path, data in observed.items():
            if np.isinf(data).any():
                raise InputError(f"The observed {path} has infinite values. Mark gaps with NaN.")
            if np.isnan(data).all():
                raise InputError(f"The observed {path} has no samples. Leave it out.")
