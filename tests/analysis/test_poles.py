"""A fast motion hides no slow one and none that grows, and rounding is not taken for growth."""

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy.optimize import newton
from scipy.special import lambertw

import pcdyn as pc


def under_a_light_layer(mass, friction=0.2):
    low = pc.Massive(1.0, friction, error_time=1.0, temperature=1.0)
    return pc.Hierarchy(u=low, v=pc.Massive(mass, 1.0, sigma=1e3))


@pytest.mark.parametrize("mass", [1e-5, 1e-12, 1e-20])
def test_a_tiny_mass_leaves_the_slow_poles_as_they_are(mass):
    # The upper layer hardly pulls, so the lower has the roots of (s² + 0.2 s)(1 + s) + 1.
    poles = pc.modes(under_a_light_layer(mass)).poles
    np.testing.assert_allclose(
        poles[:2], np.sort_complex(np.roots([1, 1.2, 0.2, 1]))[:0:-1], rtol=1e-5
    )
    assert poles[-1] == pytest.approx(-1 / mass)
    with pytest.raises(pc.InputError, match=r"unstable.*0\.154\+0\.8"):
        pc.predicted_spectrum(under_a_light_layer(mass), [0.1])


def test_an_unstable_model_has_no_spectrum_under_a_transformation():
    def power(friction):
        return pc.predicted_spectrum(under_a_light_layer(1e-6, friction), [0.1])["u.state"][0]

    with pytest.raises(pc.InputError, match="unstable"):
        jax.grad(power)(0.2)
    batch = jax.jit(jax.vmap(power))
    assert (batch(np.array([1.0, 2.0])) > 0).all()
    with pytest.raises(Exception, match="unstable"):
        batch(np.array([1.0, 0.2])).block_until_ready()


@pytest.mark.parametrize(("friction", "grows"), [(0.002, True), (0.01, False)])
def test_a_delay_can_excite_a_resonance_far_above_the_slow_poles(friction, grows):
    prior = pc.Gaussian(0.0, 0.5)
    model = pc.Hierarchy(u=pc.Massive(1e-4, friction, delay=0.5, prior=prior, temperature=1.0))
    pole = pc.modes(model).poles[0]

    def characteristic(s):
        return 1e-4 * s**2 + friction * s + 4 + np.exp(-s)

    def slope(s):
        return 2e-4 * s + friction - np.exp(-s)

    # The resonance is near √(4 / 1e-4) = 200 radians per unit time.
    starts = 1j * np.arange(170.0, 230)
    roots = np.array([newton(characteristic, x, slope, maxiter=500) for x in starts])
    assert (roots.real.max() > 0) == grows == (pole.real > 0)
    if grows:
        assert pole == pytest.approx(roots[roots.real.argmax()], rel=1e-5)
        with pytest.raises(pc.InputError, match="unstable"):
            pc.predicted_spectrum(model, [0.1])


def test_a_delay_hides_no_fast_runaway():
    model = pc.Hierarchy(u=pc.Massless(1e-3, delay=0.5, prior=lambda u: -(u**2) / 4))
    assert pc.modes(model, state=model.initial_state()).poles[0] == pytest.approx(500)


def test_a_runaway_may_grow_at_exactly_one_over_the_lag():
    # This is u̇(t) = u(t) − 4 u(t − 1), whose poles solve (s − 1) exp(s − 1) = −4 / e.
    layer = pc.Massless(1.0, sigma=0.5, delay=0.5, prior=lambda u: -(u**2) / 2)
    model = pc.Hierarchy(u=layer)
    pole = pc.modes(model, state=model.initial_state()).poles[0]
    assert pole == pytest.approx(1 + lambertw(-4 / np.e), rel=1e-5)


def test_a_light_layer_hides_no_slow_oscillator():
    model = pc.Hierarchy(u=pc.Massive(1.0, 0.5), v=pc.Massive(2.0**-30, 2.0**-31))
    np.testing.assert_allclose(pc.modes(model).natural_frequencies, [2.0**15, 1], rtol=1e-5)


@pytest.mark.parametrize("friction", [0.0, 1.0])
def test_flat_directions_and_undamped_motions_are_not_unstable(friction):
    for seed in range(8):
        predict = eqx.nn.Linear(6, 2, key=jax.random.key(seed))
        model = pc.Hierarchy(u=pc.Massive(0.3, friction, size=6, predict=predict))
        rest = model.initial_state()
        assert np.isfinite(
            pc.predicted_spectrum(model, [0.1], pc.Noise(), state=rest)["u.state"]
        ).all()
        assert np.sum(pc.modes(model, state=rest).natural_frequencies == 0) == 4
