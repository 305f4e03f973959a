"""Does a recorded response have inertia? A massive model against its massless rivals."""

import abc
import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.printing import aligned
from pcdyn.fitting.table import paragraph, with_interval
from pcdyn.inertia import verdict as verdicts
from pcdyn.inertia.estimate import Estimate, Intervals
from pcdyn.inertia.landscape import READOUTS, Candidate, Landscape
from pcdyn.inertia.profile import Profile
from pcdyn.inertia.recording import Averages, Recording
from pcdyn.inertia.rivals import Rival, Rivals, built_in, users_rivals
from pcdyn.inertia.search import search, search_near
from pcdyn.io.filters import LowPass, as_lowpass
from pcdyn.io.trials import Response

if TYPE_CHECKING:
    import pandas as pd

Readout = Literal["mixed", "state", "rectified"]
Minima = dict[str, list[Candidate]]
_POWERS = {"mass": "²", "friction": "", "loop_delay": "", "delay": "", "error_time": ""}


@dataclass(frozen=True, repr=False)
class Judgement(abc.ABC):
    """A verdict, with the evidence for it."""

    evidence: verdicts.Evidence

    @property
    def verdict(self) -> verdicts.Verdict:
        """One of "massive", "delayed", "massive-or-delayed", "massless" and "undecided"."""
        return self._judge()[0]

    @property
    def poor_fit(self) -> bool:
        """Whether no model describes the response."""
        return self.evidence.poor_fit

    @property
    def headline(self) -> str:
        """The verdict as a sentence."""
        link = "and" if self.verdict == "undecided" else "but"
        caveat = f", {link} no model fits it well" * self.poor_fit
        return f"{verdicts.HEADLINES[self.verdict]}{caveat}."

    @property
    def reason(self) -> str:
        """What was ruled out, or what stands in the way."""
        return self._judge()[1]

    @property
    def notes(self) -> list[str]:
        """What else could explain this result."""
        return self.evidence.notes()

    @property
    def thresholds(self) -> dict[str, float]:
        """What the verdict and `poor_fit` hold the evidence against."""
        own = {
            "significant": self.evidence.significant_above,
            "resolved": self.evidence.resolved_above,
        }
        names = "visible", "excluded", "poor", "detected"
        return own | {name: getattr(verdicts, name.upper()) for name in names}

    @abc.abstractmethod
    def table(self, time_unit: str = "") -> list[list[str]]:
        """The estimates as rows of text, under a header row."""

    def to_dict(self) -> dict[str, Any]:
        """The result without its curves, under the keys of the JSON of `pcdyn fit`."""
        names = "verdict", "poor_fit", "headline", "reason", "notes"
        return {name: getattr(self, name) for name in names} | {"evidence": self.evidence.to_dict()}

    def summary(self, time_unit: str = "") -> str:
        """The verdict, the table and the notes, as text."""
        verdict = f"Verdict: {self.verdict}{', but a poor fit' * self.poor_fit}. {self.reason}"
        table = aligned(self.table(time_unit))
        return "\n\n".join([paragraph(verdict), table, *map(paragraph, self.notes)])

    def __repr__(self) -> str:
        return self.summary()

    def _judge(self) -> tuple[verdicts.Verdict, str]:
        return self.evidence.judge()


@dataclass(frozen=True, repr=False)
class Comparison(Judgement):
    """What `compare` found. Print it for a summary.

    Attributes:
        evidence: The figures behind the verdict.
        fits: Each model's fit by name, with any rivals of your own.
        readout: The readout that all models used.
        lowpass: The filter that they went through.
        hum: The root mean square of any steady sinusoids, which were fitted and left out of R².
        time: The sample times.
        stimulus: Each distinct stimulus.
        response: For each stimulus, the mean of its trials.
    """

    fits: dict[str, Estimate]
    readout: str
    lowpass: LowPass | None
    hum: float
    time: Float[np.ndarray, " n"]
    stimulus: Float[np.ndarray, "conditions n"]
    response: Float[np.ndarray, "conditions n"]

    @property
    def massive(self) -> Estimate:
        """The fit with mass."""
        return self.fits["massive"]

    @property
    def massless(self) -> Estimate:
        """The fit with neither mass nor a loop."""
        return self.fits["massless"]

    @property
    def delayed(self) -> Estimate:
        """The fit without mass, but with a delayed loop."""
        return self.fits["delayed"]

    @property
    def notes(self) -> list[str]:
        said = super().notes
        if "massive" in self.verdict and self.massive.intervals["damping_ratio"][1] >= 1:
            said.append(
                "A response with ζ ≥ 1 is a sum of decays, which a deeper massless hierarchy can "
                "also produce."
            )
        if self.hum:
            said.append(f"A hum of {self.hum:.2g} RMS was fitted too, and is left out of R².")
        if self.lowpass:
            cutoff = self.lowpass.cutoff
            said.append(f"Every model went through a low-pass at {cutoff:.4g} ({self.lowpass}).")
        return said

    def to_dict(self) -> dict[str, Any]:
        fits = {name: fit.to_dict() for name, fit in self.fits.items()}
        ours = {name: fits.pop(name) for name in ("massive", "massless", "delayed")}
        model = {"readout": self.readout, "layers": self.massless.layers, "hum": self.hum}
        return (
            super().to_dict()
            | ours
            | {"rivals": fits, "lowpass": self.lowpass and vars(self.lowpass)}
            | model
        )

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each model: its estimates, the ends of their intervals, and its R²."""
        import pandas as pd

        rows = {}
        for model, fit in self.fits.items():
            rows[model] = row = fit.values | {"delay": fit.delay, "r2": fit.r2}
            for name, (low, high) in fit.intervals.items():
                row |= {f"{name}_low": low, f"{name}_high": high}
        return pd.DataFrame.from_dict(rows, orient="index")

    def table(self, time_unit: str = "") -> list[list[str]]:
        rows = [["model", "R²", "", "estimate [95 % interval]"]]
        for model, fit in self.fits.items():
            for name, value in (fit.values | {"delay": fit.delay}).items():
                first = [model, f"{fit.r2:.4f}"] if name == next(iter(fit.values)) else ["", ""]
                interval = with_interval(value, *fit.intervals[name])
                rows.append([*first, labelled(name, time_unit), interval])
        return rows


def labelled(quantity: str, time_unit: str) -> str:
    """A quantity's name for a table, with its unit."""
    power = _POWERS.get(quantity.rpartition(".")[2])
    name = quantity if "." in quantity else quantity.replace("_", " ")
    return f"{name} ({time_unit}{power})" if time_unit and power is not None else name


def compare(
    time: ArrayLike | Response,
    stimulus: ArrayLike | None = None,
    response: ArrayLike | None = None,
    *,
    readout: Readout = "mixed",
    layers: int = 1,
    lowpass: float | LowPass | None = None,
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
            too. By default it is the one that the file states, and 0 means none.
        rivals: More linear hierarchies by name, which the winner must beat too. Their masses,
            frictions, delays and error times are fitted, or the paths in a pair (model, paths).

    Raises:
        InputError: If the response is flat, the stimulus is constant, the samples are too few,
            or time does not increase.
    """
    if isinstance(time, Response) != (stimulus is None and response is None):
        raise InputError("Give the time, the stimulus and the response, or read_response's result.")
    if isinstance(time, Response):
        lowpass = time.lowpass if lowpass is None else lowpass
        time, stimulus, response = time.time, time.stimulus, time.response
    if readout not in READOUTS:
        raise unknown("readout", readout, READOUTS)
    data = Averages.of(time, stimulus, response)
    recording = data.recording(lowpass := as_lowpass(lowpass))
    models = built_in(layers) | users_rivals(rivals or {})
    with threadpool_limits(1):  # The matrices are too small to share out.
        minima = _minima(recording, models, readout)
        hum = min((x[0] for x in minima.values()), key=lambda x: x.cost).noise.hum
        if hum.any():
            quiet = replace(recording, response=recording.response - hum / recording.root_weight)
            minima = _minima(quiet, models, readout)
        evidence, best, profiles = _judged(minima)
    estimates = {}
    for name in "massive", "delayed", "massless", *(rivals or {}):
        intervals = functools.partial(_intervals, name, profiles, evidence)
        estimates[name] = Estimate.of(data, models[name], best[name], intervals)
    size = float(data.moments[1] * np.sqrt(hum @ hum / recording.weight.sum()))
    curves = data.time, data.stimulus, data.response
    return Comparison(evidence, estimates, readout, lowpass, size, *curves)


def _minima(recording: Recording, models: Mapping[str, Rival], readout: str) -> Minima:
    landscapes = {name: Landscape(recording, rival, readout) for name, rival in models.items()}
    first = search(landscapes.pop("massless"))
    return {"massless": first} | {name: search(x, first[0]) for name, x in landscapes.items()}


def _judged(minima: Minima) -> tuple[verdicts.Evidence, dict[str, Candidate], dict[str, Profile]]:
    """The evidence, and each model's best fit with those that are nearly as good."""
    massless = minima["massless"][0]
    best = {name: found[0] for name, found in minima.items()}
    for name in "massive", "delayed":  # The massless model is their limit, and can be their best.
        best[name] = min(massless, best[name], key=lambda x: x.cost)
    evidence = verdicts.weigh(best)
    profiles = {name: Profile(best[name], minima[name]) for name in minima}

    if not (evidence.significant or evidence.beats("delayed", "massless")):
        # A free readout can cancel a second time scale exactly, so then none is ever excluded.
        plain = _with_plainest_readout(massless)
        found = search_near(replace(minima["massive"][0].landscape, mixture=plain.gains[1:]), plain)
        profile = Profile(min(plain, found[0], key=lambda x: x.cost), found)
        evidence = replace(evidence, excluded=profile.interval("damping_ratio", 1)[0])
        if evidence.judge()[0] == "massless":
            profiles["massive"] = profile
            best["massive"] = min(massless, found[0], key=lambda x: x.cost)
    return evidence, best, profiles


def _intervals(model: str, profiles: dict[str, Profile], evidence: verdicts.Evidence) -> Intervals:
    """A model's intervals. Those of one that does not help include the massless limit."""
    profile, is_idle = profiles[model], evidence.is_idle(model)
    if is_idle and model == "delayed":  # A loop that does nothing can have any of its values.
        return dict.fromkeys(profile.quantities, (0.0, np.inf)) | {"loop_share": (0.0, 1.0)}
    sides = {"mass": -1, "damping_ratio": 1} if is_idle else {}
    found = {name: profile.interval(name, sides.get(name, 0)) for name in profile.quantities}
    if is_idle:
        for name, (low, high) in _intervals("massless", profiles, evidence).items():
            found[name] = min(low, found[name][0]), max(high, found[name][1])
    if model == "massive" and profile.interval("friction")[1] == np.inf:
        # Both grow with γ at a fixed m/γ, so only the search's limit on γ would stop them.
        found |= {name: (found[name][0], np.inf) for name in ("mass", "damping_ratio")}
    return found


def _with_plainest_readout(massless: Candidate) -> Candidate:
    """The massless fit, read from the state alone if that does as well."""
    alone = np.eye(len(massless.gains) - 1)[0]
    plain = search_near(replace(massless.landscape, mixture=alone), massless)[0]
    z = massless.noise.z(plain.cost - massless.cost, plain.residuals - massless.residuals)
    is_exact = plain.cost < 1e-14 * massless.landscape.recording.total  # Then z is of rounding.
    return plain if z < verdicts.SIGNIFICANT or is_exact else massless
