"""`Response`, which is what reading a recording gives."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float

from pcdyn.io.filters import HighPass, LowPass


@dataclass(frozen=True, eq=False)
class Response:
    """Trials of a recorded response, on one time axis.

    Attributes:
        time: The sample times in seconds, increasing.
        stimulus: The stimulus at those times, with a row per trial only where trials differ.
        response: A row per trial, NaN where a sample is missing.
        stimulus_unit: The stimulus's unit as the file gives it, or "".
        response_unit: The response's unit as the file gives it, or "".
        trials: The name of each trial.
        sweep_numbers: Each trial's `sweep_number` in an NWB file. None if the file has none.
        lowpass: The low-pass filter that the response went through, if any.
        highpass: Likewise, the high-pass filter.
    """

    time: Float[np.ndarray, " n"]
    stimulus: Float[np.ndarray, "*trials n"]
    response: Float[np.ndarray, "trials n"]
    stimulus_unit: str
    response_unit: str
    trials: tuple[str, ...]
    sweep_numbers: tuple[int | None, ...] | None = None
    lowpass: LowPass | None = None
    highpass: HighPass | None = None

    def to_pandas(self) -> pd.DataFrame:
        """The stimulus and the response, with a row for each trial and time."""
        index = pd.MultiIndex.from_product([self.trials, self.time], names=["trial", "time"])
        stimulus = np.broadcast_to(self.stimulus, self.response.shape)
        columns = {"stimulus": stimulus.ravel(), "response": self.response.ravel()}
        return pd.DataFrame(columns, index)

    def __repr__(self) -> str:
        return (
            f"Response({len(self.trials)} × {len(self.time):,} samples, "
            f"{self.time[0]:g} to {self.time[-1]:g} s, stimulus_unit={self.stimulus_unit!r}, "
            f"response_unit={self.response_unit!r})"
        )
