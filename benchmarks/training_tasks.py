"""The data, networks and training loop that the benchmarks of training through spikes share."""

import gzip
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax

import pcdyn as pc

FASHION_FOLDER = "/usr/share/datasets/fashion-mnist"
"""Where Debian's dataset-fashion-mnist puts the images."""
FASHION_BATCH = 256
FASHION_RATE = 1e-3
TRIANGLE = {"width": 0.2, "scale": 0.3}

# The latency code of Perez-Nieves and Goodman (2021). A pixel is a current into a leaky cell, which
# fires once.
_PIXEL_TAU = 20
_PIXEL_THRESHOLD = 0.2
_IMAGE_HEADER_BYTES = 16
_LABEL_HEADER_BYTES = 8


class Network(NamedTuple):
    """Layers of integrate-and-fire cells, joined by jumps. The last layer does not spike.

    The threshold is 1, and the rest and the reset are 0.

    Attributes:
        sizes: The number of inputs, and then of cells in each layer.
        gains: The SD of each layer's first weights, times the square root of its fan-in.
        steps: The length of a run.
        recurrent_gain: The same gain for weights within each hidden layer, or 0 for none.
        dt: The size of a step, in ms.
        tau: The time constant of every cell, in ms.
    """

    sizes: tuple[int, ...]
    gains: tuple[float, ...]
    steps: int
    recurrent_gain: float = 0.0
    dt: float = 1.0
    tau: float = 10.0

    @property
    def hidden(self):
        """The names of the layers that spike."""
        return [f"layer{index}" for index in range(1, len(self.sizes) - 1)]


FASHION = Network(sizes=(784, 200, 200, 10), gains=(1.0, 1.5, 0.5), steps=100)
RECURRENT = Network(sizes=(600, 320, 12), gains=(2.7, 0.5), steps=150, recurrent_gain=1.0)


def build(network, seed):
    """The circuit, and its first weights by path. Each is a flattened [source, target] matrix."""
    rng = np.random.default_rng(seed)

    def projection(source, target, gain):
        fan_in = network.sizes[source]
        return pc.Projection(
            f"layer{source}",
            f"layer{target}",
            weight=lambda count: rng.normal(0, gain / np.sqrt(fan_in), count),
            sign=None,
            synapse="jump",
            connectivity=pc.AllToAll(self_connections=True),
        )

    last = len(network.sizes) - 1
    members = {"layer0": pc.SpikeSource(network.sizes[0])}
    for index in range(1, last):
        members[f"layer{index}"] = pc.IntegrateAndFire(
            network.sizes[index], tau=network.tau, v_rest=0.0, v_threshold=1.0
        )
        if network.recurrent_gain:
            members[f"within{index}"] = projection(index, index, network.recurrent_gain)
    members[f"layer{last}"] = pc.LeakyIntegrator(network.sizes[last], tau=network.tau)
    for index, gain in enumerate(network.gains, start=1):
        members[f"into{index}"] = projection(index - 1, index, gain)

    circuit = pc.Circuit(**members)
    weights = {path: x for path, x in pc.parameters(circuit).items() if path.endswith(".weight")}
    return circuit, weights


def simulate_batch(network, circuit, inputs, record, **options):
    """A run for each of a batch of inputs."""

    def simulate(one_input):
        until = network.steps * network.dt
        return pc.simulate(circuit, one_input, until=until, dt=network.dt, record=record, **options)

    return jax.vmap(simulate)(inputs)


def logits(network, circuit, inputs, **options):
    """The peak potentials of the last layer, with a row for each input."""
    readout = f"layer{len(network.sizes) - 1}.v"
    return simulate_batch(network, circuit, inputs, readout, **options)[readout].max(axis=1)


def loss_function(network, circuit, **options):
    """The mean cross-entropy, as a function of the weights, a batch of inputs and its labels."""

    def loss(weights, inputs, labels):
        peaks = logits(network, pc.replace(circuit, weights), inputs, **options)
        return optax.softmax_cross_entropy_with_integer_labels(peaks, labels).mean()

    return loss


def firing_share(network, circuit, inputs):
    """The share of hidden cells that fire in a step."""
    paths = [f"{name}.spikes" for name in network.hidden]
    runs = simulate_batch(network, circuit, inputs, paths)
    return float(np.concatenate([runs[path] for path in paths], axis=-1).mean())


def has_fashion(folder):
    """Whether the folder holds Fashion-MNIST. If not, say how to get it."""
    found = (Path(folder) / "t10k-images-idx3-ubyte.gz").exists()
    if not found:
        print(f"Skipped Fashion-MNIST, which is not in {folder}. Install dataset-fashion-mnist.")
    return found


def read_fashion(folder, part):
    """The images of "train" or "t10k", as rows of bytes, and their labels."""

    def read(name, header_bytes):
        data = gzip.decompress((Path(folder) / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    images = read("images-idx3", _IMAGE_HEADER_BYTES).reshape(-1, FASHION.sizes[0])
    labels = read("labels-idx1", _LABEL_HEADER_BYTES).astype(np.int32)
    return images, labels


def latencies(images):
    """The time in ms at which each pixel fires, or infinity if it is too dark to."""
    brightness = np.arange(256) / 255
    fires = brightness > _PIXEL_THRESHOLD
    bright = brightness[fires]
    times = np.full(brightness.shape, np.inf)
    times[fires] = np.floor(_PIXEL_TAU * np.log(bright / (bright - _PIXEL_THRESHOLD)))
    return times[images]


class Learner:
    """A network's weights, and the optimizer that trains them."""

    def __init__(self, network, optimizer, seed):
        self.network = network
        self.circuit, self.weights = build(network, seed)
        self.state = optimizer.init(self.weights)
        loss = loss_function(network, self.circuit, surrogate=pc.Triangle(**TRIANGLE))

        def update(weights, state, inputs, labels):
            gradient = jax.grad(loss)(weights, inputs, labels)
            changes, state = optimizer.update(gradient, state, weights)
            return optax.apply_updates(weights, changes), state

        def classify(weights, inputs):
            return logits(network, pc.replace(self.circuit, weights), inputs).argmax(axis=1)

        self._update = jax.jit(update)
        self._classify = jax.jit(classify)

    def learn(self, inputs, labels):
        self.weights, self.state = self._update(self.weights, self.state, inputs, labels)

    def classify(self, inputs):
        return np.asarray(self._classify(self.weights, inputs))

    def firing_share(self, inputs):
        return firing_share(self.network, pc.replace(self.circuit, self.weights), inputs)


def shuffled_batches(count, size, rng):
    """An epoch's rows. A last, short batch is dropped, since it would compile again."""
    return rng.permutation(count)[: count - count % size].reshape(-1, size)


def pixel_events(images):
    pixels = FASHION.sizes[0]
    return pc.Events.batch(latencies(images), np.arange(pixels), pixels)


def learn_fashion_epoch(learner, images, labels, rng):
    for rows in shuffled_batches(len(images), FASHION_BATCH, rng):
        learner.learn(pixel_events(images[rows]), labels[rows])
    jax.block_until_ready(learner.weights)
