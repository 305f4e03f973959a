"""Fitting one model to one subject's averages, with `pcdyn.fit`."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

import pcdyn as pc
from pcdyn.evoked.averages import by_condition, interval_of, max_frequency, onset_of
from pcdyn.evoked.bumps import Bumps, Clock
from pcdyn.evoked.candidates import Candidate
from pcdyn.evoked.description import INPUTS, SIGNAL, Description
from pcdyn.evoked.transients import Transients, events_of

MAX_MODES = 8
"""Of more channels than this, so many principal components are fitted, as in DCM."""

_MAX_STEPS = 400
# Evoked responses and their noise share their frequencies, so a model of the noise easily takes
# part of the response for its own. This keeps each curve near the data, and R² comparable.
R2_TOLERANCE = 0.02

# A transient is no narrower than so many sampling intervals, and no wider than this quantile of its
# prior. A run starts so many of those greatest widths before the stimulus, where it is still 0 to
# within rounding. The fitter is then much quicker, even for a model that is unstable.
_MIN_WIDTH = 1.5
_WIDEST_QUANTILE = 0.995
_LEAD_IN_WIDTHS = 9
_PRIOR_DRAWS = 4000


def describe(
    data: "pc.EvokedResponse",
    candidate: Candidate,
    differing: Collection[str],
    starts: int,
    first: Description | None = None,
    r2_tolerance: float = R2_TOLERANCE,
) -> Description:
    """Fit a candidate to prepared averages.

    Args:
        differing: Which of the candidate's differences are free.
        starts: How many descents to try.
        first: An earlier fit of that candidate, from whose shared values the first one starts.
        r2_tolerance: As for `fit`.
    """
    names = list(data.conditions)
    differing = tuple(differing) if len(names) > 1 else ()
    separate = [candidate.differences[name].path for name in differing]
    shared = _shared_paths(candidate, data)
    values = {path: first.fit.estimates[path] for path in shared} if first else {}
    model, inputs = _starting_from(values, candidate, data)

    options: dict[str, Any] = {}
    if not isinstance(model, Bumps):
        options["state"] = _resting_state(candidate, data)
        options["bounds"] = {"inputs.width": _width_bounds(candidate, data)}
    modes = _spatial_modes(data)
    readout = pc.Readout(
        candidate.readout,
        lowpass=data.lowpass,
        highpass=data.highpass,
        max_frequency=max_frequency(data),
    )
    fit = pc.fit(
        model,
        inputs,
        data.time,
        [{SIGNAL: response @ modes} for response in by_condition(data).values()],
        readout=readout,
        free=[path for path in shared if not path.startswith(INPUTS)],
        tied=[path for path in shared if path.startswith(INPUTS)],
        by=dict.fromkeys(separate, "condition"),
        design={"condition": names},
        priors={path: candidate.priors[path] for path in [*shared, *separate]},
        starts=starts,
        r2_tolerance=r2_tolerance,
        steps=_MAX_STEPS,
        **options,
    )
    return Description(fit, data, candidate, differing, modes, options.get("state"))


def _shared_paths(candidate: Candidate, data: "pc.EvokedResponse") -> list[str]:
    """What is free, and the same in all conditions."""
    differing = [difference.path for difference in candidate.differences.values()]
    paths = [path for path in candidate.priors if path not in differing]
    has_offset = any((changes.sizes < 0).any() for changes in data.changes.values())
    return [path for path in paths if has_offset or not path.endswith(".offset_size")]


def _starting_from(
    values: Mapping[str, Any], candidate: Candidate, data: "pc.EvokedResponse"
) -> tuple[Any, list[Any]]:
    """The model and each condition's input, with these values where there are any."""
    of_model = {path: value for path, value in values.items() if not path.startswith(INPUTS)}
    model = pc.replace(candidate.model, of_model)
    if isinstance(model, Bumps):
        return model, [Clock(events) for events in events_of(data)]

    of_input = {}
    for field in "latency", "width", "offset_size":
        path = INPUTS + field
        of_input[field] = values.get(path, _quantile(candidate.priors[path], 0.5))
    return model, [Transients(events, **of_input) for events in events_of(data)]


def _width_bounds(candidate: Candidate, data: "pc.EvokedResponse") -> tuple[float, float]:
    widest = _quantile(candidate.priors["inputs.width"], _WIDEST_QUANTILE)
    return min(_MIN_WIDTH * interval_of(data), widest / 2), widest


def _resting_state(candidate: Candidate, data: "pc.EvokedResponse") -> "pc.State":
    """The hierarchy before any of the transient has reached it."""
    _, widest = _width_bounds(candidate, data)
    before_samples = data.time[0] - interval_of(data)  # Rounding must not put the clock after one.
    start = min(before_samples, onset_of(data) - _LEAD_IN_WIDTHS * widest)
    return pc.State(candidate.model.initial_flow(), clock=jnp.asarray(start))


def _quantile(prior: Any, level: float) -> float:
    """Not every distribution has quantiles, but all can be drawn from."""
    return float(np.quantile(prior.sample(jax.random.key(0), (_PRIOR_DRAWS,)), level))


def _spatial_modes(data: "pc.EvokedResponse") -> Float[np.ndarray, "channels modes"]:
    """The channels themselves, or if there are many, their principal components."""
    if len(data.channels) <= MAX_MODES:
        return np.eye(len(data.channels))
    samples = np.concatenate(list(by_condition(data).values()))
    samples = samples[np.isfinite(samples).all(axis=1)]
    return np.linalg.svd(samples, full_matrices=False).Vh[:MAX_MODES].T
