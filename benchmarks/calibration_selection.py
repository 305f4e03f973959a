"""Are `compare_fits` and the intervals under priors right as often as they claim?

Three nonlinear hierarchies are each recorded many times in each kind of noise, and all three are
fitted to every recording. The true responses come from SciPy. Finished pieces are kept, so an
interrupted run resumes.

    python -m benchmarks.calibration_selection [--seed 2] [--recordings 100]
"""

import argparse
import functools
import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import integrate, linalg, optimize

import pcdyn as pc
from benchmarks import harness
from benchmarks.calibration import recorded, remembered

TIME = np.arange(300) * 0.05
ON, OFF, AMPLITUDE = 1.0, 8.0, 0.7
STEP = pc.Step(on=ON, off=OFF, amplitude=AMPLITUDE)
WEIGHTS = np.array([1.0, 0.4])  # Of the two layers' states, in the one recorded channel.
NOISES = "white", "AR(1)", "drift", "1/f"
SEED = 2
PIECE = 25  # Recordings that are run and saved together.

# Each prior is log-normal, with this median and this standard deviation of the logarithm.
PRIORS = {
    "u1.friction": (0.7, 1.0),
    "u2.friction": (1.5, 1.0),
    "u1.mass": (0.3, 1.0),
    "u1.delay": (0.25, 0.5),
}
MODELS = {
    "massless": ("u1.friction", "u2.friction"),
    "massive": ("u1.friction", "u2.friction", "u1.mass"),
    "delayed": ("u1.friction", "u2.friction", "u1.delay"),
}
TRUTHS = {
    "massless": {"u1.friction": 1.0, "u2.friction": 2.0},
    "massive": {"u1.friction": 0.4, "u2.friction": 2.0, "u1.mass": 0.6},
    "delayed": {"u1.friction": 0.45, "u2.friction": 2.0, "u1.delay": 0.42},
}
CASES = list(itertools.product(TRUTHS, NOISES))
STARTS = 4
TOLERANCE = 1e-6  # The solver's. With a looser one, its errors slow the descents.

DECISIVE = 0.95
# At a distance D, the log likelihood ratio is about D² / 2 ± D. At 5, it is over 8 in 80 % of
# recordings. That pays for a probability of 0.95 (3), one more parameter (3) and unknown noise (2).
MIN_DISTANCE = 5.0
# The targets, in %.
MAX_WRONG = 5
MIN_RIGHT = 80
MIN_COVERED, MAX_COVERED = 90, 98
NOISE_DRAWS = 30_000  # They give the noise's covariance, and so a distance, to about 1 %.
PRIOR_REACH = 3  # The nearest wrong model is sought within so many standard deviations.


def hierarchy(values):
    friction = values["u1.friction"]
    if "u1.mass" in values:
        first = pc.Massive(values["u1.mass"], friction, predict=jnp.tanh)
    else:
        first = pc.Massless(friction, predict=jnp.tanh, delay=values.get("u1.delay"))
    return pc.Hierarchy(u1=first, u2=pc.Massless(values["u2.friction"], predict=jnp.tanh))


def true_states(values):
    """Both layers' states at the `TIME`, by the method of steps."""
    delay = values.get("u1.delay", 0.0)
    legs = []

    def earlier(t):
        if t <= ON + delay or not legs:
            return np.zeros(3)
        return next(leg for leg in reversed(legs) if leg.t_min <= t)(t)

    def field(t, y, level):
        u1, u2, velocity = y
        predicting = earlier(t - 2 * delay)[0] if delay else u1
        upper_error = u1 - np.tanh(u2)
        force = (level - np.tanh(predicting)) / np.cosh(u1) ** 2 - upper_error
        rise = upper_error / np.cosh(u2) ** 2 / values["u2.friction"]
        if "u1.mass" in values:
            return velocity, rise, (force - values["u1.friction"] * velocity) / values["u1.mass"]
        return force / values["u1.friction"], rise, 0.0

    loops = np.arange(ON + delay, TIME[-1], 2 * delay) if delay else [ON]
    edges = np.unique([*loops, OFF + delay, TIME[-1]])
    state = np.zeros(3)
    for start, end in itertools.pairwise(edges):
        level = AMPLITUDE if start < OFF + delay else 0.0
        solution = integrate.solve_ivp(
            field,
            (start, end),
            state,
            "DOP853",
            args=(level,),
            dense_output=True,
            rtol=1e-10,
            atol=1e-12,
        )
        legs.append(solution.sol)
        state = solution.y[:, -1]
    return np.array([earlier(t)[:2] for t in TIME])


@functools.cache
def clean_response(truth):
    return true_states(TRUTHS[truth]) @ WEIGHTS


@functools.partial(jax.jit, static_argnums=0)
def model_states(name, logs):
    values = dict(zip(MODELS[name], jnp.exp(logs), strict=True))
    run = pc.simulate(hierarchy(values), STEP, ts=TIME, record="*.state", rtol=1e-8, atol=1e-10)
    return jnp.stack([run["u1.state"], run["u2.state"]], axis=1)


@functools.cache
def noise_factor(noise):
    """The Cholesky factor of the true noise's covariance."""
    random = np.random.default_rng(0)
    draws = np.array([recorded(0 * TIME, noise, random) for _ in range(NOISE_DRAWS)])
    return np.linalg.cholesky(draws.T @ draws / NOISE_DRAWS)


def distance(truth, noise, rival):
    """From the clean response to a model's nearest, in standard deviations of the true noise."""
    factor = noise_factor(noise)
    target = linalg.solve_triangular(factor, clean_response(truth), lower=True)
    medians, spreads = np.transpose([PRIORS[path] for path in MODELS[rival]])

    def residuals(scores):
        with jax.enable_x64():
            states = np.asarray(model_states(rival, np.log(medians) + spreads * scores))
        terms = linalg.solve_triangular(factor, np.c_[states, np.ones(len(TIME))], lower=True)
        return target - terms @ np.linalg.lstsq(terms, target)[0]

    bounds = -PRIOR_REACH, PRIOR_REACH
    corners = itertools.product([-1.0, 1.0], repeat=len(medians))
    ends = [
        optimize.least_squares(residuals, x, "3-point", bounds, ftol=1e-4, diff_step=1e-3)
        for x in corners
    ]
    return float(min(np.linalg.norm(end.fun) for end in ends))


def distance_to_wrong(truth, noise):
    """That to the nearest wrong model. No recording and no fit enters it."""
    return min(distance(truth, noise, rival) for rival in MODELS if rival != truth)


def fitted(name, recordings):
    """A model's fit to each recording, from its priors' medians."""
    chosen = {path: PRIORS[path] for path in MODELS[name]}
    return pc.fit(
        hierarchy({path: median for path, (median, _) in chosen.items()}),
        STEP,
        TIME,
        {"signal": recordings},
        readout=pc.Readout("*.state"),
        free=list(chosen),
        priors={path: dist.LogNormal(np.log(x), spread) for path, (x, spread) in chosen.items()},
        starts=STARTS,
        batch=True,
        rtol=TOLERANCE,
        atol=TOLERANCE / 10,
    )


def outcome(truth, fits):
    """What one recording adds to the counts. A refused comparison is neither right nor wrong."""
    intervals = fits[truth].intervals
    counts = {
        path: path in intervals and intervals[path][0] <= value <= intervals[path][1]
        for path, value in TRUTHS[truth].items()
    }
    if not all(fit.converged for fit in fits.values()):
        return counts | {"refused": True}
    selection = pc.compare_fits(fits)
    is_decisive = selection.probabilities[selection.best] > DECISIVE
    is_right = selection.best == truth
    counts |= {"first": is_right, "right": is_decisive and is_right}
    return counts | {"wrong": is_decisive and not is_right}


def run_case(truth, noise, seed, first, last):
    """How often the right or a wrong model was decisive, and each interval held the truth."""
    case = CASES.index((truth, noise))
    generators = [np.random.default_rng([seed, case, number]) for number in range(first, last)]
    recordings = np.array([recorded(clean_response(truth), noise, x) for x in generators])
    fits = {name: fitted(name, recordings) for name in MODELS}

    counts = Counter()
    for number in range(len(recordings)):
        own = {name: each[number] for name, each in fits.items()}
        counts.update({name: int(x) for name, x in outcome(truth, own).items()})
    return dict(counts)


def reported(truth, noise, apart, counts, recordings):
    """A case's rates in % and the targets that they miss, which it also prints."""
    rates = {
        name: 100 * counts[name] / recordings for name in ("wrong", "right", "first", "refused")
    }
    covered = {path: 100 * counts[path] / recordings for path in TRUTHS[truth]}
    missed = [path for path, rate in covered.items() if not MIN_COVERED <= rate <= MAX_COVERED]
    if rates["wrong"] > MAX_WRONG:
        missed.append("wrong models")
    if apart >= MIN_DISTANCE and rates["right"] < MIN_RIGHT:
        missed.append("power")

    chosen = " / ".join(f"{rate:g}" for rate in rates.values())
    covers = " / ".join(f"{rate:g}" for rate in covered.values())
    verdict = f"FAILS: {', '.join(missed)}" if missed else "passes"
    print(f"{truth:10}{noise:7}{apart:5.1f}   {chosen:24}{covers:20}{verdict}", flush=True)
    row = {"truth": truth, "noise": noise, "distance": apart, **rates}
    return row | {"covered": covered, "missed": missed}


def run(quick: bool = False, seed: int = SEED, recordings: int = 100) -> dict:
    recordings = 2 if quick else recordings
    call = (lambda function, *arguments: function(*arguments)) if quick else remembered
    print(f"Distance, and % of {recordings}: wrong / right / first / refused; covered")
    rows = []
    for truth, noise in CASES[::7] if quick else CASES:
        counts = Counter()
        for first in range(0, recordings, PIECE):
            counts.update(call(run_case, truth, noise, seed, first, min(first + PIECE, recordings)))
        apart = call(distance_to_wrong, truth, noise)
        rows.append(reported(truth, noise, apart, counts, recordings))
    return {"seed": seed, "recordings": recordings, "cases": rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--recordings", type=int, default=100)
    harness.save("calibration_selection", run(**vars(parser.parse_args())))
