"""The two phases in which a PCL column learns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.core.events import Events
from pcdyn.core.inputs import NEVER, AbstractInput
from pcdyn.core.simulate import simulate
from pcdyn.core.stepping import whole_steps
from pcdyn.spiking.calibration import calibrate
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.column import PREDICTIVE
from pcdyn.spiking.neurons import Izhikevich
from pcdyn.spiking.projection import Synapses

INHIBITION: Mapping[str, str] = {
    "local": "simple_local",
    "distant": "simple_distant",
    "top_down": "top_down",
}
"""The projections that inhibit simple cells, by kind. The last two are `PREDICTIVE`."""


def train_column(
    column: Circuit,
    events: AbstractInput,
    second: AbstractInput | None = None,
    *,
    duration: float | tuple[float, float] | None = None,
    reset_every: float | None = None,
    dt: float = 0.5,
    progress: bool = False,
) -> Circuit:
    """A copy of a column, with the weights that it learns in two phases.

    First the features learn, without the `PREDICTIVE` inhibition. Then that inhibition alone
    learns. A phase is skipped if all its projections are frozen or left out.

    Args:
        column: From `column`, or your own circuit with a population named "input".
        events: The input, on channels (y, x, ON/OFF) in row-major order. For Izhikevich relays,
            `Events` become the pulses that fire them.
        second: The input in the second phase. By default, `events` again.
        duration: The length of each phase in ms, or a pair. By default, to the end of the step or
            the sequence that holds the last of the `Events`.
        reset_every: The length of a sequence in ms. All but the weights is reset before each.
        dt: The step in ms.
        progress: Whether to show a progress bar for each phase.
    """
    if not isinstance(column, Circuit):
        raise InputError(f"train_column takes a Circuit first, not a {type(column).__name__}.")
    projections = {name: x for name, x in column.parts.items() if isinstance(x, Synapses)}
    learning = {name for name, x in projections.items() if x.active_rule is not None}
    if not learning:
        raise InputError("Nothing in this column can learn. Give it rules, and do not freeze it.")
    durations: Any = duration if np.iterable(duration) else (duration, duration)
    if len(durations) != 2:
        raise InputError(f"duration must be one time, or one for each phase, not {duration!r}.")
    timing: dict[str, Any] = {"dt": dt, "reset_every": reset_every, "progress": progress}
    early, late = (
        _presentation(column, given, length, dt, reset_every)
        for given, length in zip(
            (events, events if second is None else second), durations, strict=True
        )
    )
    predictive = projections.keys() & PREDICTIVE
    if learning - predictive:
        column = column.learned(simulate(column.without(predictive), **early, **timing).state)
    if learning & predictive:
        features = projections.keys() - predictive
        column = column.learned(simulate(column.freeze(features), **late, **timing).state)
    return column


def _presentation(
    column: Circuit, given: Any, duration: float | None, dt: float, sequence: float | None
) -> dict[str, Any]:
    """The inputs and the duration of a phase."""
    if not 0 < dt < np.inf:
        raise InputError(f"dt must be finite and above 0, but got {dt}.")
    if duration is None:
        if not isinstance(given, Events):
            raise InputError(f"A {type(given).__name__} has no last event. Give duration=....")
        steps = np.asarray(given.steps(dt))
        if steps[0] == NEVER:
            raise InputError("There are no events to learn from.")
        period = max(whole_steps(sequence or dt, dt, "reset_every"), 1)
        duration = (int(steps[steps < NEVER][-1]) // period + 1) * period * dt
    if isinstance(given, Events) and isinstance(column.parts.get("input"), Izhikevich):
        given = calibrate(dt).pulses(given)
    return {"inputs": column.as_inputs({"input": given}), "duration": duration}
