"""The step response to an error of 1e-8: pcdyn against SciPy and bare diffrax, in float64.

Every contender gives four variables at 601 times, at the loosest tolerance that meets the error.
"""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.integrate import odeint, solve_ivp
from scipy.linalg import expm

import pcdyn as pc
from benchmarks import harness

ON, OFF, UNTIL = 1.0, 3.5, 6.0
PATHS = ("u1.state", "u2.state", "u1.velocity", "u2.velocity")
STIFFNESS = np.array([[1 + 1 / 1.5**2, -1 / 1.5**2], [-1 / 1.5**2, 1 / 1.5**2]])
TARGET = 1e-8


def hierarchy(mass=0.08, friction=1.0, predict=None):
    return pc.Hierarchy(
        u1=pc.Massive(mass, friction, 1.0, predict=predict), u2=pc.Massive(mass, friction, 1.5)
    )


def system_matrix(mass, friction):
    one = np.eye(2)
    return np.block([[0 * one, one], [-STIFFNESS / mass, -friction / mass * one]])


def exact(ts, mass=0.08, friction=1.0):
    """The variables in the order of PATHS, from the matrix exponential."""
    rest = np.array([1.0, 1, 0, 0])

    def decay(since):
        return expm(system_matrix(mass, friction) * np.maximum(since, 0)[:, None, None]) @ rest

    return (decay(ts - OFF) - decay(ts - ON)).T


def linear_field(mass=0.08, friction=1.0):
    """SciPy's fastest form: one small matrix product."""
    matrix, push = system_matrix(mass, friction), np.array([0, 0, 1 / mass, 0])
    return lambda t, y, level: matrix.dot(y) + push if level else matrix.dot(y)


def with_scipy(field, ts, method, tolerance, size=4):
    """Restart at each edge of the input, as SciPy needs. Also counts the evaluations."""
    y, pieces, evaluations = np.zeros(size), [], 0
    for start, end, level in ((0, ON, 0), (ON, OFF, 1), (OFF, UNTIL, 0)):
        times = np.append(ts[(ts >= start) & (ts < end)], end)
        options = {"args": (level,), "rtol": tolerance, "atol": tolerance}
        if method == "odeint":
            ys = odeint(field, y, np.append(start, times), tfirst=True, **options)[1:].T
        else:
            solution = solve_ivp(field, (start, end), y, method, times, **options)
            ys, evaluations = solution.y, evaluations + solution.nfev
        y = ys[:, -1]
        pieces.append(ys[:, :-1])
    return np.hstack([*pieces, y[:, None]]), evaluations


def with_diffrax(solver, ts, parameters, tolerance, adjoint=None):
    def field(t, y, parameters):
        mass, friction, sigma_1, sigma_2 = parameters
        error_1 = (jnp.where((t >= ON) & (t < OFF), 1.0, 0.0) - y[0]) / sigma_1**2
        error_2 = (y[0] - y[1]) / sigma_2**2
        forces = jnp.stack([error_1 - error_2, error_2])
        return jnp.concatenate([y[2:], (forces - friction * y[2:]) / mass])

    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        solver,
        t0=0.0,
        t1=UNTIL,
        dt0=None,
        y0=jnp.zeros(4),
        args=parameters,
        saveat=diffrax.SaveAt(ts=ts),
        adjoint=adjoint or diffrax.RecursiveCheckpointAdjoint(),
        stepsize_controller=diffrax.PIDController(
            tolerance, tolerance, jump_ts=jnp.array([ON, OFF])
        ),
    ).ys.T


def contenders(ts):
    """By name, a function from a tolerance to the variables."""
    model, step, times = hierarchy(), pc.Step(ON, OFF), jnp.asarray(ts)

    def ours(model, tolerance):
        run = pc.simulate(model, step, ts=times, rtol=tolerance, record=PATHS)
        return [run[path] for path in PATHS]

    @jax.jit  # It takes and gives the same arrays as bare diffrax.
    def compiled(parameters, tolerance):
        paths = "*.mass", "*.friction", "u1.sigma", "u2.sigma"
        return jnp.stack(
            ours(pc.replace(model, dict(zip(paths, parameters, strict=True))), tolerance)
        )

    parameters = jnp.array([0.08, 1, 1, 1.5])
    found = {
        "pcdyn": functools.partial(ours, model),
        "pcdyn under jit": functools.partial(compiled, parameters),
    }
    for solver in (diffrax.Tsit5(), diffrax.Dopri8()):
        bare = jax.jit(functools.partial(with_diffrax, solver, times))
        name = f"diffrax {type(solver).__name__} under jit"
        found[name] = functools.partial(bare, parameters)
    field = linear_field()
    for method in ("LSODA", "DOP853", "RK45", "odeint"):
        name = "SciPy odeint" if method == "odeint" else f"SciPy solve_ivp {method}"
        found[name] = lambda tolerance, method=method: with_scipy(field, ts, method, tolerance)[0]
    return found


def measure(solve, truth, repeats):
    cold = harness.timed(lambda: solve(TARGET), 0)[0]
    for tolerance in np.logspace(-7, -12, 21).tolist():
        if (error := np.abs(np.array(solve(tolerance)) - truth).max()) <= TARGET:
            warm = harness.timed(functools.partial(solve, tolerance), repeats)[1]
            return {"tolerance": tolerance, "error": error, "cold_s": cold, "warm_ms": 1e3 * warm}
    raise RuntimeError(f"No tolerance reached an error of {TARGET}")


def run(quick: bool = False) -> dict:
    ts = np.linspace(0, UNTIL, 601)
    with jax.enable_x64():
        repeats = 3 if quick else 300
        rows = {name: measure(f, exact(ts), repeats) for name, f in contenders(ts).items()}
        model, step = hierarchy(), pc.Step(ON, OFF)
        plain = harness.timed(lambda: pc.simulate(model, step, until=UNTIL).ts, repeats)[1]

    def fastest(prefix):
        return min(row["warm_ms"] for name, row in rows.items() if name.startswith(prefix))

    ratios = {
        "times_faster_than_solve_ivp": fastest("SciPy solve_ivp") / rows["pcdyn"]["warm_ms"],
        "times_faster_than_odeint": fastest("SciPy odeint") / rows["pcdyn"]["warm_ms"],
        "time_relative_to_diffrax": rows["pcdyn under jit"]["warm_ms"] / fastest("diffrax"),
        "all_defaults_ms": 1e3 * plain,
    }
    print(pd.DataFrame(rows).T.to_string(float_format="{:.3g}".format))
    print(pd.Series(ratios).to_string(float_format="{:.3g}".format))
    return {"contenders": rows, **ratios}


if __name__ == "__main__":
    harness.save("step_response", run())
