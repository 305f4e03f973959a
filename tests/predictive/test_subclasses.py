"""Every way of running a hierarchy follows a subclass's energy and motion."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pcdyn as pc

pytestmark = pytest.mark.usefixtures("x64")
TO_REST = [{}, {"dt": 0.1}, {"solver": diffrax.Tsit5()}, {"sweeps": 40}]


class Shrunk(pc.Hierarchy):
    def free_energy(self, states, drive):
        return super().free_energy(states, drive) + jnp.sum(states["u"] ** 2) / 2


class Leaky(pc.Massive):
    def vector_field(self, motion, force):
        return super().vector_field(motion, force - motion.state)


class Slow(pc.Massless):
    def vector_field(self, motion, force):
        return super().vector_field(motion, force / 4)


class Robust(pc.Massless):
    def energy(self, below, prediction):
        return jnp.sum(optax.huber_loss(prediction, below))


@pytest.mark.parametrize("settings", TO_REST)
@pytest.mark.parametrize(
    "build", [lambda: Shrunk(u=pc.Massive(1.0)), lambda: pc.Hierarchy(u=Leaky(1.0))]
)
def test_relaxation_ends_where_the_motion_does(build, settings):
    def relaxed(x):
        return pc.relax(build(), x, tolerance=1e-8, **settings).states["u"]

    np.testing.assert_allclose(jax.value_and_grad(relaxed)(3.0), [1.5, 0.5], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [lambda: Shrunk(u=pc.Massive(1.0)), lambda: pc.Hierarchy(u=Leaky(1.0))]
)
def test_modes_and_damping_ratios_see_the_extra_stiffness(build):
    assert pc.modes(build()).natural_frequencies == pytest.approx([2**0.5])
    assert float(build().damping_ratios()["u"]) == pytest.approx(8**-0.5)
    assert pc.modes(build().with_damping(0.2)).damping_ratios == pytest.approx([0.2])


@pytest.mark.parametrize("settings", [{}, {"dt": 1e-3}])
def test_a_layers_own_motion_sets_the_pace(settings):
    found = pc.relax(pc.Hierarchy(u=Slow()), 1.0, duration=1.0, **settings).states["u"]
    assert float(found) == pytest.approx(1 - np.exp(-0.25), abs=1e-4)


@pytest.mark.parametrize("settings", TO_REST)
def test_a_layers_own_energy_gives_its_error(settings):
    relaxed = pc.relax(pc.Hierarchy(u=Robust(), top=pc.Massless()), 5.0, 0.0, **settings)
    np.testing.assert_allclose([relaxed.states["u"], relaxed.errors["u"]], 1, atol=1e-3)


def test_learning_descends_the_same_energy():
    class Decaying(pc.Hierarchy):
        def free_energy(self, states, drive):
            return super().free_energy(states, drive) + self.parts["u"].predict.theta ** 2 / 2

    model = Decaying(u=pc.Massless(predict=0.0))
    learned = pc.learn(model, [1.0], [1.0], optimizer=optax.sgd(0.3), epochs=30).model
    assert float(learned.parts["u"].predict.theta) == pytest.approx(0.5)


def test_a_twin_that_is_not_known_is_refused():
    assert type(Shrunk(u=pc.Massive(1.0)).massless()) is Shrunk
    with pytest.raises(pc.InputError, match="Leaky"):
        pc.Hierarchy(u=Leaky(1.0)).massless()


def test_error_neurons_keep_the_equilibrium_of_a_layers_own_energy():
    class Doubling(pc.Massless):
        def energy(self, below, prediction):
            return (below - 2 * prediction) ** 2 / 2

    top = Doubling(error_time=0.05, prior=pc.Gaussian())
    model = pc.Hierarchy(u=pc.Massless(), v=top)
    slopes = model.vector_field(model.initial_flow() | rest(u=2.5, v=1.0), 3.0)
    np.testing.assert_allclose(jax.tree.leaves(slopes), 0, atol=1e-12)


def rest(u, v):
    """The variables at the minimum of (3 − u)²/2 + (u − 2v)²/2 + v²/2."""
    motions = {"u": pc.Motion(jnp.array(u)), "v": pc.Motion(jnp.array(v))}
    return motions | {"v.error": jnp.array(2 * (u - 2 * v)), "v.prior_error": jnp.array(v)}


def test_a_layers_own_noise_and_prior_count():
    class Shaken(pc.Massless):
        def diffusion(self):
            return pc.Motion(jnp.ones(()))

    class Stiffened(pc.Massive):
        def prior_energy(self, state):
            return 3 * state**2 / 2

    assert pc.Hierarchy(u=Shaken()).is_stochastic
    assert pc.Hierarchy(u=Stiffened(1.0)).damping_ratios()["u"] == pytest.approx(1 / (2 * 2))


def test_states_may_be_plain_numbers():
    model = pc.Hierarchy(u=pc.Massless())
    assert model.free_energy({"u": 0.5}, 1.0) == 0.125
    assert model.forces({"u": 3}, 1.0)["u"] == -2
