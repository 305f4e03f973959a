"""Whether a surprise signal speeds up re-learning."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, GREY, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import how_often, whether
from pcdyn.studies.protocols.circuit_protocol import CircuitProtocol
from pcdyn.studies.protocols.figures import entitle, mark_level, panels

_EVERY_MS = 10.0
_SHOWN = slice(None, None, 10)
_COLOURS = {"fixed": GREY, "gated": BLUE, "matched": ORANGE}


def stays_positive_from(ts: np.ndarray, values: np.ndarray) -> float | None:
    """The earliest time from which the values stay above 0, or None if they end at or below it."""
    first = np.flatnonzero(values <= 0).max(initial=-1) + 1
    return float(ts[first]) if first < len(ts) else None


def relearning(seed: int, *, gain: float, window: float, **settings: Any) -> Run:
    """Train, reverse the copied fractions, and re-learn from that one state in three ways."""
    protocol = CircuitProtocol(**settings)
    reversal = replace(protocol, fractions=protocol.fractions[::-1], epochs=1)
    if not _EVERY_MS <= window <= reversal.epoch:
        raise pc.InputError(f"window must be from {_EVERY_MS:g} to {reversal.epoch:g} ms.")
    circuit = protocol.circuit(surprise=True)
    trained = protocol.run(circuit, [seed, 1]).state

    def relearn(changes: dict[str, float]) -> pc.Result:
        record = ("inhibition.weight", "surprise.multiplier")
        changed = pc.replace(circuit, changes)
        return reversal.run(changed, [seed, 3], trained, record=record, every=_EVERY_MS)

    runs = {"fixed": relearn({}), "gated": relearn({"surprise.gain": gain})}
    multiplier = np.asarray(runs["gated"]["surprise.multiplier"], dtype=float)
    runs["matched"] = relearn({"inhibition.rule.rate": protocol.rate * multiplier.mean()})

    samples = round(window / _EVERY_MS)
    seconds = np.arange(1, len(multiplier) + 1) * _EVERY_MS / 1000
    ends = seconds[samples - 1 :]
    values: dict[str, Any] = {}
    details = {"seconds": seconds[_SHOWN], "multiplier": multiplier[_SHOWN], "ends": ends[_SHOWN]}
    for name, run in runs.items():
        weights = np.asarray(run["inhibition.weight"]) / protocol.unit
        lead = np.convolve(weights[:, -1] - weights[:, 0], np.full(samples, 1 / samples), "valid")
        values[f"t_{name}"], details[name] = stays_positive_from(ends, lead), lead[_SHOWN]
    return values | {"mean_multiplier": multiplier.mean(), "details": details}


def _gated_beats(run: Run, other: str) -> bool:
    return (run["t_gated"] or math.inf) < (run[other] or math.inf)


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = panels("ac;bc", 4.2, width_ratios=(5, 3))
    for (name, colour), style in zip(_COLOURS.items(), ("-", "-", "--"), strict=True):
        axes["a"].plot(details["ends"], details[name], style, color=colour, label=name, linewidth=1)
    mark_level(axes["a"], 0, "")
    low, high = axes["a"].get_ylim()
    axes["a"].set_ylim(low, high + 0.25 * (high - low))
    axes["a"].legend(ncols=3, loc="upper right")
    axes["a"].set(xlabel="Time since the reversal (s)", ylabel="Last − first weight (mV)")
    axes["a"].sharex(axes["b"])
    axes["b"].plot(details["seconds"], details["multiplier"], color=BLUE, linewidth=0.8)
    mark_level(axes["b"], 1, "")
    end = details["seconds"][-1]
    axes["b"].set(xlabel="Time since the reversal (s)", ylabel="Factor on the rate", xlim=(0, end))

    never = 1.12 * end
    times = {name.capitalize(): [run[f"t_{name}"] for run in runs] for name in _COLOURS}
    pc.plot.per_seed(times, axes["c"], colours=list(_COLOURS.values()))
    for position, column in enumerate(times.values()):
        label = f"never: {column.count(None)}"
        axes["c"].text(position, never, label, ha="center", va="top", fontsize=8)
    axes["c"].set(ylabel="Time to reverse (s)", ylim=(0, never))
    entitle(axes, "The weights' new order", "Learning rate in the gated run", "Re-learning")
    return figure


def _time(key: str) -> Callable[[Run], Any]:
    return lambda run: run[key] or "never"


_CRITERIA = (
    Criterion(
        "T1",
        "The weights reverse sooner with a rate gated by surprise than with a fixed rate.",
        lambda run: _gated_beats(run, "t_fixed"),
        published="fails (holds in 2 of 3)",
        numbers={"Gated (s)": _time("t_gated"), "Fixed (s)": _time("t_fixed")},
    ),
    Criterion(
        "T2",
        "The weights reverse sooner with the gated rate than with a fixed rate of the same mean.",
        lambda run: _gated_beats(run, "t_matched"),
        published="fails",
        numbers={"Gated (s)": _time("t_gated"), "Same mean (s)": _time("t_matched")},
    ),
)


def _answer(runs: Sequence[Run]) -> str:
    fixed, matched = (how_often(runs, claim) for claim in _CRITERIA)
    return (
        f"{whether(runs, *_CRITERIA)}. The gated rate reverses the weights sooner than the fixed "
        f"one {fixed}, and sooner than a fixed rate of the same mean {matched}."
    )


SURPRISE = Study(
    name="surprise",
    title="Re-learning with surprise",
    question="When the most and the least predictable neuron swap roles, does a learning rate "
    "gated by surprise reverse their weights sooner?",
    run=relearning,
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
