"""Whether a hierarchy's prediction error, as a third factor, speeds up re-learning.

Each condition has three keys in a run, such as "t_fixed", "noise_fixed" and "tracking_fixed":

- t: the seconds after the reversal from which the weights stay in their new order, or None;
- noise: the standard deviation of a group's weights while nothing changes, in mV;
- tracking: the root mean square distance of the weights from their settled values, in mV.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcdyn.plot import BLUE, GREEN, GREY, INK, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import how_often, yes_or_no
from pcdyn.studies.protocols.common import MS_PER_SECOND
from pcdyn.studies.protocols.figures import make_panels, mark_level, set_titles
from pcdyn.studies.protocols.mismatch_protocol import (
    RECORD_EVERY_MS,
    Gate,
    Mismatch,
    MismatchProtocol,
    TimeCourse,
)
from pcdyn.studies.protocols.relearning import or_infinity, stays_positive_from

_PLOTTED = slice(None, None, 5)  # The figure needs only every fifth sample.


class _GateKind(NamedTuple):
    """One of the three gates, with the names of the conditions that belong to it.

    Attributes:
        label: Its name for a reader.
        colour: Its colour in the figure.
        gated: The condition in which it gates the learning.
        matched: Its control with a fixed rate, at the gate's mean after the reversal.
        shuffled: Its control with the gate's factors in a random order.
        mean_key: The key in a run of that mean.
    """

    label: str
    colour: str
    gated: str
    matched: str
    shuffled: str
    mean_key: str


_ERROR = _GateKind("Error", BLUE, "gated", "matched", "shuffled", mean_key="mean_multiplier")
_VELOCITY = _GateKind(
    "Velocity",
    ORANGE,
    "velocity",
    "velocity_matched",
    "velocity_shuffled",
    mean_key="mean_multiplier_velocity",
)
_TUNED = _GateKind(
    "Tuned velocity",
    GREEN,
    "tuned",
    "tuned_matched",
    "tuned_shuffled",
    mean_key="mean_multiplier_tuned",
)
_GATE_KINDS = (_ERROR, _VELOCITY, _TUNED)


def mismatch_study(
    seed: int, *, gain: float, zeta: float, tuned: Sequence[float], **settings: Any
) -> Run:
    """Train, and then from that one state go through both phases under each gate and control.

    Args:
        seed: Draws the inputs, and the order in the shuffled controls.
        gain: The gain of the error gate and of the velocity gate, per Hz.
        zeta: The damping ratio of the velocity gate.
        tuned: The gain and the damping ratio of the tuned velocity gate.
        **settings: Those of `MismatchProtocol`.
    """
    experiment = Mismatch(MismatchProtocol(**settings), seed)
    gates = {_ERROR: Gate(gain), _VELOCITY: Gate(gain, zeta), _TUNED: Gate(*tuned)}
    courses = _run_conditions(experiment, gates)

    reversal = experiment.reversal
    reversed_phase = slice(reversal, None)
    late_steady_phase = slice(reversal // 2, reversal)
    # The time of each sample, counted from the reversal.
    seconds = (np.arange(2 * reversal) + 1 - reversal) * RECORD_EVERY_MS / MS_PER_SECOND
    mean_keys = {kind.gated: kind.mean_key for kind in _GATE_KINDS}

    values: dict[str, Any] = {}
    details = {"seconds": seconds[_PLOTTED]}
    for name, course in courses.items():
        weights = np.asarray(course.weights)  # [sample, group, cell]
        multiplier = np.asarray(course.multiplier)  # [sample, group]

        # After the reversal the last group copies most, so its weights should pass the first's.
        difference = (weights[:, -1] - weights[:, 0]).mean(axis=1)
        values[f"t_{name}"] = stays_positive_from(
            seconds[reversed_phase], difference[reversed_phase]
        )

        variance_between_cells = weights[late_steady_phase].var(axis=2)
        values[f"noise_{name}"] = np.sqrt(variance_between_cells.mean())
        values[f"tracking_{name}"] = np.sqrt(experiment.tracking_error(course))
        if name in mean_keys:
            values[mean_keys[name]] = multiplier[reversed_phase].mean()

        details[name] = difference[_PLOTTED]
        details[f"multiplier_{name}"] = multiplier[_PLOTTED, 0]
    return values | {"details": details}


def _run_conditions(experiment: Mismatch, gates: dict[_GateKind, Gate]) -> dict[str, TimeCourse]:
    """The time course of every condition, by its name."""
    reversal = experiment.reversal
    courses = {"fixed": experiment.fixed()}

    for kind, gate in gates.items():
        gated = experiment.gated(gate)
        mean_after_reversal = gated.multiplier[reversal:].mean(axis=0)
        courses[kind.gated] = gated
        courses[kind.matched] = experiment.fixed(mean_after_reversal)
        courses[kind.shuffled] = experiment.shuffled(gated)

    mean_before_reversal = courses[_ERROR.gated].multiplier[:reversal].mean(axis=0)
    courses["steady"] = experiment.fixed(mean_before_reversal)
    courses["smoothed"] = experiment.smoothed(gates[_VELOCITY])
    return courses


def _is_lowest(run: Run, quantity: str, condition: str, *, against: Sequence[str]) -> bool:
    """Whether a condition has a lower "t", "noise" or "tracking" than all the others named."""
    own = or_infinity(run[f"{quantity}_{condition}"])
    return all(own < or_infinity(run[f"{quantity}_{other}"]) for other in against)


def _sooner_than_controls(name: str, kind: _GateKind) -> Criterion:
    controls = ("fixed", kind.matched, kind.shuffled)
    return Criterion(
        name,
        f"The {kind.label.lower()} gate re-learns sooner than a fixed rate, a fixed rate with the "
        "same mean, and the same gate shuffled in time.",
        lambda run: _is_lowest(run, "t", kind.gated, against=controls),
        numbers={
            "Gated (s)": f"t_{kind.gated}",
            "Fixed (s)": "t_fixed",
            "Same mean (s)": f"t_{kind.matched}",
            "Shuffled (s)": f"t_{kind.shuffled}",
        },
    )


def _quieter_than_matched(name: str, kind: _GateKind) -> Criterion:
    return Criterion(
        name,
        f"While nothing changes, the weights are less noisy under the {kind.label.lower()} gate "
        "than at a fixed rate with the gate's mean after the reversal.",
        lambda run: _is_lowest(run, "noise", kind.gated, against=[kind.matched]),
        numbers={"Gated (mV)": f"noise_{kind.gated}", "Same mean (mV)": f"noise_{kind.matched}"},
    )


def _velocity_is_quieter_and_slower(run: Run) -> bool:
    is_quieter = _is_lowest(run, "noise", _VELOCITY.gated, against=[_ERROR.gated])
    is_slower = _is_lowest(run, "t", _ERROR.gated, against=[_VELOCITY.gated])
    return is_quieter and is_slower


def _tuned_tracks_best(run: Run) -> bool:
    return _is_lowest(run, "tracking", _TUNED.gated, against=[_ERROR.gated, _VELOCITY.gated])


_ERROR_GATE_IS_SOONER = _sooner_than_controls("M1a", _ERROR)
_CRITERIA = (
    _ERROR_GATE_IS_SOONER,
    _quieter_than_matched("M1b", _ERROR),
    _sooner_than_controls("M2a", _VELOCITY),
    _quieter_than_matched("M2b", _VELOCITY),
    Criterion(
        "M3",
        "At the same gain, the velocity gate is quieter than the error gate, and slower.",
        _velocity_is_quieter_and_slower,
        numbers={
            "Noise, velocity (mV)": "noise_velocity",
            "Noise, error (mV)": "noise_gated",
            "Time, velocity (s)": "t_velocity",
            "Time, error (s)": "t_gated",
        },
    ),
    _sooner_than_controls("M4a", _TUNED),
    _quieter_than_matched("M4b", _TUNED),
    Criterion(
        "M5",
        "The tuned gate keeps the weights closer to their settled values than either other.",
        _tuned_tracks_best,
        numbers={f"{kind.label} (mV)": f"tracking_{kind.gated}" for kind in _GATE_KINDS},
    ),
)


def _answer(runs: Sequence[Run]) -> str:
    def median(key: str) -> np.floating:
        return np.median([or_infinity(run[key]) for run in runs])

    def ratio(key: str, reference_key: str) -> str:
        if median(reference_key) == math.inf:
            return "an unknown number of"
        return f"{median(key) / median(reference_key):.2f}"

    verdict = yes_or_no(runs, _ERROR_GATE_IS_SOONER, if_mixed="Not always")
    return (
        f"{verdict}. A gate from the prediction error re-learned sooner than all three controls "
        f"{how_often(runs, _ERROR_GATE_IS_SOONER)}. While nothing changed, its weights had "
        f"{ratio('noise_gated', 'noise_fixed')} times the noise of the fixed rate. A massive "
        f"layer's velocity took {ratio('t_velocity', 't_gated')} times as long as the error, with "
        f"{ratio('noise_velocity', 'noise_gated')} times the noise. A massless layer that smooths "
        f"more gave {ratio('t_smoothed', 't_gated')} and {ratio('noise_smoothed', 'noise_gated')}."
    )


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    seconds = np.asarray(details["seconds"])
    figure, axes = make_panels("ac;bc", height=4.6, width_ratios=(5, 4))

    axes["a"].plot(seconds, details["fixed"], color=GREY, label="Fixed rate")
    for kind in _GATE_KINDS:
        axes["a"].plot(seconds, details[kind.gated], color=kind.colour, label=kind.label)
        axes["b"].plot(seconds, details[f"multiplier_{kind.gated}"], color=kind.colour, linewidth=1)

    # The last sixth of the steady phase is shown, and two thirds of the reversed one.
    shown_seconds = (seconds[0] / 6, seconds[-1] * 2 / 3)
    mark_level(axes["a"], 0)
    axes["a"].set(ylabel="$w_3 - w_1$ (mV)", xlim=shown_seconds)
    axes["a"].legend(loc="lower right")
    axes["b"].set(xlabel="Time since the reversal (s)", ylabel="Factor on learning")
    axes["b"].sharex(axes["a"])

    _plot_speed_against_noise(axes["c"], runs)
    set_titles(
        axes, a="The weights' new order", b="The first group's gate", c="Speed against noise"
    )
    return figure


def _plot_speed_against_noise(ax: Axes, runs: Sequence[Run]) -> None:
    """A mark for each seed and condition. Its colour tells the gate, and its shape the control."""
    gated_marker = "o"
    matched_marker = "s"
    shuffled_marker = "^"

    def scatter(condition: str, marker: str, colour: str) -> None:
        # As floats, a time of None becomes NaN, which is not drawn.
        noises = np.array([run[f"noise_{condition}"] for run in runs], float)
        times = np.array([run[f"t_{condition}"] for run in runs], float)
        ax.plot(noises, times, marker, color=colour, markersize=4, markerfacecolor="none")

    def add_to_legend(marker: str, label: str) -> None:
        ax.plot([], [], marker, color=INK, markersize=4, markerfacecolor="none", label=label)

    scatter("fixed", gated_marker, GREY)
    for kind in _GATE_KINDS:
        scatter(kind.gated, gated_marker, kind.colour)
        scatter(kind.matched, matched_marker, kind.colour)
        scatter(kind.shuffled, shuffled_marker, kind.colour)

    add_to_legend(gated_marker, "Gate, or fixed rate")
    add_to_legend(matched_marker, "Same mean")
    add_to_legend(shuffled_marker, "Shuffled")

    ax.set(xlabel="Weight noise, unchanged input (mV)", ylabel="Time to re-learn (s)")
    ax.set_ylim(bottom=0)
    ax.legend(loc="upper right")


def _measures() -> list[Measure]:
    """The time and the noise of every condition, and each gate's mean factor."""
    labels = {"fixed": "fixed rate"}
    mean_factors = []
    for kind in _GATE_KINDS:
        gate = f"{kind.label.lower()} gate"
        labels[kind.gated] = gate
        labels[kind.matched] = f"{gate}'s mean"
        labels[kind.shuffled] = f"{gate} shuffled"
        mean_factors.append(Measure(kind.mean_key, f"Mean factor after the reversal, {gate}"))
    labels["steady"] = "error gate's steady mean"
    labels["smoothed"] = "smoothed error gate"

    times = []
    noises = []
    for condition, label in labels.items():
        times.append(Measure(f"t_{condition}", f"Time to re-learn (s), {label}"))
        noises.append(Measure(f"noise_{condition}", f"Weight noise (mV), {label}"))
    return times + noises + mean_factors


MISMATCH = Study(
    name="mismatch",
    title="Re-learning with a prediction error",
    question="When the most and the least predictable cells swap roles, does a learning rate "
    "gated by a hierarchy's prediction error re-learn their inhibition sooner, and at what cost "
    "in noise?",
    answer=_answer,
    run=mismatch_study,
    # The tuned gain and damping ratio come from Mismatch(..., seed=0).tune(Gate(1, 1)).
    settings=asdict(MismatchProtocol()) | {"gain": 1.0, "zeta": 1.0, "tuned": (2.16, 2.66)},
    measures=_measures(),
    criteria=_CRITERIA,
    figure=_figure,
    caption="(a) The third group's mean weight less the first's, and (b) the factor on the first "
    "group's learning, in the first seed. (c) Each mark is a seed, in the colours of (a). Lower is "
    "quicker, and further left is quieter. Weight noise is the spread between a group's cells.",
    limits=(
        "The reversal changes each group's rate by several Hz. A change that left the rates alone "
        "would not open this gate.",
        "The gate is the size of the error, whatever its sign, and one gate serves 40 cells.",
        "The mean rate is matched over the reversed phase, for each group. A longer phase would "
        "bring it closer to the fixed rate.",
        "Friction × velocity is the error smoothed over mass / friction, which a massless layer "
        "can match. The massless gate was not tuned, so nothing here shows that mass helps.",
    ),
)
