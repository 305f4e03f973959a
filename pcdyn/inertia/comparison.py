"""Does a recorded response have inertia? A massless model against a massive one."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from pcdyn.core.errors import InputError, unknown
from pcdyn.fitting.table import aligned, paragraph, with_interval
from pcdyn.inertia import verdict as verdicts
from pcdyn.inertia.landscape import DELAY, READOUTS, Candidate, Landscape
from pcdyn.inertia.profile import Profile
from pcdyn.inertia.propagator import stiffness
from pcdyn.inertia.recording import Averages
from pcdyn.inertia.search import search

if TYPE_CHECKING:
    import pandas as pd

    from pcdyn.predictive.hierarchy import Hierarchy

MOST_LAYERS = 10


@dataclass(frozen=True)
class Estimate:
    """One model's least-squares fit, in the units of the data.

    Attributes:
        mass: In units of time squared. It is 0 for the massless model, and for a massive one that
            can do no better than that.
        friction: In units of time.
        damping_ratio: The first layer's local ζ. Infinite without mass.
        delay: From the stimulus to the response.
        r2: The share of the response's variance that the fit explains.
        intervals: 95 % intervals by name. An end that the data leave open is 0 or infinite.
        baseline: The fitted response at rest, under the stimulus's first value.
        gains: The readout's gains by name, for a state in the units of the stimulus.
        fitted: The fitted response, shaped like `Comparison.response`.
        layers: The number of layers, which share the mass and the friction.
    """

    mass: float
    friction: float
    damping_ratio: float
    delay: float
    r2: float
    intervals: dict[str, tuple[float, float]]
    baseline: float
    gains: dict[str, float]
    fitted: Float[np.ndarray, "conditions n"] = field(repr=False)
    layers: int = 1

    def model(self) -> "Hierarchy":
        """The fitted hierarchy, without its delay and readout, with layers named u1, u2, …"""
        from pcdyn.core.parameters import as_floats
        from pcdyn.predictive.hierarchy import Hierarchy
        from pcdyn.predictive.layers import Massive, Massless

        mass, friction = as_floats(self.mass), as_floats(self.friction)
        layer = Massive(mass=mass, friction=friction) if self.mass else Massless(friction=friction)
        return Hierarchy(**{f"u{n + 1}": layer for n in range(self.layers)})


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. Print it for a summary.

    Attributes:
        verdict: "massive", "massless" or "undecided".
        poor_fit: Whether neither model describes the response.
        massive: The fit with mass.
        massless: The fit without.
        evidence: The figures behind the verdict.
        readout: The readout that both models used.
        time: The sample times.
        stimulus: Each distinct stimulus.
        response: For each stimulus, the mean of its trials.
    """

    verdict: Literal["massive", "massless", "undecided"]
    poor_fit: bool
    massive: Estimate
    massless: Estimate
    evidence: verdicts.Evidence
    readout: str
    time: Float[np.ndarray, " n"]
    stimulus: Float[np.ndarray, "conditions n"]
    response: Float[np.ndarray, "conditions n"]

    @property
    def reason(self) -> str:
        """Why the verdict is what it is, in one sentence."""
        return self.evidence.judge()[1]

    @property
    def notes(self) -> list[str]:
        """What else could explain this result."""
        return verdicts.notes(self.evidence, *self.massive.intervals["damping_ratio"])

    @property
    def thresholds(self) -> dict[str, float]:
        """What the verdict and `poor_fit` hold the evidence against."""
        names = "significant", "visible", "resolved", "poor", "detected"
        return {name: getattr(verdicts, name.upper()) for name in names}

    def to_dict(self) -> dict[str, Any]:
        """The result without its curves, under the keys of the JSON of `pcdyn fit`."""
        shared = "friction", "delay", "r2", "intervals", "baseline", "gains"
        return {
            "verdict": self.verdict,
            "poor_fit": self.poor_fit,
            "massive": {k: getattr(self.massive, k) for k in ("mass", "damping_ratio", *shared)},
            "massless": {k: getattr(self.massless, k) for k in shared},
            "readout": self.readout,
            "layers": self.massive.layers,
            "evidence": vars(self.evidence),
            "reason": self.reason,
            "notes": self.notes,
        }

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each model: its estimates, the ends of their intervals, its delay and R²."""
        import pandas as pd

        rows = {}
        for model, fit in {"massive": self.massive, "massless": self.massless}.items():
            rows[model] = row = {}
            for name, (low, high) in fit.intervals.items():
                row |= {name: getattr(fit, name), f"{name}_low": low, f"{name}_high": high}
            row |= {"delay": fit.delay, "r2": fit.r2}
        return pd.DataFrame.from_dict(rows, orient="index")

    def table(self, time_unit: str = "") -> list[list[str]]:
        """Both fits as rows of text, under a header row."""
        fits = self.massive, self.massless
        once, twice = (f" ({time_unit})", f" ({time_unit}²)") if time_unit else ("", "")
        labels = {"mass": twice, "friction": once, "damping_ratio": ""}
        rows = [["", "massive [95 % interval]", "massless [95 % interval]"]]
        for name, unit in labels.items():
            cells = (
                with_interval(getattr(f, name), *f.intervals[name]) if name in f.intervals else ""
                for f in fits
            )
            rows.append([name.replace("_", " ") + unit, *cells])
        rows.append(["delay" + once, *(f"{f.delay:.4g}" for f in fits)])
        return [*rows, ["R²", *(f"{f.r2:.4f}" for f in fits)]]

    def summary(self, time_unit: str = "") -> str:
        """The verdict, the table and the notes, as text."""
        verdict = f"Verdict: {self.verdict}{', but a poor fit' * self.poor_fit}. {self.reason}"
        table = aligned(self.table(time_unit))
        return "\n\n".join([paragraph(verdict), table, *map(paragraph, self.notes)])

    def __repr__(self) -> str:
        return self.summary()


def compare(
    time: ArrayLike,
    stimulus: ArrayLike,
    response: ArrayLike,
    *,
    readout: Literal["mixed", "state", "rectified"] = "mixed",
    layers: int = 1,
) -> Comparison:
    """Fit a response with and without mass, and say which the data support.

    The massive model is m ü + γ u̇ + u = stimulus(t − delay), and the massless one has m = 0. Each
    has its own delay, baseline and readout gains. No starting values are needed, and any units do.

    Args:
        time: Increasing sample times, not necessarily even.
        stimulus: Its value at each time, held until the next. One row, or one for each trial. The
            system is taken to start at rest.
        response: One row, or one for each trial, with NaN for a missing sample. Trials with the
            same stimulus are averaged.
        readout: What the response is, besides a baseline: "state" is a·u, "mixed" is a·u + b·u̇,
            and "rectified" gives the rising and the falling parts of u̇ a gain each.
        layers: The depth of the hierarchy. Its layers share one mass and one friction, and the
            response is read from the first.

    Raises:
        InputError: If the response is flat, the stimulus is constant, the samples are too few,
            or time does not increase.
    """
    if readout not in READOUTS:
        raise unknown("readout", readout, READOUTS)
    if not isinstance(layers, int | np.integer) or not 1 <= layers <= MOST_LAYERS:
        raise InputError(f"layers must be a whole number from 1 to {MOST_LAYERS}, not {layers!r}.")
    data = Averages.of(time, stimulus, response)
    landscape = Landscape(data.recording(), readout, int(layers))
    massless, massive, others = search(landscape)

    noise = landscape.noise(massive)
    evidence = verdicts.weigh(landscape, massless, massive, noise)

    centre = massive
    if massive.massless:  # Stand in the least mass that there can be, which takes time to respond.
        centre = landscape.at(
            np.maximum(massive.point - DELAY / 2 * landscape.terraced(massive), landscape.limits[0])
        )
    profile = Profile(landscape, centre, noise, others)
    maybe_massless = not evidence.significant
    reach = {
        "mass": profile.interval("mass", open_at=-maybe_massless),
        "friction": profile.interval("friction"),
        "damping_ratio": profile.interval("damping_ratio", open_at=+maybe_massless),
    }
    massless_profile = Profile(landscape, massless, landscape.noise(massless))
    massless_reach = {"friction": massless_profile.interval("friction")}
    if maybe_massless:
        shift = massless.point[1] - centre.point[1]
        ends = [*reach["friction"], *(end + shift for end in massless_reach["friction"])]
        reach["friction"] = min(ends), max(ends)
    return Comparison(
        verdict=evidence.judge()[0],
        poor_fit=evidence.poor_fit,
        massive=_estimate(data, landscape, massive, centre, reach),
        massless=_estimate(data, landscape, massless, massless, massless_reach),
        evidence=evidence,
        readout=readout,
        time=data.time,
        stimulus=data.stimulus,
        response=data.response,
    )


def _estimate(
    data: Averages,
    landscape: Landscape,
    best: Candidate,
    centre: Candidate,
    reach: dict[str, tuple[float, float]],
) -> Estimate:
    """Give a fit its units back. `reach` holds the logs of its intervals, relative to `centre`."""
    recording, dt, (mean, deviation) = landscape.recording, data.interval, data.moments

    def quantities(fit: Candidate) -> dict[str, float]:
        mass, friction = (np.exp(fit.point[:2]) * [dt**2, dt]).tolist()
        critical = 2 * (mass * stiffness(landscape.layers)[0, 0].item()) ** 0.5
        zeta = friction / critical if mass else np.inf
        return {"mass": mass, "friction": friction, "damping_ratio": zeta}

    fitted = np.full(data.response.shape, np.nan)
    fitted[data.count > 0] = mean + deviation * (best.gains @ best.features) / recording.root_weight
    per_stimulus = deviation / np.ptp(data.stimulus)
    units = READOUTS[landscape.readout](np.array(1.0), np.array(1.0))
    return Estimate(
        **quantities(best),
        delay=float(best.point[2] * dt),
        r2=max(0.0, 1 - best.cost / float(recording.weight.sum())),
        intervals={
            name: tuple((quantities(centre)[name] * np.exp(logs)).tolist())
            for name, logs in reach.items()
        },
        baseline=float(mean + deviation * best.gains[0]),
        gains={
            name: float(gain * per_stimulus * (1 if name == "state" else dt))
            for name, gain in zip(units, best.gains[1:], strict=True)
        },
        fitted=fitted,
        layers=landscape.layers,
    )
