"""What results.json says of a study: its answer, its settings, and its measures over seeds."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from pcdyn import InputError
from pcdyn.studies.formatting import MAX_SEEDS_LISTED, distinguishing_digits, format_value
from pcdyn.studies.study import Measure, Run, Study
from pcdyn.support import plain

_UPPER_QUANTILE = 0.975  # Of a two-sided 95 % interval.
_CONSTANT_DIGITS = 5  # Significant digits of a value that is the same in every seed.


class _Statistics(NamedTuple):
    """A measure's mean and spread over seeds. What there are too few seeds for is None.

    Attributes:
        mean: Needs one seed.
        sd: The sample standard deviation, which needs two.
        range: The lowest and the highest value.
        interval: The ends of Student's 95 % confidence interval of the mean.
    """

    mean: float | None = None
    sd: float | None = None
    range: list[float] | None = None
    interval: list[float] | None = None


def summarise_study(study: Study, runs: Sequence[Run]) -> dict[str, Any]:
    """The study's item of "studies" in results.json."""
    measures = study.measures or _default_measures(runs)

    answer = study.answer(runs) if study.answer else ""
    if not isinstance(answer, str):
        raise InputError(f"The answer of study {study.name!r} must be text, not {answer!r}.")

    # A setting may be any object, such as a function. What JSON cannot hold becomes its repr.
    settings = json.loads(json.dumps(plain(study.settings), default=repr))
    return {
        "name": study.name,
        "title": study.title or study.name,
        "question": study.question,
        "answer": answer,
        "settings": settings,
        "precision": "float64" if study.x64 else "float32",
        "measures": [_summarise_measure(measure, runs) for measure in measures],
        "caption": study.caption,
        "limits": list(study.limits),
    }


def _default_measures(runs: Sequence[Run]) -> list[Measure]:
    """A measure for each key, other than the seed, that holds a number or None in every run."""

    def is_numeric(key: str) -> bool:
        return all(key in run and isinstance(run[key], int | float | None) for run in runs)

    return [Measure(key, label=key) for key in runs[0] if key != "seed" and is_numeric(key)]


def _summarise_measure(measure: Measure, runs: Sequence[Run]) -> dict[str, Any]:
    """The measure's own fields, and its statistics over the seeds in which it has a value."""
    values = [_as_number(value) for value in measure.values(runs) if value is not None]
    statistics = _statistics(values)

    text = _format_statistics(statistics, values)
    if 0 < len(values) < len(runs):
        text += f", in {len(values)} of {len(runs)} seeds"
    return {**vars(measure), **statistics._asdict(), "seeds": len(values), "text": text}


def _as_number(value: float) -> float:
    """True and False become 1 and 0, and a zero loses its sign."""
    if isinstance(value, bool):
        return int(value)
    return abs(value) if value == 0 else value


def _statistics(values: list[float]) -> _Statistics:
    if not values:
        return _Statistics()

    lowest = min(values)
    highest = max(values)
    # Rounding can put the mean of equal values beside them, and their deviation above 0.
    mean = float(np.clip(np.mean(values), lowest, highest))
    if len(values) == 1:
        return _Statistics(mean, range=[lowest, highest])
    sd = float(np.std(values, ddof=1)) if lowest < highest else 0.0

    # stdtrit is the quantile function of Student's t distribution.
    critical_t = stdtrit(len(values) - 1, _UPPER_QUANTILE)
    margin = float(critical_t * sd / np.sqrt(len(values)))
    return _Statistics(mean, sd, range=[lowest, highest], interval=[mean - margin, mean + margin])


def _format_statistics(statistics: _Statistics, values: list[float]) -> str:
    """Such as "7.50 (1; 4; 9; 16)", or "9.50 (0 to 19.0), 95 % interval 6.73 to 12.3"."""
    if statistics.range is None:
        return "none"

    lowest, highest = statistics.range
    interval = statistics.interval
    if interval is None or lowest == highest:
        return _strip_trailing_zeros(format_value(statistics.mean, _CONSTANT_DIGITS))

    # Beyond the values that were seen, an interval may claim some that cannot occur.
    shows_interval = lowest <= interval[0] and interval[1] <= highest
    digits = distinguishing_digits(interval if shows_interval else statistics.range)

    if len(values) <= MAX_SEEDS_LISTED:
        spread = format_value(values, digits)
    else:
        spread = _format_ends(statistics.range, digits)

    text = f"{format_value(statistics.mean, digits)} ({spread})"
    if shows_interval:
        text += f", 95 % interval {_format_ends(interval, digits)}"
    return text


def _format_ends(ends: list[float], digits: int) -> str:
    return " to ".join(format_value(end, digits) for end in ends)


def _strip_trailing_zeros(number: str) -> str:
    """Turn "0.2500" into "0.25", and "3.000" into "3"."""
    return re.sub(r"\.0+$|(\.\d*?)0+$", r"\1", number)
