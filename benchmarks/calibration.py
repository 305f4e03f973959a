"""Are the comparison's verdicts, and its intervals and `fit`'s, right as often as they claim?

Each case is one system in one kind of noise, recorded many times, or pooled in many studies.
The true responses come from SciPy. Finished pieces are kept, so an interrupted run resumes.

    python -m benchmarks.calibration [--seed 4] [--recordings 200]
"""

import argparse
import functools
import hashlib
import inspect
import json
from collections import Counter
from pathlib import Path

import numpy as np
from scipy import integrate, signal

import pcdyn as pc
from benchmarks import harness
from pcdyn.core.files import atomic_write
from pcdyn.inertia.pooling import pool

TIME, ON, OFF, DELAY = np.arange(800) * 0.05, 4.0, 22.0, 0.33
STIMULUS = (TIME >= ON) & (TIME < OFF)
SIZE = 0.05  # The noise's standard deviation, as a share of the step.
SEED = 4
PIECE = 25  # Recordings that are run and saved together.
NOISES = "white", "AR(1)", "drift", "1/f", "hum", "low-pass", "Poisson"
RATE = 20  # Samples in a time scale.
MASSIVE = {"mass": 1.0, "friction": 0.8, "damping_ratio": 0.4}
# Each truth has the model that describes it, if any, and the values that its intervals should hold.
TRUTHS = {
    "massless": ("massless", {"friction": 1.0}),
    "ζ = 0.4": ("massive", MASSIVE),
    "loop": ("delayed", {"friction": 1.0, "loop_delay": 1.05, "loop_share": 0.92}),
    "ζ = 3": ("massive", {"mass": 1.0, "friction": 6.0, "damping_ratio": 3.0}),
    "ζ = 1.5": ("massive", {"mass": 1.0, "friction": 3.0, "damping_ratio": 1.5}),
    "ζ = 0.4, no delay": ("massive", MASSIVE),
    # Two real poles and a zero are exactly an overdamped mass under the mixed readout.
    "two layers": ("massive", {"mass": 1.0, "friction": 3.0, "damping_ratio": 1.5}),
    "AC-coupled": ("massive", {"mass": 30.0, "friction": 31.0, "damping_ratio": 31 / 120**0.5}),
    "top of four": (None, {}),
    "four equal stages": (None, {}),
    "AC-coupled, stated": ("massless", {"friction": 1.0}),
    "causal low-pass": ("massless", {"friction": 0.25}),
    "decimated": ("massless", {"friction": 0.06}),
}
DEEPER = "two layers", "AC-coupled", "top of four", "four equal stages"
COUPLING = 1 / (2 * np.pi * 30)  # The cutoff of a coupling whose time constant is 30.
# What the comparison is told, as a file would tell it.
STATED = {
    "AC-coupled, stated": {"highpass": pc.HighPass(COUPLING, "unknown")},
    "causal low-pass": {"lowpass": pc.LowPass(1.0, "unknown")},
    "decimated": {"lowpass": pc.LowPass(6.0, "butterworth")},
}
CASES = [(truth, noise) for truth in ("fit", "massless", "ζ = 0.4") for noise in NOISES]
CASES += [("ζ = 3", "white"), ("loop", "white"), ("loop", "drift")]
CASES += [(truth, noise) for truth in DEEPER for noise in ("white", "drift")]
CASES += [(truth, "white") for truth in STATED]
CASES += [("massless", "FIR"), ("ζ = 0.4", "FIR")]
POOLED = [("massless", "white"), ("massless", "AR(1)"), ("ζ = 0.4", "AR(1)")]
POOLED += [(x, "white") for x in ("ζ = 0.4, no delay", "ζ = 1.5", "ζ = 3", "loop", "top of four")]
SUBJECTS = 6, 16  # In a study.
SPREAD = 0.15  # Between subjects, the standard deviation of the logs of their time scales.
VERDICTS = "massive", "massive-or-delayed", "massive-or-deeper", "delayed", "massless", "undecided"
AGES = np.arange(64_000) / 1000


def fine_step_response(values):
    """The response to a step at time 0, at the `AGES`."""
    if "loop_delay" not in values:
        lags = np.trim_zeros([values.get("mass", 0), values["friction"], 1])
        return signal.step(([1], lags), T=AGES)[1]
    share, step = values["loop_share"], np.zeros(1)
    leg = AGES[: round(1000 * values["loop_delay"]) + 1]
    past = 0 * leg
    while len(step) < len(AGES):  # Each leg is driven by the one before it.
        drive = np.exp((1 - share) * leg / values["friction"]) * (1 - share * past)
        rise = integrate.cumulative_simpson(drive / values["friction"], x=leg, initial=0)
        past = (step[-1] + rise) * np.exp(-(1 - share) * leg / values["friction"])
        step = np.r_[step, past[1:]]
    return step[: len(AGES)]


def step_response(values):
    return np.interp(TIME - DELAY, AGES, fine_step_response(values))


def massless_layers(count, read, friction=1.0):
    """One layer's response to a step, in a hierarchy of massless layers with a free top."""
    stiffness = 2 * np.eye(count) - np.eye(count, k=1) - np.eye(count, k=-1)
    stiffness[-1, -1] = 1
    layers = np.eye(count)
    system = -stiffness / friction, layers[:, :1] / friction, layers[read, None], 0
    return signal.step(system, T=AGES)[1]


@functools.cache
def true_step_response(truth):
    match truth:
        case "two layers":
            return massless_layers(2, read=0)
        case "top of four":
            return massless_layers(4, read=3, friction=0.25)
        case "four equal stages":
            return signal.step(([], [-2] * 4, 2**4), T=AGES)[1]
        case "AC-coupled" | "AC-coupled, stated":
            return signal.step(([30, 0], [30, 31, 1]), T=AGES)[1]
        case _:
            return fine_step_response(TRUTHS[truth][1])


def driven(step, stimulus):
    """The response to any stimulus."""
    return np.convolve(np.diff(1.0 * stimulus, prepend=0), step)[: len(TIME)]


def clean_response(truth, scale=1.0, delay=DELAY):
    """The response to the pulse, for a subject whose time scales are `scale` times as long."""
    fine = np.arange(50 * len(TIME)) / (50 * RATE)
    step = true_step_response(truth)
    on, off = (np.interp((fine - edge - delay) / scale, AGES, step) for edge in (ON, OFF))
    response = on - off
    if truth in ("causal low-pass", "decimated"):
        sections = signal.butter(4, STATED[truth]["lowpass"].cutoff, fs=50 * RATE, output="sos")
        apply = signal.sosfiltfilt if truth == "decimated" else signal.sosfilt
        response = apply(sections, response)
    return response[::50]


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
        case "FIR":  # As sharp as MNE's default filter.
            errors = np.convolve(shocks, signal.firwin(331, 45, fs=1000))[n : 2 * n]
            errors /= errors.std()
        case _:  # Counts: 80 in a bin at rest, and 400 more for the step.
            expected = ((clean + 0.2) / SIZE**2).clip(1)
            errors = (random.poisson(expected) - expected) * SIZE
    return clean + SIZE * errors


def is_wrong(result, truth):
    """Whether the verdict rules out the true model, or says that a response rings that does not."""
    if result.verdict == "undecided":
        return False
    if truth in DEEPER:
        return result.verdict not in ("massive-or-deeper", "massless")
    match TRUTHS[truth][0]:
        case "massless":
            return result.verdict != "massless"
        case "delayed":
            return not (result.verdict == "delayed" or result.loop_remains)
        case _:
            claims_ringing = result.verdict in VERDICTS[:2]
            is_overdamped = TRUTHS[truth][1]["damping_ratio"] >= 1
            return result.verdict in ("delayed", "massless") or (claims_ringing and is_overdamped)


def verdict_counts(result, truth):
    wrong = is_wrong(result, truth)
    return {result.verdict: 1, "wrong": int(wrong), "poor_fit": int(result.poor_fit)}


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
            response = recorded(clean_response(truth), noise, random)
            result = pc.compare(TIME, STIMULUS, response, **STATED.get(truth, {}))
            counts.update(verdict_counts(result, truth))
            intervals = result.fits[model].intervals if model else {}
        for name, value in values.items():
            counts[name] += bool(intervals[name][0] <= value <= intervals[name][1])
    return {name: int(count) for name, count in counts.items()}


def true_delay(truth):
    return 0.0 if truth.endswith("no delay") else DELAY


def subject(truth, noise, random):
    """One subject's comparison. Their geometric mean time scale and mean delay are the truth's."""
    scale = np.exp(SPREAD * random.normal())
    delay = true_delay(truth) * (1 + SPREAD * random.normal())
    response = recorded(clean_response(truth, scale, delay), noise, random)
    return pc.compare(TIME, STIMULUS, response)


def run_pooled(truth, noise, seed, recordings):
    """The counts of `run_case` for each size of study, whose subjects come from one population.

    Each study is a fair sample, but studies overlap, so the rates are less exact than their number.
    """
    random = np.random.default_rng([seed, len(CASES) + POOLED.index((truth, noise))])
    population = [subject(truth, noise, random) for _ in range(max(recordings, *SUBJECTS))]
    return {size: pooled_counts(population, truth, size, recordings, random) for size in SUBJECTS}


def pooled_counts(population, truth, size, studies, random):
    model, values = TRUTHS[truth]
    wanted = {name: (model, name, value) for name, value in values.items()}
    if model:
        wanted["delay"] = model, "delay", true_delay(truth)
    if model == "massless":  # The massive model holds this truth too.
        wanted["massive friction"] = "massive", "friction", values["friction"]
        wanted["massive delay"] = "massive", "delay", DELAY
    counts = Counter()
    for _ in range(studies):
        chosen = random.choice(len(population), size, replace=False)
        result = pool({str(n): population[n] for n in chosen})
        counts.update(verdict_counts(result, truth))
        for label, (fit, name, value) in wanted.items():
            low, high = result.intervals[fit][name]
            counts[label] += bool(low <= value <= high)
    return dict(counts)


def remembered(function, *arguments):
    """The function's result, read from disk if this code has already run it."""
    package = Path(pc.__file__).parent
    sources = [Path(__file__), Path(inspect.getfile(function)), package / "io/filters.py"]
    sources += sorted(package.glob("inertia/*.py"))
    sources += sorted(package.glob("evoked/*.py"))
    sources += sorted(package.glob("fitting/**/*.py"))
    call = function.__name__, arguments, [source.read_bytes() for source in sources]
    key = hashlib.sha256(repr(call).encode())
    path = harness.CACHE / "calibration" / f"{key.hexdigest()[:16]}.json"
    if not path.exists():
        counts = function(*arguments)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(counts).encode())
    return json.loads(path.read_text())


def reported(truth, noise, counts, recordings):
    """A case's rates in % and the targets that they miss, which it also prints."""
    covered = {name: 100 * count / recordings for name, count in counts.items()}
    verdicts = {name: covered.pop(name, 0) for name in VERDICTS}
    wrong = covered.pop("wrong", 0)
    poor_fit = covered.pop("poor_fit", 0)
    missed = [name for name, rate in covered.items() if not 90 <= rate <= 98]
    missed += ["wrong verdicts"] * (wrong > 5)
    if truth.startswith("ζ = 0.4") and verdicts["massive"] + verdicts["massive-or-delayed"] < 95:
        missed.append("power")
    row = {"truth": truth, "noise": noise, "covered": covered, "missed": missed}
    if truth != "fit":
        row |= {"verdicts": verdicts, "wrong": wrong, "poor_fit": poor_fit}
    covers, gives = (" / ".join(map("{:g}".format, x.values())) for x in (covered, verdicts))
    outcome = f"FAILS: {', '.join(missed)}" if missed else "passes"
    print(f"{truth:19}{noise:9}{wrong:4g}  {covers:28}{gives:36}{outcome}", flush=True)
    return row


def run(quick: bool = False, seed: int = SEED, recordings: int = 200) -> dict:
    recordings = 2 if quick else recordings
    call = (lambda function, *arguments: function(*arguments)) if quick else remembered
    print(f"% of {recordings}: wrong; covered; {' / '.join(VERDICTS)}")
    rows = []
    for truth, noise in CASES[::7] if quick else CASES:
        counts = Counter()
        for first in range(0, recordings, PIECE):
            counts.update(call(run_case, truth, noise, seed, first, min(first + PIECE, recordings)))
        rows.append(reported(truth, noise, counts, recordings))
    print(f"Pooled, over {' and then '.join(map(str, SUBJECTS))} subjects")
    pooled = []
    for truth, noise in POOLED[:1] if quick else POOLED:
        for size, counts in call(run_pooled, truth, noise, seed, recordings).items():
            pooled.append({"subjects": int(size)} | reported(truth, noise, counts, recordings))
    return {"seed": seed, "recordings": recordings, "cases": rows, "pooled": pooled}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--recordings", type=int, default=200)
    harness.save("calibration", run(**vars(parser.parse_args())))
