"""The next experiment: the stimulus that best tells the fitted mass from the fitted loop."""

import io
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from threadpoolctl import threadpool_limits

from pcdyn.core.errors import InputError
from pcdyn.core.files import atomic_write
from pcdyn.inertia.comparison import Comparison
from pcdyn.inertia.planning import Planner
from pcdyn.inertia.pooled import Pooled

if TYPE_CHECKING:
    import pandas as pd

_TRUTHS = "massive", "delayed"


@dataclass(frozen=True, repr=False)
class Proposal:
    """A stimulus to record next.

    Attributes:
        time: Even times that span the recording.
        stimulus: Its value from each time to the next, within the range that was used.
        deviance: If "massive" or "delayed" is the truth, by how much it should beat the other once
            that is fitted again, in noise like this recording's. 25 gives a clear verdict.
        present: The same for the stimulus that was recorded.
    """

    time: Float[np.ndarray, " n"]
    stimulus: Float[np.ndarray, " n"]
    deviance: dict[str, float]
    present: dict[str, float]

    def to_pandas(self) -> "pd.DataFrame":
        """The columns time and stimulus."""
        import pandas as pd

        return pd.DataFrame({"time": self.time, "stimulus": self.stimulus})

    def save(
        self, path: str | os.PathLike[str], header: tuple[str, str] = ("time", "stimulus")
    ) -> None:
        """Write it as CSV."""
        text = io.StringIO()
        self.to_pandas().to_csv(text, header=list(header), index=False, float_format="%.10g")
        with atomic_write(path) as file:
            file.write(text.getvalue().encode())

    def __repr__(self) -> str:
        new = self.deviance
        old = self.present
        return (
            f"This stimulus should separate the two by a deviance of {new['massive']:.0f} if the "
            f"truth is mass, and {new['delayed']:.0f} if it is the loop. The recorded one gives "
            f"{old['massive']:.1f} and {old['delayed']:.1f}."
        )


def separating_stimulus(result: Comparison | Pooled) -> Proposal:
    """Find the stimulus of the same length and range that best separates mass from delay.

    It climbs the gradient of both deviances: that by which each fitted model, if true, would beat
    the other after a new fit. The stimulus keeps its resting level until the recorded one's onset.

    Args:
        result: From `compare`, usually where mass has not beaten the loop. From
            `compare_groups`, the group with the median damping ratio stands for all.
    """
    result = _typical(result)
    planner = Planner(result.massive.candidate, result.delayed.candidate)
    with threadpool_limits(1):
        recorded, best = planner.recorded_and_best()

    protocol = planner.protocol
    stimulus = protocol.rest + protocol.size * best.stimulus
    return Proposal(
        time=result.time[0] + protocol.ticks * protocol.interval,
        stimulus=stimulus.clip(result.stimulus.min(), result.stimulus.max()),
        deviance=dict(zip(_TRUTHS, best.deviances, strict=True)),
        present=dict(zip(_TRUTHS, recorded.deviances, strict=True)),
    )


def _typical(result: Comparison | Pooled) -> Comparison:
    """Of the comparisons that have both a mass and a loop, the one with the median ζ."""
    each = list(result.groups.values()) if isinstance(result, Pooled) else [result]
    usable = [
        x for x in each if isinstance(x, Comparison) and x.massive.mass and x.delayed.loop_share
    ]
    if not usable:
        raise InputError("There is nothing to separate: it takes a fitted mass and a fitted loop.")
    return sorted(usable, key=lambda x: x.massive.damping_ratio)[len(usable) // 2]
