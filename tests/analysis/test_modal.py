"""Modes and frequency responses, against closed forms."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcdyn as pc

pytestmark = pytest.mark.usefixtures("x64")
# The Hessian of the reference model's free energy.
STIFFNESS = np.array([[13, -4], [-4, 4]]) / 9


def reference(m1=0.08, m2=0.08, friction=1.0):
    return pc.Hierarchy(u1=pc.Massive(m1, friction, 1.0), u2=pc.Massive(m2, friction, 1.5))


def test_reference_modes():
    found = pc.modes(reference(), 1.0)
    assert found.damping_ratios.round(4).tolist() == [1.3917, 3.3681]
    assert float(found.state["u2.state"]) == pytest.approx(1, abs=1e-12)
    assert "1.3917" in repr(found)


@given(st.floats(-6, 1), st.sampled_from([0, 0.01, 0.4, 10]))
def test_modal_ratios_for_any_mass(log_mass, friction):
    mass = 10**log_mass
    found = pc.modes(reference(mass, mass, friction), 1.0)
    k = np.linalg.eigvalsh(STIFFNESS)[::-1]
    np.testing.assert_allclose(found.damping_ratios, friction / (2 * np.sqrt(mass * k)))
    np.testing.assert_allclose(found.natural_frequencies, np.sqrt(k / mass))
    np.testing.assert_allclose(found.friction, friction / k)


def test_unequal_masses_have_only_poles():
    found = pc.modes(reference(0.5, 2.0, 0.4))
    # The poles are the roots of det(M s² + Γ s + K), which has these polynomials on its diagonal.
    first = [0.5, 0.4, STIFFNESS[0, 0]]
    second = [2.0, 0.4, STIFFNESS[1, 1]]
    determinant = np.polysub(np.polymul(first, second), [STIFFNESS[0, 1] ** 2])
    np.testing.assert_allclose(found.poles, np.sort_complex(np.roots(determinant))[::-1])
    assert found.damping_ratios is None and found.mass is None


def test_a_massless_model_has_only_poles():
    found = pc.modes(reference().massless())
    np.testing.assert_allclose(found.poles, -np.linalg.eigvalsh(STIFFNESS))
    assert found.damping_ratios is None


def test_a_line_of_equilibria():
    model = pc.Hierarchy(u=pc.Massive(1.0, size=2, predict=lambda u: u.sum()))
    found = pc.modes(model, 3.0)
    np.testing.assert_allclose(found.state["u.state"], 1.5, rtol=1e-3)
    np.testing.assert_allclose(found.damping_ratios, [1 / np.sqrt(8), np.inf])


def test_a_regular_spiking_cell_has_mass():
    found = pc.modes(pc.Izhikevich(1))
    assert float(found.state["v"]) == pytest.approx(-70)
    np.testing.assert_allclose([found.mass, found.friction], [[62.5], [38.75]])
    assert found.damping_ratios.round(3) == 2.451
    with pytest.raises(pc.SimulationError, match="no equilibrium"):
        pc.modes(pc.Izhikevich(1), 10.0)


def test_each_cell_has_its_own_mass():
    a = np.array([0.02, 0.1])
    np.testing.assert_allclose(pc.modes(pc.Izhikevich(2, a=a)).mass, 1 / (0.8 * a))


@pytest.mark.slow
def test_frequency_response_of_the_reference_model():
    frequencies = np.array([0, 0.1, 0.27, 5])

    def by_hand(mass):
        s = 2j * np.pi * frequencies
        matrices = STIFFNESS + (mass * s**2 + 0.4 * s)[:, None, None] * np.eye(2)
        return s, np.linalg.inv(matrices)[:, :, 0].T

    def response(mass):
        return pc.frequency_response(reference(mass, mass, 0.4), frequencies)

    s, (u1, u2) = by_hand(0.5)
    expected = {"u1.state": u1, "u2.state": u2, "u1.velocity": s * u1, "u1.error": 1 - u1}
    for path, gain in expected.items():
        np.testing.assert_allclose(response(0.5)[path], gain, atol=1e-12)

    def gain_by_hand(mass):
        _, (u1, _) = by_hand(mass)
        return abs(u1[2])

    difference = gain_by_hand(0.5 + 1e-6) - gain_by_hand(0.5 - 1e-6)
    gradient = jax.grad(lambda mass: abs(response(mass)["u1.state"][2]))(0.5)
    assert float(gradient) == pytest.approx(difference / 2e-6, rel=1e-6)
    with pytest.raises(pc.SimulationError, match="finite frequencies"):
        pc.frequency_response(reference(), frequencies * np.nan)


def test_impedance_of_a_cell():
    s = 2j * np.pi * 0.01
    found = pc.frequency_response(pc.Izhikevich(1), 0.01)["v"]
    np.testing.assert_allclose(found, (s + 0.02) / (s**2 + 0.62 * s + 0.016))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pc.modes(pc.Massive(1)), "Cannot linearise a Massive"),
        (lambda: pc.modes(pc.Hierarchy(u=pc.Massive(1, size=10**5))), "limit is"),
        (lambda: jax.jit(pc.modes)(reference()), "cannot be traced"),
        (lambda: pc.frequency_response(reference(), np.eye(2)), "must be a list"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(pc.InputError, match=message):
        call()


def test_modes_convert_to_a_table_of_oscillators_or_of_poles():
    model = pc.Hierarchy(u1=pc.Massive(mass=0.25, friction=0.5))
    expected = {"natural_frequencies": 2, "damping_ratios": 0.5, "mass": 0.25, "friction": 0.5}
    assert pc.modes(model).to_pandas().iloc[0].to_dict() == pytest.approx(expected)
    assert pc.modes(model.massless()).to_pandas()["poles"].tolist() == pytest.approx([-2])
