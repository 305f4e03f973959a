"""The arguments of `simulate` that say how long a run is, and when it is sampled."""

from typing import Any, NamedTuple

from jaxtyping import ArrayLike

from pcdyn.core.errors import InputError


class RunTimes(NamedTuple):
    """These times as the user gave them. `simulate` documents them, and each family reads them."""

    until: ArrayLike | None
    duration: ArrayLike | None
    ts: Any
    every: float | None

    def check(self) -> None:
        """Refuse a combination that says too little or too much."""
        if self.until is None and self.duration is None and self.ts is None:
            raise InputError("Say how long to run, with until=..., duration=... or ts=....")
        if self.until is not None and self.duration is not None:
            raise InputError("Give until=... or duration=..., not both.")
        if self.ts is not None and (self.every is not None or self.duration is not None):
            raise InputError("ts=... fixes the samples and the end. Leave out every and duration.")
