import equinox as eqx
import numpy as np
import pytest

import pcdyn as pc
from pcdyn.spiking.calibration import calibrate
from pcdyn.spiking.column import FEEDFORWARD

# Source, target, sign, τ, w_max, f η and mean weight, from the PCL paper.
TABLE = {
    "input_simple": ("input", "simple", 1, 7, 3, 0.33 * 0.000204, 50 / 200),
    "simple_local": ("simple", "simple", -1, 7, 50, 0.02 * 0.816, 1500 / 63),
    "simple_distant": ("simple", "simple", -1, 7, 50, 0.02 * 2.652, 6500 / 960),
    "top_down": ("complex", "simple", -1, 7, 50, 0.02 * 1.428, 3500 / 512),
    "simple_complex": ("simple", "complex", 1, 40, 4, 0.25 * 0.08, 1000 / 1024),
    "complex_local": ("complex", "complex", -1, 40, 25, 0.04 * 0.048, 600 / 31),
}


@eqx.filter_jit
def dense(column):
    return {name: column.weights(name) for name in TABLE}


def masks():
    pixel, simple, pooling = (
        np.indices(shape).reshape(3, -1).T for shape in ((16, 16, 2), (4, 4, 16), (2, 2, 8))
    )

    def within(source, target, size, stride=1):
        offset = source[None, :, :2] - stride * target[:, None, :2]
        return ((offset >= 0) & (offset < size)).all(-1)

    return {
        "input_simple": within(pixel, simple, 7, 3),
        "simple_local": within(simple, simple, 1) & ~np.eye(256, dtype=bool),
        "simple_distant": ~within(simple, simple, 1),
        "top_down": within(simple, pooling, 3).T,
        "simple_complex": within(simple, pooling, 3),
        "complex_local": within(pooling, pooling, 1) & ~np.eye(32, dtype=bool),
    }


def dense_lif_column(weights, events):
    """The LIF column with every projection plastic, as plain matrices."""
    mask, weights = masks(), {name: w.copy() for name, w in weights.items()}
    cells = {"simple": (256, 16, 10, 18, 10), "complex": (32, 8, 3, 50, 5)}
    v = {name: np.zeros(cell[0]) for name, cell in cells.items()}
    last = {name: np.full(cell[0], -np.inf) for name, cell in cells.items()}
    fired = {name: np.zeros(cell[0], bool) for name, cell in cells.items()}
    heard = {name: [] for name in ("input", *cells)}
    for step, counts in enumerate(events):
        t, arriving = step * 0.5, fired | {"input": counts}
        for name, spikes in arriving.items():
            heard[name].append(spikes.astype(float))
        for name, (_, features, threshold, tau, drop) in cells.items():
            onto = {key: row for key, row in TABLE.items() if row[1] == name}
            jump = sum(row[2] * weights[key] @ arriving[row[0]] for key, row in onto.items())
            n = sum(mask[key] @ arriving[row[0]].astype(int) for key, row in onto.items())
            jump -= n * drop * np.exp((last[name] - t) / 5)
            v[name] = np.maximum(-20, v[name] * np.exp(-0.5 / tau) + jump)
            fired[name] = v[name] >= threshold
            for key, (source, _, _, window, w_max, rate, mean) in onto.items():
                w, changes = weights[key], {}
                for j in np.flatnonzero(fired[name]):
                    ts, previous = np.arange(step + 1) * 0.5, last[name][j]
                    since = np.array(heard[source])[:, mask[key][j]] * (ts > previous)[:, None]
                    p, d = np.exp(np.array([ts - t, np.minimum(previous - ts, 0)]) / window) @ since
                    own = w[j, mask[key][j]]
                    twins = range(j % features, len(w), features) if key in FEEDFORWARD else (j,)
                    changes[twins] = changes.get(twins, 0) + rate * ((w_max - own) * p - own * d)
                for twins, change in changes.items():
                    for j in twins:
                        new = np.maximum(0, w[j, mask[key][j]] + change)
                        w[j, mask[key][j]] = new * mean / new.mean()
            v[name][fired[name]], last[name][fired[name]] = -10, t
    return weights, np.array([*heard["simple"][1:], fired["simple"]])


@pytest.mark.slow
def test_the_lif_column_matches_a_dense_implementation(x64):
    column = pc.column(seed=3)
    first = {name: np.asarray(weights) for name, weights in dense(column).items()}
    for name, mask in masks().items():
        np.testing.assert_array_equal(first[name] > 0, mask)
        np.testing.assert_allclose(first[name].sum(1) / mask.sum(1), TABLE[name][-1])

    counts = np.random.default_rng(0).poisson(0.08, (200, 512))
    steps, channels = np.repeat(np.nonzero(counts), counts[counts > 0], axis=1)
    events = pc.Events(steps * 0.5, channels, 512)
    run = pc.simulate(column, events, until=100.0, dt=0.5, record="simple.spikes")
    weights, spikes = dense_lif_column(first, counts)
    assert spikes.sum() > 100
    np.testing.assert_array_equal(run["simple.spikes"].reshape(200, -1), spikes)
    for name, learned in dense(column.learned(run.state)).items():
        assert not np.allclose(weights[name], first[name])
        np.testing.assert_allclose(learned, weights[name], rtol=1e-9)


@pytest.mark.parametrize(
    ("dt", "amplitude", "cancel"), [(0.1, 29.51, 25.72), (0.5, 28.665, 55.583)]
)
def test_calibration_gives_the_replications_values(dt, amplitude, cancel):
    assert calibrate(dt) == pytest.approx((amplitude, cancel), rel=2e-4)


@pytest.mark.slow
def test_the_izhikevich_column_and_its_field_match_the_reference_run(shared):
    reference = np.load(shared / "reference/column_izhikevich.npz")
    column = pc.column("izhikevich", weights={name: reference[f"initial/{name}"] for name in TABLE})
    for name, weights in dense(column).items():
        np.testing.assert_allclose(weights, reference[f"initial/{name}"], rtol=1e-5)

    steps, channels = np.nonzero(reference["events"][0])
    pulses = calibrate(0.5).pulses(pc.Events(steps * 0.5, channels, 512))
    depths = {"input": 0.55, "simple": 0.35, "complex": 0.2}
    record = [f"{name}.{kind}" for name in depths for kind in ("current", "spikes")]
    run = pc.simulate(column.freeze(), pulses, until=200.0, dt=0.5, record=record)
    field = 0
    for name, depth in depths.items():
        sources = pc.analysis.field_sources(run[f"{name}.current"], run[f"{name}.spikes"])
        field += pc.analysis.laminar_field(sources.reshape(400, -1), depth)
    for found, key in ((field, "lfp"), (pc.analysis.current_source_density(field), "csd")):
        expected = reference[f"frozen/{key}"]
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_a_paper_column_fits_an_oblong_sensor():
    column = pc.column(size="paper", sensor=(34, 40))
    shapes = [column.parts[name].shape for name in ("input", "simple", "complex")]
    assert shapes == [(34, 40, 2), (4, 5, 64), (1, 2, 32)]
    kernels = np.asarray(column.kernels("input_simple"))
    assert kernels.shape == (64, 10, 10, 2)
    np.testing.assert_allclose(kernels.sum((1, 2, 3)), 50, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neuron": "izikevich"}, "Did you mean 'izhikevich'"),
        ({"size": "huge"}, "Unknown size"),
        ({"sensor": (12, 16)}, "at least 13 pixels"),
        ({"weights": {"topdown": 1}}, "Did you mean 'top_down'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.column(**options)
