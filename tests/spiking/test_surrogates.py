"""Surrogate gradients, the cells that training needs, and batches of events."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc

both_engines = pytest.mark.parametrize("engine", ["events", "masked"])
N_INPUTS, N_CELLS, N_STEPS, REFRACTORY_STEPS = 6, 9, 60, 2
WIDTH, DAMPING = 0.8, 0.3
rng = np.random.default_rng(0)
RASTER = (rng.random((N_STEPS, N_INPUTS)) < 0.2).astype(float)
TARGET = rng.normal(size=(N_STEPS, 2))
POINT = {
    "feed.weight": rng.normal(0.3, 0.4, N_INPUTS * N_CELLS),
    "local.weight": rng.normal(0, 0.2, N_CELLS * N_CELLS),
    "read.weight": rng.normal(0, 0.5, N_CELLS * 2),
    "cells.tau": rng.uniform(8, 20, N_CELLS),
    "cells.adaptation_tau": rng.uniform(20, 200, N_CELLS),
    "cells.adaptation_jump": rng.uniform(0.1, 0.5, N_CELLS),
}


def lsnn():
    signed = {"weight": 0.0, "synapse": "jump", "sign": None}
    all_pairs = np.ones((N_CELLS, N_CELLS), bool)
    return pc.Circuit(
        input=pc.SpikeSource(N_INPUTS),
        cells=pc.AdaptiveIntegrateAndFire(
            N_CELLS, v_rest=0.0, v_threshold=1.0, refractory=float(REFRACTORY_STEPS)
        ),
        readout=pc.LeakyIntegrator(2, tau=5.0),
        feed=pc.Projection("input", "cells", **signed),
        local=pc.Projection("cells", "cells", connectivity=all_pairs, **signed),
        read=pc.Projection("cells", "readout", **signed),
    )


@jax.custom_vjp
def spike(excess):
    return (excess >= 0).astype(float)


spike.defvjp(
    lambda excess: (spike(excess), excess),
    lambda excess, g: (g * DAMPING * jnp.maximum(0, 1 - abs(excess) / WIDTH) / WIDTH,),
)


def by_hand(point):
    """The LSNN of Bellec et al. (2018), with a reset to 0 that no gradient passes through."""
    circuit = lsnn()

    def matrix(name, n_sources, n_targets):
        pairs = circuit.synapses(name)
        return jnp.zeros((n_sources, n_targets)).at[pairs].set(point[f"{name}.weight"])

    feed = matrix("feed", N_INPUTS, N_CELLS)
    local = matrix("local", N_CELLS, N_CELLS)
    read = matrix("read", N_CELLS, 2)
    alpha = jnp.exp(-1 / point["cells.tau"])
    rho = jnp.exp(-1 / point["cells.adaptation_tau"])

    def step(carry, x):
        v, a, z, y, waiting = carry
        y = np.exp(-1 / 5) * y + z @ read
        v = jnp.where(waiting > 0, v, alpha * v + x @ feed + z @ local)
        a = rho * a
        z = jnp.where(waiting > 0, 0, spike(v - 1 - a))
        a += point["cells.adaptation_jump"] * z
        v = jnp.where(z > 0, 0, v)
        return (v, a, z, y, jnp.where(z > 0, REFRACTORY_STEPS, waiting - 1)), (y, z)

    zeros = jnp.zeros(N_CELLS)
    return jax.lax.scan(step, (zeros, zeros, zeros, jnp.zeros(2), zeros), RASTER)[1]


def loss(readout, spikes):
    return jnp.sum((readout - TARGET) ** 2) + jnp.sum((spikes.sum(0) - 5) ** 2)


@both_engines
def test_an_adaptive_network_has_the_gradient_of_bellecs_equations(x64, engine):
    def simulated(point):
        options = {"record": ["readout.v", "cells.spikes"], "until": N_STEPS, "dt": 1.0}
        options |= {"surrogate": pc.Triangle(WIDTH, DAMPING), "engine": engine}
        found = pc.simulate(pc.replace(lsnn(), point), RASTER, **options)
        return loss(found["readout.v"], found["cells.spikes"])

    assert by_hand(POINT)[1].sum() > 20
    expected = jax.value_and_grad(lambda x: loss(*by_hand(x)))(POINT)
    found = jax.jit(jax.value_and_grad(simulated))(POINT)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-8, atol=1e-10)


@pytest.mark.slow
def test_more_input_means_more_spikes_for_the_default_lif():
    """Through its refractory trace, a narrow surrogate's gradient would explode."""

    def count(weight):
        drive = pc.Projection("source", "cell", weight=weight)
        circuit = pc.Circuit(source=pc.SpikeSource(20), cell=pc.LIF(1), drive=drive)
        options = {"ts": [1000.0], "dt": 0.5, "record": "cell.spikes", "surrogate": 0.5}
        return pc.simulate(circuit, pc.Poisson(40.0, 20), **options)["cell.spikes"].sum()

    slopes = jax.jit(jax.vmap(jax.grad(count)))(jnp.linspace(0.6, 1.0, 5))
    assert ((slopes > 10) & (slopes < 1000)).all()


def slope_at(excess, surrogate, **options):
    """The derivative of one step's spike by the potential, for a cell that hardly leaks."""

    def count(v):
        cell = pc.IntegrateAndFire(len(excess), tau=1e9, v_threshold=0.0, v_start=v)
        options.update(until=1.0, dt=1.0, record="c.spikes", surrogate=surrogate)
        return pc.simulate(pc.Circuit(c=cell), **options)["c.spikes"].sum()

    return jax.grad(count)(jnp.array(excess))


def test_the_triangle_has_its_stated_slope():
    found = slope_at([-3.0, -1.5, 0.5, 2.5], pc.Triangle(2.0, scale=0.4))
    np.testing.assert_allclose(found, [0, 0.05, 0.15, 0], atol=1e-6)


@pytest.mark.slow
@both_engines
def test_a_function_gives_the_slope_as_it_is_now(engine):
    steepness = [1.0]
    smooth_step = jax.grad(lambda x: jax.nn.sigmoid(steepness[0] * x))
    for steepness[0] in 1.0, 3.0:
        expected = steepness[0] / (2 + 2 * np.cosh(steepness[0] * np.array([-1.0, 0.5])))
        np.testing.assert_allclose(
            slope_at([-1.0, 0.5], smooth_step, engine=engine), expected, 1e-4
        )


@pytest.mark.parametrize(
    ("surrogate", "message"),
    [
        (0.0, "surrogate must be"),
        ([1.0, 2.0], "surrogate must be one number"),
        (True, "a width, a Triangle or a function"),
        ("triangle", "a width, a Triangle or a function"),
        (pc.Triangle, r"Call it, as in Triangle\("),
        (lambda x: jnp.stack([x, x]), "one slope"),
        (lambda x: None, "one slope"),
        (lambda x: 1.0 if x > 0 else 0.0, "jnp.where"),
    ],
)
def test_a_bad_surrogate_is_named(surrogate, message):
    with pytest.raises(pc.InputError, match=message):
        pc.simulate(pc.Circuit(c=pc.LIF(1)), until=1.0, dt=1.0, surrogate=surrogate)


class Readout(pc.AbstractNeuron):
    def initial_flow(self):
        return {"v": 0.0}

    def vector_field(self, flow, current):
        return {"v": current}


class TestWithoutAThreshold:
    @both_engines
    def test_a_cell_never_spikes(self, engine):
        circuit = pc.Circuit(own=Readout(1), leaky=pc.LeakyIntegrator(1, tau=2.0))
        inputs = {"own": 1e7, "leaky": 1e7}
        found = pc.simulate(circuit, inputs, until=4.0, dt=0.5, record="*.spikes", engine=engine)
        assert not found["own.spikes"].any() and not found["leaky.spikes"].any()
        assert found.state["own.v"] == pytest.approx(4e7)
        assert found.state["leaky.v"] == pytest.approx(2e7 * (1 - np.exp(-2)), rel=1e-5)

    def test_what_needs_spikes_is_refused(self):
        class Resetting(Readout):
            def reset(self, flow):
                return {"v": 0.0}

        class Misnamed(Readout):
            def threshold(self, flow):
                return flow["v"] - 1

        for kind in Resetting, Misnamed:
            with pytest.raises(pc.InputError, match="no above_threshold"):
                kind(1)
        with pytest.raises(pc.InputError, match="no above_threshold"):
            Readout(1, refractory=2.0)
        with pytest.raises(pc.InputError, match="no spikes to send"):
            pc.Circuit(a=Readout(1), b=pc.LIF(1), p=pc.Projection("a", "b", weight=1.0))

    def test_the_new_cells_are_saved(self, tmp_path):
        circuit = pc.replace(lsnn(), POINT)
        pc.save(tmp_path / "lsnn.npz", circuit)
        loaded = pc.parameters(pc.load(tmp_path / "lsnn.npz").model)
        assert jax.tree.all(jax.tree.map(np.array_equal, loaded, pc.parameters(circuit)))


class TestBatchOfEvents:
    circuit = pc.Circuit(input=pc.SpikeSource(3), c=pc.LIF(1))

    def counts(self, events, engine="events"):
        options = {"until": 3.0, "dt": 1.0, "record": "input.spikes", "engine": engine}
        return pc.simulate(self.circuit, events, **options)["input.spikes"]

    @both_engines
    def test_lists_of_any_length(self, engine):
        batch = pc.Events.batch([[2.5, 0.0, 2.0], [], [1.0]], [[1, 0, 1], [], [2]], size=3)
        expected = np.zeros((3, 3, 3))
        expected[0, 0, 0], expected[0, 2, 1], expected[2, 1, 2] = 1, 2, 1
        np.testing.assert_array_equal(jax.vmap(lambda x: self.counts(x, engine))(batch), expected)

    def test_latencies_with_infinity_for_silence(self):
        latencies = np.array([[1.0, np.inf, 0.0], [np.inf, np.inf, 2.0]])
        expected = latencies[:, None] == np.arange(3)[:, None]
        batch = pc.Events.batch(latencies, np.arange(3), size=3, capacity=2)
        np.testing.assert_array_equal(jax.vmap(self.counts)(batch), expected)
        inside = jax.vmap(lambda x: self.counts(pc.Events(x, np.arange(3), size=3)))
        np.testing.assert_array_equal(inside(latencies), expected)

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (([1.0, 2.0], [0, 1], 3), "a list of times for each run"),
            (([[1.0], [2.0]], [[0]], 3), "2 runs, but channels for 1"),
            (([[1.0, 2.0]], [[0, 1, 2]], 3), "a channel for each"),
            (([[1.0]], [[3]], 3), "outside 0 to 2"),
            (([[np.nan]], [[0]], 3), "must lie between"),
            (([[1.0, 2.0]], [[0, 1]], 3, 1), "2 events, but capacity is 1"),
        ],
    )
    def test_mistakes_are_named(self, arguments, message):
        with pytest.raises(pc.InputError, match=message):
            pc.Events.batch(*arguments)

    def test_events_of_single_runs_are_stacked(self):
        runs = [pc.Events([2.5, 0.0, 2.0], [1, 0, 1], size=3), pc.Events([], [], size=3)]
        found = jax.vmap(self.counts)(pc.Events.stack(runs))
        np.testing.assert_array_equal(found, [self.counts(run) for run in runs])
        with pytest.raises(pc.InputError, match="one size"):
            pc.Events.stack([*runs, pc.Events([1.0], size=4)])
        with pytest.raises(pc.InputError, match="Events of each run"):
            pc.Events.stack([[1.0]])

    def test_it_needs_a_vmap(self):
        with pytest.raises(pc.InputError, match=r"jax\.vmap"):
            self.counts(pc.Events.batch([[1.0], [2.0]], 0, size=3))
