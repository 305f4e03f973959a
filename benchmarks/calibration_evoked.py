"""How often does `fit_evoked` give a group of 14 the right answer, and how often a wrong one?

Subjects are simulated in NumPy, with each kind of model and each difference between two conditions.
Groups are drawn from those that share a truth. Finished subjects are kept, so a run resumes.

    python -m benchmarks.calibration_evoked [--seed 1] [--repeats 12]
"""

import argparse
import itertools
from collections import Counter

import joblib
import numpy as np
from scipy import signal

import pcdyn as pc
from benchmarks import harness
from benchmarks.calibration import remembered
from pcdyn.fitting.random_effects import random_effects

SEED = 1
RATE = 512
TIME = np.arange(1, 232) / RATE  # From the stimulus on, with no baseline.
KINDS = "massless", "massive", "delayed", "bumps"
DIFFERENCES = "nothing", "input", "precision", "friction"

# Each value is log-normal over the subjects, with this median and this SD of its logarithm.
VALUES = {
    "latency": (0.07, 0.25),
    "width": (0.02, 0.2),
    "friction": (0.04, 0.5),
    "mass": (1e-3, 0.5),
    "delay": (0.016, 0.25),
    "sigma": (1.0, 0.25),
    "ratio": (1.6, 0.15),  # Of what differs, in the second condition.
}
BUMP_LATENCIES = np.geomspace(0.06, 0.34, 4)
BUMP_SPREAD = 0.2
LAYERS = 3
DT = 1e-4
START = -0.1
MAX_LATE_SWING = 1.0  # A loop whose last tenth swings more than the rest is unstable: draw again.

# Most of the noise has a flat spectrum below the knee, and falls as 1 / f² above it. The rest is
# theta and alpha. With these numbers, a fit leaves residuals like those of a real study of vowels.
NOISE_KNEE = 4.0
RHYTHMS = (6.0, 12.0)
RHYTHM_SHARE = 0.3  # Of its variance.
LOWPASS = 60.0
NOISE_SHARE = (0.55, 0.3)  # Its SD over that of the response, as in VALUES.

GROUP = 14
GROUPS = 1000
DECISIVE = 0.95
MAX_WRONG = 5  # The target, in %.


def drawn(random, name, size=None):
    median, spread = VALUES[name]
    return median * np.exp(spread * random.normal(size=size))


def hierarchy_terms(kind, latency, width, size, friction, mass, delay, sigma):
    """The three errors and the top state at TIME, by small Euler steps."""
    steps = np.arange(START, TIME[-1] + DT, DT)
    lags = np.round(delay / DT).astype(int) * (kind == "delayed")
    lags[0] = 0
    levels = np.zeros((len(steps), 1 + LAYERS))  # The input, and then each layer's state.
    levels[:, 0] = size * np.exp(-(((steps - latency) / width) ** 2) / 2)
    errors = np.zeros((len(steps), LAYERS))
    velocity = np.zeros(LAYERS)
    layers = np.arange(LAYERS)
    for now in range(len(steps) - 1):
        # An error forms against the prediction of one delay ago, and takes as long to go back up.
        earlier = np.maximum(now - lags, 0)
        errors[now] = (levels[now, :-1] - levels[earlier, layers + 1]) / sigma**2
        force = errors[earlier, layers] - np.append(errors[now, 1:], 0)
        if kind == "massive":
            velocity = (velocity + DT * force / mass) / (1 + DT * friction / mass)
        else:
            velocity = force / friction
        levels[now + 1, 1:] = levels[now, 1:] + DT * velocity
    terms = np.c_[errors, levels[:, -1]][:-1]
    return np.array([np.interp(TIME, steps[:-1], term) for term in terms.T])


def terms_by_condition(random, kind, difference):
    """What the electrode sums, as [conditions, terms, times]."""
    if kind == "bumps":
        latencies, widths = BUMP_LATENCIES * np.exp(BUMP_SPREAD * random.normal(size=(2, 4)))
        bumps = np.exp(-(((TIME - latencies[:, None]) / (widths[:, None] / 5)) ** 2) / 2)
        heights = drawn(random, "ratio", 4) ** random.choice([-1, 0, 1], 4)
        return np.array([bumps, heights[:, None] * bumps])

    values = {name: drawn(random, name) for name in ("latency", "width")}
    values |= {name: drawn(random, name, LAYERS) for name in ("friction", "mass", "delay", "sigma")}
    values["sigma"][0] = 1
    values["size"] = 1.0
    ratio = drawn(random, "ratio")
    in_first_layer = np.array([ratio, 1, 1])
    changed = {
        "nothing": {},
        "input": {"size": ratio},
        "precision": {"sigma": values["sigma"] / np.sqrt(in_first_layer)},
        "friction": {"friction": values["friction"] * in_first_layer},
    }[difference]
    terms = np.array([hierarchy_terms(kind, **own) for own in (values, values | changed)])
    early, late = np.split(abs(terms), [9 * len(TIME) // 10], axis=-1)
    is_stable = late.max() < MAX_LATE_SWING * early.max()
    return terms if is_stable else terms_by_condition(random, kind, difference)


def noise(random):
    """That of both conditions, with an SD of 1. It is cut from the middle of a longer stretch."""
    first, second = random.normal(size=(2, 2, 16 * RATE))
    slow = signal.lfilter([1], [1, -np.exp(-2 * np.pi * NOISE_KNEE / RATE)], first)
    rhythms = signal.sosfilt(signal.butter(2, RHYTHMS, "bandpass", fs=RATE, output="sos"), second)
    mixed = np.sqrt(1 - RHYTHM_SHARE) * slow / slow.std()
    mixed += np.sqrt(RHYTHM_SHARE) * rhythms / rhythms.std()
    filtered = signal.sosfiltfilt(signal.butter(4, LOWPASS, fs=RATE, output="sos"), mixed)
    return filtered[:, 8 * RATE :][:, : len(TIME)] / filtered.std()


def simulated(kind, difference, seed, number):
    random = np.random.default_rng([seed, KINDS.index(kind), DIFFERENCES.index(difference), number])
    terms = terms_by_condition(random, kind, difference)
    weights = random.normal(size=terms.shape[1]) / terms[0].std(axis=1)
    response = weights @ terms
    median, spread = NOISE_SHARE
    share = median * np.exp(spread * random.normal())
    recorded = np.round(2 * (response / response.std() + share * noise(random)), 3)
    return pc.EvokedResponse(TIME, dict(zip(["standard", "deviant"], recorded, strict=True)))


def fitted(kind, difference, seed, number):
    """One subject's log evidences, and the interval of the ratio that differs."""
    try:
        result = pc.fit_evoked(simulated(kind, difference, seed, number), held_out=False)
    except pc.SimulationError:
        return None
    subject = result.grand_mean
    found = {
        "models": [subject.models[name].log_evidence for name in KINDS],
        "differs": [subject.differs[name].log_evidence for name in DIFFERENCES],
        "r2": subject.models[kind].r2,
    }
    if kind != "bumps" and difference != "nothing":
        found["ratio"] = subject.differs[difference].ratios(difference)["deviant"].estimate
    return found


def group_rates(truth, names, log_evidences, seed):
    """How often each answer is decisive, in groups that are drawn with replacement."""
    random = np.random.default_rng(seed)
    decided = Counter()
    plain_wrong = 0
    for _ in range(GROUPS):
        group = random_effects(random.choice(log_evidences, GROUP))
        best = names[group.exceedance.argmax()]
        decided[best] += int(group.protected_exceedance.max() > DECISIVE)
        plain_wrong += int(best != truth and group.exceedance.max() > DECISIVE)
    rates = {name: 100 * decided[name] / GROUPS for name in names}
    leaders = Counter(names[row.argmax()] for row in log_evidences)
    return {
        "truth": truth,
        "subjects": len(log_evidences),
        "leads_in_subjects": {name: leaders[name] for name in names},
        "decisive": rates,
        "wrong": sum(rates.values()) - rates[truth],
        "wrong_if_unprotected": 100 * plain_wrong / GROUPS,
    }


def reported(question, names, subjects, seed):
    """A row for each truth, which it also prints."""
    print(
        f"\n{question}: % of groups that decide for {' / '.join(names)}; subjects in which it leads"
    )
    rows = []
    for truth in names:
        if question == "models":
            own = [x for (kind, _, _), x in subjects.items() if kind == truth]
        else:
            own = [x for (kind, y, _), x in subjects.items() if kind != "bumps" and y == truth]
        row = group_rates(truth, names, np.array([x[question] for x in own]), seed)
        rates = " / ".join(f"{rate:g}" for rate in row["decisive"].values())
        leads = " / ".join(map(str, row["leads_in_subjects"].values()))
        verdict = "passes" if row["wrong"] <= MAX_WRONG else "FAILS"
        print(f"{truth:11}{rates:28}{leads:20}{verdict}", flush=True)
        rows.append(row)
    return rows


def run(quick: bool = False, seed: int = SEED, repeats: int = 12) -> dict:
    call = joblib.delayed(fitted if quick else lambda *arguments: remembered(fitted, *arguments))
    cases = [
        (kind, difference, number)
        for number in range(1 if quick else repeats)
        for kind, difference in itertools.product(KINDS, DIFFERENCES)
    ]
    found = joblib.Parallel(-1)(call(kind, difference, seed, n) for kind, difference, n in cases)
    subjects = {case: x for case, x in zip(cases, found, strict=True) if x is not None}
    print(f"{len(cases) - len(subjects)} of {len(cases)} subjects did not converge.")
    return {
        "seed": seed,
        "subjects": len(cases),
        "unconverged": len(cases) - len(subjects),
        "median_r2": np.median([x["r2"] for x in subjects.values()]),
        "models": reported("models", KINDS, subjects, seed),
        "differs": reported("differs", DIFFERENCES, subjects, seed),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--repeats", type=int, default=12)
    from benchmarks import calibration_evoked  # Workers find no source file for __main__.

    harness.save("calibration_evoked", calibration_evoked.run(**vars(parser.parse_args())))
