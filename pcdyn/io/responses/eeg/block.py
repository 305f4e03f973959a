"""The form in which every reader of EEG or MEG gives its trials."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.io.responses.stated_filters import FilterChain


class Channel(NamedTuple):
    """A channel, with MNE's name for its kind. Its stored values times `scale` are in `unit`."""

    name: str
    kind: str
    unit: str
    scale: float = 1.0
    bad: bool = False


def is_ocular(name: str) -> bool:
    """Whether a channel records the eyes, by the rule of MNE's reader for EEGLAB."""
    return "EOG" in name.upper() or "EYE" in name.upper()


@dataclass(frozen=True, eq=False)
class Block:
    """Trials that share their channels and times: one `Epochs`, one `Evoked` or one ERPLAB bin.

    Attributes:
        conditions: By name, the positions of each condition's trials. One may have none left.
        time: In seconds.
        read: From the positions of some trials and some channels to their stored values.
        filters: From the positions of some channels to the filters that they went through.
        is_average: Whether this is an average. Its whole name then comes before others' tags.
        has_events: Whether its conditions are named after events, and so have tags and codes.
        variable: The MATLAB variable that it came from, in a file with several.
    """

    conditions: dict[str, list[int]]
    channels: list[Channel]
    time: Float[np.ndarray, " n"]
    read: Callable[[list[int], list[int]], Float[np.ndarray, "trials channels n"]]
    filters: Callable[[list[int]], FilterChain]
    is_average: bool
    has_events: bool = True
    variable: str = ""
