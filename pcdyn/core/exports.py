"""A run as pandas, xarray and Neo have it. The methods of `Result` document each."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pcdyn.core.errors import InputError, import_extra
from pcdyn.core.trains import TIMES, Run, listed_spikes, members, populations, trains_of

if TYPE_CHECKING:
    import pandas as pd

Shape = tuple[int, ...]

# A circuit's times are rounded to this many decimals of a ms, far below any step.
_TIME_DECIMALS = 9


def to_pandas(run: Run) -> "pd.DataFrame":
    """A column for each unit of each recording or, with only lists of spikes, a row for each."""
    import pandas as pd

    if run.ts.ndim != 1:
        raise InputError("This is a batch of runs. Pick one with jax.tree.map, then convert.")
    if run.spikes and not run.recordings:
        return _spike_table(run)

    columns = {}
    for path, recording in run.recordings.items():
        values = np.asarray(recording)
        for unit in np.ndindex(values.shape[1:]):
            label = f"{path}{list(unit)}" if unit else path
            columns[label] = values[:, *unit]
    return pd.DataFrame(columns, index=pd.Index(np.asarray(run.ts), name="time"))


def _spike_table(run: Run) -> "pd.DataFrame":
    import pandas as pd

    tables = {}
    for path in run.spikes:
        name = path.removesuffix(TIMES)
        times, neurons = listed_spikes(run, name)
        tables[name] = pd.DataFrame({"time": times, "neuron": neurons})
    return pd.concat(tables, names=["population"]).reset_index(0).set_index("time")


class _Variable(NamedTuple):
    """A variable or a coordinate, in the order in which xarray takes its parts."""

    axes: list[str]
    values: np.ndarray
    attributes: dict[str, str] | None = None


def to_xarray(run: Run, sweep: dict[str, Any]) -> Any:
    """A dataset whose outer axes are those of the batch, named and labelled by `sweep`."""
    import xarray

    runs = members(run)
    batch_shape = run.ts.shape[:-1]
    sweep = _checked_sweep(sweep, batch_shape)
    batch_axes = list(sweep) or _axis_names("batch", batch_shape)
    time = _time_coordinate(run, batch_axes)
    sample_axis = time.axes[-1]

    variables: dict[str, _Variable] = {}
    unit_shapes = {path: x.shape[run.ts.ndim :] for path, x in run.recordings.items()}
    for path, recording in run.recordings.items():
        axes = [*batch_axes, sample_axis, *_unit_axes(path, unit_shapes)]
        variables[path] = _Variable(axes, np.asarray(recording))

    for path in run.spikes:
        name = path.removesuffix(TIMES)
        times, neurons = zip(*(listed_spikes(member, name) for member in runs), strict=True)
        axes = [*batch_axes, f"{name}_spike"]
        variables[path] = _Variable(axes, _padded(times, batch_shape, np.nan), time.attributes)
        variables[f"{name}.spike_neurons"] = _Variable(axes, _padded(neurons, batch_shape, -1))

    _require_free_names(batch_axes, variables)
    return xarray.Dataset(variables, sweep | {"time": time})


def _checked_sweep(sweep: dict[str, Any], batch_shape: Shape) -> dict[str, Any]:
    """The swept values as arrays. If there are any, there must be one for each axis."""
    arrays = {name: np.asarray(values) for name, values in sweep.items()}
    shapes = [values.shape for values in arrays.values()]
    if arrays and shapes != [(length,) for length in batch_shape]:
        raise InputError(
            f"The batch of runs has shape {batch_shape}, but the values of {list(arrays)} have "
            f"shapes {shapes}. Give one list for each vmap, the outermost first."
        )
    return arrays


def _time_coordinate(run: Run, batch_axes: list[str]) -> _Variable:
    """The axis "time" if all runs share their times, or else their times along "sample"."""
    ts = np.asarray(run.ts)
    attributes = {}
    dt = run.state.dt
    if dt is not None:
        attributes = {"units": "ms"}
        # So that sel(time=0.3) finds the third step of 0.1.
        steps = np.round(ts.astype(float) / dt)
        ts = np.round(steps * dt, _TIME_DECIMALS)

    of_first_run = ts[(0,) * len(batch_axes)]
    if (ts == of_first_run).all():
        return _Variable(["time"], of_first_run, attributes)
    return _Variable([*batch_axes, "sample"], ts, attributes)


def _unit_axes(path: str, unit_shapes: dict[str, Shape]) -> list[str]:
    """A recording's axes after time. A part's recordings share them if they have one shape."""
    part = path.partition(".")[0]
    shape = unit_shapes[path]
    of_part = [other for key, other in unit_shapes.items() if key.startswith(f"{part}.")]
    is_shared = all(other in (shape, ()) for other in of_part)
    return _axis_names(f"{part if is_shared else path}_unit", shape)


def _axis_names(name: str, shape: Shape) -> list[str]:
    """The name itself for one axis, and name_0, name_1, … for several."""
    if len(shape) == 1:
        return [name]
    return [f"{name}_{axis}" for axis in range(len(shape))]


def _padded(rows: Sequence[np.ndarray], batch_shape: Shape, fill: float) -> np.ndarray:
    """A row of its own length from each run, as one array."""
    length = max(len(row) for row in rows)
    padded = [np.pad(row, (0, length - len(row)), constant_values=fill) for row in rows]
    return np.reshape(padded, (*batch_shape, length))


def _require_free_names(batch_axes: list[str], variables: dict[str, _Variable]) -> None:
    """Refuse a sweep that has the name of a variable or of another axis."""
    taken = {"time", *variables}
    for variable in variables.values():
        taken.update(variable.axes[len(batch_axes) :])
    for name in batch_axes:
        if name in taken:
            raise InputError(f'The dataset has a "{name}" already. Give the sweep another name.')


def to_neo(run: Run, population: str | None) -> list[Any]:
    """A `neo.SpikeTrain` for each neuron of one population, or of all that were recorded."""
    neo = import_extra("neo", "neo")
    names = populations(run) if population is None else [population]

    exported = []
    for name in names:
        trains = trains_of(run, name)
        if trains.step is None:
            raise InputError(
                f'The spikes of "{name}" are summed over several steps, so their times are lost. '
                f'Pass record="{name}.spike_times".'
            )
        start, stop = trains.boundaries
        for neuron, times in enumerate(trains.by_neuron()):
            train = neo.SpikeTrain(times, stop, "ms", t_start=start, population=name, neuron=neuron)
            exported.append(train)
    return exported
