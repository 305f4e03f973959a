import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from scipy import signal

import pcdyn as pc
from pcdyn.core.errors import InputError

TS = np.linspace(0, 4, 161)
STEP = pc.Step(on=0.5)
WEIGHTS = np.array([1.0, -0.5, 0.2, 3.0, 0.05, 2.0])


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def relaxation(friction):
    return 1 - np.exp(-np.maximum(TS - 0.5, 0) / friction)


def fit_of(observed, **options):
    options = {"free": "u.friction"} | options
    return pc.fit(pc.Hierarchy(u=pc.Massless(0.4)), STEP, TS, observed, **options)


def white(generator, shape):
    return generator.normal(0, 0.1, shape)


def slow(generator, shape):
    longer = generator.normal(0, 0.07, (shape[0] + 50, *shape[1:]))
    return signal.lfilter([1], [1, -0.7], longer, axis=0)[50:]


READOUT = {"readout": {"eeg": pc.Readout("u.state")}}
BOUNDS = {"bounds": {"u.friction": (0.05, 5)}}


@pytest.mark.parametrize(
    ("name", "weights", "noise", "options"),
    [
        ("u.state", 2.0, white, {"free": ["u.friction", "gain", "offset"]}),
        ("eeg", WEIGHTS[:3], white, READOUT | BOUNDS | {"noise": 0.1}),
        ("eeg", WEIGHTS[:3], slow, READOUT),
        pytest.param("eeg", WEIGHTS[:3], slow, READOUT | BOUNDS, marks=pytest.mark.slow),
    ],
)
def test_a_band_holds_the_truth_95_times_in_100(name, weights, noise, options):
    generator = np.random.default_rng(0)
    truth = np.multiply.outer(relaxation(0.6), weights) + 0.3
    held = []
    for _ in range(100):
        fit = fit_of({name: truth + noise(generator, truth.shape)}, **options)
        low, high = fit.bands[0][name]
        held.append((low <= truth) & (truth <= high))
    coverage = np.mean(held, axis=(0, 1))
    assert np.all(coverage > 0.9)
    # Least squares allows for drift that its baseline could have hidden, and so has wider bands.
    if "bounds" in options:
        assert np.all(coverage < 0.98)


def test_a_band_through_a_readout_is_that_of_least_squares_on_all_its_numbers():
    data = np.outer(relaxation(0.6), WEIGHTS[:2]) + white(np.random.default_rng(0), (len(TS), 2))
    data[40:60] = np.nan
    fit = fit_of({"eeg": data}, noise=0.1, **READOUT)

    friction = float(fit["u.friction"])
    term = relaxation(friction)
    slope = (relaxation(friction + 1e-6) - relaxation(friction - 1e-6)) / 2e-6
    by_friction = np.outer(fit.readout_weights["eeg"].iloc[0], slope).reshape(-1, 1)
    jacobian = np.hstack([by_friction, np.kron(np.eye(2), np.c_[term, np.ones(len(TS))])])
    seen = jacobian[~np.isnan(data.T.ravel())]
    variances = 0.1**2 * np.diag(jacobian @ np.linalg.inv(seen.T @ seen) @ jacobian.T)

    low, high = fit.bands[0]["eeg"]
    np.testing.assert_allclose((high - low).T.ravel() / 2, 1.96 * np.sqrt(variances), rtol=0.02)


@pytest.fixture(scope="module")
def study():
    generator = np.random.default_rng(0)
    observed = [
        {"eeg": np.outer(relaxation(x), WEIGHTS) + white(generator, (3, len(TS), len(WEIGHTS)))}
        for x in (0.3, 0.9)
    ]
    observed[1]["u.state"] = relaxation(0.9) + white(generator, len(TS))
    design = {"task": ["rest", "attend"]}
    return fit_of(observed, free=(), by={"u.friction": "task"}, design=design, **READOUT)


def test_each_condition_and_the_liveliest_channels_get_a_named_panel(study):
    grid = pc.plot.fitted(study)
    assert [ax.get_title() for ax in grid[0]] == ["rest", "attend"]
    names = [f"eeg[{number}] of 6" for number in (0, 1, 3, 5)]
    assert [ax.get_ylabel() for ax in grid[::2, 0]] == [*names, "u.state"]
    assert not grid[8, 0].lines

    mean = study.conditions[1].observed["eeg"][..., 3].mean(axis=0)
    data, curve = (line.get_ydata() for line in grid[4, 1].lines)
    np.testing.assert_allclose(data, mean)
    np.testing.assert_allclose(curve, 3 * relaxation(0.9), atol=0.05)
    np.testing.assert_allclose(grid[5, 1].lines[0].get_ydata(), mean - curve)


def test_a_fit_is_drawn_on_given_axes_and_wrong_choices_are_refused(study):
    ax = plt.subplots()[1]
    pc.plot.fitted(study, "eeg", ax, conditions=1, channels=4, residuals=False)
    assert ax.get_ylabel() == "eeg[4] of 6" and len(ax.collections) == 1
    for options in {"axes": ax}, {"conditions": 2}, {"channels": [6]}, {"signals": "meg"}:
        with pytest.raises(InputError):
            pc.plot.fitted(study, **options)
    with pytest.raises(InputError, match=r"pcdyn\.fit"):
        pc.plot.fitted([study])


def test_a_posterior_has_log_axes_where_they_suit_and_marks_the_estimate():
    normal = np.random.default_rng(0).normal(size=(2, 200, 3))
    draws = xr.Dataset(
        {
            "mass": (("chain", "draw"), np.exp(normal[..., 0]), {"estimate": 0.9}),
            "gain": (("chain", "draw", "gain_label"), 20 + normal[..., 1:], {"estimate": [19, 21]}),
        },
        {"gain_label": ["a", "b"]},
    )
    grid = pc.plot.posterior(draws)
    assert [ax.get_xlabel() for ax in grid[-1]] == ["mass", "gain[a]", "gain[b]"]
    assert [ax.get_xscale() for ax in grid[-1]] == ["log", "linear", "linear"]
    np.testing.assert_array_equal(grid[2, 0].lines[0].get_xydata(), [[0.9, 21]])
    np.testing.assert_allclose(
        grid[2, 0].collections[0].get_offsets()[:, 1], 20 + normal[..., 2].ravel()
    )

    draws["mass"].attrs["path"] = "mass"
    ((derived,),) = pc.plot.posterior(draws.assign(double=2 * draws["mass"]), "double")
    assert not derived.lines
    ((alone,),) = pc.plot.posterior(draws.sel(gain_label="b"), "gain")
    assert alone.get_xlabel() == "gain[b]"
    with pytest.raises(InputError, match="sample"):
        pc.plot.posterior(normal)
