import matplotlib.pyplot as plt
import numpy as np
import pytest

import pcdyn as pc


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_a_raster_marks_each_spike_at_the_end_of_its_sample(ax):
    spikes = np.zeros((10, 2, 3))
    spikes[4, 1, 0] = spikes[9, 0, 2] = 1
    assert pc.plot.raster(spikes, 0.5, ax) is ax
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), [[2.5, 3], [5, 2]])


def test_few_weights_get_a_line_each_and_many_get_their_median(ax):
    pc.plot.weights([0, 2000], [[1, 2], [3, 4]], ax, labels=["a", "b"])
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), [[0, 2], [2, 4]])
    (median,) = pc.plot.weights([0, 1], np.arange(2002).reshape(2, 1001)).lines
    np.testing.assert_array_equal(median.get_ydata(), [500, 1501])


def test_kernels_show_on_minus_off_in_reading_order(ax):
    kernels = np.zeros((3, 2, 2, 2))
    kernels[1, 0, 1, 0], kernels[2, 1, 0, 1] = 5, 7
    (image,) = pc.plot.kernels(kernels, ax).images
    assert image.colorbar.ax.get_ylabel().startswith("ON − OFF") and "2 pixels" in ax.get_xlabel()
    mosaic = image.get_array()
    assert (mosaic[0, 4], mosaic[4, 0], np.abs(mosaic).sum()) == (5, -7, 12)


def test_aligned_tuning_curves_peak_at_zero(ax):
    curves = np.array([[4, 2, 0, 2], [1, 0, 1, 2], [0, 0, 0, 0]]).T
    mean = pc.plot.tuning(curves, ax).lines[-1]
    np.testing.assert_allclose(mean.get_data(), [[-90, -45, 0, 45, 90], [0, 0.5, 1, 0.5, 0]])


def test_a_field_has_depth_downwards_and_zero_in_the_middle_of_its_scale(ax):
    values = np.arange(12.0).reshape(4, 3)
    mesh = pc.plot.field(values, 0.5, ax).collections[0]
    np.testing.assert_array_equal(mesh.get_array(), values.T)
    assert mesh.get_clim() == (-11, 11)
    assert ax.yaxis_inverted()


def test_a_spectrum_leaves_out_zero_frequency(ax):
    (line,) = pc.plot.spectrum([0, 10, 20], [9, 2, 1], ax).lines
    np.testing.assert_array_equal(line.get_data(), [[10, 20], [2, 1]])


def test_the_mean_over_seeds_skips_gaps(ax):
    pc.plot.per_seed({"a": [1, None, 3], "b": [4, 5, 9]}, ax)
    assert [bar[0, 1] for bar in ax.collections[-1].get_segments()] == [2, 6]


def test_a_response_shows_what_was_recorded_beside_the_twin(ax):
    def result(scale):
        ts = np.arange(3.0)
        return pc.Result(ts, {"u1.state": scale * ts, "u1.error": -scale * ts}, None, {})

    _, error = pc.plot.response(result(1), result(2))
    drawn = {line.get_label(): list(line.get_ydata()) for line in error.lines}
    assert (drawn["u1"], drawn["massless twin"]) == ([0, -1, -2], [0, -2, -4])
    with pytest.raises(pc.InputError, match="Unknown layer"):
        pc.plot.response(result(1), layer="u2")
    with pytest.raises(pc.InputError, match="list of 2 axes"):
        pc.plot.response(result(1), axes=ax)


def test_a_response_shows_each_error_and_each_input_of_a_graph(ax):
    paths = "u.state", "u.error.a", "u.error.b", "input.a", "input.b", "u2.error"
    recordings = {path: np.full(2, n) for n, path in enumerate(paths, start=1)}
    axes = pc.plot.response(pc.Result(np.arange(2.0), recordings, None, {}))
    assert [{line.get_ydata()[0] for line in x.lines} for x in axes] == [{0, 1, 4, 5}, {0, 2, 3}]


def test_a_raster_of_a_continued_run_keeps_its_times():
    circuit, events = pc.Circuit(a=pc.SpikeSource(2), b=pc.LIF(1)), pc.Events([12.2, 17.0], [1, 0])
    first = pc.simulate(circuit, events, until=10.0, dt=0.5)
    run = pc.simulate(circuit, events, until=20.0, state=first.state, record="a.spikes")
    for arguments in (run,), (run["a.spikes"], run.ts):
        ax = pc.plot.raster(*arguments)
        np.testing.assert_array_equal(ax.collections[-1].get_offsets(), [[12.5, 1], [17.5, 0]])
        assert ax.get_xlim() == (10, 20)
