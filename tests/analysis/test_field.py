import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from pcdyn import InputError, analysis


def test_the_field_is_a_sum_of_gaussians_over_depth():
    rng = np.random.default_rng(0)
    current = rng.normal(size=(4, 3))
    spikes = rng.random((4, 3)) < 0.5
    depths = [0.2, 0.35, 0.9]
    contacts = [0.0, 0.3, 0.4, 1.1]
    expected = np.zeros((4, 4))
    for c, contact in enumerate(contacts):
        for n, depth in enumerate(depths):
            reach = np.exp(-((contact - depth) ** 2) / (2 * 0.1**2))
            expected[:, c] += (current[:, n] + 20 * spikes[:, n]) * reach
    found = analysis.laminar_field(analysis.field_sources(current, spikes), depths, contacts)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_current_that_returns_nearby_gives_the_field_of_a_dipole():
    contacts = np.array([0.0, 0.3, 0.4, 1.1])
    gap = 0.01
    width = 0.2
    sources = np.arange(12.0).reshape(4, 3)
    depths = np.array([0.2, 0.35, 0.9])
    found = analysis.laminar_field(
        sources, depths + gap / 2, contacts, width=width, returns=depths - gap / 2
    )
    distance = (contacts - depths[:, None]) / width
    slope = distance / width * np.exp(-(distance**2) / 2)
    np.testing.assert_allclose(found, gap * sources @ slope, atol=2e-4)


def test_the_density_of_a_parabola_is_constant_at_uneven_contacts():
    contacts = np.array([0.0, 0.1, 0.4, 0.5, 1.0])
    density = analysis.current_source_density(3 * contacts**2 + contacts, contacts)
    np.testing.assert_allclose(density[1:-1], -6, rtol=1e-4)


def test_the_density_repeats_the_fields_end_values():
    np.testing.assert_allclose(analysis.current_source_density([1, 2, 4]), [-4, -4, 8])


def test_gradients_reach_sources_depths_contacts_width_and_returns(x64):
    @jax.jit
    def density(sources, depths, contacts, width, returns):
        field = analysis.laminar_field(sources, depths, contacts, width=width, returns=returns)
        return analysis.current_source_density(field, contacts)

    sources = np.array([[1.0, -2.0]])
    depths = np.array([0.3, 0.6])
    contacts = np.array([0.1, 0.3, 0.7])
    width = 0.2
    returns = 0.5
    point = (sources, depths, contacts, width, returns)
    check_grads(density, point, order=1, eps=1e-6)


def test_band_power_of_a_sine_is_half_its_squared_amplitude():
    seconds = np.arange(4000)[:, None] * 0.5e-3
    signal = 7 + 3 * np.sin(2 * np.pi * np.array([60, 600]) * seconds)
    np.testing.assert_allclose(analysis.band_power(signal, 0.5, (5, 300)), [4.5, 0], atol=0.02)
    frequencies, power = analysis.power_spectrum(signal, 0.5)
    np.testing.assert_allclose(frequencies[power.argmax(axis=0)], [60, 600], atol=4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analysis.field_sources(np.ones((4, 3)), np.ones((4, 1))), "one population"),
        (lambda: analysis.laminar_field(np.ones((4, 3)), [0.1, 0.2]), "one depth for each"),
        (lambda: analysis.laminar_field(np.ones((4, 3)), 0.1, returns=[0, 1]), "returns of shape"),
        (lambda: analysis.laminar_field(np.ones((4, 3)), 0.1, width=0), "above 0"),
        (lambda: analysis.laminar_field(np.ones((4, 3)), np.nan), "not finite"),
        (lambda: analysis.current_source_density([1, 2]), "at least 3"),
        (lambda: analysis.current_source_density([1, 2, 3], [0, 2, 1]), "in order"),
        (lambda: analysis.power_spectrum(np.ones((8, 400)), 0.5), "time on the first axis"),
        (lambda: analysis.band_power(np.ones(400), 0.5, (1, 2)), "Widen"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
