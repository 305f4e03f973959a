"""A hierarchy inside a user's model keeps its delays and temperature, or is refused."""

from typing import Any

import diffrax
import jax
import numpy as np
import pytest

import pcdyn as pc

DELAYED = pc.Hierarchy(u=pc.Massless(delay=0.5))
HEATED = pc.Hierarchy(u=pc.Massless(size=2000, temperature=0.3))


class Holder(pc.AbstractModel):
    parts: Any

    @property
    def brain(self):
        return self.parts["brains"][0]

    def initial_flow(self):
        return self.brain.initial_flow()

    def vector_field(self, flow, drive):
        return self.brain.vector_field(flow, drive)


class Faithful(Holder):
    def lags(self):
        return self.brain.lags()

    def observables(self, flow, drive):
        return self.brain.observables(flow, drive)


class Noisy(Holder):
    def diffusion(self):
        return self.brain.diffusion()


def in_a_field(brain, kind=Holder):
    return kind({"brains": [brain]})


def in_a_closure(brain):
    class Closed(pc.AbstractModel):
        def initial_flow(self):
            return brain.initial_flow()

        def vector_field(self, flow, drive):
            return brain.vector_field(flow, drive)

    return Closed()


def for_its_forces(brain):
    class Pushed(Holder):
        def initial_flow(self):
            return {"u": self.brain.initial_flow()["u"].state}

        def vector_field(self, flow, drive):
            return self.brain.forces(flow, drive)

    return in_a_field(brain, Pushed)


def twice_removed(brain):
    return in_a_field(in_a_field(brain, Noisy if brain.is_stochastic else Faithful))


USES = {
    "simulate": lambda model: pc.simulate(model, 1.0, until=1.0),
    "jit": lambda model: jax.jit(lambda x: pc.simulate(model, x, until=1.0))(1.0),
    "modes": pc.modes,
    "response": lambda model: pc.frequency_response(model, [1.0]),
    "spectrum": lambda model: pc.predicted_spectrum(model, [1.0], pc.Noise()),
    "circuit": lambda model: pc.simulate(
        pc.Circuit(cells=pc.LIF(1), part=pc.Coupled("cells", model)), until=1.0, dt=0.5
    ),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("hold", [in_a_field, in_a_closure, for_its_forces, twice_removed])
@pytest.mark.parametrize("lost", ["delay", "temperature"])
@pytest.mark.slow
def test_what_would_be_lost_is_refused(lost, hold, use):
    brain = pc.Hierarchy(u=pc.Massless(**{lost: 0.5}))
    with pytest.raises(pc.InputError, match=lost):
        use(hold(brain))


def test_lags_whose_past_is_not_handed_on_are_refused():
    class Forgetful(Faithful):
        def vector_field(self, flow, drive):
            return super().vector_field(flow, drive.now)

    with pytest.raises(pc.InputError, match="delay of u"):
        pc.simulate(in_a_field(DELAYED, Forgetful), until=1.0)


def test_the_noise_of_one_hierarchy_does_not_stand_for_another():
    class Pair(pc.AbstractModel):
        brains: list

        def initial_flow(self):
            return [brain.initial_flow() for brain in self.brains]

        def vector_field(self, flow, drive):
            return [
                brain.vector_field(x, drive) for brain, x in zip(self.brains, flow, strict=True)
            ]

        def diffusion(self):
            return [self.brains[0].diffusion(), self.brains[1].initial_flow()]

    with pytest.raises(pc.InputError, match="Pair would lose the temperature"):
        pc.simulate(Pair([HEATED, pc.replace(HEATED, {"u.temperature": 2.0})]), until=1.0)


def test_delays_that_are_passed_on_act():
    model = in_a_field(DELAYED, Faithful)
    run = pc.simulate(model, pc.Step(1.0), ts=[1.5, 2.5, 3.5], solver=diffrax.Tsit5())
    np.testing.assert_allclose(run["u.state"], [0, 1, 1.5], atol=1e-5)


@pytest.mark.slow
def test_a_temperature_that_is_passed_on_acts():
    class Slowed(Noisy):
        @property
        def brain(self):
            return pc.replace(self.parts["brains"][0], {"u.friction": 2.0})

    run = pc.simulate(in_a_field(HEATED, Slowed), ts=[10.0])
    assert run["u.state"].var() == pytest.approx(0.3, rel=0.1)


def test_the_instantaneous_twin_may_be_run():
    class Twin(Holder):
        @property
        def brain(self):
            return self.parts["brains"][0].instantaneous()

    brain = pc.Hierarchy(u=pc.Massless(delay=0.5, temperature=1.0))
    np.testing.assert_allclose(pc.modes(in_a_field(brain, Twin)).poles, [-1])
