"""Are the comparison's verdicts, and its intervals and `fit`'s, right as often as they claim?

Each case is one system in one kind of noise, recorded many times. The true responses come from
SciPy. Finished pieces are kept, so an interrupted run resumes.

    python -m benchmarks.calibration [--seed 3] [--recordings 200]
"""

import argparse
import functools
import hashlib
import json
from collections import Counter
from pathlib import Path

import numpy as np
from scipy import integrate, signal

import pcdyn as pc
from benchmarks import harness
from pcdyn.core.files import atomic_write

TIME, ON, OFF, DELAY = np.arange(800) * 0.05, 4.0, 22.0, 0.33
STIMULUS = (TIME >= ON) & (TIME < OFF)
SIZE = 0.05  # The noise's standard deviation, as a share of the step.
PIECE = 25  # Recordings that are run and saved together.
NOISES = "white", "AR(1)", "drift", "1/f", "hum", "low-pass", "Poisson"
TRUTHS = {
    "massless": ("massless", {"friction": 1.0}),
    "ζ = 0.4": ("massive", {"mass": 1.0, "friction": 0.8, "damping_ratio": 0.4}),
    "loop": ("delayed", {"friction": 1.0, "loop_delay": 1.05, "loop_share": 0.92}),
    "ζ = 3": ("massive", {"mass": 1.0, "friction": 6.0, "damping_ratio": 3.0}),
}
CASES = [(truth, noise) for truth in ("fit", "massless", "ζ = 0.4") for noise in NOISES]
CASES += [("ζ = 3", "white"), ("loop", "white"), ("loop", "drift")]
VERDICTS = "massive", "massive-or-delayed", "delayed", "massless", "undecided"


def step_response(values):
    """The response to a step at time 0, from a grid of a thousandth."""
    ages = np.arange(42_000) / 1000
    if "loop_delay" in values:
        share, step = values["loop_share"], np.zeros(1)
        leg = ages[: round(1000 * values["loop_delay"]) + 1]
        past = 0 * leg
        while len(step) < len(ages):  # Each leg is driven by the one before it.
            drive = np.exp((1 - share) * leg / values["friction"]) * (1 - share * past)
            rise = integrate.cumulative_simpson(drive / values["friction"], x=leg, initial=0)
            past = (step[-1] + rise) * np.exp(-(1 - share) * leg / values["friction"])
            step = np.r_[step, past[1:]]
    else:
        lags = np.trim_zeros([values.get("mass", 0), values["friction"], 1])
        step = signal.step(([1], lags), T=ages)[1]
    return np.interp(TIME - DELAY, ages, step[: len(ages)])


def driven(step, stimulus):
    """The response to any stimulus."""
    return np.convolve(np.diff(1.0 * stimulus, prepend=0), step)[: len(TIME)]


@functools.cache
def clean_response(truth):
    return driven(step_response(TRUTHS[truth][1]), STIMULUS)


def recorded(clean, noise, random):
    """One recording. Frequencies in Hz are for a sampling rate of 1 kHz."""
    n = len(clean)
    white, shocks = random.standard_normal(n), random.standard_normal(4 * n)
    match noise:
        case "white":
            errors = white
        case "AR(1)":
            errors = signal.lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], shocks)[-n:]
        case "drift":
            walk = np.cumsum(shocks[:n])
            errors = 0.8 * white + 0.6 * (walk - walk.mean()) / walk.std()
        case "1/f":
            frequencies = np.r_[np.inf, np.fft.rfftfreq(4 * n)[1:]]
            errors = np.fft.irfft(np.fft.rfft(shocks) / np.sqrt(frequencies))[:n]
            errors /= errors.std()
        case "hum":  # The mains and its third harmonic.
            hertz = random.choice([50, 60]) * random.uniform(0.998, 1.002)
            turns = np.outer([1, 3], np.arange(n) * hertz / 1000) + random.random((2, 1))
            errors = 0.6 * white + [1.08, 0.33] @ np.sin(2 * np.pi * turns)
        case "low-pass":
            errors = signal.sosfiltfilt(signal.butter(4, 50, fs=1000, output="sos"), shocks)
            errors = errors[n : 2 * n] / errors.std()
        case _:  # Counts: 80 in a bin at rest, and 400 more for the step.
            expected = ((clean + 0.2) / SIZE**2).clip(1)
            errors = (random.poisson(expected) - expected) * SIZE
    return clean + SIZE * errors


def run_case(truth, noise, seed, first, last):
    """How often each verdict was given or was wrong, and how often each interval held the truth."""
    counts, case = Counter(), CASES.index((truth, noise))
    model, values = TRUTHS["ζ = 0.4" if truth == "fit" else truth]
    for number in range(first, last):
        random = np.random.default_rng([seed, case, number])
        if truth == "fit":
            guess, free = pc.Hierarchy(u1=pc.Massive(0.7, 1.2)), ["*.mass", "*.friction"]
            observed = {"u1.state": recorded(clean_response("ζ = 0.4"), noise, random)}
            step = pc.Step(on=ON + DELAY, off=OFF + DELAY)
            fit = pc.fit(guess, step, TIME, observed, free=[*free, "gain", "offset"])
            intervals = {name: fit.intervals[f"u1.{name}"] for name in values}
        else:
            result = pc.compare(TIME, STIMULUS, recorded(clean_response(truth), noise, random))
            counts[result.verdict] += 1
            counts["wrong"] += result.verdict != "undecided" and model not in result.verdict
            counts["poor_fit"] += result.poor_fit
            intervals = result.fits[model].intervals
        for name, value in values.items():
            counts[name] += bool(intervals[name][0] <= value <= intervals[name][1])
    return {name: int(count) for name, count in counts.items()}


def remembered(*arguments):
    """`run_case`, read from disk if this code has already run it."""
    package = Path(pc.__file__).parent
    sources = [Path(__file__), *sorted(package.glob("inertia/*.py"))]
    sources += sorted(package.glob("fitting/*.py"))
    key = hashlib.sha256(repr((arguments, [s.read_bytes() for s in sources])).encode())
    path = harness.CACHE / "calibration" / f"{key.hexdigest()[:16]}.json"
    if not path.exists():
        counts = run_case(*arguments)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(counts).encode())
    return json.loads(path.read_text())


def run(quick: bool = False, seed: int = 3, recordings: int = 200) -> dict:
    recordings, rows = 2 if quick else recordings, []
    print(f"% of {recordings}: wrong; covered; {' / '.join(VERDICTS)}")
    for truth, noise in CASES[::7] if quick else CASES:
        counts = Counter()
        for first in range(0, recordings, PIECE):
            piece = truth, noise, seed, first, min(first + PIECE, recordings)
            counts.update((run_case if quick else remembered)(*piece))
        share = {name: 100 * count / recordings for name, count in counts.items()}
        covered = {name: share[name] for name in TRUTHS.get(truth, TRUTHS["ζ = 0.4"])[1]}
        verdicts, wrong = {name: share.get(name, 0) for name in VERDICTS}, share.get("wrong", 0)
        missed = [name for name, rate in covered.items() if not 90 <= rate <= 98]
        missed += ["wrong verdicts"] * (wrong > 5)
        if truth == "ζ = 0.4" and verdicts["massive"] + verdicts["massive-or-delayed"] < 95:
            missed.append("power")
        rows.append({"truth": truth, "noise": noise, "covered": covered, "missed": missed})
        if truth != "fit":
            rows[-1] |= {"verdicts": verdicts, "wrong": wrong, "poor_fit": share["poor_fit"]}
        covers, gives = (" / ".join(map("{:g}".format, x.values())) for x in (covered, verdicts))
        outcome = f"FAILS: {', '.join(missed)}" if missed else "passes"
        print(f"{truth:9}{noise:9}{wrong:4g}  {covers:20}{gives:30}{outcome}", flush=True)
    return {"seed": seed, "recordings": recordings, "cases": rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--recordings", type=int, default=200)
    harness.save("calibration", run(**vars(parser.parse_args())))
