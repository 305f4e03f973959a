"""Masks, units and types of time are converted or refused, and never dropped."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pint
import pytest
import quantities as pq

import pcdyn as pc
from pcdyn.core.arrays import as_numbers

MASKED = np.ma.array([1.0, 99.0, 3.0], mask=[False, True, False])
UNITS = pint.UnitRegistry()
MODEL = pc.Hierarchy(u=pc.Massless(size=3))


@pytest.mark.parametrize(
    "value",
    [
        MASKED,
        [MASKED],
        [1.0, np.ma.masked, 3.0],
        MASKED.astype(int),
        pd.Series([1, None, 3], dtype="Int64"),
        pd.array([1, None, 3], dtype="Float64"),
        pd.DataFrame({"a": pd.array([1, None, 3], dtype="Float64")}),
        UNITS.Quantity(MASKED, "mV"),
    ],
)
def test_a_hidden_sample_is_a_gap_or_is_refused(value):
    np.testing.assert_array_equal(as_numbers(value, "x", "any", gaps=True).ravel(), [1, np.nan, 3])
    with pytest.raises(pc.InputError, match="x has masked entries"):
        as_numbers(value, "x", "any")


@pytest.mark.parametrize(
    "times",
    [
        [0.5, 2] * pq.s,
        [0.5 * pq.s, 2000 * pq.ms],
        UNITS.Quantity([500_000, 2_000_000], "us"),
        np.array([500_000, 2_000_000], "timedelta64[us]"),
        pd.to_timedelta([0.5, 2], unit="s"),
        pd.Series(pd.to_timedelta([0.5, 2], unit="s")),
        [timedelta(seconds=0.5), pd.Timedelta(seconds=2)],
    ],
)
def test_times_are_converted_where_the_unit_is_known_and_refused_elsewhere(times):
    np.testing.assert_allclose(pc.Events(times).times(), [500, 2000])
    np.testing.assert_allclose(as_numbers(times, "x", "s"), [0.5, 2])
    for attempt in (lambda: pc.Step(times), lambda: pc.simulate(MODEL, ts=times)):
        with pytest.raises(pc.InputError, match="has a unit"):
            attempt()


def test_a_circuit_takes_its_times_in_any_unit():
    run = pc.simulate(pc.Circuit(c=pc.LIF(1)), until=0.02 * pq.s, dt=np.timedelta64(500, "us"))
    assert run.stats["steps"] == 40 and run.state.dt == 0.5


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: pc.Massive(MASKED, size=3), "masked"),
        (lambda: pc.Sampled([0, 1, 2], MASKED), "masked"),
        (lambda: pc.Events(MASKED), "masked"),
        (lambda: pc.relax(MODEL, MASKED), "masked"),
        (lambda: pc.analysis.osi(MASKED), "masked"),
        (lambda: pc.analysis.power_spectrum(MASKED, 1.0, segment=2), "masked"),
        (lambda: pc.PCClassifier().fit(MASKED[:, None], [0, 1, 0]), "masked"),
        (lambda: pc.LIF(1, tau=0.018 * pq.s), "has a unit"),
        (lambda: pc.Poisson(2 * pq.kHz), "has a unit"),
        (lambda: pc.Events([1.0] * pq.mV), "plain numbers in ms"),
        (lambda: pc.Events(pd.to_datetime(["2020-01-01"])), "dates"),
        (lambda: pc.Projection("a", "b", weight=1, delay=np.timedelta64(1, "s")), "plain number"),
        (lambda: pc.compare(np.arange(30), np.arange(30) > 3, np.arange(30) * 1j), "real number"),
    ],
)
def test_what_cannot_be_kept_is_refused(attempt, message):
    with pytest.raises(pc.InputError, match=message):
        attempt()


def test_fits_leave_out_a_masked_artefact_and_keep_the_unit_of_time():
    t = np.linspace(0, 4, 201)
    clean = 1 - np.exp(-np.maximum(t - 1, 0) / 0.4)
    data = np.ma.array(np.where(abs(t - 1.5) < 0.2, 9, clean), mask=abs(t - 1.5) < 0.2)
    fit = pc.fit(pc.Hierarchy(u=pc.Massless()), pc.Step(1), t, {"u.state": data}, free="u.friction")
    assert fit["u.friction"] == pytest.approx(0.4)
    found = pc.compare(1000 * t * pq.ms, t >= 1, data, readout="state")
    assert found.massless.friction == pytest.approx(0.4, rel=1e-3)
