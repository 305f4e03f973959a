"""Temperature and noisy inputs, against the posterior and against closed-form spectra."""

import diffrax
import jax
import numpy as np
import pytest

import pcdyn as pc

pytestmark = pytest.mark.usefixtures("x64")


def sampler(mass=None, temperature=1.0, size=(), **options):
    options |= {"predict": 2.0, "prior": pc.Gaussian(0.2, 1.0), "temperature": temperature}
    layer = (
        pc.Massless(size=size, **options)
        if mass is None
        else pc.Massive(mass, size=size, **options)
    )
    return pc.Hierarchy(u=layer)


@pytest.mark.parametrize("mass", [pytest.param(None, marks=pytest.mark.slow), 0.02, 0.3, 2.0])
@pytest.mark.slow
def test_states_sample_the_posterior_at_any_mass(mass):
    run = pc.simulate(sampler(mass, size=200), 1.0, until=130.0, every=0.37, record="u.[sv]*")
    states, velocities = run["u.state"][80:], run["u.velocity"][80:]
    assert states.mean() == pytest.approx(0.44, abs=0.01)
    assert states.var() == pytest.approx(0.2, rel=0.04)
    if mass is not None:
        assert velocities.var() == pytest.approx(1 / mass, rel=0.04)


@pytest.mark.slow
def test_a_lightly_damped_layer_keeps_its_energy_as_friction_says():
    # Noise this weak leaves the decay of the first swing, which too long a step would slow.
    model = pc.Hierarchy(u=pc.Massive(1.0, 1e-3, temperature=1e-12))
    energy = pc.simulate(model, 1.0, ts=[1000.0])["total_energy"][0]
    assert energy == pytest.approx(0.5 / np.e, rel=0.015)


@pytest.mark.slow
def test_a_seed_picks_one_path_whatever_the_step_the_samples_and_the_splits(tmp_path):
    model = sampler(0.3, delay=0.0625)

    def run(until=4.0, **options):
        return pc.simulate(model, pc.Step(0.7), until=until, record=(), **options).state

    whole, first = run(seed=3), run(1.5, seed=3)
    pc.save(tmp_path / "model.pcdyn", model, first)
    second = run(state=pc.load(tmp_path / "model.pcdyn").state)
    np.testing.assert_allclose(second["u.state"], whole["u.state"], atol=1e-12)
    np.testing.assert_allclose(run(seed=3, dt=2.0**-9)["u.state"], whole["u.state"], atol=0.005)
    assert abs(run(seed=4)["u.state"] - whole["u.state"]) > 0.05


@pytest.mark.parametrize(("mode", "derivative"), [("reverse", jax.grad), ("forward", jax.jacfwd)])
@pytest.mark.slow
def test_gradients_along_a_path(mode, derivative):
    def final(point):
        return pc.simulate(sampler(*point), 1.0, ts=[0.33, 2.0], mode=mode)["u.state"].sum()

    both, point = jax.jit(lambda x: (final(x), derivative(final)(x))), np.array([0.3, 0.7])
    expected = [(both(point + h)[0] - both(point - h)[0]) / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(both(point)[1], expected, rtol=1e-6)


@pytest.mark.slow
def test_the_gradient_by_an_edge_is_that_without_noise_even_in_flight():
    model = pc.Hierarchy(u=pc.Massless(2.0, delay=0.4, temperature=1.0))

    def final(edges, seed):
        options = {"inputs": pc.Step(*edges), "duration": 0.5, "mode": "forward", "record": ()}
        first = pc.simulate(model, seed=seed, dt=2.0**-6, **options)
        return pc.simulate(model, state=first.state, dt=2.0**-6, **options).state["u.state"]

    # Each edge arrives 0.4 later, and the loop has not yet closed on either by the time 1.
    slopes = jax.vmap(jax.jacfwd(final), (None, 0))(np.array([0.03, 0.43]), np.arange(3))
    np.testing.assert_allclose(slopes, [[-0.5, 0.5]] * 3, atol=1e-9)


@pytest.mark.slow
def test_the_step_shrinks_where_a_nonlinear_model_stiffens():
    model = pc.Hierarchy(u=pc.Massless(size=100, predict=lambda u: u + u**3, temperature=1.0))
    states = pc.simulate(model, 10.0, until=3.0, every=0.05, record="u.state")["u.state"][20:]
    grid = np.linspace(1, 3, 2001)
    density = np.exp(-((grid + grid**3 - 10) ** 2) / 2)
    mean = np.average(grid, weights=density)
    assert states.mean() == pytest.approx(mean, abs=0.005)
    assert states.var() == pytest.approx(np.average((grid - mean) ** 2, weights=density), rel=0.08)


@pytest.mark.slow
def test_a_solver_follows_the_same_path_or_is_refused_by_name(diffrax_solver):
    options = {"ts": [1.0], "dt": 2.0**-10, "record": ()}
    try:
        found = pc.simulate(sampler(0.3), 1.0, solver=diffrax_solver, **options).state["u.state"]
    except pc.InputError as error:
        assert type(diffrax_solver).__name__ in str(error)
        assert not isinstance(diffrax_solver, diffrax.AbstractSRK | diffrax.Euler)
    else:
        expected = pc.simulate(sampler(0.3), 1.0, **options).state["u.state"]
        np.testing.assert_allclose(found, expected, atol=3e-3)


@pytest.mark.slow
def test_the_spectrum_of_a_temperature_and_of_a_noisy_input():
    model, noise = sampler(0.3, size=40), 1 + 3 * pc.Noise(interval=0.125)
    run = pc.simulate(model, noise, until=400.0, every=0.125, record="u.state")
    frequencies, measured = pc.measured_spectrum(run, "u.state", segment=256)
    omega = 2 * np.pi * frequencies
    sources = 4 + 4 * 2 * 9 * 0.125 * np.sinc(0.125 * frequencies) ** 2
    expected = sources / abs(5 - 0.3 * omega**2 + 1j * omega) ** 2
    predicted = pc.predicted_spectrum(model, frequencies, noise)["u.state"]
    np.testing.assert_allclose(predicted[:, 7], expected)
    np.testing.assert_allclose(measured.mean(1)[2:64], expected[2:64], rtol=0.15)


@pytest.mark.slow
def test_inputs_add_and_scale_and_keep_their_edges():
    model, (a, b) = pc.Hierarchy(u=pc.Massless()), (pc.Step(1.0, 1.001), pc.Noise(0.5, 0.1, seed=2))

    def respond(drive):
        return pc.simulate(model, drive, until=4.0, solver=diffrax.Tsit5())["u.state"]

    np.testing.assert_allclose(
        respond(500 * a - b / 2), 500 * respond(a) - respond(b) / 2, atol=1e-7
    )
    assert isinstance(np.ones(1) * a + 1, pc.AbstractInput)


def test_noise_is_independent_between_cells_and_populations_and_ignores_the_step():
    circuit, noise = pc.Circuit(a=pc.LIF(50), b=pc.LIF(50)), pc.Noise(2.0, 3.0) + pc.Step(100.0)

    def currents(dt):
        run = pc.simulate(
            circuit, {"a": noise, "b": noise}, until=100.0, dt=dt, every=1.0, record="*.current"
        )
        return np.hstack([run["a.current"], run["b.current"]])

    coarse = currents(0.5)
    np.testing.assert_array_equal(coarse, currents(0.1))
    assert coarse.mean() == pytest.approx(2, abs=0.1) and coarse.std() == pytest.approx(3, rel=0.03)
    assert abs(np.corrcoef(coarse.T) - np.eye(100)).max() < 0.5


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: pc.simulate(sampler(), until=1.0, rtol=1e-3), "fixed steps"),
        (lambda: pc.simulate(sampler(temperature=None), until=1.0, seed=1), "no layer has one"),
        (lambda: pc.Noise(interval=0), "above 0"),
        (lambda: pc.Poisson(1.0) + 1, "only be added to events"),
        (lambda: pc.predicted_spectrum(sampler(temperature=None), [1.0]), "no noise"),
        (
            lambda: jax.jit(lambda t: pc.simulate(sampler(), pc.Noise(), until=t))(1.0),
            "plain numbers",
        ),
        (lambda: pc.relax(sampler(), 1.0, duration=1.0), "instantaneous"),
    ],
)
def test_bad_arguments_are_named(attempt, message):
    with pytest.raises(pc.InputError, match=message):
        attempt()


def test_an_unstable_model_has_no_spectrum():
    model = pc.Hierarchy(u=pc.Massless(delay=2.0, temperature=0.1))
    with pytest.raises(pc.InputError, match="unstable"):
        pc.predicted_spectrum(model, [0.1, 1.0])
    with pytest.raises(pc.InputError, match="do not fit"):
        pc.Noise(np.zeros(3), np.ones(4))
