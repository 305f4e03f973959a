"""Long tables, in which columns of labels say whose sample each row is."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.labels import canonical, folded, require_distinct
from pcdyn.io.reading import shorten
from pcdyn.io.responses.tables.table import Table

Rows = Int[np.ndarray, " rows"]
"""Positions among a table's rows."""
RowsByLabels = dict[tuple[str, ...], Rows]
"""The rows of each recording, by its label in each of the label columns."""


def split_by_labels(table: Table, label_columns: list[int], rows: Rows) -> RowsByLabels:
    """Some rows, split by their labels, in the order in which those first appear."""
    if not label_columns:
        return {(): rows}

    labels = pd.MultiIndex.from_frame(_labels_of_rows(table, label_columns, rows))
    positions: Any = pd.Series(rows).groupby(labels, sort=False).indices
    in_order = sorted(positions, key=lambda key: positions[key][0])
    return {key: rows[positions[key]] for key in in_order}


def _labels_of_rows(table: Table, label_columns: list[int], rows: Rows) -> pd.DataFrame:
    """Each row's labels as text, in one spelling. An empty one repeats the label above."""
    for column in label_columns:
        table.require_values(column)

    labels = table.cells[label_columns].iloc[rows].ffill().bfill()
    labels = labels.convert_dtypes().astype(str)  # The conversion makes "2" of the float 2.0.
    for column in label_columns:
        spellings = {label: canonical(label) for label in labels[column].unique()}
        require_distinct(spellings.values(), f"column {shorten(table.names[column])!r}")
        labels[column] = labels[column].map(spellings)
    return labels


def keep_conditions(recordings: RowsByLabels, wanted: str, position: int) -> RowsByLabels:
    """The recordings whose label at `position` is `wanted`, which may list several with commas."""
    known = {folded(labels[position]): labels[position] for labels in recordings}
    names = [wanted] if folded(wanted) in known else wanted.split(",")
    for name in names:
        if folded(name) not in known:
            raise unknown("condition", name.strip(), known.values())

    kept = {known[folded(name)] for name in names}
    return {labels: rows for labels, rows in recordings.items() if labels[position] in kept}


def without_groups_of_one_sample(recordings: RowsByLabels) -> RowsByLabels:
    """The recordings of those groups that have more than one row in any. The group is label 0."""
    groups = {labels[0] for labels, rows in recordings.items() if len(rows) > 1}
    return {labels: rows for labels, rows in recordings.items() if labels[0] in groups}


def refuse_stray_label(table: Table, recordings: RowsByLabels, row_count: int) -> None:
    """Refuse a label that only one of the table's `row_count` rows has, as a typing error would."""
    if len(recordings) >= row_count:  # Every row has its own label, so none of them stands out.
        return
    for labels, rows in recordings.items():
        if len(rows) == 1:
            shown = " and ".join(repr(shorten(label)) for label in labels)
            raise InputError(
                f"{table.row_word.title()} {table.cells.index[rows[0]]} is the only one labelled "
                f"{shown}. Correct its label, or remove it."
            )
