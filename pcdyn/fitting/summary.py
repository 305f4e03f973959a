"""A fit in words and in a table."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pcdyn.core.printing import aligned
from pcdyn.fitting.descent import Status
from pcdyn.fitting.estimation import Estimate
from pcdyn.fitting.filters import Filters
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.readout import Readout
from pcdyn.fitting.search import Agreement
from pcdyn.fitting.spikes.firing import Hazard
from pcdyn.fitting.spikes.trains import Spikes
from pcdyn.fitting.table import with_interval

_MAX_ROWS = 12  # A parameter with more numbers gets one row, for their range.

_MESSAGES = {
    Status.CONVERGED: "Converged in {} steps.",
    Status.OUT_OF_STEPS: "Not converged after {} steps. Raise steps=..., or start closer.",
    Status.STALLED: (
        "Not converged: after {} steps, the gradient shows no way down. Start from other values. "
        "In a circuit, spikes that move make the loss jump."
    ),
    Status.LEFT_THE_MODEL: (
        "Not converged: the simulation or the loss failed at step {}, and this is the best point "
        "before it. Lower the learning rate."
    ),
}


def message(status: Status, steps: int) -> str:
    """Why the best descent stopped."""
    return _MESSAGES[status].format(steps)


def of_starts(agreement: Agreement, rivals: int) -> list[str]:
    """How the starts fared. `rivals` is the number of other minima that are about as good."""
    starts, reached, failed = agreement
    if starts == 1:
        return []
    sentences = [f"{reached} of {starts} starts reached the best point."]
    if failed:
        sentences.append(f"The model could not be run at {failed}.")
    if reached == 1:
        sentences.append("The starts disagree, so a better point may exist. Give more starts.")
    if rivals:
        points = "point fits" if rivals == 1 else "points fit"
        sentences.append(
            f"The starts disagree on the values: {rivals} other {points} about as well. The "
            "intervals here describe the best point alone, and fit.profile() spans them all."
        )
    return [" ".join(sentences)]


def of_spikes(spikes: Sequence[Spikes], estimate: Estimate) -> list[str]:
    """How many spikes were imposed, and how well any hazard foresaw them."""
    sentences = []
    for name in spikes[0].trains if spikes else ():
        count = sum(len(own.trains[name].steps) for own in spikes)
        sentences.append(f"Spikes imposed on {name}: {count:,}.")

    problem = estimate.problem
    scores = problem.evaluate(estimate.values).scores if problem.firing else ()
    for firing, score in zip(problem.firing, scores, strict=True):
        if isinstance(firing, Hazard) and firing.count:
            bits = firing.bits_per_spike(score)
            sentences.append(f"Gain of {firing.path} over a constant: {bits:.2f} bits a spike.")
    return sentences


def of_undetermined(inseparable: Sequence[Sequence[str]], unused: Sequence[str]) -> list[str]:
    """What the data leave open."""
    notes = [
        f"The data cannot separate {', '.join(group)}. Fix one of them, or observe more."
        for group in inseparable
    ]
    if unused:
        notes.append(f"The data do not determine {', '.join(unused)}: the gradient is zero.")
    return notes


def table(
    estimates: Mapping[str, np.ndarray],
    intervals: Mapping[str, Sequence[np.ndarray]],
    row_name: Callable[[str, tuple[int, ...]], str],
) -> str:
    """A row for each number."""
    rows = [["", "estimate [95 % interval]" if intervals else "estimate"]]
    for path, value in estimates.items():
        if value.size > _MAX_ROWS:
            rows.append([path, f"{value.size} values from {value.min():.4g} to {value.max():.4g}"])
            continue
        for index in np.ndindex(value.shape):
            text = f"{value[index]:.4g}"
            if path in intervals:
                low, high = intervals[path]
                text = with_interval(float(value[index]), float(low[index]), float(high[index]))
            rows.append([row_name(path, index), text])
    return aligned(rows)


def of_filters(readouts: Mapping[str, Readout], problem: Problem) -> list[str]:
    """Which kind the fit took for each filter whose kind was unknown."""
    notes = []
    for signal in problem.signals:
        stated = readouts[signal.name].filters if signal.name in readouts else Filters()
        taken = problem.filters(signal)
        pairs = {"high": (stated.highpass, taken.highpass), "low": (stated.lowpass, taken.lowpass)}
        for band, (given, used) in pairs.items():
            if given is not None and given.kind == "unknown":
                notes.append(f"The {band}-pass of {signal.name} fits best as a {used}.")
    return notes


def of_noise(estimate: Estimate) -> list[str]:
    """Why the estimates are not those under the fitted noise, if they are not."""
    if estimate.set_aside is None:
        return []
    return [
        "The best fit under correlated noise explains less of the data than this one. Either "
        "the model misses part of the response, or slow noise is as large as the response. So "
        "the estimates weigh all frequencies alike, as least squares does. The evidence and any "
        "draws still allow for correlated noise, and so rest on the finer detail of the data."
    ]
