"""Users' own neurons and rules mean one thing, whichever engine or solver runs them."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import pcdyn as pc
from pcdyn.spiking.elementwise import is_elementwise

DT, STEPS, SOURCES, CELLS = 0.5, 120, 7, 6
TABLE = np.linspace(0.2, 1.0, CELLS)
COUNTS = np.random.default_rng(0).poisson(0.15, (STEPS, SOURCES))

# Terms from which neurons and rules are generated. Each runs on NumPy or on JAX.
ELEMENTWISE = {
    "tanh": lambda xp, x: xp.tanh(x),
    "where": lambda xp, x: xp.where(x > 1, 0.5, 0.1 * x),
    "lookup": lambda xp, x: xp.interp(x, 10 * TABLE, TABLE),
    "largest": lambda xp, x: xp.stack([xp.sin(x), xp.cos(x)]).max(0),
}
COLLECTIVE = {
    "table": lambda xp, x: TABLE + 0 * x,
    "mean": lambda xp, x: xp.tanh(x - x.mean()),
    "neighbour": lambda xp, x: xp.tanh(xp.roll(x, 1)),
    "running": lambda xp, x: xp.tanh(xp.cumsum(x) / 10),
}
TERMS = ELEMENTWISE | COLLECTIVE

pytestmark = pytest.mark.filterwarnings("ignore:.* is not elementwise")


def generated(drift, threshold, reset, pre, post):
    class Cell(pc.AbstractNeuron):
        tau: jax.Array = pc.parameter(above=0)

        def initial_flow(self):
            return {"v": 0.0}

        def vector_field(self, flow, current):
            return {"v": -flow["v"] / self.tau + 0.2 * drift(jnp, flow["v"])}

        def above_threshold(self, flow):
            return flow["v"] - 6 - threshold(jnp, flow["v"])

        def reset(self, flow):
            return {"v": -reset(jnp, flow["v"])}

    class Rule(pc.AbstractRule):
        variables = ("tag",)

        def post_traces(self):
            return {"post": pc.Trace(10.0)}

        def on_pre(self, s):
            return {"change": -0.05 * s.post * pre(jnp, s.weight), "tag": s.tag + s.count}

        def on_post(self, s):
            return {"change": 0.05 * post(jnp, s.tag), "tag": 0.0}

    return Cell, Rule


def by_hand(tau, w, exists, drift, threshold, reset, pre, post):
    v, trace, tag, spikes = np.zeros(CELLS), np.zeros(CELLS), np.zeros_like(w), []
    for counts in COUNTS:
        trace *= np.exp(-DT / 10)
        jump = w @ counts
        w = np.maximum(w - 0.05 * trace[:, None] * pre(np, w) * exists * (counts > 0), 0)
        tag += counts
        v = v + DT * (-v / tau + 0.2 * drift(np, v)) + jump
        spikes.append(fired := v - 6 - threshold(np, v) >= 0)
        v = np.where(fired, -reset(np, v), v)
        w = np.maximum(w + 0.05 * post(np, tag) * exists * fired[:, None], 0)
        tag[fired], trace[fired] = 0, trace[fired] + 1
    return np.array(spikes), w


def circuit(Cell, Rule, tau=10.0, weight=1.0, exists=None):
    wiring = pc.AllToAll() if exists is None else exists
    forward = pc.Projection(
        "input", "cells", weight=weight, connectivity=wiring, synapse="jump", rule=Rule()
    )
    return pc.Circuit(input=pc.SpikeSource(SOURCES), cells=Cell(CELLS, tau), forward=forward)


def run(model, **options):
    steps, channels = (np.repeat(x, COUNTS[COUNTS > 0]) for x in np.nonzero(COUNTS))
    events = pc.Events(steps * DT, channels, SOURCES)
    return pc.simulate(model, events, until=STEPS * DT, dt=DT, record="cells.spikes", **options)


@settings(max_examples=6)
@given(
    st.tuples(*[st.sampled_from(list(TERMS))] * 3, *[st.sampled_from(list(ELEMENTWISE))] * 2),
    st.integers(0, 100),
)
@pytest.mark.slow
def test_generated_neurons_and_rules_match_a_numpy_loop_in_both_engines(names, seed):
    terms, random = [TERMS[name] for name in names], np.random.default_rng(seed)
    exists = random.random((CELLS, SOURCES)) < 0.7
    tau, weight = random.uniform(5, 20, CELLS), random.uniform(1, 3, exists.shape) * exists
    spikes, learned = by_hand(tau, weight, exists, *terms)
    assert spikes.sum() > 20
    with jax.enable_x64():
        model = circuit(*generated(*terms), tau, weight, exists)
        for engine in "auto", "masked":
            result = run(model, engine=engine)
            np.testing.assert_array_equal(result["cells.spikes"], spikes)
            np.testing.assert_allclose(model.weights("forward", result.state), learned, atol=1e-9)


@pytest.mark.parametrize("name", COLLECTIVE)
@pytest.mark.slow
def test_what_is_not_elementwise_is_refused_where_it_has_no_one_meaning(name):
    plain, term = TERMS["tanh"], TERMS[name]
    with pytest.raises(pc.InputError, match=r"Cell is not elementwise"):
        run(circuit(*generated(plain, plain, term, plain, plain)), engine="events")
    with pytest.raises(pc.InputError, match=r"Rule is not elementwise"):
        run(circuit(*generated(plain, plain, plain, term, plain)), engine="masked")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jax.nn.relu, True),
        (lambda x: jnp.select([x > 1, x > 0], [x, 2 * x]), True),
        (lambda x: jnp.piecewise(x, [x > 0], [1.0, lambda y: y]), True),
        (lambda x: jnp.polyval(TABLE, x), True),
        (lambda x: jnp.asarray(TABLE)[x.astype(int)], True),
        (jax.nn.softmax, False),
        (jnp.sort, False),
        (lambda x: x[::-1], False),
        (lambda x: x - x[0], False),
        (lambda x: x / x.size, False),
        (lambda x: x.at[0].set(1), False),
        (lambda x: x[x.astype(int)], False),
        (lambda x: jnp.searchsorted(x, x), False),
        (lambda x: jnp.convolve(x, jnp.ones(3), "same"), False),
        (lambda x: jax.lax.scan(lambda a, b: (a + b, a), 0.0, x)[1], False),
        (lambda x: jax.random.uniform(jax.random.key(0), x.shape), False),
    ],
)
def test_the_trace_shows_whether_entries_mix(function, expected):
    assert is_elementwise(function, jnp.ones(CELLS)) == expected


class AdEx(pc.AbstractNeuron):
    """With the parameters of Brette and Gerstner (2005)."""

    def initial_flow(self):
        return {"v": -70.6, "w": 0.0}

    def vector_field(self, flow, current, exp=jnp.exp):
        v, w = flow["v"], flow["w"]
        upswing = 60 * exp((v + 50.4) / 2)
        return {
            "v": (upswing - 30 * (v + 70.6) - w + current) / 281,
            "w": (4 * (v + 70.6) - w) / 144,
        }

    def above_threshold(self, flow):
        return flow["v"]

    def reset(self, flow):
        return {"v": -70.6, "w": flow["w"] + 80.5}


@pytest.fixture(scope="module")
def adex_spike_times():
    def field(t, y):
        return list(AdEx.vector_field(None, {"v": min(y[0], 0), "w": y[1]}, 1000, np.exp).values())

    def upswing(t, y):
        return y[0] + 30

    upswing.terminal, times, start = True, [0.0], [-70.6, 0.0]
    while (part := solve_ivp(field, (times[-1], 100), start, events=upswing, rtol=1e-8)).status:
        times.append(part.t[-1])
        start = [-70.6, part.y[1, -1] + 80.5]
    return times[1:]


def test_every_diffrax_solver_is_right_or_refused_by_name(diffrax_solver, adex_spike_times):
    options = {"until": 100.0, "dt": 0.05, "record": "cell.spikes", "solver": diffrax_solver}
    try:
        result = pc.simulate(pc.Circuit(cell=AdEx(1)), 1000.0, **options)
    except pc.InputError as error:
        assert type(diffrax_solver).__name__ in str(error)
        assert not issubclass(type(diffrax_solver), diffrax.AbstractERK | diffrax.Euler)
    else:
        times = result.ts[np.flatnonzero(result["cell.spikes"])]
        np.testing.assert_allclose(times, adex_spike_times, rtol=0.015)


def test_runge_kutta_steps_longer_than_a_leak_are_refused():
    with pytest.raises(pc.SimulationError, match="unstable for a time constant"):
        pc.simulate(pc.Circuit(c=pc.LIF(1, tau=0.2)), 1, until=5.0, dt=0.5, solver=diffrax.Heun())


class TestSpikeCounts:
    @staticmethod
    def run(current, **options):
        record = ["cell.spikes", "cell.v"]
        return pc.simulate(
            pc.Circuit(cell=pc.LIF(1)), current, until=50.0, dt=0.5, record=record, **options
        )

    @pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
    def test_a_gradient_that_needs_them_names_the_surrogate(self, wrap):
        with pytest.raises(pc.InputError, match=r"cell\.spikes.*surrogate="):
            jax.grad(lambda x: wrap(self.run)(x)["cell.spikes"].sum())(2.0)

    def test_forward_mode_gives_no_number(self):
        assert np.isnan(jax.jacfwd(lambda x: self.run(x)["cell.spikes"].sum())(2.0))

    @pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
    def test_voltages_keep_their_gradient_beside_them(self, derivative):
        def first_voltage(current):
            result = self.run(current)
            return result["cell.v"][0, 0], result["cell.spikes"].sum()

        slope, count = derivative(first_voltage, has_aux=True)(2.0)
        assert count > 0 and slope == pytest.approx(-18 * np.expm1(-0.5 / 18))
