"""Effective samples a second: `Fit.sample` against NumPyro's NUTS on bare diffrax.

Both draw from one posterior: the masses and frictions of two layers, given a step response in known
noise. One hierarchy is linear, and the other predicts through tanh. Each run is a new process, and
its time includes compiling and warm-up but not imports. pcdyn's also includes the fit.

The peer is given the mode and the Laplace covariance for nothing. It gets a hand-written right-hand
side and a core for each chain, and its best settings are searched for, one at a time. Where pcdyn
needs a solver, it has the peer's first tolerance. The score is the least bulk ESS of any parameter.
"""

import json
import sys
import time

import numpy as np
from scipy import special, stats
from scipy.integrate import solve_ivp

from benchmarks import harness

ON, OFF = 1.0, 3.5
TS = np.linspace(0, 6, 301)
PATHS = ("u1.mass", "u2.mass", "u1.friction", "u2.friction")
TRUTH = np.array([0.5, 0.3, 0.4, 0.6])
START = 0.4
NOISE = 0.02
PRIOR = (-1.0, 1.0)  # The mean and the standard deviation of each logarithm.
CHAINS = 2
TOLERANCE = 1e-4
MAX_DISAGREEMENT = 0.2  # In posterior standard deviations, of a mean or a standard deviation.

FIRST_SETTINGS = {
    "mode": "forward",
    "solver": "Tsit5",
    "tolerance": TOLERANCE,
    "warmup": 150,
    "mass": "laplace",
    "chain_method": "parallel",
}
OTHER_SETTINGS = [
    {"mass": "adapted", "warmup": 300},
    {"chain_method": "sequential"},
    {"chain_method": "vectorized"},
    {"mode": "reverse", "chain_method": "sequential"},  # diffrax's adjoint fails under pmap.
    {"solver": "Bosh3"},
    {"solver": "Dopri8"},
    {"tolerance": 1e-3},
    {"tolerance": 1e-5},
]


def derivatives(y, level, parameters, is_linear, tanh):
    u1, u2, v1, v2 = y
    m1, m2, g1, g2 = parameters
    prediction = u1 if is_linear else tanh(u1)
    slope = 1.0 if is_linear else 1 - prediction**2
    error = (u1 - u2) / 1.5**2
    return v1, v2, (slope * (level - prediction) - error - g1 * v1) / m1, (error - g2 * v2) / m2


def recording(is_linear):
    def field(t, y):
        return derivatives(y, float(ON <= t < OFF), TRUTH, is_linear, np.tanh)

    clean = solve_ivp(field, TS[[0, -1]], np.zeros(4), t_eval=TS, rtol=1e-10, atol=1e-10).y[0]
    return np.random.default_rng(0).normal(clean, NOISE)


def summary(logs, seconds):
    """Of draws as [chains, draws, parameters]."""
    from numpyro.diagnostics import effective_sample_size

    halves = np.concatenate(np.split(logs, 2, axis=1))
    pooled = halves.reshape(-1, len(PATHS))
    scores = special.ndtri((stats.rankdata(pooled, axis=0) - 3 / 8) / (len(pooled) + 1 / 4))
    ess = float(effective_sample_size(scores.reshape(halves.shape)).min())
    moments = {"mean": pooled.mean(axis=0).tolist(), "sd": pooled.std(axis=0).tolist()}
    return {"seconds": seconds, "ess": ess, "ess_per_s": ess / seconds, **moments}


def own_run(is_linear, draws, seed):
    """Prints JSON, with the mode and the covariance of the logarithms for the peer."""
    import jax.numpy as jnp
    import numpyro.distributions as dist

    import pcdyn as pc
    import pcdyn.fitting.draws

    observed = recording(is_linear)
    assert callable(pc.fit)
    began = time.perf_counter()
    model = pc.Hierarchy(
        u1=pc.Massive(START, START, predict=None if is_linear else jnp.tanh),
        u2=pc.Massive(START, START, sigma=1.5),
    )
    fit = pc.fit(
        model,
        pc.Step(on=ON, off=OFF),
        TS,
        {"u1.state": observed},
        free=PATHS,
        priors={"*": dist.LogNormal(*PRIOR)},
        noise=NOISE,
        **({} if is_linear else {"rtol": TOLERANCE, "atol": TOLERANCE}),
    )
    fit_seconds = time.perf_counter() - began
    posterior = fit.sample(draws, CHAINS, seed, progress=False)
    seconds = time.perf_counter() - began

    logs = np.log(np.stack([posterior[path] for path in PATHS], axis=-1))
    mode = np.array([fit[path] for path in PATHS])
    covariance = fit.covariance.loc[list(PATHS), list(PATHS)].to_numpy() / np.outer(mode, mode)
    laplace = {"mode": np.log(mode).tolist(), "covariance": covariance.tolist()}
    extra = {"fit_seconds": fit_seconds, "evaluations": posterior.attrs["evaluations"]}
    print(json.dumps(summary(logs, seconds) | extra | {"laplace": laplace}))


def peer_run(is_linear, draws, seed, laplace, settings):
    """Prints JSON."""
    import numpyro

    if settings["chain_method"] == "parallel":
        numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    import diffrax
    import jax
    import jax.numpy as jnp
    from numpyro.infer import MCMC, NUTS

    observed = recording(is_linear)
    is_forward = settings["mode"] == "forward"
    tolerance = settings["tolerance"]

    def field(t, y, parameters):
        level = jnp.where(t < OFF, 1.0, 0.0)
        return jnp.stack(derivatives(y, level, parameters, is_linear, jnp.tanh))

    def potential(logs):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            getattr(diffrax, settings["solver"])(),
            t0=ON,  # Nothing moves before the step.
            t1=TS[-1],
            dt0=None,
            y0=jnp.zeros(4),
            args=jnp.exp(logs),
            saveat=diffrax.SaveAt(ts=TS[TS > ON], fn=lambda t, y, _: y[0]),
            adjoint=diffrax.ForwardMode() if is_forward else diffrax.RecursiveCheckpointAdjoint(),
            stepsize_controller=diffrax.PIDController(
                tolerance, tolerance, jump_ts=jnp.array([OFF])
            ),
            throw=False,
        )
        misfit = jnp.sum((solution.ys - observed[TS > ON]) ** 2) / NOISE**2
        return (misfit + jnp.sum((logs - PRIOR[0]) ** 2) / PRIOR[1] ** 2) / 2

    began = time.perf_counter()
    kernel = NUTS(
        potential_fn=jax.jit(potential),
        dense_mass=True,
        inverse_mass_matrix=np.array(laplace["covariance"]),
        adapt_mass_matrix=settings["mass"] == "adapted",
        regularize_mass_matrix=False,
        forward_mode_differentiation=is_forward,
    )
    sampler = MCMC(
        kernel,
        num_warmup=min(settings["warmup"], draws),
        num_samples=draws,
        num_chains=CHAINS,
        chain_method=settings["chain_method"],
        progress_bar=False,
    )
    sampler.run(jax.random.key(seed), init_params=np.tile(laplace["mode"], (CHAINS, 1)))
    logs = np.asarray(sampler.get_samples(group_by_chain=True))
    print(json.dumps(summary(logs, time.perf_counter() - began)))


def in_new_process(function, *arguments):
    script = f"import benchmarks.posterior_speed as b; b.{function}(*{arguments!r})"
    return harness.run_process([sys.executable, "-c", script])


def disagreement(ours, theirs):
    gaps = [np.subtract(ours[moment], theirs[moment]) for moment in ("mean", "sd")]
    return float(np.max(np.abs(gaps) / ours["sd"]))


def best_settings(is_linear, draws, ours):
    """Keep each change that makes the peer faster, unless it changes the posterior."""
    best, best_rate = FIRST_SETTINGS, 0.0
    for change in [{}, *OTHER_SETTINGS]:
        settings = best | change
        row = in_new_process("peer_run", is_linear, draws, 0, ours["laplace"], settings)
        agrees = disagreement(ours, row) <= MAX_DISAGREEMENT
        print(
            f"  {change or 'first'}: {row['ess_per_s']:.0f} a second{'' if agrees else ', wrong'}"
        )
        if agrees and row["ess_per_s"] > best_rate:
            best, best_rate = settings, row["ess_per_s"]
    return best


def run(quick: bool = False) -> dict:
    draws = 100 if quick else 1000
    seeds = [1] if quick else [1, 2, 3]  # The peer's settings are chosen on seed 0.
    results = {}
    for name, is_linear in {"linear": True, "nonlinear": False}.items():
        ours = [in_new_process("own_run", is_linear, draws, seed) for seed in seeds]
        laplace = ours[0]["laplace"]
        settings = FIRST_SETTINGS if quick else best_settings(is_linear, draws, ours[0])
        theirs = [
            in_new_process("peer_run", is_linear, draws, seed, laplace, settings) for seed in seeds
        ]
        row = results[name] = {"peer_settings": settings}
        for side, runs in {"pcdyn": ours, "peer": theirs}.items():
            keys = ("seconds", "ess", "ess_per_s")
            row[side] = {key: float(np.median([one[key] for one in runs])) for key in keys}
        row["ratio"] = row["pcdyn"]["ess_per_s"] / row["peer"]["ess_per_s"]
        row["disagreement"] = max(map(disagreement, ours, theirs))
        print(
            f"{name}: pcdyn {row['pcdyn']['ess']:.0f} in {row['pcdyn']['seconds']:.1f} s, NumPyro "
            f"on diffrax {row['peer']['ess']:.0f} in {row['peer']['seconds']:.1f} s, a ratio of "
            f"{row['ratio']:.2f}. They differ by {row['disagreement']:.2f} SD."
        )
    return results


if __name__ == "__main__":
    harness.save("posterior_speed", run())
