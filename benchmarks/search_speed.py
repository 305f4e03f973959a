"""A global search: `pcdyn.fit` from 32 starts, against SciPy's `differential_evolution`.

Both fit three linear layers with a delay, seen through a readout, to the same simulated truths and
within the same bounds. SciPy searches in log coordinates. It gets a hand-written solver that is
compiled for its whole population, and solves the readout by least squares. Each side fits all the
truths in a new process, so that its time includes importing and compiling.

    python -m benchmarks.search_speed [--seed 1] [--truths 20]
"""

import argparse
import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import pcdyn as pc
from benchmarks import harness

INTERVAL = 0.002
TIME = np.arange(220) * INTERVAL
ON, OFF = 20, 70  # The samples at which the step begins and ends.
CHANNELS = 4
NOISE = 0.02
BOUNDS = {
    "u1.mass": (2e-4, 5e-3),
    "u2.mass": (2e-4, 5e-3),
    "u1.friction": (0.01, 0.2),
    "u2.friction": (0.01, 0.2),
    "u3.friction": (0.01, 0.2),
    "u2.delay": (0.005, 0.05),
}
LOG_BOUNDS = np.log(list(BOUNDS.values()))
MAX_ERROR = 2.0  # A truth with a larger one, for a step of 1, is unstable and is drawn again.
SEED = 1
STARTS = 32

# Costs are sums of squares, in variances of the noise.
SAME_COST = 2.0  # A point this near the lowest cost counts as the best: 1.4 standard errors.
SETTLED_COST = 0.5  # Differential evolution stops when its population's costs scatter by so much.
FINE_STEPS = 10  # For each sample, in the solver that makes the data and judges both sides.
MIN_FOUND = 0.95
MIN_SPEEDUP = 10


def errors(logs, substeps):
    """Each layer's error at the `TIME`, by the classical Runge-Kutta method.

    The past comes from cubic Hermite interpolation. One step for each sample is the longest that is
    stable throughout the bounds.
    """
    mass1, mass2, friction1, friction2, friction3, delay = jnp.exp(logs)
    dt = INTERVAL / substeps
    count = (len(TIME) - ON) * substeps
    padding = int(2 * BOUNDS["u2.delay"][1] / dt) + 2

    def recalled(history, number, layer, lag):
        """A layer's state `lag` before the start, the middle and the end of a step."""
        places = jnp.array([0.0, 0.5, 1.0]) - lag / dt
        whole = jnp.floor(places)
        share = places - whole
        rows = padding + number + whole.astype(int)
        before, after = history[rows, layer], history[rows + 1, layer]
        bend = (1 - share) * history[rows, 2 + layer] - share * history[rows + 1, 2 + layer]
        weight = share**2 * (3 - 2 * share)
        return before + weight * (after - before) + dt * share * (1 - share) * bend

    def step(carry, number):
        y, history = carry
        level = jnp.where(number < (OFF - ON) * substeps, 1.0, 0.0)
        prediction = recalled(history, number, 1, delay)
        arriving = recalled(history, number, 0, delay) - recalled(history, number, 1, 2 * delay)

        def slope(y, moment):
            u1, u2, v1, v2, u3 = y
            force1 = level - 2 * u1 + prediction[moment] - friction1 * v1
            force2 = arriving[moment] - (u2 - u3) - friction2 * v2
            return jnp.stack([v1, v2, force1 / mass1, force2 / mass2, (u2 - u3) / friction3])

        k1 = slope(y, 0)
        k2 = slope(y + dt / 2 * k1, 1)
        k3 = slope(y + dt / 2 * k2, 1)
        k4 = slope(y + dt * k3, 2)
        after = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        history = history.at[padding + number + 1].set(after[:4])
        return (after, history), jnp.stack([level - y[0], y[0] - prediction[0], y[1] - y[4]])

    start = jnp.zeros(5), jnp.zeros((padding + count + 1, 4))
    _, found = jax.lax.scan(step, start, jnp.arange(count))
    return jnp.concatenate([jnp.zeros((ON, 3)), found[::substeps]])


def residuals(logs, data, substeps):
    """What the least-squares readout leaves of the data, in standard deviations of the noise."""
    terms = errors(logs, substeps)
    terms = terms - terms.mean(axis=0)
    centred = data - data.mean(axis=0)
    weights = jnp.linalg.solve(terms.T @ terms, terms.T @ centred)
    return (centred - terms @ weights).ravel() / NOISE


fine_errors = jax.jit(functools.partial(errors, substeps=FINE_STEPS))
fine_residuals = jax.jit(functools.partial(residuals, substeps=FINE_STEPS))


@jax.jit
def population_costs(logs, data):
    costs = jax.vmap(lambda own: jnp.sum(residuals(own, data, 1) ** 2), in_axes=1)(logs)
    return jnp.where(jnp.isfinite(costs), costs, jnp.sum(data**2) / NOISE**2)


def by_evolution(data):
    with jax.enable_x64():
        data = jnp.asarray(data)
        return optimize.differential_evolution(
            lambda logs: np.asarray(population_costs(logs, data)),
            LOG_BOUNDS,
            vectorized=True,
            updating="deferred",
            tol=0,
            atol=SETTLED_COST,
            polish=False,
            seed=0,
        ).x


def hierarchy(logs):
    mass1, mass2, friction1, friction2, friction3, delay = np.exp(logs)
    return pc.Hierarchy(
        u1=pc.Massive(mass1, friction1),
        u2=pc.Massive(mass2, friction2, delay=delay),
        u3=pc.Massless(friction3),
    )


def by_pcdyn(data):
    fit = pc.fit(
        hierarchy(LOG_BOUNDS.mean(axis=1)),
        pc.Step(on=TIME[ON], off=TIME[OFF]),
        TIME,
        {"eeg": data},
        readout=pc.Readout("*.error"),
        free=list(BOUNDS),
        bounds=BOUNDS,
        noise=NOISE,
        starts=STARTS,
    )
    return np.log([fit[path] for path in BOUNDS])


SIDES = {"pcdyn": by_pcdyn, "differential_evolution": by_evolution}


def simulated(seed, number):
    """A stable truth, drawn evenly from the log bounds, and a recording of it."""
    random = np.random.default_rng([seed, number])
    while True:
        logs = random.uniform(*LOG_BOUNDS.T)
        clean = np.asarray(fine_errors(logs))
        if abs(clean).max() < MAX_ERROR:
            break
    weights = random.normal(size=(3, CHANNELS))
    return logs, clean @ weights + random.normal(0, NOISE, (len(TIME), CHANNELS))


def cost(logs, data):
    return float(np.sum(np.asarray(fine_residuals(np.asarray(logs), data)) ** 2))


def cost_near_truth(logs, data):
    """That of a descent from the truth."""
    end = optimize.least_squares(fine_residuals, logs, bounds=LOG_BOUNDS.T, args=(data,))
    return cost(end.x, data)


def work(side, file):
    """Fit each recording in a file, and print the points and the times."""
    points, seconds = [], []
    for data in np.load(file):
        start = time.perf_counter()
        points.append(SIDES[side](data).tolist())
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"points": points, "seconds": seconds}))


def in_new_processes(recordings):
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "recordings.npy"))
        np.save(file, recordings)
        script = "from benchmarks.search_speed import work; work({!r}, {!r})"
        commands = {side: [sys.executable, "-c", script.format(side, file)] for side in SIDES}
        return {side: harness.run_process(command) for side, command in commands.items()}


def reported(side, measured, excess):
    """One side's figures, which it also prints. `excess` is each cost above the lowest."""
    first, *later = measured["seconds"]
    row = {
        "found": int(np.sum(excess <= SAME_COST)),
        "process_seconds": measured["process_seconds"],
        "first_seconds": first,
        "later_seconds": float(np.mean(later)),
        "excess_costs": excess.round(2).tolist(),
    }
    print(
        f"{side:24}finds {row['found']} of {len(excess)} in {row['process_seconds']:.1f} s: "
        f"the first in {first:.2f} s, and each later one in {row['later_seconds']:.2f} s"
    )
    return row


def run(quick: bool = False, seed: int = SEED, truths: int = 20) -> dict:
    truths = 2 if quick else max(truths, 2)
    with jax.enable_x64():
        cases = [simulated(seed, number) for number in range(truths)]
        recordings = [data for _, data in cases]
        measured = in_new_processes(recordings)
        costs = {side: list(map(cost, x["points"], recordings)) for side, x in measured.items()}
        lowest = np.nanmin([*costs.values(), [cost_near_truth(*case) for case in cases]], axis=0)

    sides = {side: reported(side, measured[side], costs[side] - lowest) for side in SIDES}
    ours, theirs = sides.values()
    speedup = theirs["process_seconds"] / ours["process_seconds"]
    is_met = {"found": ours["found"] >= MIN_FOUND * truths, "speed": speedup >= MIN_SPEEDUP}
    missed = [target for target, met in is_met.items() if not met]
    verdict = f"FAILS: {', '.join(missed)}" if missed else "passes"
    print(f"pcdyn is {speedup:.1f} times as fast: {verdict}")
    return {"seed": seed, "truths": truths, "sides": sides, "speedup": speedup, "missed": missed}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--truths", type=int, default=20)
    harness.save("search_speed", run(**vars(parser.parse_args())))
