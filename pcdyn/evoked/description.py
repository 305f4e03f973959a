"""What one model makes of one subject's averages."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats

import pcdyn as pc
from pcdyn.evoked.averages import Series, by_condition, r2
from pcdyn.evoked.candidates import Candidate
from pcdyn.evoked.transients import events_of

SIGNAL = "response"
"""The name under which the channels are fitted."""
INPUTS = "inputs."
"""What `fit` puts before the paths of an input's parameters."""


class Interval(NamedTuple):
    """An estimate, and the ends of its 95 % interval."""

    estimate: float
    low: float
    high: float

    @classmethod
    def from_log(cls, centre: float, half_width: float) -> "Interval":
        """One that is symmetric in the logarithm."""
        return cls(*np.exp([centre, centre - half_width, centre + half_width]).tolist())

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
        start: The state in which a hierarchy's runs begin.
    """

    fit: "pc.Fit"
    data: "pc.EvokedResponse"
    candidate: Candidate
    differing: tuple[str, ...]
    modes: Float[np.ndarray, "channels modes"]
    start: "pc.State | None"

    @property
    def predictions(self) -> dict[str, Series]:
        """By condition, the fitted response in each channel."""
        pairs = zip(self.data.conditions, self.fit.predictions, strict=True)
        return {name: predicted[SIGNAL] @ self.modes.T for name, predicted in pairs}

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
        given = self.fit.conditions[0].inputs
        predicted = {}
        for name, events in zip(data.conditions, events_of(data), strict=True):
            inputs = dataclasses.replace(given, events=events)
            predicted[name] = self.fit.predict(inputs, data.time)[SIGNAL] @ self.modes.T
        return predicted

    def simulate(self, condition: str) -> "pc.Result":
        """Run the fitted hierarchy in one condition, to see each layer's state and error."""
        number = list(self.data.conditions).index(condition)
        values = {}
        for path, value in self.fit.estimates.items():
            if path.startswith(INPUTS):
                values[path.removeprefix(INPUTS)] = value[number] if value.ndim else value
        inputs = pc.replace(self.fit.conditions[number].inputs, values)
        return pc.simulate(self.fit.models[number], inputs, ts=self.data.time, state=self.start)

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
            found[name] = Interval.from_log(log_ratio, half)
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
