"""What `simulate` returns."""

import math
from collections.abc import Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from pcdyn.core import exports
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Diagnosis, is_traced
from pcdyn.core.model import State
from pcdyn.core.parameters import internal_fields
from pcdyn.core.trains import TIMES, SpikeList, listed_spikes, require_success

if TYPE_CHECKING:
    import neo
    import pandas as pd
    import xarray as xr

_GIB = 2**30
MAX_RECORDING_BYTES = 4 * _GIB


@internal_fields("spikes", "diagnosis")
class Result(eqx.Module):
    """The recordings of one run. Index it by path: ``run["u1.state"]``.

    Attributes:
        ts: The sample times.
        recordings: Each recording under its path, with time as its first axis.
        state: The final state. Pass it to `simulate` to continue.
        stats: What the solver did.
        spikes: The recordings of "spike_times", which `spike_times` reads.
        diagnosis: With ``throw=False``, what `succeeded` and `failure` read.
    """

    ts: Float[Array | np.ndarray, " samples"]
    recordings: dict[str, Array]
    state: State
    stats: dict[str, Any]
    spikes: dict[str, SpikeList] = eqx.field(default_factory=dict)
    diagnosis: Diagnosis | None = None

    @property
    def succeeded(self) -> Bool[Array, "*batch"]:
        """Whether the run reached its end without a fault. Only ``throw=False`` lets it not."""
        if self.diagnosis is None:
            return jnp.ones(self.ts.shape[:-1], bool)
        return self.diagnosis.succeeded

    @property
    def failure(self) -> Any:
        """The cause of a failed run and its remedy, as text. It is None if the run succeeded.

        A batch from `vmap` gives an array of these, with one for each member.
        """
        if is_traced(self.diagnosis):
            raise InputError(
                "failure is text, so it needs a finished run. Return the run from jit or vmap "
                "first. Inside them, use succeeded."
            )
        succeeded = np.asarray(self.succeeded)
        messages = np.full(succeeded.shape, None, object)
        diagnoses = jax.device_get(self.diagnosis)
        for member in map(tuple, np.argwhere(~succeeded)):
            diagnosis = jax.tree.map(itemgetter(member), diagnoses)
            messages[member] = str(diagnosis.exception())
        return messages if messages.ndim else messages.item()

    def __getitem__(self, path: str) -> Array:
        if path in self.recordings:
            return self.recordings[path]
        if path in self.spikes:
            name = path.removesuffix(TIMES)
            raise InputError(f'{path} is a list. Read it with .spike_times("{name}").')
        error = unknown("recording", path, self.recordings)
        raise InputError(f"{error} Choose what to keep with simulate(..., record=[...]).")

    def __contains__(self, path: str) -> bool:
        return path in self.recordings or path in self.spikes

    __iter__ = None  # Python would otherwise iterate by asking for item 0.

    def spike_times(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The time in ms and the neuron of each spike, in order. A time is the end of its step.

        It needs ``record="name.spike_times"``. In a slice, neurons count from its first.
        """
        require_success(self)
        return listed_spikes(self, name)

    def to_pandas(self) -> "pd.DataFrame":
        """A table indexed by time, with a column for each unit of each recording.

        A run that recorded only "spike_times" gives a row for each spike instead.
        """
        return exports.to_pandas(self)

    def to_xarray(self, /, **sweep: Any) -> "xr.Dataset":
        """A dataset with a variable for each recording.

        The recordings of a part share an axis such as "cells_unit" if they have one shape. A list
        of spikes becomes "cells.spike_times" and "cells.spike_neurons", which are padded with NaN
        and -1 in a batch.

        Args:
            **sweep: For a batch from `vmap`, the name and values of each axis, the outermost
                first, as in ``runs.to_xarray(gain=gains)``. By default the axis is "batch".
        """
        return exports.to_xarray(self, sweep)

    def to_neo(self, population: str | None = None) -> "list[neo.SpikeTrain]":
        """A spike train for each neuron, as Elephant takes them. It needs the `neo` extra.

        The run must have recorded "spike_times", or "spikes" at every step. Each train is
        annotated with its `population` and `neuron`.

        Args:
            population: A name or a slice. By default, all whose spikes were recorded.
        """
        return exports.to_neo(self, population)

    def __repr__(self) -> str:
        lines = [f"Result with {self.ts.shape[-1]} samples"]
        lines += [f"  {path}: {x.dtype}{list(x.shape)}" for path, x in self.recordings.items()]
        lines += [f"  {path}: a list" for path in self.spikes]
        lines += [f"  {name} = {value}" for name, value in self.stats.items()]
        if self.diagnosis is not None and eqx.is_array(self.diagnosis.index):
            lines.append(f"  succeeded = {self.succeeded}")
        return "\n".join(lines)


def check_size(samples: int, recorded: Mapping[str, Any]) -> None:
    """Refuse a recording that is too large, given the shape and dtype of one sample of each."""
    sizes = {
        path: samples * math.prod(sample.shape) * sample.dtype.itemsize
        for path, sample in recorded.items()
    }
    total = sum(sizes.values())
    if total > MAX_RECORDING_BYTES:
        largest = max(sizes, key=lambda path: sizes[path])
        raise InputError(
            f"The recordings would take {total / _GIB:,.1f} GiB, most of it for {largest!r}, and "
            f"the limit is {MAX_RECORDING_BYTES / _GIB:g} GiB. Record less, thin with every=..., "
            "or run in pieces with state=...."
        )
