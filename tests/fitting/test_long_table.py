import numpy as np
import pandas as pd
import pytest

import pcdyn as pc
from pcdyn.fitting.held import held_by_changes
from pcdyn.fitting.long_table import read_long_table

# Two subjects, whose rows are interleaved. Those of "b" run backwards in time.
TABLE = pd.DataFrame(
    {
        "who": ["b", "a", "b", "a", "b"],
        "t": [2.0, 0.0, 1.0, 1.0, 0.0],
        "x": [1.0, 3.0, 1.0, 3.0, 0.0],
        "Cz": [12.0, 20.0, 11.0, 21.0, 10.0],
        "Pz": pd.array([32, 40, None, 41, 30], dtype="Int64"),
    }
)


def read(observed):
    return read_long_table(TABLE, "x", "t", observed, {"gain": "who"})


def test_a_list_of_columns_gives_channels_in_its_own_order_with_their_gaps():
    recordings = read({"eeg": ["Pz", "Cz"]})
    first, second = recordings.observed
    assert recordings.design["who"].tolist() == ["b", "a"]
    np.testing.assert_array_equal(recordings.ts[0], [0, 1, 2])
    np.testing.assert_array_equal(first["eeg"], [[30, 10], [np.nan, 11], [32, 12]])
    np.testing.assert_array_equal(second["eeg"], [[40, 20], [41, 21]])


def test_a_list_of_one_column_keeps_its_axis_of_channels():
    first, _ = read({"listed": ["Cz"], "bare": "Cz"}).observed
    assert first["listed"].tolist() == [[10], [11], [12]]
    assert first["bare"].tolist() == [10, 11, 12]


def test_an_unknown_channel_is_named():
    with pytest.raises(pc.InputError, match=r"column of data.*'Oz'"):
        read({"eeg": ["Cz", "Oz"]})


@pytest.mark.parametrize("columns", [[], [1.0, 2.0], ["Cz", 1], [["Cz"]], np.zeros(5)])
def test_anything_but_names_of_columns_is_refused(columns):
    with pytest.raises(pc.InputError, match="With data, name its columns"):
        read({"eeg": columns})


@pytest.mark.parametrize(("min_length", "length"), [(1, 3), (8, 8)])
def test_held_stimuli_have_one_length_and_keep_their_values(min_length, length):
    time = np.arange(5.0)
    values = [np.array([0.0, 0, 2, 2, 1]), np.full(5, 4.0)]
    stimuli = held_by_changes([time, time], values, min_length)
    for stimulus, value in zip(stimuli, values, strict=True):
        assert stimulus.ts.shape == (length,)
        assert [stimulus(t) for t in [*time, 100.0]] == [*value, value[-1]]
