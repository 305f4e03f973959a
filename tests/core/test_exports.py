"""A run as xarray, Neo and Elephant read it, and as a raster and a histogram show it."""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import pcdyn as pc

RECORDS = pytest.mark.parametrize("record", ["a.spike_times", "a.spikes"])


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def simulate(record, counts=1.0, **options):
    """From 1 to 2 ms: unit 2 spikes by 1.1 and 1.9 ms, and unit 0 twice by 1.5 ms."""
    raster = np.zeros((20, 4))
    raster[[3, 10, 14, 18], [1, 2, 0, 2]] = 1, 1, 2, 1
    circuit = pc.Circuit(a=pc.SpikeSource(4), b=pc.LIF((2, 3), refractory_drop=None))
    state = pc.State({"b": {"v": jnp.zeros((2, 3))}}, {}, jnp.int32(10), 0.1)
    return pc.simulate(
        circuit, counts * raster, duration=1.0, state=state, record=record, **options
    )


@pytest.fixture(scope="module")
def batch():
    """Those spikes in the second run, and none in the first."""
    record = ["a.spike_times", "a.spikes", "b.v", "b.spikes"]
    return jax.vmap(lambda x: simulate(record, x))(jnp.array([0.0, 1.0]))


@RECORDS
def test_elephant_reads_the_trains_of_a_continued_run(record):
    from elephant.statistics import mean_firing_rate

    run = simulate(record)
    trains = run.to_neo()
    assert [x.magnitude.round(9).tolist() for x in trains] == [[1.5, 1.5], [], [1.1, 1.9], []]
    assert [float(mean_firing_rate(x).rescale("Hz")) for x in trains] == [2000, 0, 2000, 0]
    assert trains[2].annotations == {"population": "a", "neuron": 2}
    assert [len(x) for x in run.to_neo("a[2:]")] == [2, 0]


@RECORDS
def test_a_raster_and_a_histogram_of_a_slice(record):
    run = simulate(record)
    ax = pc.plot.raster(run, population="a[1:]")
    np.testing.assert_allclose(ax.collections[0].get_offsets(), [[1.1, 1], [1.9, 1]])
    assert (ax.get_xlim(), ax.get_ylim()) == ((1, 2), (-0.5, 2.5))
    rates, edges, _ = pc.plot.psth(run, width=0.4).patches[0].get_data()
    np.testing.assert_allclose(edges, [1, 1.4, 1.8, 2])
    np.testing.assert_allclose(rates, np.array([1 / 0.4, 2 / 0.4, 1 / 0.2]) * 1000 / 4)


def test_a_histogram_is_a_mean_over_trials_and_its_bins_include_their_ends(batch):
    (stairs,) = pc.plot.psth(batch, population="a", width=0.5).patches
    np.testing.assert_allclose(stairs.get_data()[0], np.array([3, 1]) * 1000 / (0.5 * 4 * 2))
    (stairs,) = pc.plot.psth([1, 0, 6], [1.0, 2.0, 5.0]).patches
    np.testing.assert_allclose(stairs.get_data()[0], [1000, 0, 2000])


def test_a_sweep_has_a_named_axis(batch):
    data = batch.to_xarray(gain=[0.0, 1.0])
    assert data["b.v"].dims == ("gain", "time", "b_unit_0", "b_unit_1") == data["b.spikes"].dims
    assert data["a.spikes"].sel(time=1.9, a_unit=2).values.tolist() == [0, 1]
    np.testing.assert_allclose(data["a.spike_times"], [[np.nan] * 4, [1.1, 1.5, 1.5, 1.9]])
    assert data["a.spike_neurons"].sel(gain=1.0).values.tolist() == [2, 0, 0, 2]
    assert batch.to_xarray().sizes["batch"] == 2


def test_nested_sweeps_of_a_hierarchy_with_times_of_their_own():
    ts, recordings = np.arange(24.0).reshape(2, 3, 4), {"u.state": np.zeros((2, 3, 4, 5))}
    recordings |= {"u.error": np.zeros((2, 3, 4, 6)), "energy": -ts}
    data = pc.Result(ts, recordings, pc.State({}), {}).to_xarray(mass=[1, 2], cell=[*"xyz"])
    assert data["u.error"].dims == ("mass", "cell", "sample", "u.error_unit")
    picked = data["energy"].sel(mass=2, cell="y")
    assert picked.time.values.tolist() == (-picked).values.tolist() == [16, 17, 18, 19]


def test_what_cannot_be_exported_is_named(batch, monkeypatch):
    for export, message in [
        (lambda: batch.to_xarray(gain=[1, 2, 3]), "one list for each vmap"),
        (lambda: batch.to_xarray(time=[1, 2]), "another name"),
        (batch.to_neo, "Pick one"),
        (lambda: batch.to_neo("c"), "not of 'c'"),
        (lambda: pc.plot.psth(batch), "Name one"),
        (lambda: pc.plot.psth(batch, population="a", width=0), "above 0"),
        (simulate("a.spikes", every=0.5).to_neo, "times are lost"),
        (pc.Result(np.zeros(1), {}, pc.State({}), {}).to_neo, "no spikes"),
    ]:
        with pytest.raises(pc.InputError, match=message):
            export()
    monkeypatch.setitem(sys.modules, "neo", None)
    with pytest.raises(pc.InputError, match=r'pip install "\.\[neo\]"'):
        batch.to_neo()
