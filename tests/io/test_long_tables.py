import numpy as np
import pandas as pd
import pytest

import pcdyn as pc

ROWS = [
    (subject, dose, t, dose * (t > 0), 10 * n + dose * t)
    for n, subject in enumerate(["007", "7", "Zoë"])
    for dose in (1, 2)
    for t in range(4)
]
TABLE = pd.DataFrame(ROWS, columns=["subject", "dose", "time_s", "stimulus", "response"])
SAVED = {
    "plain": TABLE,
    "sorted by time": TABLE.sort_values("time_s", kind="stable"),
    "labelled once": TABLE.assign(subject=TABLE.subject.mask(TABLE.subject.duplicated())),
    "padded": TABLE.assign(subject=TABLE.subject + [" ", ""] * 12),
}


@pytest.fixture
def path(tmp_path):
    TABLE.to_csv(tmp_path / "study.csv", index=False)
    return tmp_path / "study.csv"


@pytest.mark.parametrize("form", SAVED)
def test_each_subject_has_a_trial_for_each_condition(path, form):
    SAVED[form].to_csv(path, index=False)
    groups = pc.read_groups(path, by="Subject", condition="dose")
    assert list(groups) == ["007", "7", "Zoë"]
    np.testing.assert_array_equal(groups["7"].stimulus, [[0, 1, 1, 1], [0, 2, 2, 2]])
    np.testing.assert_array_equal(groups["7"].response, [[10, 11, 12, 13], [10, 12, 14, 16]])


def test_one_condition_can_be_chosen(path):
    data = pc.read_groups(path, by="subject", condition="dose=2")["Zoë"]
    np.testing.assert_array_equal(data.response, [[20, 22, 24, 26]])


def test_a_file_for_each_subject(tmp_path):
    for name, rows in TABLE.groupby("subject"):
        rows.drop(columns="subject").to_csv(tmp_path / f"{name}.csv", index=False)
    groups = pc.read_groups(sorted(tmp_path.iterdir()), condition="dose")
    found = {name: data.response[0, 0] for name, data in groups.items()}
    assert found == {"007.csv": 0, "7.csv": 10, "Zoë.csv": 20}
    (tmp_path / "again").mkdir()
    files = [tmp_path / "7.csv", (tmp_path / "007.csv").rename(tmp_path / "again" / "7.csv")]
    assert [*pc.read_groups(files, condition="dose")] == [f"{tmp_path.name}/7.csv", "again/7.csv"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"by": "subject"}, "'dose' changes there"),
        ({"conditon": "dose"}, "Did you mean 'condition'"),
        ({"by": "subjct"}, "names none"),
        ({"by": "subject", "condition": "dose=3"}, "condition.*'3'"),
        ({"by": "dose", "condition": "dose"}, "different columns"),
    ],
)
def test_bad_choices_are_named(path, options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.read_groups(path, **options)


def with_label(subject, dose, label):
    """The table, with one subject spelt otherwise at one dose."""
    rows = (TABLE.subject == subject) & (TABLE.dose == dose)
    return TABLE.assign(subject=TABLE.subject.mask(rows, label))


def test_both_unicode_forms_of_a_label_are_one_subject(path):
    with_label("Zoë", 2, "Zoe\u0308").to_csv(path, index=False)
    groups = pc.read_groups(path, by="subject", condition="dose")
    assert list(groups) == ["007", "7", "Zoë"]
    np.testing.assert_array_equal(groups["Zoë"].response, [[20, 21, 22, 23], [20, 22, 24, 26]])


@pytest.mark.parametrize(
    "label, message",
    [("ZOË", "'Zoë' and 'ZOË'.*letter case"), ("Zo\u200bë", "u200b"), ("Ｚoë", "Unicode form")],
)
def test_labels_that_may_be_one_are_refused(path, label, message):
    with_label("Zoë", 2, label).to_csv(path, index=False)
    with pytest.raises(pc.InputError, match=message):
        pc.read_groups(path, by="subject", condition="dose")


def test_a_condition_is_chosen_in_any_case_and_form(path):
    TABLE.assign(dose=TABLE.dose.map({1: "faible", 2: "élevée"})).to_csv(path, index=False)
    data = pc.read_groups(path, by="subject", condition="DOSE=E\u0301leve\u0301e")["7"]
    np.testing.assert_array_equal(data.response, [[10, 12, 14, 16]])


def test_names_that_may_be_one_are_not_two_groups_across_files(tmp_path):
    rows = TABLE[TABLE.subject == "Zoë"]
    files = [tmp_path / "a" / "s1.csv", tmp_path / "b" / "S1.csv"]
    for file, label in zip(files, ["Zoë", "zoë"], strict=True):
        file.parent.mkdir()
        rows.assign(subject=label).to_csv(file, index=False)
    assert list(pc.read_groups(files, condition="dose")) == ["a/s1.csv", "b/S1.csv"]
    with pytest.raises(pc.InputError, match="'Zoë' and 'zoë'"):
        pc.read_groups(files, by="subject", condition="dose")


def test_a_mistyped_label_is_named_with_its_line(path):
    TABLE.assign(subject=TABLE.subject.mask(TABLE.index == 17, "Zoë.")).to_csv(path, index=False)
    with pytest.raises(pc.InputError, match=r"Line 19 is the only one labelled 'Zoë\.'"):
        pc.read_groups(path, by="subject", condition="dose")


@pytest.mark.parametrize("name", ["response (m V)", "response m V", "response [mV]"])
def test_a_unit_that_was_split_into_words_is_joined(path, name):
    TABLE.rename(columns={"response": name}).to_csv(path, index=False)
    assert pc.read_groups(path, by="subject", condition="dose")["7"].response_unit == "mV"
