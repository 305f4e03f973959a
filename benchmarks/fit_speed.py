"""Fitting mass and friction: `pcdyn.fit` against SciPy's `least_squares` on `solve_ivp`.

Both fit the two-layer model to the same noisy step response, from the same start. pcdyn needs no
solver for it. SciPy gets a hand-written right-hand side, a restart at each edge of the step, and
the fastest of its solvers and optimisers. `pcdyn fit` and a long gradient are timed too, each
in a new process.
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import pcdyn as pc
from benchmarks import harness
from benchmarks.step_response import with_diffrax
from pcdyn.studies.protocols.circuit_protocol import CircuitProtocol

TOLERANCE = 1e-8
TS = np.linspace(0, 6, 301)
START, TRUTH = (0.08, 1.0), (0.5, 0.4)


def scipy_response(masses, frictions, method):
    (m1, m2), (g1, g2) = np.broadcast_to(masses, 2).tolist(), np.broadcast_to(frictions, 2).tolist()

    def field(_, y, x):
        u1, v1, u2, v2 = y.tolist()
        error = (u1 - u2) / 1.5**2
        return v1, (x - u1 - error - g1 * v1) / m1, v2, (error - g2 * v2) / m2

    y, pieces = np.zeros(4), []
    for start, end, x in (0, 1, 0.0), (1, 3.5, 1.0), (3.5, 6, 0.0):
        ts = np.append(TS[(start <= TS) & (end > TS)], end)
        ys = solve_ivp(
            field, (start, end), y, method, ts, args=(x,), rtol=TOLERANCE, atol=TOLERANCE
        ).y
        y = ys[:, -1]
        pieces.append(ys[0, :-1])
    return np.append(np.concatenate(pieces), y[0])


def scipy_fit(observed, each, solver, optimiser):
    """`each` masses and as many frictions, fitted in logs as pcdyn does."""

    def residuals(logs):
        if abs(logs).max() > 7:  # MINPACK can leap to masses at which a solve takes minutes.
            raise OverflowError
        return scipy_response(*np.exp(logs).reshape(2, each), solver) - observed

    return np.exp(least_squares(residuals, np.log(np.repeat(START, each)), method=optimiser).x)


def against_scipy(recordings, each, quick):
    fit = own_fit(recordings[0], each)

    def ours():
        return np.array(list(fit().estimates.values()))

    cold, warm, estimates = harness.timed(ours, 1 if quick else 200)
    peers = {}
    for method in itertools.product(
        ["LSODA", "DOP853", "RK45"][: 1 if quick else 3], ["lm", "trf"]
    ):
        try:
            _, seconds, theirs = harness.timed(
                lambda method=method: scipy_fit(recordings[0], each, *method), 0 if quick else 4
            )
        except OverflowError:
            continue
        if np.allclose(estimates, theirs, rtol=1e-3):
            peers[" + ".join(method)] = seconds
    if not peers:
        raise RuntimeError(f"No SciPy method agrees with pcdyn's estimates, {estimates}.")
    best = min(peers, key=peers.get)
    _, batched, _ = harness.timed(own_fit(recordings, each, batch=True), 3)
    return {
        "cold_s": cold,
        "warm_ms": 1e3 * warm,
        "batched_ms": 1e3 * batched / len(recordings),
        "scipy_ms": 1e3 * peers[best],
        "scipy_method": best,
        "ratio": peers[best] / warm,
    }


def stock_fit(observed):
    """The same fit with nothing but diffrax and optimistix."""

    def residuals(logs, observed):
        parameters = jnp.append(jnp.exp(logs), jnp.array([1.0, 1.5]))
        forward = diffrax.ForwardMode()
        return with_diffrax(diffrax.Tsit5(), TS, parameters, TOLERANCE, forward)[0] - observed

    solver = optimistix.LevenbergMarquardt(1e-4, 1e-4)
    fit = eqx.filter_jit(lambda z, data: optimistix.least_squares(residuals, solver, z, data).value)
    return lambda: np.exp(fit(np.log(START), observed))


def own_fit(observed, each=1, conditions=1, **options):
    model = pc.Hierarchy(u1=pc.Massive(*START), u2=pc.Massive(*START, sigma=1.5))
    options |= {"tied" if each == 1 else "free": ["*.mass", "*.friction"]}
    data = [{"u1.state": observed}] * conditions
    step = pc.Step(on=1.0, off=3.5)
    return lambda: pc.fit(model, step, TS, data, **options)


def first_call(name, **options):
    """In a process that has compiled nothing, with its imports done. Prints JSON."""
    jax.config.update("jax_enable_x64", True)
    observed = np.random.default_rng(1).normal(scipy_response(*TRUTH, "DOP853"), 0.02)
    fit = {"stock": stock_fit, "pcdyn": own_fit}[name](observed, **options)
    assert callable(pc.fit)
    cold, warm, _ = harness.timed(fit, 50)
    print(json.dumps({"cold_s": cold, "warm_ms": 1e3 * warm}))


def whole_command(samples):
    """`pcdyn fit FILE --out DIR` in a new process, on a ringing response in a CSV file."""
    t = np.linspace(0, 6, samples)
    clean = np.interp(t, TS, scipy_response(*TRUTH, "LSODA"))
    table = np.c_[t, (t >= 1) & (t < 3.5), np.random.default_rng(1).normal(clean, 0.05)]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "response.csv"
        np.savetxt(file, table, "%.9g", ",", header="time_s,stimulus,response", comments="")
        script = "import atexit; atexit.register(print, '{}'); from pcdyn.cli import main; main()"
        return harness.run_process([sys.executable, "-c", script, "fit", file, "--out", folder])


def epoch_gradient(samples):
    """The derivative of the learned weights by the surprise gain, in reverse mode. Prints JSON."""
    protocol = CircuitProtocol(neuron="izhikevich", samples=samples, epochs=1)
    circuit = protocol.circuit(surprise=True)

    def learned(gain):
        gated = pc.replace(circuit, {"surprise.gain": gain})
        return protocol.run(gated, seed=0).state["inhibition.weight"].mean()

    gradient = float(jax.grad(learned)(4.0))
    print(json.dumps({"steps": round(protocol.epoch / protocol.dt), "gradient": gradient}))


def run(quick: bool = False) -> dict:
    clean = scipy_response(*TRUTH, "DOP853")
    recordings = np.random.default_rng(1).normal(clean, 0.02, (2 if quick else 100, len(TS)))
    results = {"fit": {}, "first_call": {}, "command": {}}
    print("parameters  cold s  warm ms  batched ms  SciPy ms  ratio  SciPy's best")
    for each in (1,) if quick else (1, 2):
        row = results["fit"][2 * each] = against_scipy(recordings, each, quick)
        print(
            f"{2 * each:10}{row['cold_s']:8.1f}{row['warm_ms']:9.2f}{row['batched_ms']:12.2f}"
            f"{row['scipy_ms']:10.1f}{row['ratio']:7.0f}  {row['scipy_method']}"
        )
    calls = {"stock": "'stock'", "pcdyn": "'pcdyn'", "six conditions": "'pcdyn', conditions=6"}
    for name, arguments in calls.items():
        script = f"import benchmarks.fit_speed as b; b.first_call({arguments})"
        runs = [
            harness.run_process([sys.executable, "-c", script]) for _ in range(1 if quick else 3)
        ]
        row = results["first_call"][name] = min(runs, key=lambda run: run["cold_s"])
        print(f"{name}: first call {row['cold_s']:.1f} s, warm {row['warm_ms']:.2f} ms")
    for samples in (6_000,) if quick else (6_000, 1_000_000):
        row = results["command"][samples] = whole_command(samples)
        print(
            f"pcdyn fit on {samples:,} samples: {row['process_seconds']:.1f} s, "
            f"{row['peak_mb']:.0f} MB"
        )
    script = f"import benchmarks.fit_speed as b; b.epoch_gradient({1 if quick else 140})"
    row = results["gradient"] = harness.run_process([sys.executable, "-c", script])
    print(
        f"Surprise-gain gradient over {row['steps']:,} steps: {row['process_seconds']:.1f} s, "
        f"{row['peak_mb']:.0f} MB"
    )
    return results


if __name__ == "__main__":
    harness.save("fit_speed", run())
