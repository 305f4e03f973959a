"""The noise of a user's model reaches the variables that its diffusion names."""

from collections import OrderedDict

import equinox as eqx
import jax.numpy as jnp
import pytest

import pcdyn as pc


class Walks(pc.AbstractModel):
    """Random walks, whose variance after a time of 1 is the square of their diffusion."""

    sizes: object = eqx.field(static=True)

    def initial_flow(self):
        return OrderedDict(x=jnp.zeros(2000), v=jnp.zeros(2000))

    def vector_field(self, flow, drive):
        return OrderedDict(x=0.0, v=0.0)

    def diffusion(self):
        return self.sizes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "variances"),
    [
        (lambda: {"x": jnp.full(2000, 2.0), "v": jnp.zeros(2000)}, [4, 0]),  # JAX sorts these keys.
        (lambda: {"x": 2, "v": 1.0}, [4, 1]),
        (lambda: 2.0, [4, 4]),
    ],
)
def test_each_variable_gets_its_own_size_of_noise(sizes, variances):
    run = pc.simulate(Walks(sizes), ts=[1.0], dt=0.25)
    assert [run["x"].var(), run["v"].var()] == pytest.approx(variances, rel=0.1)


@pytest.mark.slow
def test_a_part_may_give_one_number_for_an_array():
    run = pc.simulate(pc.System(a=Walks(lambda: {"x": 2.0, "v": 0.0})), ts=[1.0], dt=0.25)
    assert [run["a.x"].var(), run["a.v"].var()] == pytest.approx([4, 0], rel=0.1)


@pytest.mark.parametrize("sizes", [lambda: {"v": 1.0}, lambda: {"x": jnp.ones(3), "v": 0.0}])
def test_a_diffusion_that_does_not_fit_the_variables_is_refused(sizes):
    with pytest.raises(pc.InputError, match="Walks's diffusion gives"):
        pc.simulate(Walks(sizes), until=1.0)
