"""The gradient of a spiking network in spyx, for benchmarks/spiking_training.py.

    python spyx_training.py PROBLEM.npz ANSWER.npz LAYOUT RESET

The layouts are those of jax_training.py. "stepwise" is spyx's usual one, a single `Sequential`.

spyx's `LIF` and `RLIF` reset by subtracting the threshold, and differentiate that. So they cannot
express a reset to 0, and RESET = "zero" subclasses them to change that term. With "subtract" they
are left as they are, which is another model with another gradient. The readout `LI`, the
surrogate's wrapper and the loop over time are always spyx's own.
"""

import sys

import jax.numpy as jnp
import numpy as np
import spyx
from flax import nnx
from jax_training import THRESHOLD, cross_entropy, measure, read_weights, surrogate_slope


class ZeroingLIF(spyx.nn.LIF):
    def __call__(self, x, v):
        return self.spike(v - self.threshold), leaked(self, v) + x


class ZeroingRLIF(spyx.nn.RLIF):
    def __call__(self, x, v):
        spikes = self.spike(v - self.threshold)
        return spikes, leaked(self, v) + x + spikes @ self.recurrent_w[...]


def leaked(cell, v):
    """The potential after the reset and one step's leak."""
    return jnp.where(v > cell.threshold, 0, cell.beta[...] * v)


CELLS = {"zero": (ZeroingLIF, ZeroingRLIF), "subtract": (spyx.nn.LIF, spyx.nn.RLIF)}


def build(problem, weights, reset):
    """A list of modules: a linear map and then its cells, for each layer."""
    decay = float(problem["decay"])
    last = int(problem["layers"])
    rngs = nnx.Rngs(0)
    settings = {
        "beta": decay,
        "threshold": THRESHOLD,
        "activation": spyx.axn.custom(bwd=surrogate_slope(problem)),
        "rngs": rngs,
    }
    plain_cell, recurrent_cell = CELLS[reset]

    modules = []
    for index in range(1, last + 1):
        fan_in, size = weights[f"into{index}"].shape
        linear = nnx.Linear(fan_in, size, use_bias=False, rngs=rngs)
        linear.kernel = nnx.Param(weights[f"into{index}"])
        if index == last:
            cells = spyx.nn.LI((size,), beta=decay, rngs=rngs)
        elif f"within{index}" in weights:
            cells = recurrent_cell((size,), **settings)
            cells.recurrent_w = nnx.Param(weights[f"within{index}"])
        else:
            cells = plain_cell((size,), **settings)
        modules += [linear, cells]
    return modules


def simulate(modules, raster, layout):
    """The potentials of the last layer."""
    if layout == "stepwise":
        return spyx.nn.run(spyx.nn.Sequential(*modules), raster)[0]
    if layout == "hoisted":
        first, *others = modules
        return spyx.nn.run(spyx.nn.Sequential(*others), first(raster))[0]

    signals = raster
    for linear, cells in zip(modules[::2], modules[1::2], strict=True):
        signals, _ = spyx.nn.run(cells, linear(signals))
    return signals


def main(problem_file, answer_file, layout, reset):
    problem = dict(np.load(problem_file))

    # Built under `jax.jit`, the modules cost nothing in a warm call, as they would under `nnx.jit`.
    # Their leaks are constants too, so no time goes to the gradient of those.
    def loss(weights, raster, labels):
        modules = build(problem, weights, reset)
        return cross_entropy(simulate(modules, raster, layout), labels)

    measure(loss, read_weights(problem), problem, answer_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
