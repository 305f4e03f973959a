"""One model's fit to one subject's averages."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import stats

import pcdyn as pc
from pcdyn.evoked.averages import Series, by_condition, interval_of, max_frequency, onset_of, r2
from pcdyn.evoked.bumps import Bumps, Clock
from pcdyn.evoked.candidates import Candidate
from pcdyn.evoked.transients import Transients, events_of

MAX_MODES = 8
"""Of more channels than this, so many principal components are fitted, as in DCM."""

_SIGNAL = "response"
_INPUTS = "inputs."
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


class Interval(NamedTuple):
    """An estimate, and the ends of its 95 % interval."""

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.estimate:.2f} [{self.low:.2f}, {self.high:.2f}]"


@dataclasses.dataclass(frozen=True, eq=False)
class Description:
    """One model's account of one subject's responses.

    Attributes:
        fit: What `fit` returned. It has the estimates, their intervals and the evidence.
        data: The averages that were fitted.
        differing: By name, what was free to differ between conditions.
        modes: The mixtures of the channels that were fitted, as columns.
    """

    fit: "pc.Fit"
    data: "pc.EvokedResponse"
    candidate: Candidate
    differing: tuple[str, ...]
    modes: Float[np.ndarray, "channels modes"]

    @property
    def predictions(self) -> dict[str, Series]:
        """By condition, the fitted response in each channel."""
        pairs = zip(self.data.conditions, self.fit.predictions, strict=True)
        return {name: predicted[_SIGNAL] @ self.modes.T for name, predicted in pairs}

    @property
    def r2(self) -> float:
        """The share of the variance that it explains, in all conditions and channels."""
        return r2(by_condition(self.data).values(), self.predictions.values())

    @property
    def has_evidence(self) -> bool:
        """Whether the search converged, so that there is a `log_evidence`."""
        try:
            return bool(np.isfinite(self.log_evidence))
        except pc.InputError:
            return False

    @property
    def log_evidence(self) -> float:
        """The log density of the averages under the model and its priors."""
        return self.fit.log_evidence

    def predict(self, data: "pc.EvokedResponse") -> dict[str, Series]:
        """The response to other conditions, if nothing was free to differ between them."""
        start = self.fit.conditions[0].inputs
        predicted = {}
        for name, events in zip(data.conditions, events_of(data), strict=True):
            inputs = dataclasses.replace(start, events=events)
            predicted[name] = self.fit.predict(inputs, data.time)[_SIGNAL] @ self.modes.T
        return predicted

    def simulate(self, condition: str) -> "pc.Result":
        """Run the fitted hierarchy in one condition, to see each layer's state and error."""
        number = list(self.data.conditions).index(condition)
        values = {}
        for path, value in self.fit.estimates.items():
            if path.startswith(_INPUTS):
                values[path.removeprefix(_INPUTS)] = value[number] if value.ndim else value
        inputs = pc.replace(self.fit.conditions[number].inputs, values)
        state = _resting_state(self.candidate, self.data)
        return pc.simulate(self.fit.models[number], inputs, ts=self.data.time, state=state)

    def ratios(self, difference: str) -> dict[str, Interval]:
        """For each condition after the first, what differs as a multiple of its value there."""
        path, power = self.candidate.differences[difference]
        names = list(self.data.conditions)
        rows = self.fit.covariance.index.str.startswith(f"{path}[")
        values = self.fit.estimates[path]
        covariance = self.fit.covariance.loc[rows, rows].to_numpy() / np.outer(values, values)

        found = {}
        for n, name in enumerate(names[1:], start=1):
            log_ratio = power * np.log(values[n] / values[0])
            variance = covariance[n, n] + covariance[0, 0] - 2 * covariance[n, 0]
            half = stats.norm.ppf(0.975) * abs(power) * np.sqrt(variance)
            found[name] = Interval(
                *np.exp([log_ratio, log_ratio - half, log_ratio + half]).tolist()
            )
        return found

    def to_dict(self) -> dict[str, Any]:
        """R², the evidence, and each estimate with its interval."""
        table = self.fit.to_pandas()
        return {
            "r2": self.r2,
            "log_evidence": self.log_evidence,
            **table["estimate"].to_dict(),
            "intervals": {name: [row["low"], row["high"]] for name, row in table.iterrows()},
        }

    def __repr__(self) -> str:
        return repr(self.fit)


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
        [{_SIGNAL: response @ modes} for response in by_condition(data).values()],
        readout=readout,
        free=[path for path in shared if not path.startswith(_INPUTS)],
        tied=[path for path in shared if path.startswith(_INPUTS)],
        by=dict.fromkeys(separate, "condition"),
        design={"condition": names},
        priors={path: candidate.priors[path] for path in [*shared, *separate]},
        starts=starts,
        r2_tolerance=r2_tolerance,
        steps=_MAX_STEPS,
        **options,
    )
    return Description(fit, data, candidate, differing, modes)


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
    of_model = {path: value for path, value in values.items() if not path.startswith(_INPUTS)}
    model = pc.replace(candidate.model, of_model)
    if isinstance(model, Bumps):
        return model, [Clock(events) for events in events_of(data)]

    of_input = {}
    for field in "latency", "width", "offset_size":
        path = _INPUTS + field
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
