"""Late in a float32 run, an edge stays where it was put, or the run is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc

HOUR = 3_600_000.0
CELL = pc.Circuit(cell=pc.LIF(1))
LAYER = pc.Hierarchy(u=pc.Massless())


def currents(drive, start=HOUR):
    """The current in each of 20 steps of 0.1 ms, from a late start."""
    rest = pc.simulate(CELL, until=0.1, dt=0.1).state
    late = pc.State(rest.flow, rest.held, np.int32(round(10 * start)), 0.1)
    run = pc.simulate(CELL, drive, duration=2.0, state=late, record="cell.current")
    return run["cell.current"][:, 0]


@pytest.mark.parametrize(
    "drive",
    [
        pc.Step(HOUR + 0.3, HOUR + 0.4),
        pc.replace(pc.Step(0.0, 1.0), {"on": HOUR + 0.3, "off": HOUR + 0.4}),
        pc.Sampled(HOUR + np.array([0, 0.3, 0.4]), [0, 1, 0]),
        pc.Pulses([HOUR + 0.3], 0.1),
    ],
)
def test_a_circuit_counts_edges_in_whole_steps(drive):
    np.testing.assert_array_equal(currents(drive), np.arange(20) == 3)


@pytest.mark.parametrize(
    "drive", [pc.Step(HOUR + 0.31, HOUR + 0.33), pc.Sampled(HOUR + np.arange(3) / 50, [0, 1, 0])]
)
def test_what_falls_between_two_steps_is_refused(drive):
    with pytest.raises(pc.SimulationError, match="twice in one step"):
        currents(drive)


@pytest.mark.parametrize(
    "drive", [lambda t: jnp.where(t > 5, 1.0, 0.0), pc.Sampled([0, 1], [0, 1], "linear")]
)
def test_a_function_of_a_float32_time_is_refused_once_steps_blur(drive):
    assert currents(drive, start=1000.0).min() == 1
    with pytest.raises(pc.SimulationError, match=r"float32 time.*float64"):
        currents(drive)


def test_a_traced_onset_is_refused_only_if_it_is_late():
    assert jax.vmap(lambda on: currents(pc.Step(on)))(jnp.array([5.0])).min() == 1
    with pytest.raises(Exception, match="float32 time"):
        jax.jit(lambda on: currents(pc.Step(on)))(HOUR + 1).block_until_ready()


@pytest.mark.parametrize(
    "build",
    [
        lambda on, width: pc.Step(on, on + width),
        lambda on, width: pc.Pulses([on], width),
        lambda on, width: pc.Sampled([0, on, on + width, on + 1], [0, 1, 0, 0]),
        lambda on, width: pc.Function(lambda t: (t >= on) & (t < on + width), [on, on + width]),
    ],
)
@pytest.mark.slow
def test_a_hierarchy_refuses_a_pulse_that_its_clock_would_change(build):
    for width in 1e-4, 0.01:
        with pytest.raises(pc.InputError, match=r"float32 clock would put.*float64"):
            pc.simulate(LAYER, build(1e5, width), until=1e5 + 1)
    with jax.enable_x64():
        run = pc.simulate(pc.Hierarchy(u=pc.Massless()), build(1e5, 0.01), until=1e5 + 1)
    assert float(run.state["u.state"]) == pytest.approx(np.expm1(0.01) / np.e, rel=1e-5)


def test_a_smooth_trace_may_have_samples_that_rounding_moves():
    ts = 100 + np.arange(1000) * 1e-4
    run = pc.simulate(LAYER, pc.Sampled(ts, np.linspace(0, 1, 1000)), until=100.1)
    assert float(run.state["u.state"]) == pytest.approx(1 + 10 * np.expm1(-0.1), rel=1e-3)


def test_a_duration_that_the_clock_cannot_add_is_refused():
    late = pc.State(LAYER.initial_flow(), clock=jnp.array(1e6))
    with pytest.raises(pc.InputError, match=r"duration.*float32"):
        pc.simulate(LAYER, 1.0, duration=0.01, state=late)
