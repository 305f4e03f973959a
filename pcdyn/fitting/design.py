"""An experiment's design: the labels that each condition has, such as its subject."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Int

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.labels import canonical, require_distinct
from pcdyn.core.paths import listed

if TYPE_CHECKING:
    import pandas as pd

By = Mapping[str, str | Sequence[str]]
"""For each pattern of parameters, the column or columns by whose labels they vary."""


class Levels(NamedTuple):
    """The labels for which a parameter takes a value each, and which one each condition has.

    Attributes:
        labels: The distinct labels, in order of appearance. With several columns, each is a tuple.
        which: For each condition, the position of its label among those.
    """

    labels: list[Any]
    which: Int[np.ndarray, " conditions"]


def levels_by(by: By, design: Any, conditions: int) -> dict[str, Levels]:
    """For each pattern, the levels of its columns in a table with a row for each condition."""
    if not by:
        return {}
    if design is None:
        raise InputError(
            'by needs labels: a long table as data=..., or design={"subject": [...]} with one '
            "for each condition."
        )

    columns = label_columns(by)
    table = as_table(design, "design", complete=columns)
    table = with_clean_labels(table, columns)
    if len(table) != conditions:
        raise InputError(f"design has {len(table)} rows, but there are {conditions} conditions.")
    return {pattern: _levels(table, listed(own)) for pattern, own in by.items()}


def label_columns(by: By) -> list[str]:
    """The columns that `by` names, once each."""
    if not isinstance(by, Mapping) or not all(listed(own) for own in by.values()):
        raise InputError('by must give a column for each parameter, as in {"gain": "subject"}.')
    columns = [column for own in by.values() for column in listed(own)]
    return list(dict.fromkeys(columns))


def as_table(
    value: Any, name: str, complete: Sequence[str], with_gaps: Sequence[str] = ()
) -> "pd.DataFrame":
    """A user's table as a DataFrame that is known to have some columns.

    Args:
        value: A DataFrame, or anything that makes one.
        name: What to call it in an error.
        complete: The columns that must have a value in every row.
        with_gaps: The columns that must be there, but may have missing values.
    """
    import pandas as pd  # It is slow to import, and most fits have no table.

    try:
        table = pd.DataFrame(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a DataFrame, or columns of one length by name.") from None

    for column in [*complete, *with_gaps]:
        if column not in table:
            raise unknown(f"column of {name}", column, map(str, table.columns))
        is_incomplete = column in complete and table[column].isna().to_numpy().any()
        if table.empty or is_incomplete:
            raise InputError(f"The column {column!r} has missing values. Fill or drop those rows.")
    return table


def with_clean_labels(table: "pd.DataFrame", columns: Sequence[str]) -> "pd.DataFrame":
    """A copy of the table in which each label of these columns has one spelling."""
    table = table.copy()
    for column in columns:
        labels = table[column].unique().tolist()
        spellings = {label: canonical(label) for label in labels if isinstance(label, str)}
        require_distinct(spellings.values(), f"the column {column!r}")
        if spellings:
            table[column] = [spellings.get(label, label) for label in table[column].tolist()]
    return table


def _levels(table: "pd.DataFrame", columns: Sequence[str]) -> Levels:
    """The levels of one column, or the combinations of several that occur."""
    by_column = [table[column].tolist() for column in columns]
    labels = by_column[0] if len(columns) == 1 else list(zip(*by_column, strict=True))

    distinct = list(dict.fromkeys(labels))
    positions = {label: position for position, label in enumerate(distinct)}
    return Levels(distinct, np.array([positions[label] for label in labels]))
