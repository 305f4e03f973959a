"""Are the comparison's intervals and verdicts right as often as they claim?

Each case is one system, recorded many times with new noise. The true responses come from SciPy's
matrix exponential. Finished pieces are kept, so an interrupted run resumes.

    python -m benchmarks.calibration [--seed 1] [--recordings 200]
"""

import argparse
import hashlib
import json
import time
from collections import Counter
from pathlib import Path

import numpy as np
from scipy import linalg, signal, stats

import pcdyn as pc
from benchmarks import harness
from pcdyn.core.files import atomic_write

SAMPLES, DURATION, ON, OFF = 800, 40, 4, 22  # The last three in the case's time scale.
NOISE = 0.05
PIECE = 25  # Recordings that are run and saved together.
CORRELATIONS = {"white": 0.0, "AR(1) 0.9": 0.9}
QUANTITIES = "mass", "friction", "damping_ratio"
# ζ (None without mass), the time scale in seconds (√m, or γ without mass), and in that time scale
# the readout's velocity gain and the delay.
CASES = [
    (0.1, 1.0, 0.0, 0.33),
    (0.4, 0.001, 0.0, 0.0),
    (0.4, 10.0, 1.0, 0.33),
    (0.7, 0.01, 0.0, 0.33),
    (1.0, 0.1, 0.0, 0.0),
    (1.5, 0.001, 5.0, 0.33),
    (3.0, 10.0, 0.0, 0.33),
    (3.0, 0.1, 2.0, 0.0),
    (None, 0.001, 0.0, 0.0),
    (None, 10.0, 0.3, 0.33),
]


def clean_response(t, zeta, velocity_gain, delay):
    """u + b u̇ for a unit pulse, in a time scale of 1. The last variable is the input."""
    if zeta is None:
        system = np.array([[-1.0, 1], [0, 0]])
    else:
        system = np.array([[0, 1, 0], [-1, -2 * zeta, 1], [0, 0, 0]])
    readout = np.eye(len(system))[0] + velocity_gain * system[0]

    def step(age):
        return (age >= 0) * (linalg.expm(age.clip(0)[:, None, None] * system)[:, :, -1] @ readout)

    return step(t - ON - delay) - step(t - OFF - delay)


def run_case(case, correlation, seed, first, last):
    """How often each verdict was given, and how often each interval held the truth."""
    zeta, scale, velocity_gain, delay = CASES[case]
    t = np.arange(SAMPLES) * DURATION / SAMPLES
    stimulus, clean = (t >= ON) & (t < OFF), clean_response(t, zeta, velocity_gain, delay)
    truth = {"friction": scale}
    if zeta is not None:
        truth = dict(zip(QUANTITIES, (scale**2, 2 * zeta * scale, zeta), strict=True))
    random = np.random.default_rng([seed, case, round(10 * correlation)])
    counts = dict.fromkeys(["massive", "massless", "undecided", "poor_fit", *truth], 0)
    for shocks in random.standard_normal((last, 2 * SAMPLES))[first:]:
        scaled = shocks * NOISE * np.sqrt(1 - correlation**2)
        noise = signal.lfilter([1], [1, -correlation], scaled)[SAMPLES:]
        result = pc.compare(t * scale, stimulus, clean + noise)
        counts[result.verdict] += 1
        counts["poor_fit"] += result.poor_fit
        intervals = (result.massless if zeta is None else result.massive).intervals
        for name, value in truth.items():
            counts[name] += bool(intervals[name][0] <= value <= intervals[name][1])
    return counts


def remembered(*arguments):
    """`run_case`, read from disk if this code has already run it."""
    modules = [
        "comparison",
        "landscape",
        "noise",
        "profile",
        "propagator",
        "recording",
        "search",
        "verdict",
    ]
    sources = [Path(__file__), *(Path(pc.__file__).parent / "fitting" / f"{m}.py" for m in modules)]
    key = hashlib.sha256(repr((arguments, [s.read_bytes() for s in sources])).encode())
    path = harness.CACHE / "calibration" / f"{key.hexdigest()[:16]}.json"
    if not path.exists():
        start, counts = time.process_time(), run_case(*arguments)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(counts | {"seconds": time.process_time() - start}).encode())
    return json.loads(path.read_text())


def criteria(rows, recordings):
    """Pooled rates. One passes if its 95 % binomial interval reaches the allowed range."""
    massive = [row for row in rows if row["zeta"] is not None]
    checks = [(f"{name} covered", massive, name, 0.90, 0.98) for name in QUANTITIES]
    checks += [
        ("massless called massive", [r for r in rows if r["zeta"] is None], "massive", 0, 0.05),
        ("ζ = 0.4 called massive", [r for r in rows if r["zeta"] == 0.4], "massive", 0.95, 1),
    ]
    for name, pool, key, least, most in checks:
        hits, trials = sum(row[key] for row in pool), len(pool) * recordings
        low, high = stats.binomtest(hits, trials).proportion_ci()
        yield {
            "criterion": name,
            "rate": hits / trials,
            "interval": [low, high],
            "allowed": [least, most],
            "passed": bool(high >= least and low <= most),
        }


def run(quick: bool = False, seed: int = 1, recordings: int = 200) -> dict:
    recordings = 2 if quick else recordings
    columns = *QUANTITIES, "massive", "massless", "undecided", "poor_fit"
    results = {"seed": seed, "recordings": recordings, "cases": {}, "criteria": {}}
    for noise, correlation in CORRELATIONS.items():
        print(f"\n{noise} noise: % of {recordings} recordings covered, and given each verdict")
        print("    ζ  scale/s    b  delay" + "".join(f"{c:>14}" for c in columns))
        rows = results["cases"][noise] = []
        for case, (zeta, scale, gain, delay) in enumerate(CASES):
            counts = Counter()
            for first in range(0, recordings, PIECE):
                piece = case, correlation, seed, first, min(first + PIECE, recordings)
                counts.update((run_case if quick else remembered)(*piece))
            rows.append({"zeta": zeta, "scale": scale, "velocity_gain": gain, "delay": delay})
            rows[-1] |= counts
            cells = (f"{100 * counts[c] / recordings:.1f}" if c in counts else "" for c in columns)
            label = f"{zeta or 'none':>5}{scale:9g}{gain:5g}{delay:7g}"
            print(label + "".join(f"{cell:>14}" for cell in cells), flush=True)
        results["criteria"][noise] = list(criteria(rows, recordings))
        for check in results["criteria"][noise]:
            outcome = "passes" if check["passed"] else "FAILS"
            print(f"  {check['criterion']}: {check['rate']:.1%}, {outcome}")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--recordings", type=int, default=200)
    harness.save("calibration", run(**vars(parser.parse_args())))
