"""Numbers, seeds and abbreviations, as a reader of a summary sees them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

MAX_SEEDS_LISTED = 5
"""A summary gives the values of up to this many seeds one by one."""

_MIN_DIGITS = 3
_MAX_DIGITS = 9  # Enough to tell any two float32 numbers apart.
_MAX_WRITTEN_IN_FULL = 1e15  # From here on, a number gets an exponent.
_MIN_SPAN_LENGTH = 4  # Fewer consecutive seeds are listed, and not given as "first to last".
_MAX_SPANS = 20  # The seeds beyond so many spans are only counted.

_TERMS = {
    "CSD": "current source density, the second derivative of a field over depth, negated",
    "LFP": "local field potential",
    "LIF": "leaky integrate-and-fire, a model of a neuron",
    "OSI": "orientation selectivity index, from 0 for no preference to 1 for a single orientation",
    "PCL": "Predictive Coding Light, a spiking network whose inhibition learns to delete "
    "predictable spikes",
    "ulp": "unit in the last place, the step from one floating-point number to the next",
}


def glossary(text: str) -> dict[str, str]:
    """The meaning of each abbreviation that a text uses, in the singular or the plural."""
    return {term: meaning for term, meaning in _TERMS.items() if re.search(rf"\b{term}s?\b", text)}


def format_value(value: Any, digits: int = _MIN_DIGITS) -> str:
    """Any value of a run as text, with its numbers to that many significant digits."""
    if value is None:
        return "none"
    if isinstance(value, list):
        return "; ".join(format_value(item, digits) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return _format_number(value, digits)
    return str(value)


def _format_number(number: float, digits: int) -> str:
    """Such as "0.500" or "−35,485". No digit before the decimal point is rounded away."""
    if number == 0:
        return "0"

    needs_no_decimals = isinstance(number, int) or abs(number) >= 10 ** (digits - 1)
    if needs_no_decimals and abs(number) < _MAX_WRITTEN_IN_FULL:
        text = f"{number:,.0f}"
    else:
        # "#" keeps trailing zeros, but also a decimal point that nothing follows.
        text = f"{number:#.{digits}g}".removesuffix(".")
    return re.sub("^-", "−", text)


def distinguishing_digits(values: Iterable[Any]) -> int:
    """The fewest significant digits, from 3, at which numbers that differ also look different.

    The items of a list count as numbers too. Text and None are ignored.
    """
    numbers = []
    for value in values:
        items = value if isinstance(value, list) else [value]
        numbers.extend(item for item in items if isinstance(item, int | float))

    def count_distinct(digits: int) -> int:
        return len({f"{number:.{digits}g}" for number in numbers})

    for digits in range(_MIN_DIGITS, _MAX_DIGITS):
        if count_distinct(digits) >= count_distinct(_MAX_DIGITS):
            return digits
    return _MAX_DIGITS


def format_seeds(seeds: Sequence[int]) -> str:
    """Such as "seed 3", or "seeds 10 to 14, 17"."""
    spans = _consecutive_spans(seeds)
    listing = ", ".join(_format_span(span) for span in spans[:_MAX_SPANS])

    left_out = sum(len(span) for span in spans[_MAX_SPANS:])
    if left_out:
        listing += f" and {left_out:,} more"

    noun = "seeds" if len(seeds) > 1 else "seed"
    return f"{noun} {listing}"


def _consecutive_spans(seeds: Sequence[int]) -> list[list[int]]:
    """The seeds in rising order, split wherever one is skipped."""
    spans: list[list[int]] = []
    for seed in sorted(seeds):
        if spans and seed == spans[-1][-1] + 1:
            spans[-1].append(seed)
        else:
            spans.append([seed])
    return spans


def _format_span(span: Sequence[int]) -> str:
    if len(span) >= _MIN_SPAN_LENGTH:
        return f"{span[0]} to {span[-1]}"
    return ", ".join(str(seed) for seed in span)
