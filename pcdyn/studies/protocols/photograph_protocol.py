"""What the studies share in which the small LIF column learns from photographs."""

import numpy as np
from jaxtyping import Shaped

import pcdyn as pc
from pcdyn.studies import Camera

STEP_MS = 0.5


def with_faster_input(column: pc.Circuit, speedup: float) -> pc.Circuit:
    """A copy of a column, whose simple cells learn their input weights so many times faster."""
    path = "input_simple.rule.rate"
    return pc.replace(column, {path: speedup * pc.parameters(column)[path]})


def with_kernels(column: pc.Circuit, projection: str, kernels: np.ndarray) -> pc.Circuit:
    """A copy of a column with other kernels in a projection, in the shape of `Circuit.kernels`."""
    # `pcdyn.column` takes kernels, and lays them out as the flat weights that a projection holds.
    path = f"{projection}.weight"
    weights = pc.parameters(pc.column(weights={projection: kernels}))[path]
    return pc.replace(column, {path: weights})


def count_simple_spikes(
    column: pc.Circuit, events: pc.Events, sequences: int, camera: Camera
) -> Shaped[np.ndarray, "sequences y x features"]:
    """How often each simple cell fires in each of a camera's sequences."""
    result = pc.simulate(
        column,
        events,
        duration=sequences * camera.duration,
        dt=STEP_MS,
        reset_every=camera.duration,
        record="simple.spikes",
        every=camera.duration,
    )
    return np.asarray(result["simple.spikes"])
