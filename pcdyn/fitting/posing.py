"""From `fit`'s arguments to a checked problem."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from pcdyn.core.arrays import Unit, as_numbers
from pcdyn.core.compiling import trace_hash
from pcdyn.core.continuous.timing import span
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import is_traced
from pcdyn.core.model import AbstractModel, AbstractSteppedModel, State
from pcdyn.core.parameters import Domain, domains, parameters
from pcdyn.core.paths import listed, select
from pcdyn.core.simulate import probe
from pcdyn.fitting.coordinates import Coordinates
from pcdyn.fitting.experiment import Levels
from pcdyn.fitting.problem import INPUTS, READOUT, Conditions, Free, Problem

Paths = str | Iterable[str]


class Condition(NamedTuple):
    """One input, when its response was sampled, and the data by path."""

    inputs: Any
    ts: np.ndarray
    observed: dict[str, np.ndarray]


class Posed(NamedTuple):
    """A problem, and how the user's conditions and parameters lie in it.

    Attributes:
        members: For each stack, the numbers of its conditions.
        places: For each free parameter, where it lies among the values, in the shape to report.
        levels: For each separate one, its labels, and which of them each condition has.
    """

    problem: Problem
    coordinates: Coordinates
    conditions: list[Condition]
    members: list[list[int]]
    places: dict[str, np.ndarray]
    levels: dict[str, Levels]

    def each(self) -> Iterator[tuple[int, int, Conditions]]:
        """Each condition's stack, its row there and its part of it, in the user's order."""
        found = {n: (s, row) for s, own in enumerate(self.members) for row, n in enumerate(own)}
        for stack, row in map(found.get, range(len(found))):  # pyright: ignore[reportGeneralTypeIssues]
            arrays, rest = eqx.partition(self.problem.stacks[stack], eqx.is_array)
            yield stack, row, eqx.combine(jax.tree.map(lambda x, row=row: x[row], arrays), rest)


def as_conditions(model: Any, inputs: Any, ts: Any, observed: Any) -> list[Condition]:
    """One condition or several, as `fit` takes them."""
    if is_traced(model, inputs, ts, observed):
        raise InputError("fit compiles itself, so call it outside jit, vmap and grad.")
    if isinstance(observed, list | tuple) and observed:
        inputs = _each(inputs, isinstance(inputs, list | tuple), len(observed), "inputs")
        several = isinstance(ts, list | tuple) and any(np.ndim(row) for row in ts)
        ts = _each(ts, several, len(observed), "ts")
    else:
        inputs, ts, observed = [inputs], [ts], [observed]
    if isinstance(model, AbstractSteppedModel):
        inputs, ts = map(model.as_inputs, inputs), [_series(row, "ts", "ms") for row in ts]
    else:
        if not isinstance(model, AbstractModel):
            raise InputError(f"Cannot fit a {type(model).__name__}. Give a Hierarchy or a Circuit.")
        inputs, ts = map(model.as_input, inputs), [_series(row, "ts").astype(float) for row in ts]
    if any(row.ndim > 1 or not row.size for row in ts):
        raise InputError("ts must be a list of times, or one list for each condition.")
    if any((np.diff(row) < 0).any() for row in ts):
        raise InputError("ts must increase. Sort the samples, or give each recording its own.")
    return list(map(Condition, inputs, ts, map(_signals, observed)))


def unbatched(conditions: list[Condition]) -> list[list[Condition]]:
    """The conditions of each recording along the first axis of the observed data."""
    shapes = [data.shape for one in conditions for data in one.observed.values()]
    if len({shape[0] for shape in shapes}) > 1 or min(map(len, shapes)) < 2 or not shapes[0][0]:
        raise InputError(
            f"With batch=True, all observed data need one first axis for recordings, not {shapes}."
        )
    return [
        [one._replace(observed={p: x[n] for p, x in one.observed.items()}) for one in conditions]
        for n in range(shapes[0][0])
    ]


def pose(
    model: Any,
    conditions: list[Condition],
    free: tuple[Free, ...],
    levels: dict[str, Levels],
    weights: Mapping[str, float],
    options: dict[str, Any],
) -> Posed:
    """Stack the conditions that can share compiled code, and lay out the free parameters."""
    _check(conditions, weights)
    is_circuit = isinstance(model, AbstractSteppedModel)
    if is_circuit and isinstance(state := options.get("state"), State) and state.dt is not None:
        options = options | {"state": dataclasses.replace(state, clock=int(state.clock))}
    if not is_circuit:  # Inside the fit, times are traced.
        spans = (span(options.get("state"), None, None, one.ts) for one in conditions)
        conditions = [
            x._replace(inputs=x.inputs.over(*y)) for x, y in zip(conditions, spans, strict=True)
        ]
    coordinates, places = _laid_out(model, conditions, free, levels)
    groups: dict[Any, list[int]] = {}
    for number, (inputs, ts, observed) in enumerate(conditions):
        leaves, structure = jax.tree.flatten(inputs)
        kinds = tuple(x.shape if eqx.is_array(x) else x for x in leaves)
        # A circuit counts its steps while it is traced, so its times must be constants.
        times = (ts.tobytes(), ts.dtype.str) if is_circuit else None
        groups.setdefault((times, structure, kinds, tuple(observed)), []).append(number)

    def stacked(times: Any, members: list[int]) -> Conditions:
        inputs, ts, observed = zip(*(conditions[n] for n in members), strict=True)
        own = [
            [x[levels[p].which[n]] if p in levels else x for p, x in places.items()]
            for n in members
        ]
        return Conditions(
            jax.tree.map(lambda *x: np.stack(x) if eqx.is_array(x[0]) else x[0], *inputs),
            times or _padded(ts, [row[-1] for row in ts]),
            np.array(list(map(len, ts))),
            {p: _padded([x[p].ravel() for x in observed], [np.nan] * len(ts)) for p in observed[0]},
            np.array([np.concatenate(parts, axis=None) for parts in own]),
        )

    def shapes(members: list[int]) -> frozenset[Any]:
        own = [conditions[n] for n in members]
        return frozenset((p, x.shape, len(c.ts)) for c in own for p, x in c.observed.items())

    members = list(groups.values())
    problem = Problem(
        model,
        tuple(stacked(key[0], own) for key, own in groups.items()),
        {path: np.asarray(weight, float) for path, weight in weights.items()},  # pyright: ignore[reportArgumentType]
        {n: np.asarray(x) if n in ("rtol", "atol") and x else x for n, x in options.items()},
        free,
        tuple(map(shapes, members)),
        tuple(trace_hash(probe, model, conditions[own[0]].inputs) for own in members),
        _span_of_own_draws(model, conditions, options.get("state")),
    )
    return Posed(problem, coordinates, conditions, members, places, levels)


def _span_of_own_draws(
    model: Any, conditions: list[Condition], state: State | None
) -> tuple[float, float] | None:
    """The `Problem.span`."""
    own = model.own_inputs() if isinstance(model, AbstractModel) else {}
    if not any(given.is_random for given in own.values()):
        return None
    start = min(float(span(state, None, None, one.ts).start) for one in conditions)
    end = max(float(one.ts[-1]) for one in conditions)
    return start, end - start


def free_parameters(
    model: Any,
    conditions: list[Condition],
    free: Paths,
    separate: Paths,
    tied: Paths,
    by: dict[str, Levels],
) -> tuple[tuple[Free, ...], dict[str, Levels]]:
    """What the patterns select, and the levels of those that take several values."""
    count, chosen, levels = len(conditions), {}, {}
    each = Levels(list(range(count)), np.arange(count))
    # Among several conditions, an input's parameters are separate unless they are tied.
    wanted = [(x, each if str(x).startswith(INPUTS) and count > 1 else None) for x in listed(free)]
    wanted += [
        (x, None if str(x).startswith(INPUTS) and count == 1 else each) for x in listed(separate)
    ]
    for pattern, own in [*wanted, *by.items()]:
        for path, (target, shape) in _selected(model, conditions, pattern).items():
            chosen[path], levels[path] = Free(path, (target,), shape, own is not None), own
    for pattern in listed(tied):
        targets = tuple(target for target, _ in _selected(model, conditions, pattern).values())
        if twice := [p for other in chosen.values() for p in other.targets if p in targets]:
            raise InputError(
                f"{twice[0]} is tied by {pattern!r} and also named apart. Name it once."
            )
        chosen[pattern] = Free(pattern, targets, (), separate=False)
    if not chosen:
        raise InputError(
            f'Name the parameters to fit, as in free=["{next(iter(parameters(model)), "*")}"]. '
            "pcdyn.parameters(model) lists them."
        )
    return tuple(chosen.values()), {path: own for path, own in levels.items() if own}


def _selected(model: Any, conditions: list[Condition], pattern: Any) -> dict[str, tuple[str, Any]]:
    """By the name to report, the path and the shape of each parameter that a pattern selects."""
    known, signals = (
        parameters(model),
        sorted({path for one in conditions for path in one.observed}),
    )
    signal, _, name = str(pattern).rpartition(".")
    if name in ("gain", "offset") and signal in ("", *signals) and pattern not in known:
        names = [f"{path}.{name}" for path in signals if signal in ("", path)]
        return {x if len(names) > 1 else pattern: (READOUT + x, ()) for x in names}
    is_input = str(pattern).startswith(INPUTS)
    each = [parameters({"inputs": one.inputs}) for one in conditions] if is_input else [known]
    chosen = {path: (path, each[0][path].shape) for path in select([pattern], each[0], "parameter")}
    for path, shape in chosen.values():
        if any(path not in own or own[path].shape != shape for own in each):
            raise InputError(
                f"To fit {path}, give every condition an input that has it, in one shape."
            )
    return chosen


def _laid_out(
    model: Any, conditions: list[Condition], free: tuple[Free, ...], levels: dict[str, Levels]
) -> tuple[Coordinates, dict[str, np.ndarray]]:
    of_inputs = any(one.path.startswith(INPUTS) for one in free)
    trees = [{"inputs": one.inputs if of_inputs else None} for one in conditions]
    limits, known = domains(model) | domains(trees[0]), parameters(model)
    starts = [known | parameters(tree) for tree in trees]
    rows, places = [], {}
    for path, (first, *_), shape, separate in free:
        firsts = np.unique(levels[path].which, return_index=True)[1] if separate else [0]
        given = [np.asarray(starts[n].get(first, first.endswith("gain")), float) for n in firsts]
        values = np.ravel([x if shape else x.mean() for x in given])
        full, domain = (len(firsts),) * separate + shape, limits.get(first, Domain())
        places[path] = len(rows) + np.arange(math.prod(full)).reshape(full)
        rows += [(value, domain.low, domain.high) for value in values]
    return Coordinates(*np.array(rows).T), places


def _padded(rows: Sequence[np.ndarray], fillers: Sequence[float]) -> np.ndarray:
    table = np.repeat(np.array(fillers, float)[:, None], max(map(len, rows)), axis=1)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return table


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
    data = {p: _series(observed[p], f"The observed {p}", gaps=True) for p in sorted(observed)}
    return {path: x.astype(float) for path, x in data.items()}


def _check(conditions: list[Condition], weights: Any) -> None:
    signals = [pair for one in conditions for pair in one.observed.items()]
    for path, data in signals:
        if np.isinf(data).any():
            raise InputError(f"The observed {path} has infinite values. Mark gaps with NaN.")
        if np.isnan(data).all():
            raise InputError(f"The observed {path} has no samples. Leave it out.")
    if not isinstance(weights, Mapping):
        raise InputError('weights must be a dictionary by path, as in {"u1.state": 400.0}.')
    for path, weight in weights.items():
        if path not in dict(signals):
            raise unknown("observed path", path, dict(signals))
        if np.ndim(weight) or not 0 < weight < np.inf:
            raise InputError(f"The weight of {path} must be one number above 0, not {weight!r}.")
