"""The accuracy of spiking networks that are trained with surrogate gradients and an optax loop.

    python -m benchmarks.spiking_accuracy [NMNIST_FOLDER] [--fashion FOLDER] [--validate]

Fashion-MNIST is coded as latencies. Perez-Nieves and Goodman (2021) reach 82.4 % with the same
sizes of layer in 100 epochs, and the target is to do so in 10.

NMNIST_FOLDER holds a folder of .bin files for each digit. In the order of their names, the first 40
of each are for training, the next 10 for validation, and the next 10 for the test. The settings
were chosen with `--validate`, which uses seed 0 and reads no test file. The recorded runs learn
from the first 50, and are tested once, after their last epoch.

Times are printed and not saved. They include compiling, and making each batch's `Events`.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax

import pcdyn as pc
from benchmarks import harness
from benchmarks import training_tasks as tasks

FASHION_SEED = 1
FASHION_EPOCHS = 10
FASHION_TARGET = 0.824
FASHION_TEST_BATCH = 250  # It divides the number of test images.
QUICK_IMAGES = 1000

SIDE = 34
NMNIST = tasks.Network(sizes=(2 * SIDE**2, 200, 10), gains=(1.0, 0.5), steps=60, dt=5.0, tau=50.0)
NMNIST_SEEDS = (1, 2, 3)
NMNIST_EPOCHS = 30
NMNIST_BATCH = 25
NMNIST_RATE = 2e-3
MAX_SHIFT = 2  # Pixels by which a training recording is moved, along each axis.
# Where each part ends, among a digit's files.
TRAINING_END = 40
VALIDATION_END = 50
TEST_END = 60
US_PER_MS = 1000


def train_on_fashion(folder, seed, quick):
    images, labels = tasks.read_fashion(folder, "train")
    test_images, test_labels = tasks.read_fashion(folder, "t10k")
    if quick:
        images = images[:QUICK_IMAGES]
        test_images = test_images[:QUICK_IMAGES]
        test_labels = test_labels[:QUICK_IMAGES]
    test_parts = np.split(test_images, len(test_images) // FASHION_TEST_BATCH)
    test_batches = [tasks.pixel_events(part) for part in test_parts]

    print(f"Fashion-MNIST, seed {seed}. The target is {FASHION_TARGET:.1%}.")
    learner = tasks.Learner(tasks.FASHION, optax.adam(tasks.FASHION_RATE), seed)
    rng = np.random.default_rng(seed)
    accuracies = []
    for epoch in range(1 if quick else FASHION_EPOCHS):
        start = time.perf_counter()
        tasks.learn_fashion_epoch(learner, images, labels, rng)
        seconds = time.perf_counter() - start

        guesses = np.concatenate([learner.classify(batch) for batch in test_batches])
        accuracies.append(float(np.mean(guesses == test_labels)))
        print(f"  epoch {epoch + 1:2}: {accuracies[-1]:.2%}, {seconds:.1f} s", flush=True)

    share = learner.firing_share(test_batches[0])
    print(f"  {share:.2%} of hidden cells fire in a step.")
    return {"seed": seed, "target": FASHION_TARGET, "accuracy": accuracies, "firing_share": share}


class Digits(NamedTuple):
    """Recordings, as the structured arrays of `pc.read_events`, and the digit that each shows."""

    recordings: list[np.ndarray]
    labels: np.ndarray


def read_digits(folder, begin, end):
    """The files from `begin` to `end` of each digit."""
    recordings = []
    labels = []
    for digit in range(NMNIST.sizes[-1]):
        files = sorted((Path(folder) / str(digit)).glob("*.bin"))
        if len(files) < end:
            raise ValueError(f"{folder} has {len(files)} files of the digit {digit}, not {end}.")
        recordings += [pc.read_events(file).to_array() for file in files[begin:end]]
        labels += [digit] * (end - begin)
    return Digits(recordings, np.array(labels, np.int32))


def camera_events(recordings, shifts, capacity=None):
    """A batch of recordings, each moved by its (down, right) shift and cut to the frame."""
    times = []
    channels = []
    for events, (down, right) in zip(recordings, shifts, strict=True):
        y = events["y"].astype(int) + down
        x = events["x"].astype(int) + right
        is_inside = (y >= 0) & (y < SIDE) & (x >= 0) & (x < SIDE)
        channel = 2 * (y * SIDE + x) + ~events["on"]
        times.append(events["t"][is_inside] / US_PER_MS)
        channels.append(channel[is_inside])
    return pc.Events.batch(times, channels, NMNIST.sizes[0], capacity)


def train_on_digits(training, held_out, seed, epochs):
    start = time.perf_counter()
    count = len(training.labels)
    schedule = optax.cosine_decay_schedule(NMNIST_RATE, epochs * (count // NMNIST_BATCH))
    learner = tasks.Learner(NMNIST, optax.adam(schedule), seed)
    rng = np.random.default_rng(seed)
    # With room for the longest recording, every batch shares one compiled update.
    capacity = max(map(len, training.recordings))
    for _ in range(epochs):
        for rows in tasks.shuffled_batches(count, NMNIST_BATCH, rng):
            shifts = rng.integers(-MAX_SHIFT, MAX_SHIFT, (len(rows), 2), endpoint=True)
            inputs = camera_events([training.recordings[row] for row in rows], shifts, capacity)
            learner.learn(inputs, training.labels[rows])
    jax.block_until_ready(learner.weights)
    seconds = time.perf_counter() - start

    inputs = camera_events(held_out.recordings, np.zeros((len(held_out.labels), 2), int))
    accuracy = float(np.mean(learner.classify(inputs) == held_out.labels))
    share = learner.firing_share(inputs)
    print(f"  seed {seed}: {accuracy:.0%}, {seconds:.1f} s, {share:.2%} firing", flush=True)
    return {"seed": seed, "accuracy": accuracy, "firing_share": share}


def train_on_nmnist(folder, validate, quick):
    # A quick run is no measurement, so it too leaves the test files alone.
    if validate or quick:
        training = read_digits(folder, 0, TRAINING_END)
        held_out = read_digits(folder, TRAINING_END, VALIDATION_END)
        seeds = (0,)
    else:
        training = read_digits(folder, 0, VALIDATION_END)
        held_out = read_digits(folder, VALIDATION_END, TEST_END)
        seeds = NMNIST_SEEDS

    sizes = {"training_files": len(training.labels), "held_out_files": len(held_out.labels)}
    print(f"N-MNIST: {len(training.labels)} files to learn from, {len(held_out.labels)} held out.")
    epochs = 1 if quick else NMNIST_EPOCHS
    runs = [train_on_digits(training, held_out, seed, epochs) for seed in seeds]
    mean = float(np.mean([x["accuracy"] for x in runs]))
    return {**sizes, "epochs": epochs, "mean_accuracy": mean, "runs": runs}


def run(quick=False, folder=None, fashion=tasks.FASHION_FOLDER):
    # A part whose data are absent keeps its saved results.
    results = harness.saved("spiking_accuracy")
    if tasks.has_fashion(fashion):
        results["fashion"] = train_on_fashion(fashion, 0 if quick else FASHION_SEED, quick)
    if folder is None:
        print("Skipped N-MNIST: give the folder of its recordings.")
    else:
        results["nmnist"] = train_on_nmnist(folder, validate=False, quick=quick)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="N-MNIST's folder")
    parser.add_argument("--fashion", default=tasks.FASHION_FOLDER, help="Fashion-MNIST's folder")
    parser.add_argument("--validate", action="store_true", help="try N-MNIST's settings only")
    options = parser.parse_args()
    if not options.validate:
        harness.run_benchmark("spiking_accuracy", vars(options))
    elif options.folder is None:
        parser.error("--validate needs N-MNIST's folder")
    else:
        train_on_nmnist(options.folder, validate=True, quick=False)
