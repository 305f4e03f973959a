import numpy as np
import pandas as pd
import pytest

import pcdyn as pc

TS = np.linspace(0, 2, 21)
RISE = 1 - np.exp(-np.maximum(TS - 0.5, 0) / 0.25)
MODEL = pc.Hierarchy(u1=pc.Massless(friction=0.25))
GAINS = [2, 2, 5]


def fit_design(subjects):
    observed = [{"u1.state": gain * RISE} for gain in GAINS]
    inputs = [pc.Step(on=0.5)] * 3
    return pc.fit(MODEL, inputs, TS, observed, by={"gain": "who"}, design={"who": subjects})


def fit_table(subjects):
    parts = [
        pd.DataFrame({"who": subject, "t": TS, "v": gain * RISE})
        for subject, gain in zip(subjects, GAINS, strict=True)
    ]
    data = pd.concat(parts).astype({"who": "category"})
    return pc.fit(MODEL, pc.Step(on=0.5), "t", {"u1.state": "v"}, data=data, by={"gain": "who"})


def test_one_label_in_two_unicode_forms_has_one_value():
    result = fit_table(["Zoë", "Zoe\u0308 ", "Al"])
    assert result.labels == {"gain": ["Zoë", "Al"]}
    np.testing.assert_allclose(result["gain"], [2, 5], rtol=1e-3)


@pytest.mark.parametrize("fit", [fit_design, fit_table])
def test_labels_that_differ_only_in_case_are_refused(fit):
    with pytest.raises(pc.InputError, match="'who', 's1' and 'S1' differ only in letter case"):
        fit(["s1", "S1", "s2"])
