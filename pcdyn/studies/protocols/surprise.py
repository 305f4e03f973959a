"""Whether a surprise signal speeds up re-learning."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, GREY, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import how_often, yes_or_no
from pcdyn.studies.protocols.circuit_protocol import CircuitProtocol
from pcdyn.studies.protocols.common import MS_PER_SECOND
from pcdyn.studies.protocols.figures import make_panels, mark_level, set_titles
from pcdyn.studies.protocols.relearning import or_infinity, stays_positive_from

_RECORD_EVERY_MS = 10.0
_PLOTTED = slice(None, None, 10)  # The figure needs only every tenth sample.
_TRAINING_STREAM = 1
_REVERSAL_STREAM = 3

_COLOURS = {"fixed": GREY, "gated": BLUE, "matched": ORANGE}
_LINE_STYLES = {"fixed": "-", "gated": "-", "matched": "--"}


def surprise_study(seed: int, *, gain: float, window: float, **settings: Any) -> Run:
    """Train, reverse the copied fractions, and re-learn from that one state in three ways.

    The learning rate is "fixed", or "gated" by surprise, or "matched": fixed at the gated rate's
    mean. The run has the seconds that each takes to reverse the weights, or None for never.

    Args:
        seed: Draws the inputs.
        gain: The gain of the surprise signal in the gated run.
        window: The length in ms of the trailing mean in which the weights must have reversed.
        **settings: Those of `CircuitProtocol`.
    """
    protocol = CircuitProtocol(**settings)
    reversal = replace(protocol, fractions=protocol.fractions[::-1], epochs=1)
    if not _RECORD_EVERY_MS <= window <= reversal.epoch:
        raise pc.InputError(f"window must be from {_RECORD_EVERY_MS:g} to {reversal.epoch:g} ms.")

    circuit = protocol.circuit(surprise=True)
    trained_state = protocol.run(circuit, [seed, _TRAINING_STREAM]).state

    def relearn(changes: dict[str, float]) -> pc.Result:
        return reversal.run(
            pc.replace(circuit, changes),
            [seed, _REVERSAL_STREAM],
            trained_state,
            record=("inhibition.weight", "surprise.multiplier"),
            every=_RECORD_EVERY_MS,
        )

    fixed = relearn({})
    gated = relearn({"surprise.gain": gain})
    multiplier = np.asarray(gated["surprise.multiplier"], dtype=float)
    matched = relearn({"inhibition.rule.rate": protocol.rate * multiplier.mean()})

    seconds = np.arange(1, len(multiplier) + 1) * _RECORD_EVERY_MS / MS_PER_SECOND
    window_samples = round(window / _RECORD_EVERY_MS)
    window_ends = seconds[window_samples - 1 :]
    boxcar = np.full(window_samples, 1 / window_samples)

    times = {}
    details = {
        "seconds": seconds[_PLOTTED],
        "multiplier": multiplier[_PLOTTED],
        "ends": window_ends[_PLOTTED],
    }
    for name, result in {"fixed": fixed, "gated": gated, "matched": matched}.items():
        # After the reversal the last target copies most, so its weight should pass the first's.
        weights_mv = np.asarray(result["inhibition.weight"]) / protocol.weight_per_mv
        difference = weights_mv[:, -1] - weights_mv[:, 0]
        trailing_mean = np.convolve(difference, boxcar, "valid")

        times[f"t_{name}"] = stays_positive_from(window_ends, trailing_mean)
        details[name] = trailing_mean[_PLOTTED]
    return times | {"mean_multiplier": multiplier.mean(), "details": details}


def _gated_is_sooner(run: Run, other_key: str) -> bool:
    return or_infinity(run["t_gated"]) < or_infinity(run[other_key])


def _time_or_never(key: str) -> Callable[[Run], float | str]:
    """How a criterion's table shows a time."""
    return lambda run: run[key] or "never"


_SOONER_THAN_FIXED = Criterion(
    "T1",
    "The weights reverse sooner with a rate gated by surprise than with a fixed rate.",
    lambda run: _gated_is_sooner(run, "t_fixed"),
    published="fails (holds in 2 of 3)",
    numbers={"Gated (s)": _time_or_never("t_gated"), "Fixed (s)": _time_or_never("t_fixed")},
)
_SOONER_THAN_MATCHED = Criterion(
    "T2",
    "The weights reverse sooner with the gated rate than with a fixed rate of the same mean.",
    lambda run: _gated_is_sooner(run, "t_matched"),
    published="fails",
    numbers={"Gated (s)": _time_or_never("t_gated"), "Same mean (s)": _time_or_never("t_matched")},
)
_CRITERIA = (_SOONER_THAN_FIXED, _SOONER_THAN_MATCHED)


def _answer(runs: Sequence[Run]) -> str:
    return (
        f"{yes_or_no(runs, *_CRITERIA)}. The gated rate reverses the weights sooner than the fixed "
        f"one {how_often(runs, _SOONER_THAN_FIXED)}, and sooner than a fixed rate of the same mean "
        f"{how_often(runs, _SOONER_THAN_MATCHED)}."
    )


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    end_seconds = details["seconds"][-1]
    figure, axes = make_panels("ac;bc", height=4.2, width_ratios=(5, 3))

    _plot_weight_difference(axes["a"], details)
    axes["a"].sharex(axes["b"])

    axes["b"].plot(details["seconds"], details["multiplier"], color=BLUE, linewidth=0.8)
    mark_level(axes["b"], 1)
    axes["b"].set(xlabel="Time since the reversal (s)", ylabel="Factor on the rate")
    axes["b"].set_xlim(0, end_seconds)

    _plot_times(axes["c"], runs, end_seconds)
    set_titles(
        axes, a="The weights' new order", b="Learning rate in the gated run", c="Re-learning"
    )
    return figure


def _plot_weight_difference(ax: Axes, details: dict[str, np.ndarray]) -> None:
    """The trailing mean of the last weight less the first, in each of the three ways."""
    for name, colour in _COLOURS.items():
        style = _LINE_STYLES[name]
        ax.plot(details["ends"], details[name], style, color=colour, label=name, linewidth=1)
    mark_level(ax, 0)

    bottom, top = ax.get_ylim()
    legend_room = 0.25 * (top - bottom)
    ax.set_ylim(bottom, top + legend_room)
    ax.legend(ncols=3, loc="upper right")
    ax.set(xlabel="Time since the reversal (s)", ylabel="Last − first weight (mV)")


def _plot_times(ax: Axes, runs: Sequence[Run], end_seconds: float) -> None:
    """Each seed's time to reverse and, above the latest possible, how many never do."""
    times = {}
    for name in _COLOURS:
        times[name.capitalize()] = [run[f"t_{name}"] for run in runs]
    pc.plot.per_seed(times, ax, colours=list(_COLOURS.values()))

    top = 1.12 * end_seconds
    for position, column in enumerate(times.values()):
        ax.text(position, top, f"never: {column.count(None)}", ha="center", va="top", fontsize=8)
    ax.set(ylabel="Time to reverse (s)", ylim=(0, top))


SURPRISE = Study(
    name="surprise",
    title="Re-learning with surprise",
    question="When the most and the least predictable neuron swap roles, does a learning rate "
    "gated by surprise reverse their weights sooner?",
    run=surprise_study,
    settings=asdict(CircuitProtocol("izhikevich", epochs=3)) | {"gain": 4.0, "window": 10_000.0},
    measures=(
        Measure("t_fixed", "Time to reverse (s), fixed rate", "15 to 136 in all runs"),
        Measure("t_gated", "Time to reverse (s), gated"),
        Measure("t_matched", "Time to reverse (s), matched mean rate"),
        Measure("mean_multiplier", "Mean multiplier, gated", "0.97–1.00"),
    ),
    answer=_answer,
    criteria=_CRITERIA,
    figure=_figure,
    caption="(a) The trailing mean of the last weight less the first, and (b) the factor on the "
    "learning rate, in the first seed. (c) The time from which that mean stays positive. Each dot "
    "is a seed, and each bar the mean of the seeds that reverse.",
    limits=(
        "The copied fractions sum to the same before and after the reversal, and three neurons "
        "give a noisy rate, so this surprise signal carries little. That does not rule out a "
        "better one.",
        "A seed that never reverses is left out of the mean times, and is slowest in T1 and T2.",
        "No time is shorter than the trailing window, and a tie there does not count as sooner.",
    ),
)
