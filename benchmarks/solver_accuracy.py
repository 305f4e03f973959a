"""Work against precision for each solver: trajectories, gradients and spike times.

It draws benchmarks/results/solver_accuracy.png.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import pcdyn as pc
from benchmarks import harness
from benchmarks.step_response import (
    OFF,
    ON,
    PATHS,
    UNTIL,
    exact,
    hierarchy,
    linear_field,
    with_scipy,
)
from pcdyn.analysis.solvers import SOLVERS
from pcdyn.plot.style import COLOURS, GREY, INK

TS = np.linspace(0, UNTIL, 501)
LINEAR = {
    "overdamped": (0.08, 1.0),
    "critical": (0.08, 2 * np.sqrt(0.08 * 13 / 9)),
    "underdamped": (0.5, 0.4),
    "stiff": (1e-6, 1.0),
}
TOLERANCES = {"float64": [1e-3, 1e-6, 1e-9, 1e-12], "float32": [1e-2, 1e-4, 1e-6, 1e-7]}
MAX_STEPS = 60_000
DTS = [UNTIL / steps for steps in (500, 5000, 50_000)]


def nonlinear_field(t, y, level):
    """The underdamped model with g(u) = tanh u in its first layer."""
    error_1, error_2 = level - np.tanh(y[0]), (y[0] - y[1]) / 1.5**2
    force = error_1 / np.cosh(y[0]) ** 2 - error_2
    return np.array([y[2], y[3], (force - 0.4 * y[2]) / 0.5, (error_2 - 0.4 * y[3]) / 0.5])


def cases():
    """By name: the model, its vector field for SciPy, and its true variables at given times."""
    found = {
        name: (hierarchy(m, f), linear_field(m, f), functools.partial(exact, mass=m, friction=f))
        for name, (m, f) in LINEAR.items()
    }
    fine = lambda ts: with_scipy(nonlinear_field, ts, "DOP853", 3e-14)[0]  # noqa: E731
    return found | {"nonlinear": (hierarchy(0.5, 0.4, jnp.tanh), nonlinear_field, fine)}


def trajectories(precision, solvers, names):
    for case in names:
        model, _, truth = cases()[case]
        table = pc.compare_solvers(
            model,
            pc.Step(ON, OFF),
            until=UNTIL,
            solvers=solvers,
            tolerances=TOLERANCES[precision],
            dts=DTS,
            exact=lambda ts, truth=truth: dict(zip(PATHS, truth(ts), strict=True)),
            max_steps=MAX_STEPS,
        )
        yield table.assign(case=case, precision=precision, failure=table.failure.notna())


def scipy_rows(names):
    for case in names:
        _, field, truth = cases()[case]
        expected = truth(TS)
        # An explicit method would need millions of Python calls on the stiff case.
        for method in ("LSODA", "Radau" if case == "stiff" else "DOP853"):
            for rtol in TOLERANCES["float64"]:
                solve = functools.partial(with_scipy, field, TS, method, rtol)
                first, warm, (ys, evaluations) = harness.timed(solve, 1)
                cost = {"seconds": min(first, warm), "evaluations": evaluations}
                row = {"case": case, "precision": "float64", "solver": f"SciPy {method}"}
                yield row | {"rtol": rtol, "error": np.abs(ys - expected).max(), **cost}


def gradient_rows(precision, solvers):
    """The relative error in the gradient of Σ u1² with respect to mass and friction."""

    def loss(point, solver, **options):
        model, step = hierarchy(*point), pc.Step(ON, OFF)
        options |= {"solver": solver, "mode": "forward"}
        return jnp.sum(pc.simulate(model, step, ts=TS, **options)["u1.state"] ** 2)

    # A complex step differentiates the matrix exponential without rounding.
    truths = {
        case: np.array([np.sum(exact(TS, *point + h)[0] ** 2).imag for h in 1e-30j * np.eye(2)])
        / 1e-30
        for case, point in LINEAR.items()
    }
    for name, solver in solvers.items():
        knob, values = ("dt", DTS) if name == "Euler" else ("rtol", TOLERANCES[precision][:3])
        gradient = jax.jit(jax.jacfwd(functools.partial(loss, solver=solver)))
        for case, truth in truths.items():
            if case == "stiff" and name not in ("default", "Kvaerno5"):
                continue
            for value in values:
                found = np.asarray(gradient(jnp.array(LINEAR[case]), **{knob: value}))
                row = {"case": case, "precision": precision, "solver": name, knob: value}
                yield row | {"error": np.abs(found / truth - 1).max()}


def spike_times(dts):
    """A regular-spiking cell under a steady current, for 200 ms."""
    return pc.compare_solvers(pc.Circuit(cell=pc.Izhikevich(1)), 10.0, until=200.0, dts=dts)


def draw(work, gradients, spikes, path):
    names = list(dict.fromkeys(work.case))
    styles = {name: {"color": c} for name, c in zip(SOLVERS, (INK, *COLOURS), strict=False)}
    for method, line in (("LSODA", "--"), ("DOP853", ":"), ("Radau", "-.")):
        styles[f"SciPy {method}"] = {"color": GREY, "linestyle": line}

    def curves(ax, table, x, title, x_label, y_label="Largest error"):
        for solver, rows in table.dropna(subset="error").groupby("solver", sort=False):
            ax.loglog(rows[x], rows.error, marker="o", markersize=3, label=solver, **styles[solver])
        ax.set(title=title, xlabel=x_label, ylabel=y_label)
        ax.minorticks_off()

    with pc.plot.styled():
        figure = Figure(figsize=(13, 12))
        axes = figure.subplots(5, len(names), squeeze=False)
        views = [(p, x) for p in TOLERANCES for x in ("seconds", "evaluations")]
        for row, (precision, x) in zip(axes, views, strict=False):
            for ax, case in zip(row, names, strict=True):
                table = work[(work.case == case) & (work.precision == precision)]
                ax.sharex(row[0])
                curves(ax, table, x, f"{case}, {precision}", x.capitalize())
        gradients = gradients[gradients.precision == "float64"]
        gradients = gradients.assign(setting=gradients.filter(["rtol", "dt"]).max(axis=1))
        for ax, case in zip(axes[-1, :-1], LINEAR, strict=False):
            table = gradients[gradients.case == case]
            curves(
                ax, table, "setting", f"gradient, {case}", "rtol, or Euler's dt", "Relative error"
            )
        curves(axes[-1, -1], spikes, "dt", "Izhikevich spike times", "dt (ms)", "Mean shift (ms)")
        axes[-1, -1].set_xticks(spikes.dt.unique(), spikes.dt.unique())
        lines = {line.get_label(): line for ax in axes.flat for line in ax.lines}
        figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines))
        figure.savefig(path, dpi=90)


def run(quick: bool = False) -> dict:
    solvers = {"default": None} if quick else SOLVERS
    names = ["overdamped", "stiff"] if quick else list(cases())
    tables, gradients = [pd.DataFrame(scipy_rows(names))], []
    for precision in TOLERANCES:
        with jax.enable_x64(precision == "float64"):
            tables += trajectories(precision, solvers, names)
            chosen = solvers if precision == "float64" else {"default": None}
            gradients += gradient_rows(precision, chosen)
    with jax.enable_x64():
        spikes = spike_times([0.5] if quick else [0.5, 0.1, 0.02])
    work, gradients = pd.concat(tables, ignore_index=True), pd.DataFrame(gradients)

    for precision, goal in (("float64", 1e-8), ("float32", 1e-5)):
        good = work[(work.precision == precision) & (work.error <= goal)]
        print(f"\nMilliseconds to an error of {goal:g} in {precision}")
        best = 1e3 * good.pivot_table("seconds", "solver", "case", "min")
        print(best.to_string(float_format="{:.3g}".format, na_rep="-"))
    print("\nLeast relative error of a gradient")
    least = gradients.pivot_table("error", ["precision", "solver"], "case", "min")
    print(least.to_string(float_format="{:.1e}".format, na_rep="-"))
    print("\nSpike times", spikes.to_string(index=False), sep="\n")
    if not quick:
        (harness.HERE / "results").mkdir(exist_ok=True)
        draw(work, gradients, spikes, harness.HERE / "results" / "solver_accuracy.png")
    tables = {"trajectories": work, "gradients": gradients, "spike_times": spikes}
    return {name: table.to_dict("list") for name, table in tables.items()}


if __name__ == "__main__":
    harness.save("solver_accuracy", run())
