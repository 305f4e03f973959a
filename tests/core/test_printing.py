import jax
import jax.numpy as jnp
import pytest

import pcdyn as pc


@pytest.mark.parametrize(
    ("part", "text"),
    [
        (lambda: pc.PCL(7, 12, 0.01), "PCL(tau=7, w_max=12, rate=0.01)"),
        (lambda: pc.Step([1, 2.5]), "Step(on=[1, 2.5], amplitude=1, baseline=0)"),
        (lambda: pc.Poisson([5] * 9, 9, 1234567), "Poisson(rate_hz=f32[9], size=9, seed=1234567)"),
        (
            lambda: pc.Pulses([1, 2, 3]),
            "Pulses(onsets=Events(3 times, size=1), width=1, amplitude=1)",
        ),
    ],
)
def test_a_part_shows_its_values(part, text):
    assert repr(part()) == text


def test_a_state_shows_its_time_and_paths():
    state = pc.State({"a": {"v": jnp.ones(2)}}, {"p": {"weight": jnp.ones(9)}}, jnp.int32(3), 0.5)
    assert repr(state) == "State at time 1.5\n  a.v: [1, 1]\n  p.weight: f32[9]"
    assert "shape=(2,)" in repr(jax.eval_shape(lambda: state))
