import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pcdyn as pc

SIZES = (3, 5, 4, 2)  # From the bottom up.


def linear(seed=0, gain=1.0, sigmas=(0.5, 1.0, 2.0)):
    """A linear network, some data, and the force K (target − u) that its two free layers feel."""
    random = np.random.default_rng(seed)
    weights = [gain * random.normal(size=(SIZES[i + 1], SIZES[i])) / 2 for i in range(3)]
    biases = [random.normal(size=size) for size in SIZES[:3]]
    model = pc.Hierarchy(
        **{
            f"u{i + 1}": pc.Massive(0.5, 0.8, sigmas[i], SIZES[i + 1], pc.Dense(w, b))
            for i, (w, b) in enumerate(zip(weights, biases, strict=True))
        }
    )
    bottom, top = random.normal(size=(4, 3)), random.normal(size=(4, 2))
    design = np.block(
        [
            [weights[0].T, np.zeros((3, 4))],
            [np.eye(5), -weights[1].T],
            [np.zeros((4, 5)), np.eye(4)],
        ]
    )
    data = np.hstack([bottom - biases[0], np.tile(biases[1], (4, 1)), top @ weights[2] + biases[2]])
    scale = 1 / np.repeat(sigmas, SIZES[:3])
    design, data = design * scale[:, None], data * scale
    return model, bottom, top, design.T @ design, np.linalg.lstsq(design, data.T)[0].T


def joined(relaxed):
    return np.concatenate([relaxed.states["u1"], relaxed.states["u2"]], axis=-1)


def nonlinear(depth=3, width=6, samples=4):
    bottom, top = np.random.default_rng(0).normal(size=(2, samples, width))
    return pc.dense_hierarchy([width] * (depth + 1), jnp.tanh), bottom, top


@pytest.mark.parametrize(
    ("massive", "settings"),
    [
        (True, {}),
        (False, {}),
        (True, {"dt": 0.1}),
        (False, {"dt": 0.05}),
        (True, {"solver": diffrax.Tsit5()}),
        (True, {"sweeps": 2000}),
    ],
)
def test_a_linear_network_reaches_its_closed_form(x64, massive, settings):
    model, bottom, top, _, target = linear()
    model = model if massive else model.massless()
    relaxed = pc.relax(model, bottom, top, tolerance=1e-10, **settings)
    assert relaxed.converged.all()
    assert_allclose(joined(relaxed), target, atol=1e-7)


@given(st.integers(0, 1000), st.floats(0.1, 10), st.tuples(*[st.floats(0.1, 10)] * 3))
def test_automatic_settings_suit_any_scale(seed, gain, sigmas):
    with jax.enable_x64():
        model, bottom, top, _, target = linear(seed, gain, sigmas)
        relaxed = pc.relax(model, bottom, top, tolerance=1e-13)
        assert_allclose(joined(relaxed), target, atol=1e-4 * np.abs(target).max())


def test_massive_and_massless_layers_mix(x64):
    model, bottom, top, _, target = linear()
    mixed = pc.Hierarchy(**(model.parts | {"u2": model.massless().parts["u2"]}))
    assert_allclose(joined(pc.relax(mixed, bottom, top, tolerance=1e-10)), target, atol=1e-7)


def test_a_fixed_time_follows_the_equation_of_motion(x64):
    model, bottom, top, stiffness, target = linear()
    start = joined(pc.relax(model, bottom, top, steps=0))
    motion = np.block([[np.zeros((9, 9)), np.eye(9)], [-stiffness / 0.5, -np.eye(9) * 0.8 / 0.5]])
    exact = target + (start - target) @ scipy.linalg.expm(1.5 * motion)[:9, :9].T

    adaptive = pc.relax(model, bottom, top, duration=1.5, tolerance=1e-8)
    assert_allclose(joined(adaptive), exact, atol=1e-6)
    assert not adaptive.converged.any()
    coarse, fine = (
        np.abs(joined(pc.relax(model, bottom, top, duration=1.5, dt=dt)) - exact).max()
        for dt in (0.00401, 0.002)
    )
    assert coarse / fine == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize(("mass", "friction"), [(1e-6, 1.0), (1.0, 100.0), (1.0, 0.05)])
def test_the_fixed_step_is_stable_up_to_its_stated_limit(x64, mass, friction):
    model, bottom, top, stiffness, target = linear()
    model = pc.replace(model, {"*.mass": mass, "*.friction": friction})
    limit = np.roots([np.linalg.eigvalsh(stiffness).max(), -2 * friction, -4 * mass]).max()
    relaxed = pc.relax(model, bottom, top, dt=0.98 * limit, tolerance=1e-10)
    assert_allclose(joined(relaxed), target, atol=1e-7)
    with pytest.raises(pc.SimulationError, match=r"diverged \(4 of 4 samples\).*smaller dt"):
        pc.relax(model, bottom, top, dt=1.02 * limit, tolerance=1e-10)


def test_it_reports_the_hierarchys_own_energy_and_errors():
    model, bottom, top = nonlinear()
    relaxed = jax.device_get(pc.relax(model, bottom, top))
    assert_allclose(
        relaxed.free_energy,
        eqx.filter_jit(eqx.filter_vmap(lambda u, x: model.free_energy(u, x)))(
            relaxed.states, bottom
        ),
        rtol=1e-5,
    )
    forces = eqx.filter_jit(eqx.filter_vmap(lambda u, x: model.forces(u, x)))(
        relaxed.states, bottom
    )
    assert max(abs(forces["u1"]).max(), abs(forces["u2"]).max()) < 1e-3 < abs(forces["u3"]).max()
    predicted = np.tanh(relaxed.states["u1"]) @ model.parts["u1"].predict.weight
    assert_allclose(relaxed.errors["u1"], bottom - predicted, atol=1e-5)


def test_with_only_the_top_clamped_it_is_a_feedforward_pass():
    model, _, top = nonlinear()
    first, second, third = (model.parts[name].predict.weight for name in ("u3", "u2", "u1"))
    relaxed = pc.relax(model, top=top)
    assert_allclose(relaxed.bottom, np.tanh(np.tanh(top @ first) @ second) @ third, atol=1e-5)
    assert (relaxed.steps == 1).all()


def test_unknown_values_are_filled_with_their_conditional_mean(x64):
    random = np.random.default_rng(0)
    weight, data = random.normal(size=(2, 6)), random.normal(size=6)
    model = pc.Hierarchy(
        cause=pc.Massive(1.0, sigma=0.3, size=2, predict=pc.Dense(weight, np.zeros(6))),
        prior=pc.Massless(size=2),
    )
    known = np.arange(6) < 4
    relaxed = pc.relax(
        model, np.where(known, data, np.nan), np.zeros(2), known=known, tolerance=1e-9
    )
    covariance = weight.T @ weight + 0.3**2 * np.eye(6)
    mean = covariance[4:, :4] @ np.linalg.solve(covariance[:4, :4], data[:4])
    assert_allclose(relaxed.bottom, [*data[:4], *mean], atol=1e-6)


def test_a_free_top_infers_the_cause():
    model = pc.Hierarchy(u1=pc.Massive(1e-6, predict=2.0), u2=pc.Massless(sigma=1.5))
    relaxed = pc.relax(model, [1.0, 0.0, -3.0])
    assert_allclose(relaxed.states["u2"], [0.5, 0.0, -1.5], atol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"dt": 0.1}, {"solver": diffrax.Tsit5()}])
def test_a_sample_does_not_depend_on_its_batch(x64, settings):
    model, bottom, top, *_ = linear()
    calm = pc.relax(model, bottom, top, **settings)
    wild = pc.relax(model, bottom * [[1], [30], [0], [1e-3]], top, **settings)
    assert calm.steps[0] == wild.steps[0]
    assert np.array_equal(joined(calm)[0], joined(wild)[0])
    if not settings:
        assert_allclose(joined(pc.relax(model, bottom[0], top[0])), joined(calm)[0], atol=1e-5)


@pytest.mark.slow
def test_mass_cuts_the_evaluations_to_a_third_at_depth_ten():
    model, bottom, top = nonlinear(depth=10, width=128)

    def evaluations(model, **settings):
        relaxed = pc.relax(model, bottom, top, tolerance=1e-3, throw=False, **settings)
        return np.where(relaxed.converged, relaxed.steps, np.inf).mean()

    twin = model.massless()
    counts = [evaluations(twin, dt=dt, max_steps=200) for dt in np.arange(0.46, 0.56, 0.01)]
    assert 0 < np.argmin(counts) < len(counts) - 1
    assert evaluations(model) <= min(counts) / 3


@pytest.mark.parametrize("settings", [{}, {"dt": 0.5}])
def test_a_step_is_one_evaluation_and_a_clamped_layer_predicts_once(settings):
    calls = []

    def counted(name):
        return lambda state: (jax.debug.callback(lambda: calls.append(name)), jnp.tanh(state))[1]

    model = pc.Hierarchy(
        u1=pc.Massive(1.0, size=2, predict=counted("free")),
        u2=pc.Massive(1.0, size=2, predict=counted("clamped")),
    )
    counts = []
    for tolerance in (1e-1, 1e-5):
        calls.clear()
        steps = pc.relax(model, [2.0, -1.0], [0.1, 0.7], tolerance=tolerance, **settings).steps
        jax.effects_barrier()
        counts.append((int(steps), calls.count("free") - int(steps), calls.count("clamped")))
    assert counts[0][0] < counts[1][0]
    assert counts[0][1] == counts[1][1]
    assert counts[0][2] == counts[1][2] == 1


def test_one_sweep_reaches_every_layer_and_one_step_only_the_first():
    model, bottom, top = nonlinear()
    swept = pc.relax(model, bottom, top, sweeps=1)
    stepped = pc.relax(model, bottom, top, steps=1, dt=0.5)
    assert all(abs(error).max() > 1e-2 for error in swept.errors.values())
    assert abs(stepped.errors["u3"]).max() < 1e-6 < abs(stepped.errors["u2"]).max()


def test_a_relaxed_start_ends_at_once():
    model, bottom, top = nonlinear()
    relaxed = pc.relax(model, bottom, top)
    assert (pc.relax(model, bottom, top, start=relaxed.states).steps == 1).all()


def test_a_tolerance_below_rounding_ends_at_rounding():
    model, bottom, top = nonlinear()
    assert pc.relax(model, bottom, top, tolerance=1e-12).force.max() < 1e-5


def test_not_converging_is_an_error_unless_asked_otherwise():
    model, bottom, top = nonlinear()
    with pytest.raises(pc.SimulationError, match=r"did not converge in 3 steps \(4 of 4"):
        pc.relax(model, bottom, top, max_steps=3)
    assert not pc.relax(model, bottom, top, max_steps=3, throw=False).converged.any()


def test_divergence_is_found_before_it_overflows():
    model, bottom, top = nonlinear()
    with pytest.raises(pc.SimulationError, match="diverged"):
        pc.relax(model, bottom, top, steps=1, dt=20.0)


@pytest.mark.parametrize("steps", [4, None])
def test_gradients_match_finite_differences(x64, steps):
    model, bottom, top = nonlinear()

    @eqx.filter_jit
    def outcome(sigma):
        changed = pc.replace(model, {"u1.sigma": sigma})
        return pc.relax(changed, bottom, top, steps=steps, tolerance=1e-13).states["u2"].sum()

    values, gradients = jax.vmap(jax.value_and_grad(outcome))(0.8 + jnp.array([-1e-5, 0, 1e-5]))
    assert gradients[1] == pytest.approx(float(values[2] - values[0]) / 2e-5, rel=1e-5)


def test_an_equilibrium_that_is_not_unique_has_no_gradient():
    model = pc.Hierarchy(u=pc.Massive(1.0, size=2, predict=pc.Dense([[1.0], [2.0]], [0.0])))

    def relaxed(x):
        return pc.relax(model, x).states["u"]

    pull = jax.jit(lambda x, weights: jax.grad(lambda x: relaxed(x) @ weights)(x))
    assert_allclose(pull(jnp.ones(1), jnp.array([1.0, 2.0])), [1.0], rtol=1e-5)
    assert np.isnan(pull(jnp.ones(1), jnp.array([1.0, 0.0]))).all()


def test_new_values_do_not_recompile(compilations):
    model, bottom, top = nonlinear()
    pc.relax(model, bottom, top, steps=1, dt=0.5)
    other = pc.dense_hierarchy([6] * 4, jnp.tanh, seed=1)
    compilations.clear()
    pc.relax(other, top, bottom, steps=1, dt=0.25, tolerance=1e-2)
    assert not compilations


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bottom": None, "top": None}, "at least one end"),
        ({"bottom": np.zeros((4, 5))}, r"needs \(6,\)"),
        ({"top": np.zeros((3, 6))}, "bottom has 4, top has 3"),
        ({"bottom": np.zeros((0, 6)), "top": None}, "at least one"),
        ({"bottom": np.full((4, 6), np.nan)}, "NaN"),
        ({"bottom": ["a"] * 6}, "real number"),
        ({"known": np.ones(6)}, "True and False"),
        ({"start": {"u11": np.zeros(6)}}, "Did you mean 'u1'"),
        ({"steps": 3, "duration": 1.0}, "only one"),
        ({"steps": 2.5}, "whole number"),
        ({"dt": -1.0}, "above 0"),
        ({"dt": 1e-12, "duration": 1.0}, "raise max_steps"),
        ({"sweeps": 1, "dt": 0.1}, "Leave out dt"),
        ({"solver": diffrax.Euler()}, "must be adaptive"),
    ],
)
def test_bad_input_is_named(change, message):
    model, bottom, top = nonlinear()
    with pytest.raises(pc.InputError, match=message):
        pc.relax(model, **({"bottom": bottom, "top": top} | change))
