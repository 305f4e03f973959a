"""Numbers, seeds and abbreviations, as a reader of a summary sees them."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

_MAX_SPANS = 20
_TERMS = {
    "CSD": "current source density, the second derivative of a field over depth, negated",
    "LFP": "local field potential",
    "LIF": "leaky integrate-and-fire, a model of a neuron",
    "OSI": "orientation selectivity index, from 0 for no preference to 1 for a single orientation",
    "PCL": "Predictive Coding Light, a spiking network whose inhibition learns to delete "
    "predictable spikes",
    "ulp": "unit in the last place, the step from one floating-point number to the next",
}


def terms_in(text: str) -> dict[str, str]:
    """The meaning of each abbreviation that a text uses."""
    return {term: meaning for term, meaning in _TERMS.items() if re.search(rf"\b{term}s?\b", text)}


def written(value: Any, digits: int = 3) -> str:
    """A run's value, with a number to that many significant digits but no fewer than its units."""
    if isinstance(value, list):
        return "; ".join(written(item, digits) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return "none" if value is None else str(value)
    is_whole = isinstance(value, int) or not value or abs(value) >= 10 ** (digits - 1)
    text = f"{value + 0.0:,.0f}" if is_whole and abs(value) < 1e15 else f"{value:#.{digits}g}"
    return re.sub("^-", "−", text).removesuffix(".")


def telling_digits(values: Iterable[Any]) -> int:
    """The fewest digits, from 3, at which numbers that differ also look different."""
    flat = (x for value in values for x in (value if isinstance(value, list) else [value]))
    numbers = [x for x in flat if isinstance(x, int | float)]

    def distinct(digits: int) -> int:
        return len({f"{x:.{digits}g}" for x in numbers})

    return next(digits for digits in range(3, 10) if distinct(digits) >= distinct(9))


def named_seeds(seeds: Sequence[int]) -> str:
    """Such as "seed 3", or "seeds 10 to 14, 17"."""
    groups = itertools.groupby(enumerate(sorted(seeds)), lambda pair: pair[1] - pair[0])
    spans = [[seed for _, seed in group] for _, group in groups]
    shown = [f"{x[0]} to {x[-1]}" if len(x) > 3 else ", ".join(map(str, x)) for x in spans]
    more = sum(map(len, spans[_MAX_SPANS:]))
    listing = ", ".join(shown[:_MAX_SPANS]) + f" and {more:,} more" * bool(more)
    return f"seed{'s' * (len(seeds) > 1)} {listing}"
