"""A nonlinear model may be fastest in the middle of a run, where neither end shows it."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc


def exponential(**options):
    """At rest under an input of 1 its rate is 1, and under x it is x²."""
    return pc.Hierarchy(u=pc.Massless(predict=jnp.exp, **options))


def pulse(level, on=5.0, off=15.0):
    return pc.Step(on, off, amplitude=level - 1, baseline=1.0)


@pytest.mark.slow
def test_states_sample_the_posterior_during_a_pulse():
    def states(level):
        model = exponential(temperature=0.01, size=300)
        run = pc.simulate(model, pulse(level, 1.0, 3.03), until=8.0, every=0.11, record="u.state")
        return run["u.state"][20:27]

    levels = jnp.array([3.0, 6.0])
    for level, found in zip(levels.tolist(), jax.jit(jax.vmap(states))(levels), strict=True):
        grid = np.log(level) + np.linspace(-1, 1, 2001) / level
        density = np.exp(-((level - np.exp(grid)) ** 2) / 0.02)
        mean = np.average(grid, weights=density)
        assert found.mean() == pytest.approx(mean, abs=0.01 / level)
        assert found.var() == pytest.approx(
            np.average((grid - mean) ** 2, weights=density), rel=0.1
        )


def test_the_users_own_noisy_step_is_tested_throughout():
    def run(dt):
        pc.simulate(exponential(temperature=0.01), pulse(5.0), until=40.0, dt=dt)

    run(2.0**-6)
    for dt in (2.0**-4, 2.0**-3):
        with pytest.raises(pc.SimulationError, match=r"too long.*smaller dt"):
            run(dt)


@pytest.mark.parametrize(
    ("solver", "limit"), [(diffrax.Euler(), 2.0), (diffrax.Heun(), 2.0), (None, 3.51)]
)
def test_a_fixed_step_is_tested_throughout(solver, limit):
    def state(share, off):
        options = {"ts": [off, 60.0], "dt": share * limit / 25, "solver": solver}
        return pc.simulate(exponential(), pulse(5.0, off=off), **options)["u.state"][0]

    assert state(0.7, 15.0) == pytest.approx(np.log(5), abs=1e-4)
    for share, off in (1.05, 30.0), (1.2, 15.0), (1.5, 7.0):
        with pytest.raises(pc.SimulationError, match=r"unstable.*smaller dt"):
            state(share, off)


def test_a_fixed_step_that_slowly_pumps_a_ringing_layer_during_a_pulse():
    def run(dt):
        model = pc.Hierarchy(u=pc.Massive(1.0, 0.3, predict=jnp.exp))
        pc.simulate(model, pulse(3.0, off=60.0), until=150.0, dt=dt, solver=diffrax.Euler())

    # Euler's steps add ω² dt to the rate −γ / m, and ω² goes from 1 to 9.
    run(0.01)
    with pytest.raises(pc.SimulationError, match="unstable"):
        run(0.04)


def test_a_strong_pulse_that_is_too_brief_to_stiffen_the_model_is_not_refused():
    options = {"ts": [5.01, 9.0], "solver": diffrax.Heun()}
    coarse, fine = (
        pc.simulate(exponential(), pulse(30.0, off=5.01), dt=dt, **options)["u.state"]
        for dt in (0.01, 0.001)
    )
    np.testing.assert_allclose(coarse, fine, rtol=0.03)


def test_a_cycle_whose_steps_add_a_little_growth_is_not_refused():
    class VanDerPol(pc.AbstractModel):
        def initial_flow(self):
            return {"x": 2.0, "v": 0.0}

        def vector_field(self, flow, drive):
            return {"x": flow["v"], "v": (1 - flow["x"] ** 2) * flow["v"] - flow["x"]}

    run = pc.simulate(VanDerPol(), until=1000.0, dt=0.02, solver=diffrax.Euler())
    assert run["x"].max() == pytest.approx(2.0086, rel=0.03)


class Gated(pc.AbstractModel):
    """ẏ = push − input y, beside a clock that keeps the model from resting."""

    push: jax.Array = pc.parameter()
    tick: jax.Array = pc.parameter(0.0)

    def initial_flow(self):
        return {"y": 0.0, "clock": 0.0}

    def vector_field(self, flow, drive):
        return {"y": self.push - drive * flow["y"], "clock": self.tick}


def test_the_derivative_of_a_variable_at_rest_follows_its_rate():
    def state(push, tick):
        options = {"ts": [9.0, 20.0], "mode": "forward", "solver": diffrax.Tsit5()}
        return pc.simulate(Gated(push, tick), pulse(50.0), **options)["y"][0]

    for tick in (0.0, 1.0):
        assert jax.jacfwd(state)(0.0, tick) == pytest.approx(1 / 50, rel=1e-3)


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, pytest.param(jax.vmap, marks=pytest.mark.slow)],
    ids=["eager", "vmap"],
)
def test_a_model_that_becomes_stiff_gets_implicit_steps(transform):
    def run(level):
        return pc.simulate(Gated(1.0), pulse(level.squeeze(), 1.0, 1001.0), ts=[1000.0, 1002.0])

    found = transform(run)(jnp.array([1e5]))
    assert found.stats["stiff"] and found.stats["steps"] < 1000
    np.testing.assert_allclose(found["y"].squeeze(), [1e-5, 1 - np.exp(-1)], rtol=1e-4)


def test_so_does_one_that_becomes_too_stiff_for_the_clock():
    run = pc.simulate(Gated(1.0), pulse(1e9, 1.0, 1001.0), ts=[1000.0, 1002.0])
    np.testing.assert_allclose(run["y"], [0, 1 - np.exp(-1)], atol=1e-4)


def test_a_long_nonlinear_ringing_keeps_explicit_steps():
    model = pc.Hierarchy(u=pc.Massive(1.0, 0.0, predict=jnp.sinh))
    run = pc.simulate(model, 1.0, ts=[20_000.0])
    assert run.stats["steps"] > 30_000 and not run.stats["stiff"]
