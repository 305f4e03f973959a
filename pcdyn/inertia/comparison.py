"""Does a recorded response have inertia? A massive model against its massless rivals."""

import abc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from pcdyn.core.printing import aligned
from pcdyn.fitting.table import paragraph, with_interval
from pcdyn.inertia import verdict as verdicts
from pcdyn.inertia.estimate import Estimate
from pcdyn.io.filters import HighPass, LowPass

if TYPE_CHECKING:
    import pandas as pd

_POWERS = {"mass": "²", "friction": "", "loop_delay": "", "delay": "", "error_time": ""}
_MEANING_OF_DEEPER = (
    '"Deeper" means more stages without mass than were fitted. These data rule out neither those '
    "nor mass, so the mass below is no evidence of inertia, however narrow its interval."
)


@dataclass(frozen=True, repr=False)
class Judgement(abc.ABC):
    """A verdict, with the evidence for it."""

    evidence: verdicts.Evidence

    @property
    def verdict(self) -> verdicts.Verdict:
        """What the data show.

        It is "massive", "massive-or-delayed", "massive-or-deeper", "delayed", "massless" or
        "undecided". Only the first two say that the response rings.
        """
        return self._judge()[0]

    @property
    def loop_remains(self) -> bool:
        """Whether mass explains the response without beating the loop."""
        return self.verdict.startswith("massive") and not self.evidence.beats("massive", "delayed")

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
        # An interval is slow to work out, and only this verdict's reason depends on it.
        is_overdamped = self.verdict == "massive-or-deeper" and self._damping_interval()[0] > 1
        return self._judge(is_overdamped)[1]

    @property
    def notes(self) -> list[str]:
        """What else could explain this result."""
        return self.evidence.notes()

    @property
    def thresholds(self) -> dict[str, float]:
        """What the verdict and `poor_fit` hold the evidence against."""
        own = {
            "significant": self.evidence.significant_above,
            "ringing": self.evidence.ringing_above,
            "resolved": self.evidence.resolved_above,
        }
        names = "visible", "excluded", "poor", "detected"
        return own | {name: getattr(verdicts, name.upper()) for name in names}

    @abc.abstractmethod
    def table(self, time_unit: str = "") -> list[list[str]]:
        """The estimates as rows of text, under a header row."""

    def to_dict(self) -> dict[str, Any]:
        """The result without its curves, under the keys of the JSON of `pcdyn fit`."""
        names = "verdict", "poor_fit", "loop_remains", "headline", "reason", "notes"
        return {name: getattr(self, name) for name in names} | {"evidence": self.evidence.to_dict()}

    def summary(self, time_unit: str = "") -> str:
        """The verdict, the table and the notes, as text."""
        verdict = f"Verdict: {self.verdict}{', but a poor fit' * self.poor_fit}. {self.reason}"
        opening = [verdict]
        if self.verdict == "massive-or-deeper":
            # The verdict says that the massive model wins, and the table gives its mass. A reader
            # who stopped there would take that for a finding, so the caveat goes between them.
            opening.append(f"{self.headline} {_MEANING_OF_DEEPER}")

        tables = [aligned(rows) for rows in self._summary_tables(time_unit)]
        return "\n\n".join([*map(paragraph, opening), *tables, *map(paragraph, self.notes)])

    def __repr__(self) -> str:
        return self.summary()

    def _judge(self, is_overdamped: bool = False) -> tuple[verdicts.Verdict, str]:
        return self.evidence.judge(is_overdamped)

    def _summary_tables(self, time_unit: str) -> list[list[list[str]]]:
        """The tables that `summary` shows, in order."""
        return [self.table(time_unit)]

    @abc.abstractmethod
    def _damping_interval(self) -> tuple[float, float]:
        """The interval of the massive model's ζ, as the table gives it."""


@dataclass(frozen=True, repr=False)
class Comparison(Judgement):
    """What `compare` found. Print it for a summary.

    Attributes:
        evidence: The figures behind the verdict.
        fits: Each model's fit by name, with any rivals of your own.
        readout: The readout that all models used.
        lowpass: The low-pass filter that they went through.
        highpass: The high-pass filter.
        hum: The root mean square of any steady sinusoids, which were fitted and left out of R².
        time: The sample times.
        stimulus: Each distinct stimulus.
        response: For each stimulus, the mean of its trials.
    """

    fits: dict[str, Estimate]
    readout: str
    lowpass: LowPass | None
    highpass: HighPass | None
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
        if self.hum:
            said.append(f"A hum of {self.hum:.2g} RMS was fitted too, and is left out of R².")
        return said + filter_notes([self.lowpass, self.highpass])

    def to_dict(self) -> dict[str, Any]:
        fits = {name: fit.to_dict() for name, fit in self.fits.items()}
        ours = {name: fits.pop(name) for name in ("massive", "massless", "delayed")}
        model = {"readout": self.readout, "layers": self.massless.layers, "hum": self.hum}
        model["lowpass"] = self.lowpass and vars(self.lowpass)
        model["highpass"] = self.highpass and vars(self.highpass)
        return super().to_dict() | ours | {"rivals": fits} | model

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

    def _damping_interval(self) -> tuple[float, float]:
        return self.massive.intervals["damping_ratio"]


def filter_notes(filters: Iterable[LowPass | HighPass | None]) -> list[str]:
    """What a reader should know about the filters that the models went through."""
    distinct = [x for x in dict.fromkeys(filters) if x]
    if not distinct:
        return []
    names = [f"a {x.band.replace('pass', '-pass')} at {x.cutoff:.4g} ({x})" for x in distinct]
    note = f"The models went through {' and '.join(names)}."
    if any(x.kind == "unknown" for x in distinct):
        note += (
            " The verdict holds both for causal and for zero-phase filters, and each z is the "
            "least of those. State the kind if you know it, which may settle more."
        )
    return [note]


def labelled(quantity: str, time_unit: str) -> str:
    """A quantity's name for a table, with its unit."""
    power = _POWERS.get(quantity.rpartition(".")[2])
    name = quantity if "." in quantity else quantity.replace("_", " ")
    return f"{name} ({time_unit}{power})" if time_unit and power is not None else name
