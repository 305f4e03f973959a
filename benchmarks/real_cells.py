"""Fit a generalised integrate-and-fire cell to two real ones, and predict data that it did not see.

    python -m benchmarks.real_cells frozen_noise.npz cclamp_sag.abf

The first file holds `current_pA`, `voltage_mV` with a row for each repeat, and `dt_ms`. It is
converted from the example of pozzorin/GIFFittingToolbox (Pozzorini et al. 2015). The second is a
family of current steps from swharden/pyABF (Scott Harden). pcdyn includes neither.
"""

import argparse
import itertools
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import pcdyn as pc
from benchmarks import harness

DT = 0.5
SPLIT = 10_000.0  # The noisy recording is fitted up to this time, and predicted after it.
MARGIN = 4.0  # The potential is scored at least so many ms from any spike.
DRAWS = 50
SHARPENING = 20  # The cell without noise has so many times less softness.
LAST_SWEEP = 12  # That is 1,100 pA. In stronger steps, the cell goes into depolarisation block.

# Everything but the time constants of the traces, the dendrite and the sag.
OF_SPIKES = ["softness", "v_reset", "*_threshold", "*_current"]
OF_SPIKES += ["fast_conductance", "medium_conductance", "slow_conductance"]
OF_MEMBRANE = ["tau", "capacitance", "v_rest", "dendrite_conductance"]
FREE = [*OF_SPIKES, *OF_MEMBRANE, "sag_conductance"]


class Sweep(NamedTuple):
    """One repeat or sweep, in steps of DT."""

    current: pc.Sampled
    ts: np.ndarray
    v: np.ndarray
    spikes: np.ndarray


def as_sweep(interval, current, v):
    """From samples at this interval. Each step gets the mean of its current."""
    stride = round(DT / interval)
    ts = DT * np.arange(len(v) // stride)
    means = np.reshape(current, (-1, stride)).mean(axis=1, dtype=float)
    spikes = pc.detect_spikes(interval * np.arange(len(v)), v)
    return Sweep(pc.Sampled(ts, means), ts, np.asarray(v[::stride], float), spikes)


def within(times, start, end):
    return times[(times >= start) & (times <= end)]


def fitted(sweeps, start, end, circuit=None, free=FREE):
    """A fit to the stretch between two times, by default from the cell's default values."""
    circuit = circuit or pc.Circuit(cell=pc.GeneralisedIntegrateAndFire(1, refractory=4.0))
    ts = sweeps[0].ts
    is_fitted = (ts >= start) & (ts <= end)
    observed = [
        {"cell.v": sweep.v[is_fitted], "cell.spike_times": within(sweep.spikes, 0, end)}
        for sweep in sweeps
    ]
    currents = [sweep.current for sweep in sweeps]
    paths = [f"cell.{name}" for name in free]
    return pc.fit(circuit, currents, ts[is_fitted], observed, free=paths, dt=DT)


def timed_fit(sweeps, end, free=FREE):
    started = time.perf_counter()
    cpu_before = time.process_time()
    fit = fitted(sweeps, 0, end, free=free)
    seconds = time.perf_counter() - started
    cpu_seconds = time.process_time() - cpu_before
    print(f"{fit}\n\nWith compilation, the fit took {seconds:.0f} s, and {cpu_seconds:.0f} of CPU.")
    table = fit.to_pandas()
    estimates = {path: row.to_dict() for path, row in table.iterrows()}
    times = {"seconds": seconds, "cpu_seconds": cpu_seconds}
    return fit, times | {"converged": fit.converged, "estimates": estimates}


def potential_errors(fit, sweep, start, end):
    """Those away from the spikes, which are imposed."""
    predicted = fit.predict(sweep.current, sweep.ts, imposed={"cell.spike_times": sweep.spikes})
    distances = abs(sweep.ts[:, None] - sweep.spikes).min(axis=1, initial=np.inf)
    is_scored = (sweep.ts > start) & (sweep.ts <= end) & (distances >= MARGIN)
    return (predicted["cell.v"] - sweep.v)[is_scored]


def rms(errors):
    return float(np.sqrt(np.mean(np.concatenate(errors) ** 2)))


def drawn_spikes(circuit, sweep, start, end, draws=DRAWS):
    """Trains that the cell fires by itself."""
    options = {"until": end, "dt": DT, "record": "cell.spike_times"}
    runs = (pc.simulate(circuit, sweep.current, seed=seed, **options) for seed in range(draws))
    return [within(run.spike_times("cell")[0], start, end) for run in runs]


def without_noise(fit, sweeps, end):
    """The fitted cell with a nearly hard threshold, placed to fire as often as the fitted data."""
    count = sum(len(within(sweep.spikes, 0, end)) for sweep in sweeps)
    softness = float(fit["cell.softness"])

    def sharpened(shift):
        threshold = fit["cell.v_threshold"] + shift
        values = {"cell.softness": softness / SHARPENING, "cell.v_threshold": threshold}
        return pc.replace(fit.model, values)

    def surplus(shift):
        trains = [drawn_spikes(sharpened(shift), sweep, 0, end, draws=1)[0] for sweep in sweeps]
        return sum(map(len, trains)) - count

    return sharpened(optimize.bisect(surplus, -10 * softness, 10 * softness, xtol=0.01))


def spike_scores(circuit, sweeps, start, end):
    observed = [within(sweep.spikes, start, end) for sweep in sweeps]
    predicted = drawn_spikes(circuit, sweeps[0], start, end)
    count = {"spikes": np.mean([len(train) for train in predicted])}
    if not any(map(len, observed)):
        return count
    factors = [pc.coincidence_factor(observed, train, end - start) for train in predicted]
    return count | {
        "coincidence_factor": np.mean(factors),
        "standard_error_over_draws": np.std(factors, ddof=1) / np.sqrt(DRAWS),
    }


def scores(fit, sweeps, split, start, end):
    """Of a fit to the repeats up to `split`, on the stretch between two times."""
    trains = [within(sweep.spikes, start, end) for sweep in sweeps]
    pairs = itertools.permutations(trains, 2)
    own = np.mean([pc.coincidence_factor(*pair, end - start) for pair in pairs])
    return {
        "cell": {"coincidence_factor": own, "spikes": np.mean([len(x) for x in trains])},
        "fitted": spike_scores(fit.model, sweeps, start, end),
        "without_noise": spike_scores(without_noise(fit, sweeps, split), sweeps, start, end),
        "potential_rms_mv": rms([potential_errors(fit, sweep, start, end) for sweep in sweeps]),
    }


def log_mass_and_ratio(circuit):
    """Those of the oscillator that v and the dendrite make, in the absence of spikes."""
    cell = circuit.parts["cell"]
    rest = cell.initial_flow()

    def rates(pair):
        found = cell.vector_field(rest | {"v": pair[0], "dendrite": pair[1]}, 0.0)
        return jnp.array([found["v"], found["dendrite"]])

    # A pair with the Jacobian J obeys ẍ − trace(J) ẋ + det(J) x = 0.
    jacobian = jax.jacfwd(rates)(jnp.array([rest["v"], rest["dendrite"]]))
    mass = 1 / jnp.linalg.det(jacobian)
    return jnp.log(jnp.array([mass, -jnp.trace(jacobian) * jnp.sqrt(mass) / 2]))


def inertia(first_fit, sweeps, start, end):
    """The mass in ms² and ζ, with 95 % intervals, from a refit with two subthreshold variables."""
    circuit = pc.replace(first_fit.model, {"cell.sag_conductance": 0.0})
    fit = fitted(sweeps, start, end, circuit, [*OF_SPIKES, *OF_MEMBRANE, "dendrite_tau"])
    paths = list(fit.covariance.index)

    def logs(values):
        return log_mass_and_ratio(pc.replace(fit.model, dict(zip(paths, values, strict=True))))

    values = jnp.array([fit[path] for path in paths])
    slopes = np.asarray(jax.jacfwd(logs)(values))
    halves = 1.96 * np.sqrt(np.diag(slopes @ fit.covariance.to_numpy() @ slopes.T))
    rows = np.exp(np.asarray(logs(values))[:, None] + halves[:, None] * [0, -1, 1])
    mass, ratio = (dict(zip(("estimate", "low", "high"), row, strict=True)) for row in rows)
    return {"mass_ms2": mass, "damping_ratio": ratio}


def read_repeats(path):
    with np.load(path) as data:
        interval = float(data["dt_ms"])
        return [as_sweep(interval, data["current_pA"], v) for v in data["voltage_mV"]]


def frozen_noise(path):
    sweeps = read_repeats(path)
    fit, results = timed_fit(sweeps, SPLIT)
    # The repeats share the model's errors, which the intervals do not know. The halves show that.
    stretches = {"all": (0, SPLIT), "first_half": (0, SPLIT / 2), "second_half": (SPLIT / 2, SPLIT)}
    return results | {
        "inertia": {name: inertia(fit, sweeps, *ends) for name, ends in stretches.items()},
        "fitted_data": scores(fit, sweeps, SPLIT, 0, SPLIT),
        "held_out": scores(fit, sweeps, SPLIT, SPLIT, sweeps[0].ts[-1]),
    }


def read_steps(path):
    recording = pc.read_response(path, sweep="all")
    interval = 1000 * (recording.time[1] - recording.time[0])
    pairs = zip(recording.stimulus, recording.response, strict=True)
    return [as_sweep(interval, current, v) for current, v in pairs][: LAST_SWEEP + 1]


def sweep_scores(fit, sharp_circuit, sweep):
    end = sweep.ts[-1]
    return {
        "highest_current_pa": float(sweep.current.values.max()),
        "spikes": len(sweep.spikes),
        "fitted": spike_scores(fit.model, [sweep], 0, end),
        "without_noise": spike_scores(sharp_circuit, [sweep], 0, end),
        "potential_rms_mv": rms([potential_errors(fit, sweep, 0, end)]),
    }


def steps(path):
    """Fit every other sweep, and predict those between."""
    sweeps = read_steps(path)
    end = sweeps[0].ts[-1]
    # Unlike a fast noise, long steps show how slow the sag is.
    fit, results = timed_fit(sweeps[::2], end, [*FREE, "sag_tau"])
    sharp = without_noise(fit, sweeps[::2], end)
    return results | {
        "fitted_data": [sweep_scores(fit, sharp, sweep) for sweep in sweeps[::2]],
        "held_out": [sweep_scores(fit, sharp, sweep) for sweep in sweeps[1::2]],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("noise", type=Path, help="the repeats of a noisy current, as .npz")
    parser.add_argument("steps", type=Path, help="the family of current steps, as .abf")
    files = parser.parse_args()
    results = {"frozen_noise": frozen_noise(files.noise), "steps": steps(files.steps)}
    harness.save("real_cells", results)
    print("Wrote benchmarks/results/real_cells.json")


if __name__ == "__main__":
    main()
