"""What the studies' answers share. An answer must be true of any seeds and settings."""

from collections.abc import Sequence

from pcdyn.studies import Criterion, Measure, Run


def mean(runs: Sequence[Run], key: str, style: str = ".2f", index: int | None = None) -> str:
    """The mean over the seeds that have a value, in a format such as ".0%"."""
    values = [x for x in Measure(key, key, index=index).values(runs) if x is not None]
    text = format(sum(values) / len(values), style) if values else "none"
    return text.replace("%", " %").replace("-", "−")


def whether(runs: Sequence[Run], *claims: Criterion) -> str:
    """Yes if the claims hold in every seed, No if in none, or else in how many."""
    count = _holding(runs, claims)
    return {0: "No", len(runs): "Yes"}.get(count, f"Only in {count} of {len(runs)} seeds")


def how_often(runs: Sequence[Run], *claims: Criterion) -> str:
    """Such as "in 2 of 3 seeds"."""
    return f"in {_holding(runs, claims)} of {seeds(runs)}"


def seeds(runs: Sequence[Run]) -> str:
    """Such as "3 seeds"."""
    return f"{len(runs)} seed{'s' * (len(runs) > 1)}"


def _holding(runs: Sequence[Run], claims: Sequence[Criterion]) -> int:
    return sum(all(claim.test(run) for claim in claims) for run in runs)
