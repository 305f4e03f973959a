"""The user's inputs, times and data, checked and sorted into conditions."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.core.arrays import Unit, as_numbers
from pcdyn.core.errors import InputError, SimulationError
from pcdyn.core.faults import is_traced
from pcdyn.core.model import AbstractModel, AbstractSteppedModel
from pcdyn.core.trains import TIMES


class Condition(NamedTuple):
    """One input, when its response was sampled, and the data by signal, with NaN for a gap."""

    inputs: Any
    ts: Float[np.ndarray, " times"]
    observed: dict[str, np.ndarray]


def as_conditions(model: Any, inputs: Any, ts: Any, observed: Any) -> list[Condition]:
    """One condition or several, as `fit` takes them."""
    if is_traced(model, inputs, ts, observed):
        raise InputError("fit compiles itself, so call it outside jit, vmap and grad.")
    if not isinstance(model, AbstractModel | AbstractSteppedModel):
        raise InputError(f"Cannot fit a {type(model).__name__}. Give a Hierarchy or a Circuit.")
    if not (isinstance(observed, list | tuple) and observed):
        return [Condition(as_inputs(model, inputs), as_times(model, ts), _as_data(observed))]

    count = len(observed)
    has_several_inputs = isinstance(inputs, list | tuple)
    has_several_times = isinstance(ts, list | tuple) and any(np.ndim(row) for row in ts)
    each_inputs = _one_for_each(inputs, count, "inputs") if has_several_inputs else [inputs] * count
    each_ts = _one_for_each(ts, count, "ts") if has_several_times else [ts] * count
    return [
        Condition(as_inputs(model, own_inputs), as_times(model, own_ts), _as_data(data))
        for own_inputs, own_ts, data in zip(each_inputs, each_ts, observed, strict=True)
    ]


def as_inputs(model: Any, inputs: Any) -> Any:
    """One condition's input, as the model takes it."""
    if isinstance(model, AbstractSteppedModel):
        return model.as_inputs(inputs)
    return model.as_input(inputs)


def as_times(model: Any, ts: Any) -> Float[np.ndarray, " times"]:
    """One condition's sample times."""
    if isinstance(model, AbstractSteppedModel):
        # Their precision says how far from a whole step they may be, so it is kept.
        times = _as_series(ts, "ts", "ms")
    else:
        times = _as_series(ts, "ts").astype(float)
    if times.ndim > 1 or not times.size:
        raise InputError("ts must be a list of times, or one list for each condition.")
    if (np.diff(times) < 0).any():
        raise InputError("ts must increase. Sort the samples, or give each recording its own.")
    return times


def unbatched(conditions: list[Condition]) -> list[list[Condition]]:
    """The conditions of each recording along the first axis of the observed data."""
    shapes = [data.shape for condition in conditions for data in condition.observed.values()]
    counts = {shape[0] for shape in shapes}
    if len(counts) > 1 or 0 in counts or min(map(len, shapes)) < 2:
        raise InputError(
            f"With batch=True, all observed data need one first axis for recordings, not {shapes}."
        )

    def member(condition: Condition, number: int) -> Condition:
        observed = {name: data[number] for name, data in condition.observed.items()}
        with naming_recording(number):
            return condition._replace(observed=_as_data(observed))

    return [[member(one, number) for one in conditions] for number in range(counts.pop())]


@contextlib.contextmanager
def naming_recording(number: int | None) -> Iterator[None]:
    """Say in which recording of a batch an error arose."""
    try:
        yield
    except (InputError, SimulationError) as error:
        if number is None:
            raise
        raise type(error)(f"Recording {number}: {error}") from None


def signal_names(conditions: list[Condition]) -> list[str]:
    """What was observed in any condition."""
    return sorted({name for condition in conditions for name in condition.observed})


def is_spike_times(path: Any) -> bool:
    """Whether what was observed under this path is a list of spikes, and no sampled signal."""
    return str(path).endswith(TIMES)


def _one_for_each(values: Sequence[Any], count: int, name: str) -> Sequence[Any]:
    if len(values) != count:
        raise InputError(
            f"There are {count} conditions in observed, but {len(values)} in {name}. "
            "Give one for each, or one for all."
        )
    return values


def _as_series(value: Any, name: str, unit: Unit = None, gaps: bool = False) -> np.ndarray:
    numbers = np.asarray(as_numbers(value, name, unit, gaps))
    if not numbers.ndim:
        raise InputError(f"{name} must be an array of numbers, with time along an axis.")
    return numbers


def _as_data(observed: Any) -> dict[str, np.ndarray]:
    if not isinstance(observed, Mapping) or not observed:
        raise InputError('observed must name what was measured, as in {"u1.state": values}.')
    checked = {}
    for name in sorted(observed):
        if is_spike_times(name):  # They are read once the run's steps are known.
            continue
        data = _as_series(observed[name], f"The observed {name}", gaps=True).astype(float)
        if np.isinf(data).any():
            raise InputError(f"The observed {name} has infinite values. Mark gaps with NaN.")
        if np.isnan(data).all():
            raise InputError(f"The observed {name} has no samples. Leave it out.")
        checked[name] = data
    return checked
