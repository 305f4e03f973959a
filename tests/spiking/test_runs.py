"""Running circuits: neurons, recording, resets, continuing, batches and failures."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc

NOISE = pc.Poisson(150.0, size=4, seed=1)


def learner(**changes):
    options = {"weight": 7.0, "rule": pc.PCL(7.0, 12.0, 0.05)} | changes
    return pc.Circuit(
        source=pc.SpikeSource(4),
        cells=pc.LIF(3, v_threshold=[8.0, 10.0, 12.0]),
        forward=pc.Projection("source", "cells", **options),
    )


@pytest.fixture(scope="module")
def every_step():
    return pc.simulate(learner(), NOISE, until=500.0, dt=0.1, record=["*.spikes", "cells.v"])


def test_a_leak_is_exact_and_a_current_gives_the_closed_form_period(x64):
    cells = pc.LIF(2, tau=10.0, v_reset=0.0, v_start=[5.0, 0.0], refractory=2.0)
    run = pc.simulate(pc.Circuit(cells=cells), [0.0, 2.0], until=40.0, dt=0.1, record="cells.*")
    np.testing.assert_allclose(run["cells.v"][:, 0], 5 * np.exp(-run.ts / 10), rtol=1e-12)
    rise = np.ceil(10 * np.log(2) / 0.1) * 0.1
    times = run.ts[np.asarray(run["cells.spikes"][:, 1] > 0)]
    np.testing.assert_allclose(times, rise + (rise + 2) * np.arange(4))
    np.testing.assert_array_equal(run["cells.current"][7], [0, 2])


def test_a_second_order_solver_keeps_its_order_across_a_step_input(x64):
    def error(dt):
        cell = pc.Circuit(cell=pc.LIF(1, tau=2.0))
        run = pc.simulate(cell, pc.Step(on=1.0), until=3.0, dt=dt, solver=diffrax.Heun())
        return abs(run.state["cell.v"][0] - 2 * (1 - np.exp(-1)))

    assert np.log2(error(0.1) / error(0.05)) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("every", [0.7, 420.0])
def test_thinned_recording_sums_spikes_and_keeps_the_last_partial_row(every_step, every):
    run = pc.simulate(learner(), NOISE, until=500.0, dt=0.1, every=every, record="cells.*")
    starts = np.arange(0, 5000, round(every * 10))
    ends = np.append(starts[1:], 5000)
    assert run["cells.spikes"].sum() > 30
    summed = np.add.reduceat(every_step["cells.spikes"], starts)
    np.testing.assert_array_equal(run["cells.spikes"], summed)
    np.testing.assert_array_equal(run["cells.v"], every_step["cells.v"][ends - 1])
    np.testing.assert_allclose(run.ts, ends / 10)


def test_recording_at_chosen_times(every_step):
    run = pc.simulate(learner(), NOISE, ts=[0.0, 100.0, 125.0, 500.0], dt=0.1, record="cells.*")
    np.testing.assert_array_equal(run["cells.v"][0], 0)
    np.testing.assert_array_equal(run["cells.v"][2], every_step["cells.v"][1249])
    totals = np.array(every_step["cells.spikes"]).cumsum(0)[[999, 1249, 4999]]
    np.testing.assert_array_equal(np.cumsum(run["cells.spikes"], 0)[1:], totals)


def test_a_reset_leaves_only_the_weights():
    times = np.random.default_rng(0).uniform(0, 50, 60)
    sequence = pc.Events(times, np.arange(60) % 4, 4)
    twice = pc.Events(np.append(times, times + 50), np.arange(120) % 4, 4)
    circuit = learner(delay=2.0)
    both = pc.simulate(circuit, twice, until=100.0, dt=0.5, reset_every=50.0)
    for _ in range(2):
        alone = pc.simulate(circuit, sequence, until=50.0, dt=0.5)
        circuit = circuit.learned(alone.state)
    for path, value in alone.state.variables().items():
        np.testing.assert_allclose(both.state[path], value, rtol=1e-5, atol=1e-6, err_msg=path)


def test_learned_weights_survive_freezing_and_leaving_out(every_step):
    state, learned = every_step.state, every_step.state["forward.weight"]
    assert abs(learned - 7).max() > 0.5
    for circuit in (learner().without("forward"), learner().freeze()):
        state = pc.simulate(circuit, NOISE, duration=100.0, state=state).state
        np.testing.assert_array_equal(state["forward.weight"], learned)
    assert state.time == pytest.approx(700)


@pytest.mark.parametrize("engine", ["events", "masked"])
def test_thinning_deletes_its_share_of_spikes_but_the_cell_still_resets(every_step, engine):
    circuit = pc.Circuit(cells=pc.LIF(200, refractory_drop=None)).thinned("cells", 0.3)
    runs = [
        pc.simulate(x, 3.0, until=200.0, dt=0.5, record="cells.spikes", engine=engine)
        for x in (circuit, pc.replace(circuit, {"*.keep": 1.0}))
    ]
    some, everything = (run["cells.spikes"] for run in runs)
    assert (some <= everything).all()
    assert some.sum() / everything.sum() == pytest.approx(0.3, abs=0.025)
    np.testing.assert_array_equal(runs[0].state["cells.v"], runs[1].state["cells.v"])


@pytest.mark.slow
def test_a_member_of_a_batch_runs_as_it_does_alone(every_step):
    def weights(seed, rate):
        circuit = pc.replace(learner(), {"forward.rule.rate": rate})
        noise = pc.Poisson(150.0, size=4, seed=seed)
        return pc.simulate(circuit, noise, until=500.0, dt=0.1).state["forward.weight"]

    batch = jax.jit(jax.vmap(weights))(jnp.array([0, 1]), jnp.array([0.2, 0.05]))
    np.testing.assert_allclose(batch[1], every_step.state["forward.weight"], rtol=1e-6)
    assert abs(batch[0] - batch[1]).max() > 0.1


def test_new_values_do_not_recompile(every_step, compilations):
    circuit = pc.replace(learner(weight=3), {"cells.tau": 11, "forward.rule.rate": np.float64(0.1)})
    noise = pc.Poisson(90, size=4, seed=7)
    compilations.clear()
    pc.simulate(circuit, noise, until=500.0, dt=0.1, record=["*.spikes", "cells.v"])
    assert not compilations


def test_the_clock_resolves_a_step_late_in_a_long_float32_run():
    circuit = learner().freeze()
    start = pc.simulate(circuit, until=0.1, dt=0.1).state
    late = eqx.tree_at(lambda state: state.clock, start, jnp.int32(140_000_000))
    events = pc.Events(1.4e7 + np.array([0.1, 0.2, 0.2, 0.35]), 0, 4)
    run = pc.simulate(circuit, events, duration=0.5, state=late, record="source.spikes")
    np.testing.assert_array_equal(run["source.spikes"][:, 0], [0, 1, 2, 1, 0])
    np.testing.assert_allclose(np.diff(run.ts), 0.1, rtol=1e-6)


@pytest.mark.parametrize("engine", ["events", "masked"])
def test_strong_inhibition_fails_and_names_the_floor_and_dt(engine):
    def run(cells, current):
        step = pc.Step(on=40.0, amplitude=current)
        return pc.simulate(pc.Circuit(simple=cells), step, until=60.0, dt=0.5, engine=engine)

    pattern = r'"simple" fell below -112.5 mV.*dt = 0.5.*reached -1\d\d mV at 40.5 ms.*v_floor=-85'
    with pytest.raises(pc.SimulationError, match=pattern):
        run(pc.Izhikevich(2), -120.0)
    with pytest.raises(RuntimeError, match="v_floor=-85"):
        jax.block_until_ready(jax.jit(run)(pc.Izhikevich(2), -120.0))
    np.testing.assert_array_equal(run(pc.Izhikevich(2, v_floor=-85), -120.0).state["simple.v"], -85)


def test_values_that_only_jit_sees_are_checked():
    @jax.jit
    def run(tau, level):
        drive = pc.Function(jax.tree_util.Partial(lambda level, t: jnp.log(level), level))
        return pc.simulate(pc.Circuit(cell=pc.LIF(1, tau=tau)), drive, until=1.0, dt=0.1).state

    with pytest.raises(RuntimeError, match=r"cell\.tau must be finite and above 0"):
        jax.block_until_ready(run(-1.0, 1.0))
    with pytest.raises(RuntimeError, match=r"cell\.v became NaN"):
        jax.block_until_ready(run(1.0, -1.0))


@pytest.mark.parametrize("bad", [-1.0, np.nan])
def test_one_bad_weight_among_many_is_found_when_the_run_starts(bad):
    projection = pc.Projection("cells", "cells", weight=1.0)
    circuit = pc.Circuit(cells=pc.LIF(100), p=projection)
    weight = np.ones(9900, np.float32)
    weight[77] = bad
    broken = eqx.tree_at(lambda x: x.parts["p"].weight, circuit, jnp.asarray(weight))
    with pytest.raises(pc.InputError, match=r"p\.weight must be finite and at least 0"):
        pc.simulate(broken, until=1.0, dt=0.5)


def test_a_stimulus_is_never_skipped_in_silence():
    cell = pc.Circuit(cell=pc.LIF(1))
    with pytest.raises(pc.SimulationError, match="twice in one step"):
        pc.simulate(cell, pc.Step(1.0, 1.1), until=5.0, dt=0.5)
    with pytest.raises(pc.InputError, match="not a whole number of steps"):
        pc.simulate(cell, pc.Pulses([1.0], width=0.1), until=5.0, dt=0.5)
    with pytest.raises(pc.SimulationError, match="max_step"):
        pc.simulate(cell, pc.Function(jnp.sin, max_step=0.1), until=5.0, dt=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dt": None}, "needs a time step"),
        ({"dt": -0.1}, "above 0"),
        ({"until": 10.05}, "not a whole number of steps"),
        ({"until": np.nan}, "finite"),
        ({"until": 1e12}, "2,000,000,000 steps"),
        ({"until": 1e8, "record": "cells.v"}, "GiB.*every="),
        ({"record": "cells.spike"}, "Did you mean 'cells.spikes'"),
        ({"inputs": {"sorce": NOISE}}, "Did you mean 'source'"),
        ({"inputs": {"cells": NOISE}}, "Neurons take currents"),
        ({"inputs": {"cells": [1.0, 2.0]}}, r"shape \(2,\)"),
        ({"inputs": pc.Poisson(1.0, 3)}, "3 channels"),
        ({"model": learner(delay=0.25)}, "forward.delay = 0.25 is not a whole number"),
        ({"rtol": 1e-3}, "only to hierarchies"),
        ({"solver": diffrax.Kvaerno3()}, "explicit solver"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.simulate(**{"model": learner(), "inputs": NOISE, "until": 10.0, "dt": 0.1} | options)


def test_a_state_of_another_circuit_or_step_is_refused(every_step):
    with pytest.raises(pc.InputError, match=r"cells\.v should have shape \(5,\)"):
        pc.simulate(pc.Circuit(cells=pc.LIF(5)), duration=1.0, state=every_step.state)
    with pytest.raises(pc.InputError, match=r"steps of 0\.1"):
        pc.simulate(learner(), duration=1.0, dt=0.5, state=every_step.state)


def test_random_parts_are_independent_under_their_default_seeds():
    random = pc.Projection("a", "cells", weight=1.0, connectivity=pc.Random(0.1))
    sources = {name: pc.SpikeSource(100) for name in "ab"}
    circuit = pc.Circuit(**sources, cells=pc.LIF(100), p=random, q=random)
    assert not np.array_equal(circuit.weights("p"), circuit.weights("q"))
    thinned = circuit.without("p", "q").thinned("a", 0.5).thinned("b", 0.5)
    noise = dict.fromkeys("ab", pc.Poisson(200.0, size=100))
    run = pc.simulate(thinned, noise, until=200.0, dt=1.0, record="?.spikes")
    a, b = np.ravel(run["a.spikes"]), np.ravel(run["b.spikes"])
    assert a.mean() == pytest.approx(0.1, rel=0.08)
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.03


def test_poisson_rates_that_change_for_each_unit_give_the_same_counts_in_both_engines():
    rates = np.array([[0.0, 300.0, 2000.0], [2000.0, 300.0, 0.0]])
    signal = 0.5 * pc.Sampled([0.0, 2000.0], 2 * rates) + pc.Step(1000.0, amplitude=100.0)
    circuit = pc.Circuit(input=pc.SpikeSource(3), cells=pc.LIF(1))
    options = {"until": 4000.0, "dt": 1.0, "record": "input.spikes", "every": 1000.0}
    kernel, masked = (
        pc.simulate(circuit, pc.Poisson(signal, size=3), engine=engine, **options)["input.spikes"]
        for engine in ("events", "masked")
    )
    np.testing.assert_array_equal(kernel, masked)
    expected = np.repeat(rates, 2, axis=0) + np.array([[0], [100], [100], [100]])
    assert (abs(kernel - expected) <= 4 * np.sqrt(expected)).all()
