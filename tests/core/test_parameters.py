import jax
import numpy as np
import pytest

import pcdyn as pc


@pytest.fixture
def model():
    return pc.Hierarchy(u1=pc.Massive(mass=[0.1, 0.2], size=2), u2=pc.Massive(mass=1, size=2))


def test_plain_numbers_become_arrays_that_get_gradients(model):
    gradient = jax.grad(lambda model: pc.parameters(model)["u2.mass"] ** 2)(model)
    assert pc.parameters(gradient)["u2.mass"] == 2


def test_replace_takes_wildcards_keeps_shapes_and_leaves_the_original(model):
    changed = pc.parameters(pc.replace(model, {"*.mass": 0.5}))
    assert (changed["u1.mass"].tolist(), changed["u2.mass"].tolist()) == ([0.5, 0.5], 0.5)
    assert pc.parameters(model)["u2.mass"] == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"u1.mas": 1.0}, "Did you mean 'u1.mass'"),
        ({"u1.mass": -1.0}, "u1.mass must be finite and above 0, but got -1"),
        ({"u1.sigma": np.nan}, "got nan"),
        ({"u1.mass": [1.0, 2.0, 3.0]}, r"shape \(2,\)"),
        ({"u2.mass": [1.0, 2.0, 3.0]}, "shape"),
    ],
)
def test_replace_names_what_is_wrong(model, values, message):
    with pytest.raises(pc.InputError, match=message):
        pc.replace(model, values)
