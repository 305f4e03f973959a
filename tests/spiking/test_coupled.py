"""Continuous models inside circuits, against closed forms and finite differences."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import pcdyn as pc

both_engines = pytest.mark.parametrize("engine", ["events", "masked"])
DT = 0.02
EVENTS = pc.Events([1.0, 2.0, 2.0, 6.0], [0, 1, 1, 0], size=2)


def integrators(size):
    return pc.LIF(size, tau=1e9, v_threshold=1e6, v_floor=None, refractory_drop=None)


class Grow(pc.AbstractRule):
    def on_pre(self, synapse):
        return {"change": 1.0}


def exact(times, at, mass=2.0, friction=1.0, smoothing=3.0):
    """The rate, state, velocity and integrated state of a massive unit that hears some spikes."""
    slopes = np.array(
        [
            [-1 / smoothing, 0, 0, 0],
            [0, 0, 1, 0],
            [1 / mass, -1 / mass, -friction / mass, 0],
            [0, 1, 0, 0],
        ]
    )
    return sum(expm(slopes * (at - t))[:, 0] / smoothing for t in times if t < at)


def coupled(size=(), **options):
    gate = pc.Output("u.error", gain=2.0, offset=1.0, through=jnp.abs)
    model = pc.Hierarchy(u=pc.Massive(2.0, size=size))
    return pc.Circuit(
        input=pc.SpikeSource(2),
        cue=pc.SpikeSource(1),
        cells=integrators(2),
        part=pc.Coupled(
            "input", model, gate=gate, drives={"cells": "u.state"}, smoothing=3.0, **options
        ),
        synapses=pc.Projection("cue", "cells", weight=0.0, rule=Grow(), modulator="part"),
    )


def run(circuit, **options):
    inputs = {"input": EVENTS, "cue": pc.Events([9.0])}
    return pc.simulate(circuit, inputs, dt=DT, **{"until": 10.0} | options)


@both_engines
@pytest.mark.parametrize("layout", ["mean", "copies", "array"])
def test_a_hierarchy_follows_rates_gates_learning_and_drives_currents(engine, layout):
    circuit = coupled(size=2 if layout == "array" else (), per_cell=layout == "copies")
    found = run(circuit, engine=engine, record="part.*", every=1.0)
    end, cued = (np.array([exact(x, t) for x in ([1, 6], [2, 2])]).T for t in (10, 9))
    if layout == "mean":
        end, cued = end.mean(1), cued.mean(1)
    close = lambda x, y: np.testing.assert_allclose(x, y, rtol=0.01, atol=2e-3)  # noqa: E731
    assert found["part.u.state"].shape[1:] == end[1].shape
    close(found.state["part.u.velocity"], end[2])
    close(found["part.u.error"][-1], end[0] - end[1])
    close(found["part.current.cells"][-1], end[1])
    close(found.state["cells.v"], end[3])
    close(found.state["synapses.weight"], 1 + 2 * abs(cued[0] - cued[1]))


@pytest.mark.slow
@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("layout", ["copies", "array"])
def test_gradients_reach_mass_and_friction(differentiate, layout):
    circuit = coupled(size=2 if layout == "array" else (), per_cell=layout == "copies")

    def simulated(x):
        changed = pc.replace(circuit, {"part.model.u.mass": x[0], "part.model.u.friction": x[1]})
        state = run(changed).state
        return jnp.stack([state["cells.v"][1], state["synapses.weight"][1]])

    def closed(x):
        rate, state = exact([2, 2], 9, *x)[:2]
        return np.array([exact([2, 2], 10, *x)[3], 2 * abs(rate - state)])

    x = np.array([2.0, 1.0])
    expected = np.array([closed(x + h) - closed(x - h) for h in 1e-5 * np.eye(2)]).T / 2e-5
    np.testing.assert_allclose(differentiate(simulated)(x), expected, rtol=0.03, atol=2e-3)


def test_a_tiny_mass_moves_as_none_does_and_an_unstable_step_is_refused():
    circuit = coupled()
    tiny = run(pc.replace(circuit, {"*.mass": 1e-6}), record="part.*", every=1.0, engine="events")
    expected = (exact([1, 6, 2, 2], 10, mass=1e-6) / 2)[1]
    np.testing.assert_allclose(tiny.state["part.u.state"], expected, rtol=0.01)
    with pytest.raises(pc.SimulationError, match="unstable for the Hierarchy"):
        quick = pc.replace(circuit, {"*.mass": 1e-6, "*.friction": 0.0097})
        run(quick, record="part.*", every=1.0, engine="events")


def test_a_run_splits_resets_and_saves(tmp_path):
    circuit, options = coupled(), {"record": "part.*", "every": 1.0, "engine": "events"}
    whole, first = run(circuit, **options), run(circuit, until=4.0, **options)
    pc.save(tmp_path / "x.pcdyn", circuit, first.state)
    circuit, state = pc.load(tmp_path / "x.pcdyn", custom=[Grow])
    second = run(circuit, state=state, **options)
    for path, value in whole.state.variables().items():
        np.testing.assert_allclose(second.state[path], value, rtol=1e-6)
    afresh = run(circuit, reset_every=9.0, **options)
    np.testing.assert_array_equal(afresh.state["synapses.weight"], 1)


def test_slow_models_and_tiny_masses_settle_in_float32():
    model = pc.Hierarchy(u=pc.Massive([1e-6, 1e-9], [2e3, 1e5], size=2))
    circuit = pc.Circuit(cells=pc.LIF(1), part=pc.Coupled("cells", model, reads=None))
    run = pc.simulate(circuit, {"part": 1.0}, ts=[2e3, 1e6], dt=0.1, record="part.u.error")
    np.testing.assert_allclose(np.diag(run["part.u.error"]), np.exp([-1, -10]), rtol=5e-3)


class Leak(pc.AbstractModel):
    def initial_flow(self):
        return {"x": 0.0}

    def vector_field(self, flow, drive):
        return {"x": drive * (1 - flow["x"])}


def test_any_unstable_copy_is_found():
    part = pc.Coupled("cells", Leak(), reads=None, per_cell=True)
    with pytest.raises(pc.SimulationError, match="unstable for the Leak"):
        circuit = pc.Circuit(cells=pc.LIF(2), part=part)
        pc.simulate(circuit, {"part": np.array([0.1, 4.2])}, until=50.0, dt=0.5)


def test_a_circuit_keeps_what_adapted():
    model = pc.Hierarchy(u=pc.Massless(predict=1.0)).adapting({"u.predict.*": 1.0})
    circuit = pc.Circuit(cells=pc.LIF(1), part=pc.Coupled("cells", model))
    state = pc.State({"part": {"u.predict.theta": jnp.array(3.0)}})
    assert pc.parameters(circuit.learned(state))["part.model.u.predict.theta"] == 3


class Comparer(pc.AbstractModel):
    def initial_flow(self):
        return {"sum": jnp.zeros(3)}

    def vector_field(self, flow, drive):
        return {"sum": jnp.stack([drive["a"], drive["b"], drive["c"]])}


@both_engines
def test_a_model_of_ones_own_reads_currents_potentials_and_a_signal(engine):
    reads = {"a": "cells.current", "b": "cells.v", "c": None}
    circuit = pc.Circuit(cells=integrators(2), part=pc.Coupled("cells", Comparer(), reads=reads))
    inputs = {"cells": np.array([1.0, 3.0]), "part": pc.Step(2.0, amplitude=5.0)}
    state = pc.simulate(circuit, inputs, until=4.0, dt=1.0, engine=engine).state
    np.testing.assert_allclose(state["part.sum"], [8, 2 + 4 + 6 + 8, 10], rtol=1e-6)


def part(model=None, **options):
    return pc.Coupled("cells", model or pc.Hierarchy(u=pc.Massless()), **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: part(gate="u.eror"), "Did you mean 'u.error'"),
        (lambda: part(), "has no gate"),
        (lambda: part(reads="cells.w"), "variable of \"cells\" 'w'"),
        (lambda: part(reads={"x": "cells"}), r"inputs are \['input'\]"),
        (lambda: part(drives={"cell": "u.state"}), "Did you mean 'cells'"),
        (lambda: part(pc.Hierarchy(u=pc.Massless(size=2))), "has 2 values.*each of the 3 cells"),
        (lambda: part(pc.Hierarchy(u=pc.Massless(size=3)), per_cell=True), "model of scalars"),
        (lambda: part(pc.Hierarchy(u=pc.Massless(delay=1.0))), "Use error_time"),
        (lambda: part(pc.Hierarchy(u=pc.Massless(temperature=1.0))), "give it Noise"),
        (lambda: part(reads=("cells.v", "cells.rate")), "one for each input"),
        (lambda: part(reads="cells[:2]"), "is a slice"),
        (lambda: part(gate=pc.Output("u.error", through=np.abs)), "jax.numpy"),
        (lambda: part(gate=pc.Output("u.error", [1, 2, 3]), per_cell=True), "in each copy"),
        (lambda: part(pc.Massless()), r"Hierarchy\(...\)"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(pc.InputError, match=message):
        learning = pc.Projection("cells", "cells", weight=0.0, rule=Grow(), modulator="part")
        pc.Circuit(cells=pc.LIF(3), part=build(), synapses=learning)


def test_a_modulator_that_would_drop_a_temperature_is_refused():
    class Holding(pc.AbstractModulator):
        brain: pc.Hierarchy

        def initial_flow(self):
            return {"u": 0.0}

        def vector_field(self, flow, rate):
            moving = self.brain.vector_field({"u": pc.Motion(flow["u"], None)}, rate)
            return {"u": moving["u"].state}

        def multiplier(self, flow):
            return flow["u"]

    def run(**layer):
        part = Holding("c", pc.Hierarchy(u=pc.Massless(**layer)))
        return pc.simulate(pc.Circuit(c=pc.LIF(1), m=part), 2.0, until=10.0, dt=0.5)

    assert run().state["m.u"] > 0
    with pytest.raises(pc.InputError, match="would lose the temperature"):
        run(temperature=1.0)


class Relaxing(pc.AbstractModel):
    rate: jax.Array = pc.parameter(0.1)

    def initial_flow(self):
        return {"rate": 0.0}

    def vector_field(self, flow, drive):
        return {"rate": self.rate * (drive - flow["rate"])}


def test_a_variable_that_is_only_named_like_a_parameter_is_not_kept():
    loop = pc.Projection("cells", "cells", weight=1.0)
    circuit = pc.Circuit(cells=pc.LIF(2), part=part(Relaxing()), loop=loop)
    state = pc.State({"part": {"rate": jnp.array(5.0)}}, {"loop": {"weight": jnp.ones(2)}})
    assert pc.parameters(circuit.learned(state))["part.model.rate"] == pytest.approx(0.1)


class Holder(pc.AbstractModel):
    """Holds a hierarchy, and has a copy of its variables under each of `names`."""

    brain: pc.Hierarchy
    names: tuple[str, ...] = eqx.field(static=True)

    def initial_flow(self):
        return {name: self.brain.initial_flow() for name in self.names}

    def vector_field(self, flow, drive):
        return {name: self.brain.vector_field(flow[name], drive) for name in self.names}


def test_a_circuit_keeps_what_adapted_in_an_inner_model():
    brain = pc.Hierarchy(u=pc.Massless(predict=1.0)).adapting({"u.predict.*": 1.0})

    def learned(*names):
        circuit = pc.Circuit(cells=pc.LIF(1), part=part(Holder(brain, names)))
        state = pc.State({"part": {f"{name}.u.predict.theta": jnp.array(3.0) for name in names}})
        return pc.parameters(circuit.learned(state))["part.model.brain.u.predict.theta"]

    assert learned("brain") == learned("inner") == 3
    with pytest.raises(pc.InputError, match="not clear which parameter"):
        learned("left", "right")


class Fading(pc.AbstractModulator):
    tau: jax.Array = pc.parameter()

    def initial_flow(self):
        return {"x": 1.0}

    def vector_field(self, flow, rate):
        return {"x": rate - flow["x"] / self.tau}

    def multiplier(self, flow):
        return flow["x"]


@pytest.mark.parametrize("per_cell", [False, True])
def test_a_modulator_that_is_too_fast_for_its_step_is_refused(per_cell):
    def last(modulator):
        circuit = pc.Circuit(cells=pc.LIF(2), part=modulator)
        return pc.simulate(circuit, until=10.0, dt=0.5).state

    # Each Euler step multiplies x by 1 − dt / tau, which is below −1 if tau < dt / 2.
    stable = last(Fading("cells", 0.3, per_cell=per_cell))
    np.testing.assert_allclose(stable["part.x"], (1 - 0.5 / 0.3) ** 20, rtol=1e-4)
    with pytest.raises(pc.SimulationError, match="unstable for the Fading"):
        last(Fading("cells", 0.24, per_cell=per_cell))
    with pytest.raises(pc.InputError, match="Surprise is shorter than a step"):
        last(pc.Surprise("cells", tau_fast=0.3, per_cell=per_cell))


class Weighted(pc.Massive):
    """Its acceleration does not end in the division by its mass."""

    def vector_field(self, motion, force):
        slope = super().vector_field(motion, force)
        return pc.Motion(slope.state, slope.velocity - 0.5)


@pytest.mark.parametrize(
    ("layer", "mass", "gravity", "derivative"),
    [
        (pc.Massive, 1e-8, 0.0, jax.jacfwd),
        (pc.Massive, 1e-8, 0.0, jax.grad),
        (Weighted, 0.1, 0.5, jax.jacfwd),
    ],
)
def test_the_derivative_by_a_mass_is_that_of_the_steps(layer, mass, gravity, derivative):
    def final_state(numbers):
        part = pc.Coupled("cells", pc.Hierarchy(u=layer(*numbers)), reads=None)
        circuit = pc.Circuit(cells=integrators(1), part=part)
        return pc.simulate(circuit, {"part": 1.0}, until=1.0, dt=DT).state["part.u.state"]

    def by_hand(mass, friction):
        state = velocity = 0
        for _ in range(round(1.0 / DT)):
            velocity = (mass * velocity + DT * (1 - state - mass * gravity)) / (
                mass + DT * friction
            )
            state += DT * velocity
        return state

    # The complex step gives derivatives without a difference.
    expected = np.imag([by_hand(mass + 1e-20j, 1.0), by_hand(mass, 1.0 + 1e-20j)]) / 1e-20
    found = derivative(final_state)((mass, 1.0))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)
