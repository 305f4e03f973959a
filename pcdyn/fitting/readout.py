"""How a recording arises from a model, when it is not simply one of the model's own signals."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.paths import listed
from pcdyn.fitting.filters import Filters
from pcdyn.io.filters import HighPass, LowPass


@dataclass(frozen=True, init=False)
class Readout:
    """A baseline plus a weighted sum of a model's recordings, seen through a recording's filters.

    `fit` solves for the weights and the baseline exactly, for each channel of the data. All
    conditions share them.

    Example:
        ```python
        eeg = pc.Readout("*.error", lowpass=30)
        rectified = pc.Readout(lambda run: abs(run["u1.error"]))
        ```

    Args:
        paths: The recordings, with `*` as a wildcard. Each unit of each gets a weight. Or a
            function, written with `jax.numpy`, from the run to the terms of the sum: an array with
            time first, or a list or a dictionary of those.
        lowpass: The cutoff in cycles per unit of time, or a `LowPass`.
        highpass: The same, or a `HighPass`. Where a filter's kind is unknown, as it is for a bare
            cutoff here, the fit takes the usual kind that suits the data best.
        max_frequency: The highest that counts under the fitted noise, and so towards the evidence.
            It filters nothing. Give it where finer detail is not what the model is to explain.
    """

    paths: tuple[str, ...] | Callable[[Any], Any]
    filters: Filters
    max_frequency: float

    def __init__(
        self,
        paths: str | Iterable[str] | Callable[[Any], Any],
        *,
        lowpass: float | LowPass | None = None,
        highpass: float | HighPass | None = None,
        max_frequency: float = math.inf,
    ) -> None:
        if not (isinstance(max_frequency, numbers.Real) and max_frequency > 0):
            raise InputError(f"max_frequency must be a number above 0, not {max_frequency!r}.")
        terms = paths if callable(paths) else tuple(listed(paths))
        if not (callable(terms) or (terms and all(isinstance(path, str) for path in terms))):
            raise InputError(
                f'A Readout takes paths such as "*.error", or a function of the run, not {paths!r}.'
            )
        object.__setattr__(self, "paths", terms)
        object.__setattr__(self, "max_frequency", float(max_frequency))
        object.__setattr__(self, "filters", Filters(LowPass.of(lowpass), HighPass.of(highpass)))


def as_readouts(given: Any, signals: list[str]) -> dict[str, Readout]:
    """`fit`'s argument, by observed signal. One readout alone serves every signal."""
    if given is None:
        return {}
    if isinstance(given, Readout):
        return dict.fromkeys(signals, given)
    if not (isinstance(given, Mapping) and all(isinstance(x, Readout) for x in given.values())):
        raise InputError(
            'readout must give a Readout for each signal, as in {"eeg": pcdyn.Readout("*.error")}.'
        )
    for name in given:
        if name not in signals:
            raise unknown("observed signal", name, signals)
    return dict(given)
