"""The study against the paper's equations, solved as linear algebra."""

import numpy as np
import pytest
from scipy.linalg import block_diag

import pcdyn as pc
from pcdyn.studies.protocols.end_stopping import bars, end_stopping_index

SHORT = {"patches": 500, "steps": 150, "rate": 0.02}


def settle(patches, lower, upper):
    """The residuals and states at the least E, with σ² = 1 and 10, and α = 1 and 0.05."""
    data = np.hstack(list(patches.values()))
    first = np.hstack([block_diag(*lower), np.zeros((768, 128))])
    second = np.hstack([np.eye(96), -upper])
    curvature = first.T @ first + second.T @ second / 10 + np.diag([1] * 96 + [0.05] * 128)
    states = np.linalg.solve(curvature, first.T @ data.T).T
    return data - states @ first.T, states @ second.T, states[:, :96], states[:, 96:]


@pytest.mark.slow
def test_training_and_the_responses_follow_the_papers_equations():
    results = pc.studies.run(pc.studies.get("end-stopping").with_settings(**SHORT), [0])
    (run,), protocol = results["end-stopping"], pc.studies.RaoBallard(**SHORT)
    weights = [x for path, x in pc.parameters(protocol.model()).items() if "weight" in path]
    lower, upper = np.array(weights[:3], float), np.vstack(weights[3:], dtype=float)
    for update, views in enumerate(np.split(protocol.views(), 10)):
        residual, error, r, top = settle(protocol.inputs(views), lower, upper)
        hebbian = np.einsum("bmp,bmu->mpu", residual.reshape(50, 3, -1), r.reshape(50, 3, -1))
        rate = 0.02 / 6 ** (update / 10)
        lower += rate * (hebbian / 50 - 0.02 * lower)
        upper += rate * (error.T @ top / (50 * 10) - 0.02 * upper)
    np.testing.assert_allclose(run["details"]["fields"].reshape(32, -1), lower[1].T, atol=1e-4)
    for suffix, feedback in {"": upper, "_without": 0 * upper}.items():
        errors = abs(settle(protocol.inputs(bars(protocol, 2)), lower, feedback)[1][:, 32:64])
        np.testing.assert_allclose(
            run["details"][f"errors{suffix}"], errors, atol=1e-3 * errors.max()
        )
        assert run[f"end_stopped{suffix}"] == np.sum(errors[-4:].mean(0) < errors.max(0) / 2)
    assert f"Of 32 units, {run['end_stopped']}.0 prefer" in str(results)
    assert set(results.figures()) == {"end-stopping"} and "end-stopping" not in pc.studies.DEFAULT


def test_bars_are_dark_centred_and_seen_by_modules_five_pixels_apart():
    protocol = pc.studies.RaoBallard(window=1e6)
    views = bars(protocol, 2)
    np.testing.assert_allclose(views, views[:, ::-1, ::-1], atol=1e-4)
    assert (views[:, 7, 12] < 0).all()
    assert [np.sum(x[7] < x.min() / 2) for x in views[[4, 7, 10]]] == [10, 16, 22]
    patches = protocol.inputs(views)
    for name, first in {"left": 0, "centre": 5, "right": 10}.items():
        seen = patches[f"{name}_patch"].reshape(-1, 16, 16)
        np.testing.assert_allclose(seen, views[..., first : first + 16], rtol=1e-5)


def test_the_index_compares_the_peak_with_bars_beyond_18_pixels():
    assert end_stopping_index(np.array([1, 8, *[5] * 7, 1, 2, 2, 3])) == 75


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"thickness": 3}, "thickness"), ({"patches": 10**9}, "200,000"), ({"centre": 3}, "surround")],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(pc.InputError, match=message):
        pc.studies.run(pc.studies.get("end-stopping").with_settings(**changes), [0])
