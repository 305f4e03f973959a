"""Cells fitted to their spike times. The data come from loops in NumPy, and not from an engine."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize

import pcdyn as pc
from pcdyn.fitting.descent import Descent, Status
from pcdyn.fitting.objective import Iterate
from pcdyn.fitting.search import Agreement, Search
from pcdyn.fitting.spikes.guidance import allowing_for_roughness

DT = 0.25
TS = DT * np.arange(1, 2001)
LEAKY = {"tau": 12.0, "v_rest": -68.0, "v_threshold": -47.0, "v_reset": -58.0, "capacitance": 150.0}
LEAKY_GUESS = pc.Circuit(cell=pc.IntegrateAndFire(1, v_reset=-60.0, refractory=2.0))


def noisy_current(mean, spread, seed=0, ts=TS):
    """Its value in each step, and the same as an input."""
    values = np.random.default_rng(seed).normal(mean, spread, len(ts) // 20).repeat(20)
    return values, pc.Sampled(ts - DT, values)


def leaky_recording(currents):
    tau, rest, threshold, reset, capacitance = LEAKY.values()
    v, wait, trace, spikes = rest, 0, [], []
    for t, current in zip(TS, currents, strict=True):
        goal = rest + current * tau / capacitance
        v, wait = (v, wait - 1) if wait else (goal + (v - goal) * np.exp(-DT / tau), 0)
        if v >= threshold:
            v, wait = reset, 8
            spikes.append(t)
        trace.append(v)
    return np.array(trace), np.array(spikes)


def with_waveforms(v, spikes):
    """As an electrode would record it: with noise, and peaks from 1 ms before to 3 ms after."""
    lags = TS[:, None] - spikes
    is_in_spike = ((lags > -1) & (lags < 3)).any(axis=1)
    return np.random.default_rng(len(spikes)).normal(np.where(is_in_spike, 30, v), 0.3)


@pytest.fixture(scope="module")
def sweeps():
    """The inputs and the observations of three, of which the first has no spikes."""
    inputs, observed = [], []
    for seed, mean in enumerate([0, 250, 350]):
        values, given = noisy_current(mean, 100, seed)
        v, spikes = leaky_recording(values)
        inputs.append(given)
        observed.append({"cell.v": with_waveforms(v, spikes), "cell.spike_times": spikes})
    assert [len(own["cell.spike_times"]) > 0 for own in observed] == [False, True, True]
    return inputs, observed


@pytest.fixture(scope="module")
def leaky_fit(sweeps):
    return pc.fit(LEAKY_GUESS, sweeps[0], TS, sweeps[1], free="cell.*", dt=DT)


def test_a_hard_threshold_and_the_membrane_are_recovered_from_sweeps(leaky_fit):
    assert leaky_fit.converged
    for name, truth in LEAKY.items():
        low, high = leaky_fit.intervals[f"cell.{name}"]
        assert abs(leaky_fit[f"cell.{name}"] - truth) < high - low < 0.02 * abs(truth)
    assert leaky_fit.loss == pytest.approx(0.3**2, rel=0.06)
    profiled = leaky_fit.profile("cell.v_threshold")["cell.v_threshold"]
    assert profiled == pytest.approx(leaky_fit.intervals["cell.v_threshold"], abs=0.01)


def test_the_potential_is_left_out_around_each_spike(sweeps, leaky_fit):
    inputs, observed = sweeps
    lags = TS[:, None] - observed[1]["cell.spike_times"]
    by_default = np.isnan(leaky_fit.residuals[1]["cell.v"])
    assert (by_default == ((lags >= -2) & (lags <= 4)).any(axis=1)).all()

    arguments = LEAKY_GUESS, inputs[1], TS, observed[1]
    narrow = pc.fit(*arguments, free="cell.*", dt=DT, spike_window=(1, 3))
    assert (np.isnan(narrow.residuals[0]["cell.v"]) == (abs(lags - 1) <= 2).any(axis=1)).all()
    with pytest.warns(UserWarning, match="above 0 mV away from any"):
        pc.fit(*arguments, free="cell.*", dt=DT, spike_window=(1, 2))


def test_a_prediction_fires_by_itself_unless_spikes_are_imposed(leaky_fit):
    values, given = noisy_current(280, 150, seed=9)
    v, spikes = leaky_recording(values)
    predicted = pickle.loads(pickle.dumps(leaky_fit)).predict(given, TS)
    assert len(spikes) > 10
    assert predicted["cell.spike_times"] == pytest.approx(spikes, abs=1.0)

    imposed = leaky_fit.predict(given, TS, imposed={"cell.spike_times": spikes})
    assert imposed["cell.spike_times"].tolist() == spikes.tolist()
    assert imposed["cell.v"] == pytest.approx(v, abs=0.15)
    with pytest.raises(pc.InputError, match="imposed takes spike times by path"):
        leaky_fit.predict(given, TS, imposed=spikes)


def test_spikes_fall_between_sparse_samples_and_before_the_first(sweeps):
    inputs, observed = sweeps
    v, spikes = observed[2].values()
    kept = slice(403, None, 8)
    jitter = np.random.default_rng(0).uniform(-0.1, 0.1, len(spikes))
    data = {"cell.v": v[kept], "cell.spike_times": (spikes + jitter)[::-1]}
    fit = pc.fit(LEAKY_GUESS, inputs[2], TS[kept], data, free="cell.*", dt=np.float32(DT))
    assert [fit[f"cell.{name}"] for name in LEAKY] == pytest.approx([*LEAKY.values()], rel=0.03)


def test_held_out_sweeps_are_scored_and_a_hard_threshold_has_no_evidence(sweeps, leaky_fit):
    bounds = {"cell.v_*": (-90, -30), "cell.tau": (1, 100), "cell.capacitance": (10, 1000)}
    bounded = pc.fit(LEAKY_GUESS, sweeps[0], TS, sweeps[1], free="cell.*", dt=DT, bounds=bounds)
    assert bounded["cell.v_threshold"] == pytest.approx(-47, abs=0.1)
    with pytest.raises(pc.InputError, match="no likelihood under a hard threshold"):
        _ = bounded.log_evidence
    selection = pc.compare_fits({"plain": leaky_fit, "bounded": bounded}, held_out="conditions")
    assert selection.to_pandas()["held_out_r2"].min() > 0.97


def test_each_cell_of_a_population_gets_its_own_threshold_from_a_state():
    truth = pc.Circuit(cell=pc.IntegrateAndFire(2, v_threshold=[-52.0, -45.0]))
    state = pc.simulate(truth, 250.0, until=100.0, dt=DT).state
    run = pc.simulate(truth, 250.0, ts=100 + TS, state=state, record=["*.v", "*.spike_times"])
    observed = {"cell.v": run["cell.v"], "cell.spike_times": run.spike_times("cell")}
    guess = pc.replace(truth, {"cell.v_threshold": -40.0})
    fit = pc.fit(guess, 250.0, 100 + TS, observed, free="cell.v_threshold", state=state)
    assert fit["cell.v_threshold"] == pytest.approx([-52, -45], abs=0.12)
    _, neurons = fit.predict(250.0, 100 + TS)["cell.spike_times"]
    assert np.bincount(neurons).tolist() == np.bincount(run.spike_times("cell")[1]).tolist()


class AdEx(pc.AbstractNeuron):
    leak: float = pc.parameter(10.0, above=0)
    v_t: float = pc.parameter(-56.0)
    slope: float = pc.parameter(1.5, above=0)
    b: float = pc.parameter(10.0)
    v_reset: float = pc.parameter(-65.0)

    def initial_flow(self):
        return {"v": -65.0, "w": 0.0}

    def vector_field(self, flow, current):
        v, w = flow["v"], flow["w"]
        upswing = self.slope * jnp.exp((v - self.v_t) / self.slope)
        rise = (self.leak * (upswing - 65 - v) - w + current) / 200
        return {"v": rise, "w": (2 * (v + 65) - w) / 100}

    def above_threshold(self, flow):
        return flow["v"]

    def reset(self, flow):
        return {"v": self.v_reset, "w": flow["w"] + self.b}


def adex_step(v, w, current):
    rise = (18 * (2.5 * np.exp((v + 52) / 2.5) - 65 - v) - w + current) / 200
    v, w = v + DT * rise, w + DT * (2 * (v + 65) - w) / 100
    return (-58.0, w + 50, True) if v >= 0 else (v, w, False)


def izhikevich_step(v, u, current):
    v, u = v + DT * (0.04 * v**2 + 5 * v + 140 - u + current), u + DT * 0.03 * (0.22 * v - u)
    return (-58.0, u + 5, True) if v >= 30 else (v, u, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guess", "step", "second", "drive", "truth"),
    [
        (
            AdEx(1),
            adex_step,
            0,
            400,
            {"leak": 18, "v_t": -52, "slope": 2.5, "b": 50, "v_reset": -58},
        ),
        (
            pc.Izhikevich(1, a=0.1, b=0.25, c=-55.0, d=2.0),
            izhikevich_step,
            0.22 * -65,
            6,
            {"a": 0.03, "b": 0.22, "c": -58, "d": 5},
        ),
    ],
    ids=["AdEx", "Izhikevich"],
)
def test_a_cell_with_an_upswing_is_recovered_from_a_start_that_runs_away(
    guess, step, second, drive, truth
):
    values, given = noisy_current(drive, 0.7 * drive)
    rows = [(-65.0, second, False)]
    for current in values:
        rows.append(step(*rows[-1][:2], current))
    v, _, fired = np.transpose(rows[1:])
    spikes = TS[fired > 0]
    observed = {"cell.v": with_waveforms(v, spikes), "cell.spike_times": spikes}
    free = [f"cell.{name}" for name in truth]
    fit = pc.fit(pc.Circuit(cell=guess), given, TS, observed, free=free, dt=DT)
    assert fit.converged
    assert [fit[path] for path in free] == pytest.approx([*truth.values()], rel=0.03)
    assert fit.predict(given, TS)["cell.spike_times"] == pytest.approx(spikes, abs=2.0)


@pytest.mark.parametrize(("errors", "status"), [(0.9, Status.CONVERGED), (1.1, Status.STALLED)])
def test_a_stall_on_an_upswing_counts_only_within_a_standard_error(errors, status):
    curvature = np.diag([1e-12, 1e12, 0])
    distance = errors * np.array([0.6e6, 0.8e-6, 0])
    end = Iterate(np.zeros(3), 100.0, curvature @ distance, curvature)
    stalled = Search([Descent(end, Status.STALLED)], Agreement())
    assert allowing_for_roughness(stalled).best.status is status


class Geiger(pc.AbstractNeuron):
    rate: float = pc.parameter(0.01, above=0)

    def initial_flow(self):
        return {"v": 0.0}

    def vector_field(self, flow, current):
        return {"v": 0 * flow["v"]}

    def hazard(self, flow):
        return self.rate


def test_a_constant_hazard_has_the_likelihood_of_coin_tosses():
    circuit = pc.Circuit(cell=Geiger(1, refractory=1.0))
    trains = [np.arange(50.0, 499, 2.5), [], [20.0, 300.0]]
    observed = [{"cell.spike_times": train} for train in trains]
    # The watch begins with the step that ends at 100 ms, and each spike costs four dead steps.
    count = 160 + 1
    silent = 3 * 1601 - 5 * count

    def log_likelihood(rate):
        return count * np.log(-np.expm1(-rate * DT)) - silent * rate * DT

    arguments = circuit, None, [100.0, 500.0], observed
    fit = pc.fit(*arguments, free="cell.rate", dt=DT)
    best = np.log1p(count / silent) / DT
    assert fit["cell.rate"] == pytest.approx(best, rel=1e-3)
    assert fit.log_likelihood == pytest.approx(log_likelihood(best), abs=1e-3)
    variance = count / (silent * (count + silent) * DT**2)
    assert fit.covariance.to_numpy().item() == pytest.approx(variance, rel=2e-3)
    ends = [
        optimize.brentq(lambda x: log_likelihood(best) - log_likelihood(x) - 1.96**2 / 2, best, far)
        for far in (0.01, 1)
    ]
    assert fit.profile()["cell.rate"] == pytest.approx(ends, rel=5e-3)
    assert "Spikes imposed on cell: 182" in repr(fit)

    bounded = pc.fit(*arguments, free="cell.rate", dt=DT, bounds={"cell.rate": (0.02, 0.52)})
    area, _ = integrate.quad(lambda x: np.exp(log_likelihood(x) - log_likelihood(best)), 0.02, 0.52)
    assert bounded.log_evidence == pytest.approx(log_likelihood(best) + np.log(2 * area), abs=0.02)

    other = pc.fit(circuit, None, [100.0, 500.0], observed[::-1], free="cell.rate", dt=DT)
    with pytest.raises(pc.InputError, match="different spikes"):
        pc.compare_fits({"one": fit, "other": other})
    with pytest.raises(pc.InputError, match="no R²"):
        pc.compare_fits({"one": fit, "other": bounded}, held_out="conditions")


GIF = {
    "tau": 15.0,
    "capacitance": 120.0,
    "v_rest": -70.0,
    "v_reset": -50.0,
    "v_threshold": -48.0,
    "softness": 1.2,
    "dendrite_conductance": 10.0,
    "sag_conductance": 3.0,
    "fast_conductance": 12.0,
    "medium_current": 30.0,
    "fast_threshold": 8.0,
    "slow_threshold": 1.0,
}
GIF_GUESS = pc.Circuit(cell=pc.GeneralisedIntegrateAndFire(1, refractory=4.0))
LONG_TS = DT * np.arange(1, 12_001)


def gif_recording(currents, fires, **changes):
    """The potential, hazard and spikes. `fires` takes the number of a step and its hazard."""
    p = GIF | changes
    v = dendrite = sag = p["v_rest"]
    traces, wait, rows = np.zeros(3), 0, []
    decays = np.exp(-DT / np.array([3, 30, 10, 50, 250]))
    for step, current in enumerate(currents):
        leak = p["capacitance"] / p["tau"] + p["fast_conductance"] * traces[0]
        total = leak + p["dendrite_conductance"]
        current += leak * p["v_rest"] + p["dendrite_conductance"] * dendrite
        current -= p["sag_conductance"] * (sag - p["v_rest"]) + p["medium_current"] * traces[1]
        dendrite, sag = v + (dendrite - v) * decays[0], v + (sag - v) * decays[1]
        traces *= decays[2:]

        hazard = 0.0
        if wait:
            wait -= 1
        else:
            v = current / total + (v - current / total) * np.exp(-DT * total / p["capacitance"])
            threshold = p["v_threshold"] + traces @ [p["fast_threshold"], 0, p["slow_threshold"]]
            hazard = np.exp((v - threshold) / p["softness"])
        fired = fires(step, hazard)
        if fired:
            v, wait, traces = p["v_reset"], 16, traces + 1
        rows.append((v, hazard, fired))
    v, hazards, fired = np.transpose(rows)
    return v, hazards, fired > 0


@pytest.fixture(scope="module")
def gif_data():
    values, given = noisy_current(350, 300, ts=LONG_TS)
    rng = np.random.default_rng(1)
    v, hazards, fired = gif_recording(values, lambda _, x: rng.exponential() < x * DT)
    return values, given, v, hazards, fired


def test_the_generalised_cell_follows_its_equations_and_is_saved(gif_data, tmp_path, x64):
    values, _, v, hazards, fired = gif_data
    cell = pc.GeneralisedIntegrateAndFire(1, refractory=4.0, **GIF)
    pc.save(tmp_path / "cell.pcdyn", pc.Circuit(cell=cell))
    circuit = pc.load(tmp_path / "cell.pcdyn").model
    inputs = {"cell": pc.Sampled(LONG_TS - DT, values), "cell.spikes": 1.0 * fired[:, None]}
    run = pc.simulate(circuit, inputs, ts=LONG_TS, dt=DT, record=["cell.v", "cell.hazard"])
    np.testing.assert_allclose(run["cell.v"][:, 0], v, rtol=1e-8)
    np.testing.assert_allclose(run["cell.hazard"][:, 0], hazards, rtol=1e-6)


@pytest.mark.slow
def test_the_generalised_cell_is_recovered_from_its_default_values(gif_data):
    _, given, v, _, fired = gif_data
    noisy = np.random.default_rng(2).normal(v, 0.5)
    observed = {"cell.v": noisy, "cell.spike_times": LONG_TS[fired]}
    fit = pc.fit(GIF_GUESS, given, LONG_TS, observed, free=[f"cell.{x}" for x in GIF], dt=DT)
    for name, truth in GIF.items():
        low, high = fit.intervals[f"cell.{name}"]
        assert abs(fit[f"cell.{name}"] - truth) < high - low < 1.5 * abs(truth)

    trains = [fit.predict(given, LONG_TS, seed=x)["cell.spike_times"] for x in (1, 1, 2)]
    assert trains[0].tolist() == trains[1].tolist() != trains[2].tolist()
    assert len(trains[0]) == pytest.approx(fired.sum(), rel=0.1)
    assert pc.coincidence_factor(LONG_TS[fired], trains, 3000) > 0.6


def test_spike_times_alone_give_the_maximum_of_a_likelihood_computed_apart(gif_data):
    values, given, _, _, fired = gif_data
    names = ["tau", "v_threshold", "softness"]
    held = {f"cell.{name}": x for name, x in GIF.items() if name not in names}
    observed = {"cell.spike_times": LONG_TS[fired]}
    free = [f"cell.{name}" for name in names]
    fit = pc.fit(pc.replace(GIF_GUESS, held), given, [0, 3000], observed, free=free, dt=DT)

    def log_likelihood(point):
        changes = dict(zip(names, point, strict=True))
        expected = DT * gif_recording(values, lambda step, _: fired[step], **changes)[1]
        return np.log(-np.expm1(-expected[fired])).sum() - expected[~fired].sum()

    best = np.array([fit[path] for path in free])
    assert fit.log_likelihood == pytest.approx(log_likelihood(best), abs=1e-3)
    # One standard error along any axis of the covariance costs a half, on both sides.
    for axis in np.linalg.cholesky(fit.covariance.to_numpy()).T:
        below, above = (log_likelihood(best + x * axis) - fit.log_likelihood for x in (-0.1, 0.1))
        assert [below, above] == pytest.approx([-0.005, -0.005], rel=0.3)


@pytest.mark.slow
def test_an_upswing_that_cannot_follow_the_data_draws_a_warning(gif_data):
    values, _, v, _, fired = gif_data
    values, v, fired = values[: len(TS)], v[: len(TS)], fired[: len(TS)]
    arguments = pc.Circuit(cell=AdEx(1)), pc.Sampled(TS - DT, values), TS
    observed = {"cell.v": v, "cell.spike_times": TS[fired]}
    with pytest.warns(UserWarning, match=rf"fires \d+ spikes for the {fired.sum()} observed"):
        pc.fit(*arguments, observed, free="cell.*", dt=DT)


class Diffusing(pc.IntegrateAndFire):
    def diffusion(self, flow):
        return {"v": 0.5}


FLAT = np.full(len(TS), -60.0)
RESETTING, SPIKES = leaky_recording(np.full(len(TS), 300.0))
GOOD = {"cell.v": FLAT, "cell.spike_times": [100.0]}


@pytest.mark.parametrize(
    ("observed", "options", "message"),
    [
        ({"cell.v": RESETTING}, {}, "has spikes.*detect_spikes"),
        ({"cell.v": with_waveforms(FLAT, SPIKES)}, {}, "has spikes.*detect_spikes"),
        ({"cell.v": FLAT}, {"model": GIF_GUESS}, "fires at random"),
        (GOOD, {"model": pc.Circuit(cell=Diffusing(1))}, "has a diffusion"),
        (GOOD, {"model": pc.Circuit(cell=pc.LeakyIntegrator(1))}, "neither a threshold"),
        (GOOD, {"model": pc.Circuit(cell=pc.LIF(2))}, r"\(times, neurons\)"),
        (GOOD, {"model": pc.Hierarchy(cell=pc.Massless())}, "Only a Circuit"),
        ({"cell.spike_times": [100.0]}, {}, "hard threshold.*Observe cell.v"),
        ({"cel.spike_times": [100.0]}, {}, "cel.*cell"),
        ([GOOD, {"cell.v": FLAT}], {}, r"Condition 1 has no cell.spike_times. Give \[\]"),
        ([GOOD, GOOD | {"cell.spike_times": [900.0]}], {}, "Condition 1:.*spike at 900"),
        (GOOD | {"cell.spike_times": [np.nan]}, {}, "spike at nan"),
        (GOOD | {"cell.spike_times": SPIKES / 1000}, {}, "not in seconds"),
        (GOOD | {"cell.spike_times": [100.0, 102.0]}, {}, "100 and 102 ms.*refractory"),
        (GOOD | {"cell.spike_times": [[1.0], [2.0, 9.0]]}, {}, "as a condition"),
        (GOOD | {"cell.spike_times": ([10.0], [1])}, {}, "neuron from 0 to 0"),
        (GOOD | {"cell.v": [FLAT, FLAT]}, {}, "as a condition"),
        (GOOD | {"cell.spikes": 0 * FLAT}, {}, "Counts cannot"),
        (GOOD, {"spike_window": (500, 500)}, "narrower spike_window"),
        (GOOD, {"spike_window": 3}, r"\(before, after\)"),
        ({"cell.v": FLAT}, {"spike_window": (1, 3)}, "needs spike times"),
        (GOOD, {"dt": None}, "needs a time step in ms"),
        (GOOD, {"batch": True}, "batch= cannot be combined"),
        (GOOD, {"inputs": {"cell.spikes": pc.Events([5.0])}}, "imposed already"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_its_cause(observed, options, message):
    arguments = {"model": LEAKY_GUESS, "inputs": 0.0, "free": "cell.tau", "dt": DT} | options
    with pytest.raises(pc.InputError, match=message):
        pc.fit(ts=TS, observed=observed, **arguments)


@pytest.mark.slow
def test_a_weight_is_fitted_through_imposed_spikes_and_resets_alone_draw_a_warning():
    truth = pc.Circuit(
        source=pc.SpikeSource(5), cell=pc.LIF(1), drive=pc.Projection("source", "cell", weight=4.0)
    )
    inputs = pc.Events.poisson(100.0, 5, until=500.0)
    run = pc.simulate(truth, inputs, ts=TS, dt=DT, record=["cell.v", "cell.spike_times"])
    arguments = pc.replace(truth, {"drive.weight": 1.0}), inputs, TS
    observed = {"cell.v": run["cell.v"], "cell.spike_times": run.spike_times("cell")}
    fit = pc.fit(*arguments, observed, free="drive.weight", dt=DT)
    assert fit["drive.weight"] == pytest.approx(4.0, rel=1e-4)
    with pytest.warns(UserWarning, match="has spikes"):
        pc.fit(*arguments, {"cell.v": run["cell.v"]}, free="drive.weight", dt=DT, steps=1)
