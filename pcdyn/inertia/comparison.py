"""The result for one recording: each model's fit and the verdict, as text and as data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from pcdyn.fitting.table import with_interval
from pcdyn.inertia.caveats import filter_notes
from pcdyn.inertia.estimate import Estimate
from pcdyn.inertia.judgement import REPORTED_MODELS, Judgement, labelled
from pcdyn.io.filters import HighPass, LowPass

if TYPE_CHECKING:
    import pandas as pd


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
        notes = super().notes
        if self.hum:
            notes.append(f"A hum of {self.hum:.2g} RMS was fitted too, and is left out of R².")
        return notes + filter_notes([self.lowpass, self.highpass])

    def to_dict(self) -> dict[str, Any]:
        fits = {name: fit.to_dict() for name, fit in self.fits.items()}
        built_in = {name: fits[name] for name in REPORTED_MODELS}
        rivals = {name: fit for name, fit in fits.items() if name not in built_in}
        return {
            **super().to_dict(),
            **built_in,
            "rivals": rivals,
            "readout": self.readout,
            "layers": self.massless.layers,
            "hum": self.hum,
            "lowpass": vars(self.lowpass) if self.lowpass else None,
            "highpass": vars(self.highpass) if self.highpass else None,
        }

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each model: its estimates, the ends of their intervals, and its R²."""
        import pandas as pd

        rows = {}
        for model, fit in self.fits.items():
            row = fit.values | {"delay": fit.delay, "r2": fit.r2}
            for name, (low, high) in fit.intervals.items():
                row[f"{name}_low"] = low
                row[f"{name}_high"] = high
            rows[model] = row
        return pd.DataFrame.from_dict(rows, orient="index")

    def table(self, time_unit: str = "") -> list[list[str]]:
        rows = [["model", "R²", "", "estimate [95 % interval]"]]
        for model, fit in self.fits.items():
            quantities = fit.values | {"delay": fit.delay}
            for index, (name, value) in enumerate(quantities.items()):
                heading = [model, f"{fit.r2:.4f}"] if index == 0 else ["", ""]
                interval = with_interval(value, *fit.intervals[name])
                rows.append([*heading, labelled(name, time_unit), interval])
        return rows

    def _damping_interval(self) -> tuple[float, float]:
        return self.massive.intervals["damping_ratio"]
