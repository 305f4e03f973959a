"""Jumps in an input whose derivatives a model reads, against closed forms and steep ramps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc

pytestmark = pytest.mark.usefixtures("x64")

TS = np.linspace(0, 3, 13)
WIDTH = 1e-5


def tracker(**options):
    return pc.Hierarchy(u=pc.Generalised(friction=0.5, **options))


def step_response(age):
    """The inverse Laplace transform of (3s + 2) / (s (s + 1) (s + 2))."""
    return np.where(age >= 0, 1 + np.exp(-age) - 2 * np.exp(-2 * age), 0)


def steep_ramp(on, amplitude=1.0, width=WIDTH):
    """A step with three continuous derivatives, centred on its onset."""

    def ramp(t):
        x = jnp.clip((t - on) / width + 0.5, 0, 1)
        return amplitude * x**4 * (35 - 84 * x + 70 * x**2 - 20 * x**3)

    return pc.Function(ramp, edges=[on - width / 2, on + width / 2], max_step=1.0)


def state_of(model, inputs, ts=TS, **options):
    return pc.simulate(model, inputs, ts=ts, **options)["u.state"]


@pytest.mark.parametrize("on", [0.0, 1e-6, 1.0])
def test_a_step_kicks_the_derivative(on):
    run = pc.simulate(tracker(), pc.Step(on=on), ts=TS)
    np.testing.assert_allclose(run["u.state"], step_response(TS - on), atol=1e-8)
    # A sample on the edge has the variables after the kick.
    np.testing.assert_allclose(run["u.state_1"], np.exp(on - TS) * (on <= TS), atol=1e-8)


def test_a_constant_has_always_been_on():
    np.testing.assert_allclose(state_of(tracker(), 1.0), 1 - np.exp(-2 * TS), atol=1e-8)


@pytest.mark.parametrize(
    ("model", "options"), [({}, {"dt": 0.02}), ({"temperature": 0.0}, {"dt": 2e-4})]
)
@pytest.mark.slow
def test_fixed_and_noisy_steps_take_the_kick(model, options):
    found = state_of(tracker(**model), pc.Step(on=0.333), **options)
    np.testing.assert_allclose(found, step_response(TS - 0.333), atol=1e-6)


def test_implicit_steps_take_the_kick_in_float32():
    with jax.enable_x64(False):
        model = pc.Hierarchy(u=pc.Generalised(friction=0.5), v=pc.Massive(1e-7, below=()))
        run = pc.simulate(model, pc.Step(on=1.0), ts=TS)
    assert run.stats["stiff"]
    np.testing.assert_allclose(run["u.state"], step_response(TS - 1), atol=1e-4)


@pytest.mark.slow
def test_a_linear_model_takes_a_step_at_any_order():
    model = pc.Hierarchy(u=pc.Generalised(order=4), v=pc.Massive(0.3, prior=pc.Gaussian()))
    run = pc.simulate(model, pc.Step(on=0.1), ts=TS)
    limit = pc.simulate(model, steep_ramp(0.1, width=2e-3), ts=TS, rtol=1e-12, atol=1e-9)
    for path in "u.state", "u.state_3", "v.state":
        np.testing.assert_allclose(run[path], limit[path], atol=1e-5, err_msg=path)


@pytest.mark.slow
def test_a_nonlinear_model_follows_the_flow_of_the_impulse():
    model = tracker(predict=jnp.tanh)
    stimulus = 0.5 + pc.Step(on=0.6, amplitude=-1.2)
    limit = state_of(model, 0.5 + steep_ramp(0.6, -1.2))
    np.testing.assert_allclose(state_of(model, stimulus), limit, atol=5e-5)


@pytest.mark.slow
def test_a_nonlinear_model_of_order_3_takes_a_kink():
    model = tracker(order=3, predict=jnp.tanh)
    kinked = pc.Sampled([0.6, 5.6], [0.3, -2.2], "linear")
    rounded = pc.Function(
        lambda t: 0.3 - 0.5 * WIDTH * jax.nn.softplus((t - 0.6) / WIDTH),
        edges=0.6 + WIDTH * np.array([-30, -10, 10, 30]),
    )
    np.testing.assert_allclose(state_of(model, kinked), state_of(model, rounded), atol=1e-4)


@pytest.mark.slow
def test_a_jump_arrives_through_a_delay():
    model = tracker(delay=0.2)
    found = state_of(model, pc.Step(on=0.1))
    np.testing.assert_allclose(found, state_of(model, steep_ramp(0.1)), atol=1e-5)
    # At t = 0.5 the layer has not yet heard of its own motion, so μ̇′ = 0 and μ̇ = μ′ + 2 = 3.
    assert found[2] == pytest.approx(3 * 0.2, abs=1e-7)


@pytest.mark.parametrize("options", [{}, pytest.param({"delay": 0.25}, marks=pytest.mark.slow)])
def test_a_run_split_at_an_edge_equals_the_whole(options):
    model, step = tracker(**options), pc.Step(on=1.0)
    whole = state_of(model, step)
    for split in 4, 5:  # The edge, and its arrival through the delay.
        first = pc.simulate(model, step, ts=TS[: split + 1])
        rest = state_of(model, step, ts=TS[split:], state=first.state)
        np.testing.assert_allclose(rest, whole[split:], atol=1e-7)


def test_a_run_that_goes_on_with_another_constant_has_had_a_step():
    first = pc.simulate(tracker(), 0.0, ts=TS)
    rest = state_of(tracker(), 1.0, ts=3 + TS, state=first.state)
    np.testing.assert_allclose(rest, step_response(TS), atol=1e-8)


def test_held_noise_is_a_series_of_steps_that_starts_without_one():
    run = pc.simulate(tracker(), pc.Noise(interval=0.5), ts=TS)
    draws = run["input"][::2]
    expected = draws[0] * (1 - np.exp(-2 * TS))
    for number, jump in enumerate(np.diff(draws), start=1):
        expected += jump * step_response(TS - 0.5 * number)
    np.testing.assert_allclose(run["u.state"], expected, atol=1e-7)


@pytest.mark.parametrize("mode", ["reverse", pytest.param("forward", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_gradients_by_onsets_and_amplitudes_match_finite_differences(mode):
    def loss(values):
        first, second, amplitude, friction = values
        model = pc.Hierarchy(u=pc.Generalised(friction=friction, predict=jnp.tanh))
        stimulus = 0.3 + pc.Step(on=first, amplitude=amplitude) + pc.Step(on=second, amplitude=-0.2)
        return jnp.sum(state_of(model, stimulus, TS[3:], mode=mode, dt=0.01) ** 2)

    # The onsets tie, so each needs a step of its own. They pass in order, so the derivatives are
    # those of making the first earlier, and the second later.
    values = jnp.array([0.605, 0.605, 0.5, 0.5])
    gradient = jax.jit((jax.grad if mode == "reverse" else jax.jacfwd)(loss))(values)
    nudges = 1e-6 * jnp.array([-1, 1, 1, 1])
    unmoved, *moved = jax.vmap(loss)(jnp.vstack([values, values + jnp.diag(nudges)]))
    np.testing.assert_allclose(gradient, (np.array(moved) - unmoved) / nudges, rtol=1e-4)


def test_the_gradient_by_an_onset_at_the_start_is_that_from_the_right():
    def final(on):
        return state_of(tracker(), pc.Step(on=on), [1.0], mode="forward")[0]

    value, slope = jax.jvp(final, (0.0,), (1.0,))
    assert value == pytest.approx(step_response(1.0))
    assert slope == pytest.approx(np.exp(-1) - 4 * np.exp(-2))


@pytest.mark.slow
def test_a_function_jumps_on_the_edges_that_it_declares():
    def late_step(t):
        return jnp.where(t - 0.1 > 0.2, 1.0, 0.0)

    found = state_of(tracker(), pc.Function(late_step, edges=[0.3]))
    np.testing.assert_allclose(found, step_response(TS - 0.3), atol=1e-8)
    with pytest.raises(pc.InputError, match=r"not among its edges \(t = 0.3\)"):
        state_of(tracker(), lambda t: late_step(t) + jnp.sin(5 * t))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "build"),
    [
        ("too sharply", lambda: tracker(order=3, predict=jnp.tanh)),
        ("not linear in its derivative", lambda: tracker().adapting({"u.sigma": 0.01})),
        ("which comes first", lambda: tracker(sigma=pc.Step(on=1.0, baseline=1.0))),
    ],
)
def test_a_jump_without_a_limit_is_refused(cause, build):
    with pytest.raises(pc.SimulationError, match=rf"{cause}.* \(at t = 1\)"):
        state_of(build(), pc.Step(on=1.0))
    assert np.isfinite(state_of(build(), pc.Step(on=1.0, amplitude=0.0, baseline=0.5))).all()


@pytest.mark.slow
def test_an_undeclared_kink_is_refused_only_where_it_is_an_impulse():
    def ramp(t):
        return jnp.maximum(t - 0.3, 0)

    expected = np.exp(-2 * ramp(TS)) - np.exp(-ramp(TS)) + ramp(TS)
    np.testing.assert_allclose(state_of(tracker(), ramp), expected, atol=1e-7)
    with pytest.raises(pc.InputError, match="not among its edges"):
        state_of(tracker(order=3), ramp)


@pytest.mark.slow
def test_a_refused_jump_fails_only_its_own_member_of_a_batch():
    def run(amplitude):
        step = pc.Step(on=1.0, amplitude=amplitude, baseline=0.5)
        return pc.simulate(tracker(order=3, predict=jnp.tanh), step, ts=TS, throw=False)

    assert jax.vmap(run)(jnp.array([0.0, 1.0])).succeeded.tolist() == [True, False]
