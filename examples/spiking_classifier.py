"""Train a spiking network on scikit-learn's digits, in batches, with a surrogate gradient.

Each pixel spikes once, the earlier the darker it is. Hidden cells pass spikes on to ten that never
fire, and the one with the highest mean potential names the digit. Weights take either sign.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pcdyn as pc

STEPS, HIDDEN, BATCH = 20, 64, 64


def main(quick=False):
    images, labels = load_digits(return_X_y=True)
    latencies = np.where(images > 0, 16 - images, np.inf)
    x, x_test, y, y_test = train_test_split(latencies, labels, random_state=0)

    rng, signed = np.random.default_rng(0), {"synapse": "jump", "sign": None}
    circuit = pc.Circuit(
        pixels=pc.SpikeSource(64),
        hidden=pc.IntegrateAndFire(HIDDEN, tau=10, v_rest=0, v_threshold=1),
        digits=pc.LeakyIntegrator(10, tau=10),
        see=pc.Projection("pixels", "hidden", weight=lambda n: rng.normal(0, 0.3, n), **signed),
        read=pc.Projection("hidden", "digits", weight=lambda n: rng.normal(0, 0.1, n), **signed),
    )

    def as_events(latencies):
        return pc.Events.batch(latencies, np.arange(64), size=64, capacity=64)

    def respond(weights, events):
        options = {"record": ["digits.v", "hidden.spikes"], "surrogate": pc.Triangle(1.0, 0.5)}
        return pc.simulate(pc.replace(circuit, weights), events, until=STEPS, dt=1.0, **options)

    def loss(weights, events, labels):
        scores = jax.vmap(respond, (None, 0))(weights, events)["digits.v"].mean(1)
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    @jax.jit
    def update(weights, moments, *batch):
        value, gradient = jax.value_and_grad(loss)(weights, *batch)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(weights, changes), moments, value

    weights = {path: pc.parameters(circuit)[path] for path in ("see.weight", "read.weight")}
    optimizer, losses = optax.adam(0.01), []
    moments = optimizer.init(weights)
    for batch in rng.integers(len(x), size=(100 if quick else 600, BATCH)):
        weights, moments, value = update(weights, moments, as_events(x[batch]), y[batch])
        losses.append(value)
    runs = jax.vmap(respond, (None, 0))(weights, as_events(x_test))
    accuracy = np.mean(runs["digits.v"].mean(1).argmax(1) == y_test)
    print(f"Test accuracy: {accuracy:.1%}")

    with pc.plot.styled():
        figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.4))
        left.semilogy(losses)
        left.set(title=f"{accuracy:.1%} of test digits", xlabel="Batch", ylabel="Cross-entropy")
        pc.plot.raster(runs["hidden.spikes"][0], 1.0, right)
        right.set_title(f"The hidden cells see a {y_test[0]}")
        figure.savefig("spiking_classifier.png", dpi=120)
    return accuracy, weights


if __name__ == "__main__":
    main()
