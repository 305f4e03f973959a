"""Does a recorded response have inertia? A massive model against its massless rivals."""

import functools

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from pcdyn.core.errors import InputError, unknown
from pcdyn.fitting.filters import Filters
from pcdyn.inertia import judging
from pcdyn.inertia.averages import Averages
from pcdyn.inertia.comparison import Comparison
from pcdyn.inertia.estimate import Estimate
from pcdyn.inertia.minima import search_all
from pcdyn.inertia.motion import KINDS, Kind, Readout
from pcdyn.inertia.own_rivals import Rivals, users_rivals
from pcdyn.inertia.rivals import built_in
from pcdyn.io import Response
from pcdyn.io.filters import HighPass, LowPass


def compare(
    time: ArrayLike | Response,
    stimulus: ArrayLike | None = None,
    response: ArrayLike | None = None,
    *,
    readout: Kind = "mixed",
    layers: int = 1,
    lowpass: float | LowPass | None = None,
    highpass: float | HighPass | None = None,
    rivals: Rivals | None = None,
) -> Comparison:
    """Fit a response with mass, with a delayed loop and with neither, and give a verdict.

    The models are m ü + γ u̇ + u = x, and γ u̇ + (1 − s) u + s u(t − D) = x, and γ u̇ + u = x. Each
    has its own delay, baseline and readout gains. No starting values are needed, and any units do.

    Args:
        time: Increasing sample times, not necessarily even. Or all that `read_response` gave.
        stimulus: Its value at each time, held until the next. One row, or one for each trial. The
            system is taken to start at rest.
        response: One row, or one for each trial, with NaN for a missing sample. Trials with the
            same stimulus are averaged.
        readout: What the response is, besides a baseline: "state" is a·u, "mixed" is a·u + b·u̇,
            and "rectified" gives the rising and the falling parts of u̇ a gain each.
        layers: The depth of the hierarchies. Their layers share one mass and one friction. The
            first has the loop, and the response is read from it.
        lowpass: A filter that the response went through, or its cutoff. Every model goes through it
            too. By default it is the one that the file states, and 0 means none. It may
            have run at a higher rate, before the samples were decimated.
        highpass: Likewise. It is taken to have run on the continuous recording.
        rivals: More models by name, which the winner must beat too. Their masses, frictions,
            delays and error times are fitted, or the paths in a pair (model, paths).

    Raises:
        InputError: If the response is flat, the stimulus is constant, the samples are too few,
            or time does not increase.
    """
    if isinstance(time, Response) != (stimulus is None and response is None):
        raise InputError("Give the time, the stimulus and the response, or read_response's result.")
    stated = Filters()
    if isinstance(time, Response):
        stated = Filters(time.lowpass, time.highpass)
        time, stimulus, response = time.time, time.stimulus, time.response
    if readout not in KINDS:
        raise unknown("readout", readout, KINDS)
    filters = Filters(
        stated.lowpass if lowpass is None else LowPass.of(lowpass),
        stated.highpass if highpass is None else HighPass.of(highpass),
    )
    data = Averages.of(time, stimulus, response)
    recording = data.recording(filters)
    if lowpass:  # One that a file states may well be that high.
        filters.require_trace_at(1 / recording.protocol.interval)
    models = built_in(layers) | users_rivals(rivals or {})
    with threadpool_limits(1):  # The matrices are too small to share out.
        searched = search_all(recording, models, Readout(readout))
        evidence, best, profiles = judging.judge(searched, filters.lowpass)

    estimates = {}
    for name in "massive", "delayed", "massless", *(rivals or {}):
        intervals = functools.partial(judging.intervals, name, profiles, evidence)
        fit = searched.on_samples(best[name])
        estimates[name] = Estimate.of(data, models[name], fit, intervals)
    _, deviation = data.moments
    hum = float(deviation * np.linalg.norm(searched.hum) / np.sqrt(recording.weight.sum()))
    curves = data.time, data.stimulus, data.response
    return Comparison(evidence, estimates, readout, filters.lowpass, filters.highpass, hum, *curves)
