"""`simulate(..., throw=False)`: a failed run gives NaN, and leaves the rest of its batch alone."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc
from pcdyn.spiking.engine.kernel import host

TS = np.linspace(0.0, 3.0, 13)
HUGE = np.exp(30)
OUTSIDE = [np.nan, np.inf, -np.inf, 0.0, -1.0]


def layer(mass, friction, amplitude=1.0, **options):
    model = pc.Hierarchy(u=pc.Massive(mass, friction=friction))
    return pc.simulate(model, amplitude, **{"ts": TS, "throw": False} | options)


def step_response(mass, friction, ts=TS):
    """The solution of m ü + γ u̇ + u = 1 from rest, if it rings."""
    decay = friction / (2 * mass)
    frequency = jnp.sqrt(1 / mass - decay**2)
    ringing = jnp.cos(frequency * ts) + decay / frequency * jnp.sin(frequency * ts)
    return 1 - jnp.exp(-decay * ts) * ringing


def masked_loss(runs, path):
    # The square sends NaN back from each failed run.
    losses = jnp.sum(runs[path].reshape(len(runs.succeeded), -1) ** 2, axis=1)
    return jnp.where(runs.succeeded, losses, 0).sum()


def neuron(tau, current=0.6, **options):
    circuit = pc.Circuit(cells=pc.LIF(2))
    circuit = pc.replace(circuit, {"cells.tau": tau}, throw=False)
    record = ["cells.v", "cells.spikes", "cells.spike_times"]
    settings = {"until": 100.0, "dt": 0.5, "record": record, "throw": False} | options
    return pc.simulate(circuit, current, **settings)


def test_an_ordinary_run_has_succeeded():
    run = layer(0.3, 0.6, throw=True)
    assert run.succeeded.shape == () and run.succeeded and run.failure is None
    runs = jax.tree.map(lambda x: jnp.stack([x, x]), run)
    assert runs.succeeded.tolist() == [True, True]
    assert runs.failure.tolist() == [None, None]


@pytest.mark.slow
def test_failed_members_give_nan_soon_and_leave_the_others_alone():
    good = [(0.3, 0.6), (1 / HUGE, 1.0), (HUGE, 1.0)]
    outside = [(mass, 0.6) for mass in OUTSIDE] + [(0.3, -1.0), (0.3, np.nan)]
    endless_ringing = [(1e-11, 0.0)]
    masses, frictions = jnp.array(good + outside + endless_ringing).T
    runs = jax.jit(jax.vmap(lambda *point: layer(*point, max_steps=10**6)))(masses, frictions)

    assert runs.succeeded.tolist() == [True] * 3 + [False] * 8
    expected = [step_response(0.3, 0.6), 1 - np.exp(-TS), 0 * TS]
    np.testing.assert_allclose(runs["u.state"][:3], expected, atol=2e-5)
    for values in [*runs.recordings.values(), *runs.state.variables().values()]:
        assert np.isnan(values[3:]).all()

    assert (runs.stats["steps"][3:-1] == 1).all()
    assert runs.stats["steps"][-1] < 20_000
    assert runs.failure[0] is None
    assert "u.mass must be finite and above 0" in runs.failure[3]
    assert "u.friction must be" in runs.failure[8]
    assert "Raise max_steps" in runs.failure[-1]


def test_ringing_that_dies_away_is_not_given_up(x64):
    options = {"max_steps": 60_000, "solver": diffrax.Tsit5()}
    first_hundredth = layer(1.0, 0.01, ts=[200.0], **options)
    assert 100 * first_hundredth.stats["steps"] > 2 * options["max_steps"]
    assert layer(1.0, 0.01, ts=[20_000.0], **options)["u.state"].item() == pytest.approx(1)


@pytest.mark.slow
def test_a_tiny_delay_fails_at_once_and_a_long_one_gets_its_history():
    def run(delay, **options):
        model = pc.Hierarchy(u=pc.Massive(0.3, friction=2.0, delay=delay))
        return pc.simulate(model, 1.0, ts=[2.0], throw=False, **options)

    tiny = run(1 / HUGE)
    assert not tiny.succeeded and tiny.stats["steps"] == 1

    # Until the delay has passed, the force is 1.
    expected = (2.0 - 0.15 * (1 - np.exp(-2.0 / 0.15))) / 2.0
    assert "history=" in run(2.0, dt=2**-10, history=256).failure
    assert run(2.0, dt=2**-10)["u.state"][0] == pytest.approx(expected, rel=1e-4)


def test_an_eager_run_still_turns_to_implicit_steps():
    run = layer(1e-9, 1.0)
    assert run.succeeded and run.stats["stiff"]
    np.testing.assert_allclose(run["u.state"], 1 - np.exp(-TS), atol=2e-5)


@pytest.mark.parametrize(
    ("differentiate", "options"),
    [
        (jax.grad, {}),
        (jax.jacfwd, {"mode": "forward"}),
        pytest.param(jax.grad, {"adjoint": diffrax.DirectAdjoint()}, marks=pytest.mark.slow),
    ],
    ids=["reverse", "forward", "direct"],
)
@pytest.mark.slow
def test_failed_members_add_nothing_to_a_gradient(differentiate, options):
    def loss(point):
        masses, friction, gain = point

        def member(mass):
            def drive(t):  # A shared value may also reach a run through a closure.
                return gain + 0 * t

            return layer(mass, friction, drive, solver=diffrax.Tsit5(), **options)

        return masked_loss(jax.vmap(jax.jit(member))(masses), "u.state")

    def exact(point):
        masses, friction, gain = point
        return sum(jnp.sum((gain * step_response(mass, friction)) ** 2) for mass in masses[:2])

    point = jnp.array([0.3, 0.5, *OUTSIDE]), jnp.array(0.6), jnp.array(1.5)
    found = differentiate(loss)(point)
    for gradient, expected in zip(found, jax.grad(exact)(point), strict=True):
        np.testing.assert_allclose(gradient, expected, rtol=1e-3)


def test_values_may_be_left_to_the_run_but_mistakes_are_not():
    model = pc.Hierarchy(u=pc.Massive(0.3))
    proposal = pc.replace(model, {"u.mass": -1.0}, throw=False)
    run = pc.simulate(proposal, 1.0, ts=TS, throw=False)
    assert not run.succeeded and "u.mass must be" in run.failure

    with pytest.raises(pc.InputError, match=r"u\.mass must be"):
        pc.simulate(proposal, 1.0, ts=TS)
    with pytest.raises(pc.InputError, match=r"u\.mass must be"):
        pc.replace(model, {"u.mass": -1.0})
    with pytest.raises(pc.InputError, match="Did you mean"):
        pc.replace(model, {"u.mas": 1.0}, throw=False)
    with pytest.raises(pc.InputError, match="shape"):
        pc.replace(model, {"u.mass": [1.0, 2.0]}, throw=False)
    with pytest.raises(pc.InputError, match="Unknown observable"):
        layer(0.3, 0.6, record="u.stat")
    with pytest.raises(pc.InputError, match="True or False"):
        layer(0.3, 0.6, throw="no")
    with pytest.raises(pc.InputError, match="use succeeded"):
        jax.jit(lambda run: run.failure)(run)


@pytest.mark.slow
def test_a_run_that_continues_a_failed_one_fails():
    def in_two_parts(mass):
        state = layer(mass, 0.6, solver=diffrax.Tsit5()).state
        return layer(0.3, 0.6, state=state, ts=None, until=4.0, every=0.5, solver=diffrax.Tsit5())

    runs = jax.vmap(in_two_parts)(jnp.array([0.3, -1.0]))
    assert runs.succeeded.tolist() == [True, False]
    np.testing.assert_allclose(runs["u.state"][0], step_response(0.3, 0.6, runs.ts[0]), atol=2e-5)


@pytest.mark.parametrize("engine", ["events", "masked"])
def test_a_failed_circuit_has_nan_and_no_spikes(engine):
    runs = jax.vmap(lambda tau: neuron(tau, engine=engine))(jnp.array([20.0, *OUTSIDE]))
    alone = neuron(20.0, engine=engine, throw=True)
    assert runs.succeeded.tolist() == [True] + [False] * 5
    np.testing.assert_allclose(runs["cells.v"][0], alone["cells.v"], rtol=1e-6)
    assert np.isnan(runs["cells.spikes"][1:]).all() and np.isnan(runs.state["cells.v"][1:]).all()
    assert not runs.spikes["cells.spike_times"].entries[1:].any()

    first = jax.tree.map(lambda x: x[0], runs)
    assert len(alone.spike_times("cells")[0]) > 0
    np.testing.assert_array_equal(first.spike_times("cells"), alone.spike_times("cells"))
    for failed in jax.tree.map(lambda x: x[-1], runs), neuron(-1.0, engine=engine):
        for read in failed.spike_times, failed.to_neo:
            with pytest.raises(pc.SimulationError, match=r"no spikes\. cells\.tau must be"):
                read("cells")


@pytest.mark.parametrize("engine", ["events", "masked"])
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_failed_circuits_add_nothing_to_a_gradient(engine, differentiate):
    def loss(current, taus):
        runs = jax.vmap(lambda tau: neuron(tau, current, engine=engine, until=5.0))(taus)
        return masked_loss(runs, "cells.v")

    # Below the threshold the voltage is proportional to the current, and the loss to its square.
    taus = jnp.array([20.0, *OUTSIDE])
    expected = 2 * loss(0.1, taus[:1]) / 0.1
    np.testing.assert_allclose(differentiate(loss)(0.1, taus), expected, rtol=1e-4)


def test_a_poisson_rate_may_be_left_to_the_run():
    circuit = pc.Circuit(source=pc.SpikeSource(2), cells=pc.LIF(2))
    for rate in np.nan, -1.0, HUGE:
        events = pc.replace(pc.Poisson(10.0, 2), {"rate_hz": rate}, throw=False)
        assert "rate" in pc.simulate(circuit, events, until=2.0, dt=1.0, throw=False).failure


def test_an_interruption_is_not_taken_for_a_failed_run(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(host, "advance", interrupt)
    with pytest.raises(RuntimeError, match="interrupted"):
        jax.block_until_ready(eqx.filter_jit(lambda tau: neuron(tau)["cells.v"])(jnp.array(20.0)))


@pytest.mark.slow
def test_nuts_finds_mass_and_friction_under_wide_priors():
    numpyro = pytest.importorskip("numpyro")
    from numpyro import distributions as dist

    ts = np.linspace(0.0, 5.0, 50)
    data = step_response(0.3, 0.6, ts) + 0.05 * np.random.default_rng(0).normal(size=50)

    def model():
        mass = numpyro.sample("mass", dist.LogNormal(0.0, 5.0))
        friction = numpyro.sample("friction", dist.LogNormal(0.0, 5.0))
        numpyro.sample("y", dist.Normal(layer(mass, friction, ts=ts)["u.state"], 0.05), obs=data)

    kernel = numpyro.infer.NUTS(model)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=150, num_samples=200, progress_bar=False)
    mcmc.run(jax.random.key(0))

    # Laplace's approximation, from the closed form, gives the spread to expect.
    truth = jnp.array([0.3, 0.6])
    jacobian = jax.jacfwd(lambda point: step_response(*point, ts))(truth) / 0.05
    spreads = np.sqrt(np.diag(np.linalg.inv(jacobian.T @ jacobian)))
    for name, true_value, spread in zip(["mass", "friction"], truth, spreads, strict=True):
        samples = mcmc.get_samples()[name]
        low, high = np.quantile(samples, [0.005, 0.995])
        assert low < true_value < high
        assert samples.std() == pytest.approx(spread, rel=0.35)
