"""Results as xarray and Neo have them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pcdyn.core.errors import InputError, import_extra
from pcdyn.core.trains import members, populations, trains_of

if TYPE_CHECKING:
    from pcdyn.core.result import Result


def to_xarray(run: "Result", sweep: dict[str, Any]) -> Any:
    """See `Result.to_xarray`."""
    xarray, runs, batch = import_extra("xarray", "xarray"), members(run), run.ts.shape[:-1]
    sweep = {name: np.asarray(values) for name, values in sweep.items()}
    if sweep and (shapes := [x.shape for x in sweep.values()]) != [(n,) for n in batch]:
        raise InputError(
            f"The batch of runs has shape {batch}, but the values of {list(sweep)} have shapes "
            f"{shapes}. Give one list for each vmap, the outermost first."
        )
    outer = list(sweep) or _axes("batch", batch)

    ts, dt = np.asarray(run.ts), run.state.dt
    unit = {} if dt is None else {"units": "ms"}
    if dt is not None:  # So that sel(time=0.3) finds the third step of 0.1.
        ts = np.round(np.round(ts.astype(float) / dt) * dt, 9)
    first = ts[(0,) * len(batch)]
    along = "time" if (ts == first).all() else "sample"
    time = (along, first, unit) if along == "time" else ([*outer, along], ts, unit)

    shapes = {path: x.shape[ts.ndim :] for path, x in run.recordings.items()}
    variables: dict[str, Any] = {}
    for path, shape in shapes.items():
        part = path.partition(".")[0]
        is_shared = all(x in (shape, ()) for p, x in shapes.items() if p.startswith(f"{part}."))
        units = _axes(f"{part if is_shared else path}_unit", shape)
        variables[path] = [*outer, along, *units], np.asarray(run[path])
    for name in (path.removesuffix(".spike_times") for path in run.spikes):
        times, neurons = zip(*(x.spike_times(name) for x in runs), strict=True)
        axes = [*outer, f"{name}_spike"]
        variables[f"{name}.spike_times"] = axes, _padded(times, batch, np.nan), unit
        variables[f"{name}.spike_neurons"] = axes, _padded(neurons, batch, -1)
    inner = {axis for axes, *_ in variables.values() for axis in axes[len(outer) :]}
    for name in {"time", *inner, *variables}.intersection(outer):
        raise InputError(f'The dataset has a "{name}" already. Give the sweep another name.')
    return xarray.Dataset(variables, sweep | {"time": time})


def _axes(name: str, shape: tuple[int, ...]) -> list[str]:
    return [name] if len(shape) == 1 else [f"{name}_{k}" for k in range(len(shape))]


def _padded(rows: tuple[np.ndarray, ...], batch: tuple[int, ...], fill: float) -> np.ndarray:
    length = max(map(len, rows))
    padded = [np.pad(row, (0, length - len(row)), constant_values=fill) for row in rows]
    return np.reshape(padded, (*batch, length))


def to_neo(run: "Result", population: str | None) -> list[Any]:
    """See `Result.to_neo`."""
    neo, found = import_extra("neo", "neo"), []
    for name in populations(run) if population is None else [population]:
        trains = trains_of(run, name)
        if trains.step is None:
            raise InputError(
                f'The spikes of "{name}" are summed over several steps, so their times are lost. '
                f'Pass record="{name}.spike_times".'
            )
        start, stop = trains.edges
        found += [
            neo.SpikeTrain(own, stop, "ms", t_start=start, population=name, neuron=k)
            for k, own in enumerate(trains.by_neuron())
        ]
    return found
