"""The gradient of a spiking network in hand-written JAX, for benchmarks/spiking_training.py.

    python jax_training.py PROBLEM.npz ANSWER.npz LAYOUT UNROLL

The layouts differ in which matrix products are taken out of the scan, to cover all steps at once:

    stepwise   none
    hoisted    the product with the inputs
    layerwise  all but the recurrent ones, with a scan for each layer
"""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

THRESHOLD = 1.0


def surrogate_slope(problem):
    """The slope of a spike by the distance above threshold: a triangle, or a fast sigmoid."""
    width = float(problem["width"])
    if "scale" in problem:
        peak = float(problem["scale"]) / width
        return lambda excess: peak * jnp.maximum(0, 1 - abs(excess) * (1 / width))
    return lambda excess: 1 / (2 * width * (1 + abs(excess) * (1 / width)) ** 2)


def cross_entropy(potentials, labels):
    """The mean loss, with the peaks of [step, run, class] potentials as logits."""
    log_probabilities = jax.nn.log_softmax(potentials.max(axis=0))
    return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()


def read_weights(problem):
    """The [source, target] matrices, which are named into1, within1, into2 and so on."""
    names = [name for name in problem if name.startswith(("into", "within"))]
    return {name: jnp.asarray(problem[name]) for name in names}


def measure(loss, weights, problem, answer_file):
    """Time the gradient of `loss(weights, raster, labels)`, save it, and print the times."""
    # Time comes first, as a scan wants it. That transposition is not timed.
    raster = jnp.asarray(problem["raster"].swapaxes(0, 1), jnp.float32)
    labels = jnp.asarray(problem["labels"])
    jax.block_until_ready((weights, raster, labels))
    differentiate = jax.jit(jax.value_and_grad(loss))

    seconds = []
    for _ in range(1 + int(problem["repeats"])):
        start = time.perf_counter()
        value, gradient = jax.block_until_ready(differentiate(weights, raster, labels))
        seconds.append(time.perf_counter() - start)
    np.savez(answer_file, loss=value, **gradient)
    print(json.dumps({"first_seconds": seconds[0], "seconds": min(seconds[1:])}))


def loss_function(problem, layout, unroll):
    decay = float(problem["decay"])
    last = int(problem["layers"])
    slope = surrogate_slope(problem)

    @jax.custom_jvp
    def spike(excess):
        return (excess >= 0).astype(excess.dtype)

    spike.defjvps(lambda tangent, _, excess: tangent * slope(excess))

    def step_layer(weights, index, v, drive):
        """A layer's next potential and its output. It fires on the last step's potential.

        So its spikes act one step after the crossing, and the state needs no second array.
        """
        if index == last:
            v = decay * v + drive
            return v, v
        spikes = spike(v - THRESHOLD)
        if f"within{index}" in weights:
            drive = drive + spikes @ weights[f"within{index}"]
        return jnp.where(v >= THRESHOLD, 0, decay * v) + drive, spikes

    def at_rest(weights, index, raster):
        return jnp.zeros((raster.shape[1], weights[f"into{index}"].shape[1]))

    def in_one_scan(weights, raster):
        is_hoisted = layout == "hoisted"

        def step(potentials, signal):
            updated = {}
            for index in range(1, last + 1):
                if index > 1 or not is_hoisted:
                    signal = signal @ weights[f"into{index}"]
                updated[index], signal = step_layer(weights, index, potentials[index], signal)
            return updated, signal

        start = {index: at_rest(weights, index, raster) for index in range(1, last + 1)}
        signals = raster @ weights["into1"] if is_hoisted else raster
        return lax.scan(step, start, signals, unroll=unroll)[1]

    def layer_by_layer(weights, raster):
        signals = raster
        for index in range(1, last + 1):
            step = jax.tree_util.Partial(step_layer, weights, index)
            drives = signals @ weights[f"into{index}"]
            _, signals = lax.scan(step, at_rest(weights, index, raster), drives, unroll=unroll)
        return signals

    simulate = layer_by_layer if layout == "layerwise" else in_one_scan
    return lambda weights, raster, labels: cross_entropy(simulate(weights, raster), labels)


if __name__ == "__main__":
    problem_file, answer_file, layout, unroll = sys.argv[1:]
    problem = dict(np.load(problem_file))
    loss = loss_function(problem, layout, int(unroll))
    measure(loss, read_weights(problem), problem, answer_file)
