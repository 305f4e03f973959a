import os
import signal
import subprocess
import sys
import warnings

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import pcdyn as pc
from pcdyn.core.errors import InputError
from pcdyn.fitting.objective import Iterate
from pcdyn.fitting.posterior import Posterior

TS = np.linspace(0, 4, 41)
STEP = pc.Step(on=0.0)
NOISE = 0.2

pytestmark = pytest.mark.filterwarnings("ignore:.*(chains disagree|independent ones)")


def relaxation(friction):
    return 1 - np.exp(-TS / np.asarray(friction)[..., None])


def ringing(mass, friction):
    root = np.sqrt(friction**2 - 4 * mass + 0j)[..., None]
    fast, slow = ((-friction[..., None] + x) / (2 * mass[..., None]) for x in (-root, root))
    return (1 + (slow * np.exp(fast * TS) - fast * np.exp(slow * TS)) / (fast - slow)).real


def noisy(clean):
    return np.random.default_rng(0).normal(clean, NOISE)


def log_likelihood(data, clean):
    return stats.norm.logpdf(data, clean, NOISE).sum(axis=-1)


def midpoints(low, high, count):
    """Those of cells that are even in the logarithm, and the cells' widths."""
    edges = np.geomspace(low, high, count + 1)
    return (edges[1:] + edges[:-1]) / 2, np.diff(edges)


def assert_matches(fit, grids, log_masses):
    """`log_masses` are of likelihood × prior in each cell."""
    draws = fit.sample(progress=False)
    weights = special.softmax(log_masses)
    for path, grid in grids.items():
        mean = np.sum(weights * grid)
        sd = np.sqrt(np.sum(weights * (grid - mean) ** 2))
        assert float(draws[path].mean()) == pytest.approx(mean, abs=sd / 5)
        assert float(draws[path].std()) == pytest.approx(sd, abs=sd / 5)
    assert fit.log_evidence == pytest.approx(special.logsumexp(log_masses), abs=0.1)


def fit_of(observed, **options):
    options = {"free": "u.friction", "noise": NOISE} | options
    return pc.fit(pc.Hierarchy(u=pc.Massless(0.5)), STEP, TS, observed, **options)


@pytest.mark.parametrize(
    ("prior", "bounds", "reference"),
    [
        (dist.LogNormal(-1.0, 1.0), None, stats.lognorm(1.0, scale=np.exp(-1))),
        (None, (0.1, 3.0), stats.uniform(0.1, 2.9)),
        (dist.LogNormal(-1.0, 1.0), (0.3, 2.0), stats.lognorm(1.0, scale=np.exp(-1))),
        (dist.Normal(0.2, 0.5), None, stats.norm(0.2, 0.5)),
        (None, (0.1, 0.6), stats.uniform(0.1, 0.5)),
    ],
    ids=["prior", "bounds", "prior cut by bounds", "prior cut by the domain", "truth on a bound"],
)
@pytest.mark.slow
def test_draws_and_evidence_match_quadrature(prior, bounds, reference):
    data = noisy(relaxation(0.6))
    fit = fit_of(
        {"u.state": data},
        priors=prior and {"u.friction": prior},
        bounds=bounds and {"u.friction": bounds},
    )
    low, high = bounds or (1e-9, 50)
    frictions, widths = midpoints(low, high, 4000)
    log_prior = reference.logpdf(frictions) - np.log(reference.cdf(high) - reference.cdf(low))
    log_masses = log_likelihood(data, relaxation(frictions)) + log_prior + np.log(widths)
    assert_matches(fit, {"u.friction": frictions}, log_masses)


@pytest.mark.slow
def test_two_parameters_and_their_damping_ratio_match_quadrature():
    data = noisy(ringing(np.array(0.2), np.array(0.4)))
    fit = pc.fit(
        pc.Hierarchy(u=pc.Massive(0.3, 0.5)),
        STEP,
        TS,
        {"u.state": data},
        free=["u.mass", "u.friction"],
        priors={"*": dist.LogNormal(-1.0, 1.0)},
        noise=NOISE,
    )
    points, widths = midpoints(0.005, 5, 250)
    log_prior = stats.lognorm(1.0, scale=np.exp(-1)).logpdf(points) + np.log(widths)
    mass, friction = np.meshgrid(points, points, indexing="ij")
    log_masses = log_likelihood(data, ringing(mass, friction)) + log_prior[:, None] + log_prior
    ratio = friction / (2 * np.sqrt(mass))
    grids = {"u.mass": mass, "u.friction": friction, "u.damping_ratio": ratio}
    assert_matches(fit, grids, log_masses)


@pytest.mark.slow
def test_a_readout_is_integrated_out_as_quadrature_has_it():
    data = noisy(2 * relaxation(0.6) - 1)
    readout = {"eeg": pc.Readout("u.state")}
    fit = fit_of({"eeg": data}, readout=readout, priors={"u.friction": dist.LogNormal(-1.0, 1.0)})

    # Given the friction and g, the data are Gaussian. The prior of g is (1 + g)^(-3/2) / 2.
    frictions, widths = midpoints(0.1, 4, 120)
    gs, g_widths = midpoints(1e-3, 1e9, 80)
    log_masses = []
    for term in relaxation(frictions):
        centred = term - term.mean()
        projector = np.outer(centred, centred) / (centred @ centred)
        covariances = NOISE**2 * (np.eye(len(TS)) + gs[:, None, None] * projector) + data.var()
        offsets = data - data.mean()
        squares = np.linalg.solve(covariances, offsets) @ offsets
        log_densities = -(squares + np.linalg.slogdet(2 * np.pi * covariances).logabsdet) / 2
        log_masses.append(special.logsumexp(log_densities, b=g_widths * (1 + gs) ** -1.5 / 2))
    log_prior = stats.lognorm(1.0, scale=np.exp(-1)).logpdf(frictions) + np.log(widths)
    assert_matches(fit, {"u.friction": frictions}, log_masses + log_prior)


@pytest.fixture(scope="module")
def fit():
    observed = [{"u.state": noisy(relaxation(x))} for x in (0.4, 0.9)]
    return fit_of(
        observed,
        free="gain",
        by={"u.friction": "task"},
        design={"task": ["rest", "attend"]},
        bounds={"*": (0.1, 3)},
    )


def short(fit, **options):
    return fit.sample(**{"draws": 30, "warmup": 40, "progress": False} | options)


@pytest.mark.slow
def test_draws_are_labelled_and_repeat_with_their_seed(fit):
    settings = dict(jax.config.values)
    reports = []
    draws = short(fit, chains=3, progress=lambda *report: reports.append(report))
    assert draws["u.friction"].dims == ("chain", "draw", "u.friction_label")
    assert draws["u.friction"].shape == (3, 30, 2)
    rest, attend = (draws["u.friction"].loc[..., task].mean() for task in ("rest", "attend"))
    assert rest < attend
    assert reports[-1] == (210, 210)
    assert draws.identical(short(fit, chains=3))
    assert not draws.equals(short(fit, chains=3, seed=1))
    assert settings.items() <= jax.config.values.items()


@pytest.mark.slow
def test_too_few_draws_get_a_warning_and_enough_get_none(fit):
    with pytest.warns(UserWarning, match="independent ones"):
        short(fit)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        draws = fit.sample(progress=False)
    assert draws.attrs["divergences"] == 0 and draws.attrs["min_ess"] > 500


def test_what_cannot_be_sampled_is_refused(fit):
    with pytest.raises(InputError, match=r"priors= or bounds= for u\.friction"):
        fit_of({"u.state": noisy(relaxation(0.6))}).sample()
    for name, value in {"draws": 2, "chains": 0, "warmup": -1, "seed": 0.5, "progress": 3}.items():
        with pytest.raises(InputError, match=name):
            fit.sample(**{name: value})


@pytest.mark.slow
def test_a_failed_run_is_a_divergence(fit, monkeypatch):
    limit = 1.02 * fit["u.friction"][0]
    whole = Posterior.__call__

    def failing(self, values):
        has_failed = fit._free.by_name(values)["u.friction"][0] > limit
        return Iterate.failure(values) if has_failed else whole(self, values)

    monkeypatch.setattr(Posterior, "__call__", failing)
    with pytest.warns(UserWarning, match="diverged"):
        draws = short(fit)
    assert draws["u.friction"][..., 0].max() <= limit


def raise_an_error():
    raise ZeroDivisionError


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(
    ("trouble", "error"), [(raise_an_error, ZeroDivisionError), (press_ctrl_c, KeyboardInterrupt)]
)
def test_an_error_or_ctrl_c_stops_all_chains(fit, monkeypatch, trouble, error):
    whole = Posterior.__call__
    calls = iter(range(10**6))

    def troubled(self, values):
        if next(calls) == 50:
            trouble()
        return whole(self, values)

    monkeypatch.setattr(Posterior, "__call__", troubled)
    with pytest.raises(error):
        fit.sample(10_000, progress=False)
    assert next(calls) < 1000


WITH_A_SOLVER = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
import jax.numpy as jnp, numpy as np, pcdyn as pc
ts = np.linspace(0, 4, 41)
model = pc.Hierarchy(u=pc.Massless(np.full(12, 0.5), size=12, predict=jnp.tanh))
step = pc.Step(on=0.0, amplitude=np.ones(12))
data = np.random.default_rng(0).normal(pc.simulate(model, step, ts=ts)["u.state"], 0.1)
fit = pc.fit(model, step, ts, {{"u.state": data}}, free="u.friction", bounds={{"*": (0.1, 3)}})
assert "numpyro" not in sys.modules
assert fit.sample(20, chains=4, warmup=20, progress=False)["u.friction"].shape == (4, 20, 12)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cores cannot be chosen here")
@pytest.mark.parametrize("cores", [1, 2])
def test_a_solver_inside_the_sampler_does_not_deadlock(cores):
    script = WITH_A_SOLVER.format(cores=cores)
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=200)


@pytest.mark.slow
def test_a_posterior_that_jumps_is_refused_and_not_sampled_for_hours():
    ts = np.linspace(0, 4, 400)
    data = np.random.default_rng(0).normal((ts > 1) * np.exp(-abs(ts - 1) / 0.5), 0.5)
    bounds = {"u.friction": (0.1, 3), "inputs.on": (0.5, 1.5)}
    model = pc.Hierarchy(u=pc.Massless(0.5))
    fit = pc.fit(model, pc.Step(on=1.0), ts, {"u.error": data}, free=list(bounds), bounds=bounds)
    with pytest.raises(pc.SimulationError, match="moves a jump"):
        fit.sample(progress=False)
