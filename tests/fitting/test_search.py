"""The global search, on costs whose minima are known and on fits with several."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, signal

import pcdyn as pc
from pcdyn.fitting.descent import Status
from pcdyn.fitting.objective import Iterate
from pcdyn.fitting.priors import Priors
from pcdyn.fitting.search import search

TS = np.arange(400) * 0.05
MASS, FRICTION = 0.05, 0.01


def unbounded(count):
    return Priors.none(np.full(count, -np.inf), np.full(count, np.inf))


def sum_of_squares(values, residuals, jacobian):
    return Iterate(values, residuals @ residuals, jacobian @ residuals, jacobian @ jacobian.T)


def two_wells(values):
    """Its minima are near −1 and at 1, where it is 0. It cannot be run beyond 3."""
    (x,) = values
    if abs(x) > 3:
        return Iterate.failure(values)
    return sum_of_squares(values, np.array([20 * (x**2 - 1), x - 1]), np.array([[40 * x, 1]]))


def test_each_minimum_is_listed_once_and_failed_starts_are_counted():
    starts = np.array([[-5.0], [-2.0], [-0.5], [0.5], [1.5], [2.5], [4.0]])
    found = search(two_wells, unbounded(1), list(starts), max_steps=100)
    assert found.agreement == (7, 3, 2)
    ends = [descent.end.values[0] for descent in found.descents]
    np.testing.assert_allclose(ends, [1, -1], atol=2e-3)


def test_a_search_whose_starts_all_fail_says_so():
    found = search(two_wells, unbounded(1), [np.array([4.0]), np.array([5.0])], max_steps=100)
    assert found.best.status is Status.FAILED_AT_START
    assert found.agreement == (2, 0, 2)


def test_a_response_whose_square_overflows_counts_as_a_failure():
    class Growing(pc.AbstractModel):
        rate: jax.Array = pc.parameter()

        def initial_flow(self):
            return {"y": jnp.zeros(())}

        def vector_field(self, flow, drive):
            return {"y": drive + self.rate * flow["y"]}

    ts = np.linspace(0, 1, 50)
    options = {"readout": pc.Readout("y"), "bounds": {"rate": (-10, 500)}, "noise": 0.01}
    observed = {"signal": 1 - np.exp(-3 * ts)}
    fit = pc.fit(Growing(-1.0), 1.0, ts, observed, free="rate", starts=12, **options)
    assert fit.agreement.failed > 0
    assert fit["rate"] == pytest.approx(-3, rel=0.01)


@pytest.mark.parametrize("pull", [0.5, 3.0])
def test_a_minimum_on_a_kink_or_beyond_one_is_reached(pull):
    def kinked(values):
        x, y = values
        residuals = np.array([abs(x - 1) + 1, x - y, y - 1 - 2 * pull])
        jacobian = np.array([[np.copysign(1, x - 1), 1, 0], [0, -1, 1]])
        return sum_of_squares(values, 10 * residuals, 10 * jacobian)

    found = search(kinked, unbounded(2), [np.array([0.3, -2.0])], max_steps=200)
    x = 1 + max(2 * (pull - 1) / 3, 0)
    assert found.best.status is Status.CONVERGED
    np.testing.assert_allclose(found.best.end.values, [x, (x + 1) / 2 + pull], atol=3e-3)


def test_a_jump_in_the_cost_is_not_taken_for_a_minimum():
    def cliff(values):
        residuals = np.array([values[0] - 5, 100.0 * (values[0] > 1)])
        return sum_of_squares(values, residuals, np.array([[1.0, 0]]))

    assert search(cliff, unbounded(1), [np.array([0.3])], 200).best.status is Status.STALLED


def test_an_onset_that_puts_an_edge_on_a_sample_converges():
    ts = TS[:80]

    def response(on, friction):
        return 1 - np.exp(-np.maximum(ts - on, 0) / friction)

    # Only an onset before this sample moves it, and then the wrong way.
    data = response(0.99, 0.5)
    data[20] = -0.3
    model = pc.Hierarchy(u=pc.Massless(0.3))
    fit = pc.fit(model, pc.Step(on=0.83), ts, {"u.state": data}, free=["u.friction", "inputs.on"])
    best = optimize.minimize_scalar(lambda x: np.sum((data - response(1, x)) ** 2), bounds=(0.1, 1))
    assert fit.converged
    assert fit["inputs.on"] == pytest.approx(ts[20], abs=1e-4)
    assert fit["u.friction"] == pytest.approx(best.x, rel=1e-3)


def fit_to_ringing(starts):
    """A mass that rings for 14 cycles. A wrong one is in phase with some, at a local minimum."""
    clean = signal.step(([1], [MASS, FRICTION, 1]), T=TS)[1]
    data = clean + np.random.default_rng(0).normal(0, 0.05, len(TS))
    model = pc.Hierarchy(u=pc.Massive(0.15, FRICTION))
    return pc.fit(model, pc.Step(on=0.0), TS, {"u.state": data}, free="u.mass", starts=starts)


def test_many_starts_find_the_minimum_that_one_misses():
    alone = fit_to_ringing(starts=1)
    assert abs(np.log(alone["u.mass"] / MASS)) > 0.2

    together = fit_to_ringing(starts=48)
    assert together["u.mass"] == pytest.approx(MASS, rel=0.005)
    assert 1 < together.agreement.reached < 48
    assert "disagree" not in repr(together)


def test_the_summary_says_when_the_starts_disagree():
    fit = fit_to_ringing(starts=3)
    assert fit.agreement == (3, 1, 0)
    assert "The starts disagree, so a better point may exist" in " ".join(repr(fit).split())


@pytest.mark.slow
def test_starts_that_diverge_are_dropped_and_counted():
    # With little friction, the delayed loop grows beyond any float within the recording.
    ts = np.arange(2000) * 0.1
    step = pc.Step(on=0.0)

    def loop(friction):
        return pc.Hierarchy(u=pc.Massless(friction, delay=0.05))

    data = np.asarray(pc.simulate(loop(0.08), step, ts=ts)["u.state"])
    data = data + np.random.default_rng(0).normal(0, 0.002, len(ts))
    fit = pc.fit(loop(0.1), step, ts, {"u.state": data}, free="u.friction", starts=12)
    assert fit["u.friction"] == pytest.approx(0.08, rel=0.01)
    assert 0 < fit.agreement.failed < 6  # The loop is stable above a friction of 0.2 / π.
    assert f"could not be run at {fit.agreement.failed}" in " ".join(repr(fit).split())
