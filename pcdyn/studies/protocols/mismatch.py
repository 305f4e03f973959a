"""Whether a hierarchy's prediction error, as a third factor, speeds up re-learning."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pcdyn.plot import BLUE, GREEN, GREY, INK, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols import answers
from pcdyn.studies.protocols.figures import entitle, mark_level, panels
from pcdyn.studies.protocols.mismatch_protocol import (
    EVERY,
    Gate,
    Mismatch,
    MismatchProtocol,
)
from pcdyn.studies.protocols.surprise import stays_positive_from

# Each gate's label and colour, and the names of its matched and its shuffled control.
_GATES = {
    "gated": ("Error", BLUE, "matched", "shuffled"),
    "velocity": ("Velocity", ORANGE, "velocity_matched", "velocity_shuffled"),
    "tuned": ("Tuned velocity", GREEN, "tuned_matched", "tuned_shuffled"),
}
_SHOWN = slice(None, None, 5)


def relearning(
    seed: int, *, gain: float, zeta: float, tuned: Sequence[float], **settings: Any
) -> Run:
    """Train, and then from that one state go through both phases under each gate and control."""
    experiment = Mismatch(MismatchProtocol(**settings), seed)
    reversal, courses = experiment.reversal, {"fixed": experiment.fixed()}
    gates = Gate(gain), Gate(gain, zeta), Gate(*tuned)
    for (name, (*_, matched, shuffled)), gate in zip(_GATES.items(), gates, strict=True):
        course = courses[name] = experiment.gated(gate)
        courses[matched] = experiment.fixed(course.multiplier[reversal:].mean(0))
        courses[shuffled] = experiment.shuffled(course)
    courses["steady"] = experiment.fixed(courses["gated"].multiplier[:reversal].mean(0))
    courses["smoothed"] = experiment.smoothed(gates[1])

    seconds = (np.arange(2 * reversal) + 1 - reversal) * EVERY / 1000
    values: dict[str, Any] = {}
    details = {"seconds": seconds[_SHOWN]}
    for name, course in courses.items():
        weights, multiplier = map(np.asarray, course)
        lead = (weights[:, -1] - weights[:, 0]).mean(1)
        values[f"t_{name}"] = stays_positive_from(seconds[reversal:], lead[reversal:])
        values[f"noise_{name}"] = np.sqrt(weights[reversal // 2 : reversal].var(2).mean())
        values[f"tracking_{name}"] = np.sqrt(experiment.tracking_error(course))
        details |= {name: lead[_SHOWN], f"multiplier_{name}": multiplier[_SHOWN, 0]}
        if name in _GATES:
            key = "mean_multiplier" + f"_{name}" * (name != "gated")
            values[key] = multiplier[reversal:].mean()
    return values | {"details": details}


def _below(measure: str, name: str, *others: str) -> Callable[[Run], bool]:
    """Whether a condition has the lowest value. A time of None is never."""

    def test(run: Run) -> bool:
        own, *rest = (run[f"{measure}_{x}"] or math.inf for x in (name, *others))
        return own < min(rest)

    return test


def _beats_controls(code: str, name: str) -> list[Criterion]:
    label, _, matched, shuffled = _GATES[name]
    times = {"Gated": name, "Fixed": "fixed", "Same mean": matched, "Shuffled": shuffled}
    return [
        Criterion(
            f"{code}a",
            f"The {label.lower()} gate re-learns sooner than a fixed rate, a fixed rate with the "
            "same mean, and the same gate shuffled in time.",
            _below("t", *times.values()),
            numbers={f"{text} (s)": f"t_{x}" for text, x in times.items()},
        ),
        Criterion(
            f"{code}b",
            f"While nothing changes, the weights are less noisy under the {label.lower()} gate "
            "than at a fixed rate with the gate's mean after the reversal.",
            _below("noise", name, matched),
            numbers={"Gated (mV)": f"noise_{name}", "Same mean (mV)": f"noise_{matched}"},
        ),
    ]


def _answer(runs: Sequence[Run]) -> str:
    def count(test: Callable[[Run], bool]) -> str:
        return f"{sum(map(test, runs))} of {answers.seeds(runs)}"

    def ratio(measure: str, *names: str) -> str:
        top, bottom = (np.median([x[f"{measure}_{n}"] or math.inf for x in runs]) for n in names)
        return f"{top / bottom:.2f}" if bottom < math.inf else "an unknown number of"

    sooner = _below("t", "gated", "fixed", "matched", "shuffled")
    wins = sum(map(sooner, runs))
    return (
        f"{'Yes' if wins == len(runs) else 'Not always' if wins else 'No'}. A gate from the "
        f"prediction error re-learned sooner than all three controls in {count(sooner)}. While "
        f"nothing changed, its weights had {ratio('noise', 'gated', 'fixed')} times the noise of "
        f"the fixed rate. A massive layer's velocity took {ratio('t', 'velocity', 'gated')} times "
        f"as long as the error, with {ratio('noise', 'velocity', 'gated')} times the noise. A "
        f"massless layer that smooths more gave {ratio('t', 'smoothed', 'gated')} and "
        f"{ratio('noise', 'smoothed', 'gated')}."
    )


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = panels("ac;bc", 4.6, width_ratios=(5, 4))
    seconds = np.asarray(details["seconds"])

    def scatter(name: str, colour: str, marker: str) -> None:
        points = ([run[f"{x}_{name}"] for run in runs] for x in ("noise", "t"))
        axes["c"].plot(*np.array(list(points), float), marker, color=colour, ms=4, mfc="none")

    axes["a"].plot(seconds, details["fixed"], color=GREY, label="Fixed rate")
    scatter("fixed", GREY, "o")
    for name, (label, colour, matched, shuffled) in _GATES.items():
        axes["a"].plot(seconds, details[name], color=colour, label=label)
        axes["b"].plot(seconds, details[f"multiplier_{name}"], color=colour, linewidth=1)
        for condition, marker in zip((name, matched, shuffled), "os^", strict=True):
            scatter(condition, colour, marker)
    for label, marker in zip(("Gate, or fixed rate", "Same mean", "Shuffled"), "os^", strict=True):
        axes["c"].plot([], [], marker, color=INK, ms=4, mfc="none", label=label)
    mark_level(axes["a"], 0, "")
    axes["a"].set(ylabel="$w_3 - w_1$ (mV)", xlim=(seconds[0] / 6, seconds[-1] * 2 / 3))
    axes["a"].legend(loc="lower right")
    axes["b"].set(xlabel="Time since the reversal (s)", ylabel="Factor on learning")
    axes["b"].sharex(axes["a"])
    axes["c"].set(xlabel="Weight noise, unchanged input (mV)", ylabel="Time to re-learn (s)")
    axes["c"].set_ylim(bottom=0)
    axes["c"].legend(loc="upper right")
    entitle(axes, "The weights' new order", "The first group's gate", "Speed against noise")
    return figure


def _measures() -> list[Measure]:
    conditions = {"fixed": "fixed rate"}
    for name, (label, _, matched, shuffled) in _GATES.items():
        gate = f"{label.lower()} gate"
        conditions |= {name: gate, matched: f"{gate}'s mean", shuffled: f"{gate} shuffled"}
    conditions |= {"steady": "error gate's steady mean", "smoothed": "smoothed error gate"}
    return [
        *(Measure(f"t_{x}", f"Time to re-learn (s), {text}") for x, text in conditions.items()),
        *(Measure(f"noise_{x}", f"Weight noise (mV), {text}") for x, text in conditions.items()),
        Measure("mean_multiplier", "Mean factor after the reversal, error gate"),
        Measure("mean_multiplier_velocity", "Mean factor after the reversal, velocity gate"),
        Measure("mean_multiplier_tuned", "Mean factor after the reversal, tuned velocity gate"),
    ]


MISMATCH = Study(
    name="mismatch",
    title="Re-learning with a prediction error",
    question="When the most and the least predictable cells swap roles, does a learning rate "
    "gated by a hierarchy's prediction error re-learn their inhibition sooner, and at what cost "
    "in noise?",
    answer=_answer,
    run=relearning,
    # The tuned gain and damping ratio come from Mismatch(..., seed=0).tune(Gate(1, 1)).
    settings=asdict(MismatchProtocol()) | {"gain": 1.0, "zeta": 1.0, "tuned": (2.16, 2.66)},
    measures=_measures(),
    criteria=(
        *_beats_controls("M1", "gated"),
        *_beats_controls("M2", "velocity"),
        Criterion(
            "M3",
            "At the same gain, the velocity gate is quieter than the error gate, and slower.",
            lambda run: (
                _below("noise", "velocity", "gated")(run) and _below("t", "gated", "velocity")(run)
            ),
            numbers={
                "Noise, velocity (mV)": "noise_velocity",
                "Noise, error (mV)": "noise_gated",
                "Time, velocity (s)": "t_velocity",
                "Time, error (s)": "t_gated",
            },
        ),
        *_beats_controls("M4", "tuned"),
        Criterion(
            "M5",
            "The tuned gate keeps the weights closer to their settled values than either other.",
            _below("tracking", "tuned", "gated", "velocity"),
            numbers={f"{x[0]} (mV)": f"tracking_{name}" for name, x in _GATES.items()},
        ),
    ),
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
