"""The paper-size column while it learns: speed against real time, and peak memory.

    python -m benchmarks.event_camera [RECORDING WIDTHxHEIGHT]

It learns from photographs at 400,000 events a second and, if one is given, from a recording that
is downsampled and cropped to 66 × 66. Each case runs `pcdyn.train` in a process of its own.
"""

import json
import sys
import time

import numpy as np

import pcdyn as pc
from benchmarks import harness

SIDE, RATE = 66, 400_000


def photographs(seconds):
    """Events of drifting photographs, thinned at random to the rate."""
    camera = pc.studies.Camera((SIDE, SIDE), threshold=0.06)
    film = pc.studies.drifting_photographs(round(seconds * 1000 / camera.duration), camera)
    times = np.asarray(film.times(), float)
    chosen = np.random.default_rng(0).choice(np.isfinite(times).sum(), round(RATE * seconds), False)
    chosen.sort()
    y, x, off = np.unravel_index(np.asarray(film.channels)[chosen], (SIDE, SIDE, 2))
    return np.rec.fromarrays([(times[chosen] * 1000).astype(int), x, y, 1 - off], names="t,x,y,p")


def measure(source, **reading):
    """Train for two passes in each phase. The first compiles, and the second is timed."""
    facts = pc.read_events(source, **reading).summary()
    seconds = (facts["last_us"] - facts["first_us"]) / 1e6
    start, reached = time.perf_counter(), {}

    def note(done, total):
        reached.setdefault(done, time.perf_counter())

    column = pc.train(source, column="paper", epochs=2, progress=note, **reading).column
    pc.encode(column, source, controls="none", **reading)
    before = time.perf_counter()
    spikes = pc.encode(column, source, controls="none", **reading).summary()["spikes"]
    return {
        "events_per_second": facts["events"] / seconds,
        "recording_seconds": seconds,
        "features": (reached[2] - reached[1]) / seconds,
        "inhibition": (reached[4] - reached[3]) / seconds,
        "encoding": (time.perf_counter() - before) / seconds,
        "whole_training_seconds": reached[4] - start,
        "spikes": spikes,
    }


def case(name, *arguments):
    if name == "photographs":
        return measure(photographs(float(arguments[0])), sensor=(SIDE, SIDE))
    path, sensor = arguments
    height, width = pc.read_events(path, sensor=sensor).sensor
    factor = min(height, width) // SIDE
    side = factor * SIDE
    crop = ((height - side) // 2, (width - side) // 2, side, side)
    return measure(path, sensor=sensor, crop=crop, downsample=factor)


def run(quick=False, recording=None, sensor=None):
    cases = {"photographs": [1.0 if quick else 5.0]}
    if recording is not None:
        cases["recording"] = [recording, sensor]
    results = {}
    print("Seconds of work per second of recording")
    print(f"{'':<12}{'events/s':>12}{'features':>10}{'inhibition':>12}{'encoding':>10}{'MB':>7}")
    for name, arguments in cases.items():
        command = [sys.executable, "-m", "benchmarks.event_camera", "--case", name, *arguments]
        results[name] = x = harness.run_process(command)
        print(
            f"{name:<12}{x['events_per_second']:>12,.0f}{x['features']:>10.2f}"
            f"{x['inhibition']:>12.2f}{x['encoding']:>10.2f}{x['peak_mb']:>7.0f}"
        )
    return results


if __name__ == "__main__":
    if sys.argv[1:2] == ["--case"]:
        print(json.dumps(case(*sys.argv[2:])))
    else:
        harness.save("event_camera", run(False, *sys.argv[1:]))
