"""The two phases in which a PCL column learns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.core.events import Events
from pcdyn.core.inputs import NEVER, AbstractInput
from pcdyn.core.model import State
from pcdyn.core.simulate import simulate
from pcdyn.core.stepping import whole_steps
from pcdyn.spiking.calibration import calibrate
from pcdyn.spiking.cells import Izhikevich
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.column import PREDICTIVE
from pcdyn.spiking.coupled import Coupled
from pcdyn.spiking.neurons import AbstractNeuron
from pcdyn.spiking.wired import Synapses

INHIBITION: Mapping[str, str] = {
    "local": "simple_local",
    "distant": "simple_distant",
    "top_down": "top_down",
}
"""The projections that inhibit simple cells, by kind. The last two are `PREDICTIVE`."""


class Presentation(NamedTuple):
    """A stretch of input for `train_column`, which can take its input piece by piece.

    Attributes:
        input: The input to the column.
        duration: How long to present it, in ms.
        continues: Whether the cells and the clock go on from where the presentation before left
            them. Otherwise the cells start at rest, at time 0, and only what was learned is kept.
    """

    input: AbstractInput
    duration: float
    continues: bool = False


def train_column(
    column: Circuit,
    events: AbstractInput | Iterable[Presentation],
    second: AbstractInput | Iterable[Presentation] | None = None,
    *,
    duration: float | tuple[float, float] | None = None,
    reset_every: float | None = None,
    dt: float = 0.5,
    progress: bool = False,
    on_presented: Callable[[Circuit, State], None] | None = None,
    state: State | None = None,
    weights_only: bool = False,
) -> Circuit:
    """A copy of a column, with the weights that it learns in two phases.

    First the features learn, without the `PREDICTIVE` inhibition. Then that inhibition alone
    learns. A phase is skipped if all its projections are frozen or left out.

    Args:
        column: From `column`, or your own circuit with a population named "input".
        events: The input, on channels (y, x, ON/OFF) in row-major order. For Izhikevich relays,
            `Events` become the pulses that fire them. Give a long input as a list or a generator
            of `Presentation`s: each is asked for only when the one before has been learned.
        second: The input in the second phase. By default, `events` again.
        duration: The length of each phase in ms, or a pair. By default, to the end of the step or
            the sequence that holds the last of the `Events`. Presentations have their own.
        reset_every: The length of a sequence in ms. All but the weights is reset before each.
        dt: The step in ms.
        progress: Whether to show a progress bar for each phase.
        on_presented: Called after each presentation with the whole column as trained so far, and
            the state of its cells. An input that is not in pieces is one presentation.
        state: What the first presentation goes on from, if it `continues`. To resume training,
            pass the column and the state that `on_presented` got last, and the presentations
            that remain. A phase that is finished has none: `[]`.
        weights_only: Whether to forget what neurons and `Coupled` models learn, each time that the
            cells start at rest and at the end. By default it is kept, as the weights are.
    """
    if not isinstance(column, Circuit):
        raise InputError(f"train_column takes a Circuit first, not a {type(column).__name__}.")
    projections = _projections(column)
    plastic = {name for name, part in projections.items() if part.active_rule is not None}
    if not plastic:
        raise InputError("Nothing in this column can learn. Give it rules, and do not freeze it.")

    predictive = projections.keys() & PREDICTIVE
    features = projections.keys() - predictive
    features_learn = bool(plastic & features)
    predictions_learn = bool(plastic & predictive)

    if second is None:
        if isinstance(events, Iterator) and features_learn and predictions_learn:
            raise InputError("The first phase uses up a generator. Give another as second=....")
        second = events

    # Both inputs are checked now, so that a mistake in the second does not cost a first phase.
    first_duration, second_duration = _phase_durations(duration)
    first_phase = _presentations(column, events, first_duration, dt, reset_every)
    second_phase = _presentations(column, second, second_duration, dt, reset_every)

    trainer = _Trainer(column, state, dt, reset_every, progress, on_presented, weights_only)
    if features_learn:
        trainer.run_phase(trainer.column.without(predictive), first_phase)
    if predictions_learn:
        trainer.run_phase(trainer.column.freeze(features), second_phase)
    return trainer.column


class _Trainer:
    """Runs phases, and collects in `column` what they learn."""

    def __init__(
        self,
        column: Circuit,
        state: State | None,
        dt: float,
        reset_every: float | None,
        progress: bool,
        on_presented: Callable[[Circuit, State], None] | None,
        weights_only: bool,
    ) -> None:
        self.column = column
        self.state = state
        self.dt = dt
        self.reset_every = reset_every
        self.progress = progress
        self.on_presented = on_presented
        self.weights_only = weights_only

    def run_phase(self, learner: Circuit, presentations: Iterable[Presentation]) -> None:
        """Train `learner`, which is the column with some projections left out or frozen."""
        state = None
        for presentation in presentations:
            state = self._present(learner, presentation)
            self.state = state
            learner = _with_learned(learner, state, self.weights_only)
            self.column = _with_learned(self.column, state, self.weights_only)
            if self.on_presented is not None:
                self.on_presented(self.column, state)

        if state is not None:
            checked = self.column.learned(state)  # Checks the weights, once in a phase.
            if not self.weights_only:
                self.column = checked
            self.state = None  # The next phase runs another circuit, which starts at rest.

    def _present(self, learner: Circuit, presentation: Presentation) -> State:
        if not isinstance(presentation, Presentation):
            raise InputError(
                "Give each piece of input as Presentation(input, duration), not as a "
                f"{type(presentation).__name__}."
            )
        run = simulate(
            learner,
            _column_inputs(learner, presentation.input, self.dt),
            duration=presentation.duration,
            dt=self.dt,
            reset_every=self.reset_every,
            state=self.state if presentation.continues else None,
            progress=self.progress,
        )
        return run.state


def _projections(column: Circuit) -> dict[str, Synapses]:
    return {name: part for name, part in column.parts.items() if isinstance(part, Synapses)}


def _with_learned(circuit: Circuit, state: State, weights_only: bool) -> Circuit:
    """As `Circuit.learned`, without checking the weights, which costs more than a short run."""
    if not weights_only and any(map(_learns_more_than_weights, circuit.parts.values())):
        return circuit.learned(state)

    variables = state.variables()
    names = [name for name in _projections(circuit) if f"{name}.weight" in variables]
    weights = [variables[f"{name}.weight"] for name in names]
    return eqx.tree_at(lambda tree: [tree.parts[name].weight for name in names], circuit, weights)


def _learns_more_than_weights(part: Any) -> bool:
    return isinstance(part, Coupled) or (isinstance(part, AbstractNeuron) and bool(part.learned))


def _phase_durations(duration: Any) -> tuple[float | None, float | None]:
    """The duration of each phase, from one for both or from a pair."""
    if not np.iterable(duration):
        return duration, duration
    durations = tuple(duration)
    if len(durations) != 2:
        raise InputError(f"duration must be one time, or one for each phase, not {duration!r}.")
    return durations


def _presentations(
    column: Circuit, given: Any, duration: float | None, dt: float, reset_every: float | None
) -> Iterable[Presentation]:
    """The input of a phase as presentations. A whole input is checked, and becomes one."""
    if not 0 < dt < np.inf:
        raise InputError(f"dt must be finite and above 0, but got {dt}.")

    if isinstance(given, Presentation):
        given = [given]
    if _is_in_pieces(given):
        if duration is not None:
            raise InputError("Each Presentation has its own duration. Leave out duration=....")
        return given

    if duration is None:
        duration = _duration_of_events(given, dt, reset_every)
    checked = _column_inputs(column, given, dt)["input"]
    return [Presentation(checked, duration)]


def _is_in_pieces(given: Any) -> bool:
    """Whether this holds presentations. A list of numbers is a whole input."""
    if isinstance(given, list | tuple):
        return not given or any(isinstance(item, Presentation) for item in given)
    return isinstance(given, Iterator)


def _duration_of_events(given: Any, dt: float, reset_every: float | None) -> float:
    """The time in ms to the end of the step, or of the sequence, that holds the last event."""
    if not isinstance(given, Events):
        raise InputError(f"A {type(given).__name__} has no last event. Give duration=....")
    steps = np.asarray(given.steps(dt))
    if steps[0] == NEVER:
        raise InputError("There are no events to learn from.")

    last_step = int(steps[steps < NEVER][-1])
    sequence_steps = max(whole_steps(reset_every or dt, dt, "reset_every"), 1)
    sequences = last_step // sequence_steps + 1
    return sequences * sequence_steps * dt


def _column_inputs(column: Circuit, given: Any, dt: float) -> dict[str, AbstractInput]:
    """The inputs for `simulate`. Izhikevich relays take pulses of current in place of events."""
    if isinstance(given, Events) and isinstance(column.parts.get("input"), Izhikevich):
        given = calibrate(dt).pulses(given)
    return column.as_inputs({"input": given})
