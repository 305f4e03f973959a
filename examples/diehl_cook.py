"""Digits learned without labels (Diehl and Cook 2015, Front Comput Neurosci 9:99).

Units are mV and ms, and conductances are multiples of the leak. Pixels fire as Poisson trains, and
their synapses learn by STDP. A cell that fires inhibits all others, and raises its own threshold
for hours, so that the cells share the digits out. Labels serve only to name the cells afterwards.

The numbers are those of Brian 2's example Diehl_Cook_2015, by Björn Lindqvist, which has 400 cells
and MNIST. Here 100 cells see scikit-learn's digits, enlarged to MNIST's size. Inputs have no
delays, weights are normalised at each spike, and a digit that draws too few spikes comes again at
the end of the epoch and not at once. Some cells learn no clear digit.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import zoom
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pcdyn as pc

SIDE = 28
SHOWN_FOR = 350.0
PERIOD = 500.0
MAX_RATE_HZ = 63.75
MIN_SPIKES = 5


class Homeostatic(pc.IntegrateAndFire):
    """Each spike raises its threshold by way of theta, and makes it wait 50 ms for the next."""

    learned = ("theta",)

    def initial_flow(self):
        return super().initial_flow() | {"theta": 20.0, "wait": 0.0}

    def vector_field(self, flow, current):
        own = {"theta": -flow["theta"] / 1e7, "wait": -1.0}
        return super().vector_field(flow, current) | own

    def above_threshold(self, flow):
        # As the first theta is 20, v_threshold is the first threshold.
        distance = super().above_threshold(flow) - (flow["theta"] - 20)
        return jnp.where(flow["wait"] > 0, -1.0, distance)

    def reset(self, flow):
        return super().reset(flow) | {"theta": flow["theta"] + 0.05, "wait": 50.0}


class Triplet(pc.AbstractRule):
    def pre_traces(self):
        return {"pre": pc.Trace(tau=20.0, nearest=True)}

    def post_traces(self):
        return {"fast": pc.Trace(tau=20.0, nearest=True), "slow": pc.Trace(tau=40.0, nearest=True)}

    def on_pre(self, synapse):
        return {"change": -0.0001 * synapse.fast}

    def on_post(self, synapse):
        return {"change": 0.01 * synapse.pre * synapse.slow}

    def largest_weight(self):
        return 1.0


def network(size, rng):
    ampa = {"synapse": "conductance", "tau": 1, "reversal": 0}
    gaba = {"synapse": "conductance", "tau": 2, "reversal": -100}
    all_others = ~np.eye(size, dtype=bool)
    circuit = pc.Circuit(
        pixels=pc.SpikeSource(SIDE**2),
        cells=Homeostatic(
            size, tau=100, capacitance=100, v_rest=-65, v_threshold=-52, refractory=5.0
        ),
        interneurons=pc.IntegrateAndFire(
            size, tau=10, capacitance=10, v_rest=-60, v_threshold=-40, v_reset=-45, refractory=2.0
        ),
        see=pc.Projection(
            "pixels",
            "cells",
            weight=rng.uniform(0.003, 0.303, (size, SIDE**2)),
            rule=Triplet(),
            incoming_total=78.0,
            **ampa,
        ),
        excite=pc.Projection(
            "cells", "interneurons", weight=10.4, connectivity=pc.OneToOne(), **ampa
        ),
        inhibit=pc.Projection("interneurons", "cells", weight=17, connectivity=all_others, **gaba),
    )
    return circuit.normalised()


def enlarged_digits():
    """Images between 0 and 1, which fill the middle 20 × 20 of their pixels as MNIST's do."""
    digits = load_digits()
    images = zoom(digits.images / 16, (1, 2.5, 2.5), order=1)
    images = np.pad(images, [(0, 0), (4, 4), (4, 4)])
    return images.reshape(-1, SIDE**2), digits.target


def show(circuit, images, rng):
    """Show each image and then pause. The run has each cell's spikes for each image."""
    counts = rng.poisson(images * MAX_RATE_HZ * SHOWN_FOR / 1000)
    image, pixel = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), SIDE**2)
    times = PERIOD * image + rng.uniform(0, SHOWN_FOR, len(image))
    pixels = pc.Events(times, pixel, size=SIDE**2)
    until = PERIOD * len(images)
    return pc.simulate(circuit, pixels, until=until, dt=0.5, record="cells.spikes", every=PERIOD)


def respond(circuit, images, rng):
    """Each cell's spikes for each image, and the circuit with what it has learned from them.

    Images that draw too few spikes are shown again, each time brighter.
    """
    counts = np.zeros((len(images), circuit.parts["cells"].size))
    is_missed = np.ones(len(images), bool)
    brightness = 1.0
    while is_missed.any():
        run = show(circuit, brightness * images[is_missed], rng)
        circuit = circuit.learned(run.state)
        counts[is_missed] = run["cells.spikes"]
        is_missed = counts.sum(axis=1) < MIN_SPIKES
        brightness += 0.5
    return counts, circuit


def accuracy_of(counts, labels, test_counts, test_labels):
    """Name each cell after the digit that it fires most for, and let the named groups vote."""
    names = np.argmax([counts[labels == digit].mean(axis=0) for digit in range(10)], axis=0)
    groups = names[:, None] == np.arange(10)
    votes = test_counts @ groups / np.maximum(groups.sum(axis=0), 1)
    return np.mean(votes.argmax(axis=1) == test_labels)


def main(quick=False, seed=0):
    rows, columns, epochs = (3, 20, 1) if quick else (5, 20, 3)
    rng = np.random.default_rng(seed)
    x, x_test, y, y_test = train_test_split(*enlarged_digits(), random_state=0)

    circuit = network(rows * columns, rng)
    for _ in range(epochs):
        _, circuit = respond(circuit, rng.permutation(x), rng)

    trained = circuit.freeze()
    counts, _ = respond(trained, x, rng)
    test_counts, _ = respond(trained, x_test, rng)
    accuracy = accuracy_of(counts, y, test_counts, y_test)
    print(f"Test accuracy: {accuracy:.1%}")

    fields = np.reshape(trained.weights("see"), (rows, columns, SIDE, SIDE))
    with pc.plot.styled():
        figure, axes = plt.subplots(figsize=(8, 2.5))
        axes.imshow(np.vstack([np.hstack(row) for row in fields]), cmap="Greys")
        axes.set_title(f"The weights of {rows * columns} cells: {accuracy:.1%} of test digits")
        axes.set_axis_off()
        figure.savefig("diehl_cook.png", dpi=120)
    return fields, accuracy


if __name__ == "__main__":
    main()
