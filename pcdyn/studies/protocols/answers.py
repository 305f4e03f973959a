"""Phrases for the studies' answers. An answer must be true of any seeds and settings."""

from collections.abc import Sequence

from pcdyn.studies import Criterion, Measure, Run


def format_mean(runs: Sequence[Run], key: str, spec: str = ".2f", index: int | None = None) -> str:
    """The mean over the seeds that have a value, or "none".

    Args:
        runs: One for each seed.
        key: The value's key in a run.
        spec: A format specification, such as ".0%".
        index: Which item to take, if the value is a list.
    """
    measure = Measure(key, label=key, index=index)
    values = [value for value in measure.values(runs) if value is not None]
    if not values:
        return "none"

    text = format(sum(values) / len(values), spec)
    return text.replace("%", " %").replace("-", "−")


def yes_or_no(runs: Sequence[Run], *criteria: Criterion, if_mixed: str | None = None) -> str:
    """Says "Yes" if the criteria hold in every seed, and "No" if they hold together in none.

    Otherwise it gives `if_mixed`, or by default a phrase such as "Only in 2 of 3 seeds".
    """
    passing = _count_passing(runs, criteria)
    if passing == len(runs):
        return "Yes"
    if passing == 0:
        return "No"
    return if_mixed or f"Only {how_often(runs, *criteria)}"


def how_often(runs: Sequence[Run], *criteria: Criterion) -> str:
    """In how many seeds all the criteria hold, as in "in 2 of 3 seeds"."""
    return f"in {_count_passing(runs, criteria)} of {format_seed_count(runs)}"


def format_seed_count(runs: Sequence[Run]) -> str:
    """Such as "1 seed" or "3 seeds"."""
    noun = "seeds" if len(runs) > 1 else "seed"
    return f"{len(runs)} {noun}"


def _count_passing(runs: Sequence[Run], criteria: Sequence[Criterion]) -> int:
    passing = [run for run in runs if all(criterion.test(run) for criterion in criteria)]
    return len(passing)
