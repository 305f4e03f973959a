"""Train a PCL column on an event recording, and show its kernels and the spikes that it saves.

    python examples/event_camera.py [RECORDING [WIDTHxHEIGHT]]

Without a recording, it films drifting photographs with a simulated camera.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

SENSOR = (16, 16)


def film(sequences, seed):
    """Simulated events as a structured array, which is what tonic and faery give too."""
    camera = pc.studies.Camera(SENSOR, threshold=0.08)
    events = pc.studies.drifting_photographs(sequences, camera, blur=1, surround=2, seed=seed)
    real = np.isfinite(times := np.asarray(events.times(), float))
    y, x, off = np.unravel_index(np.asarray(events.channels)[real], (*SENSOR, 2))
    return np.rec.fromarrays([(1000 * times[real]).astype(int), x, y, 1 - off], names="t,x,y,p")


def main(quick=False, recording=None, sensor=None):
    if recording is None:
        learn, test, sensor = film(60 if quick else 1500, 0), film(10 if quick else 100, 1), SENSOR
        column = pc.column(sensor=SENSOR)
        rate = "input_simple.rule.rate"
        column = pc.replace(column, {rate: 50 * pc.parameters(column)[rate]})
    else:
        learn, test, column = recording, recording, "auto"

    done = pc.train(learn, column=column, sensor=sensor)
    encoding = pc.encode(done.column, test, sensor=sensor, downsample=done.downsample)
    counts = {"With it": encoding.counts, "Without": encoding.controls["without"]}
    spikes = {key: x["simple"].sum() for key, x in counts.items()}
    print(f"Simple-cell spikes: {spikes['With it']:,} with the learned inhibition, ", end="")
    print(f"and {spikes['Without']:,} without.")

    with pc.plot.styled():
        figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.5), width_ratios=[2, 1])
        pc.plot.kernels(done.column.kernels("input_simple"), left, columns=8)
        left.set_title("Input kernels, ON minus OFF")
        right.bar(list(spikes), list(spikes.values()))
        right.set(title="Learned inhibition", ylabel="Simple-cell spikes")
        figure.savefig("event_camera.png", dpi=120)
    return spikes


if __name__ == "__main__":
    main(False, *sys.argv[1:])
