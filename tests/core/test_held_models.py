"""A user's model inside another keeps its delay and its noise, or is refused."""

import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc


class Decay(pc.AbstractModel):
    def initial_flow(self):
        return {"x": jnp.zeros(2000)}

    def vector_field(self, flow, drive):
        return {"x": -flow["x"]}


class Noisy(Decay):
    """An Ornstein-Uhlenbeck process, whose variance is 1/2."""

    def vector_field(self, flow, drive):
        return super().vector_field(flow, drive)

    def diffusion(self):
        return {"x": jnp.ones(2000)}


class Delayed(pc.AbstractModel):
    """dx/dt = -x(t - 1), or -x(t) where it is given no past."""

    def initial_flow(self):
        return {"x": jnp.ones(())}

    def lags(self):
        return {"earlier": pc.Lag(jnp.array(1.0), ("x",))}

    def vector_field(self, flow, drive):
        earlier = drive.past["earlier"][0] if isinstance(drive, pc.Recalled) else flow
        return {"x": -earlier["x"]}


def holder_of(inner):
    """A class that reaches the inner model through a closure, and passes nothing on."""

    class Holder(pc.AbstractModel):
        def initial_flow(self):
            return inner.initial_flow()

        def vector_field(self, flow, drive):
            return inner.vector_field(flow, drive=drive)

    return Holder


@pytest.mark.parametrize(
    ("inner", "message"), [(Noisy, "noise of Noisy"), (Delayed, "delay of Delayed")]
)
def test_what_would_be_lost_is_refused(inner, message):
    with pytest.raises(pc.InputError, match=message):
        pc.simulate(holder_of(inner())(), until=1.0)


def test_the_holders_own_noise_does_not_stand_for_the_inner_models():
    class Forgetful(holder_of(Noisy())):
        def diffusion(self):
            return {"x": jnp.zeros(2000).at[0].set(1.0)}

    with pytest.raises(pc.InputError, match=r"Forgetful would lose .* noise of Noisy"):
        pc.simulate(Forgetful(), until=1.0)


@pytest.mark.slow
def test_noise_that_is_passed_on_acts():
    inner = Noisy()

    class Faithful(holder_of(inner)):
        def diffusion(self):
            return inner.diffusion()

    assert pc.simulate(Faithful(), ts=[5.0])["x"].var() == pytest.approx(0.5, rel=0.1)


def test_a_delay_that_is_passed_on_acts():
    inner = Delayed()

    class Faithful(holder_of(inner)):
        def lags(self):
            return inner.lags()

    np.testing.assert_allclose(pc.simulate(Faithful(), ts=[1.0, 2.0])["x"], [0, -0.5], atol=1e-4)


def circuit_whose_neuron_runs(slope):
    class Cell(pc.AbstractNeuron):
        def initial_flow(self):
            return {"v": 0.0}

        def vector_field(self, flow, current):
            return {"v": slope(flow["v"], current)}

        def above_threshold(self, flow):
            return flow["v"] - 10

        def reset(self, flow):
            return {"v": 0.0}

    return pc.Circuit(cell=Cell(1))


def circuit_with_a_layer_in_its_neuron(**options):
    brain = pc.Hierarchy(u=pc.Massless(size=1, **options))

    def slope(v, current):
        return brain.vector_field({"u": pc.Motion(v, None)}, current)["u"].state

    return circuit_whose_neuron_runs(slope)


def test_a_neuron_may_run_a_plain_hierarchy():
    run = pc.simulate(circuit_with_a_layer_in_its_neuron(), 2.0, until=1.0, dt=0.5, engine="masked")
    np.testing.assert_allclose(run.state["cell.v"], 2 * (1 - 0.5**2))


@pytest.mark.parametrize(
    ("option", "message"),
    [("temperature", "lose the temperature .* Noise as an input"), ("delay", "keeps no past")],
)
def test_a_neuron_that_would_lose_something_of_a_hierarchy_is_refused(option, message):
    circuit = circuit_with_a_layer_in_its_neuron(**{option: 0.5})
    with pytest.raises(pc.InputError, match=message):
        pc.simulate(circuit, 2.0, until=1.0, dt=0.5, engine="masked")


@pytest.mark.parametrize(
    ("inner", "message"), [(Noisy(), "noise of Noisy"), (Delayed(), "Delayed .* keeps no past")]
)
def test_a_neuron_that_would_lose_something_of_a_users_model_is_refused(inner, message):
    circuit = circuit_whose_neuron_runs(lambda v, current: inner.vector_field({"x": v}, 0.0)["x"])
    with pytest.raises(pc.InputError, match=message):
        pc.simulate(circuit, until=1.0, dt=0.5, engine="masked")
