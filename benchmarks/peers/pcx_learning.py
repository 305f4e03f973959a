"""Train a classifier with pcx, in its own environment.

Usage: python pcx_learning.py PROBLEM.npz SETTINGS

The file holds the digits, the initial weights and the order of the batches. SETTINGS is a JSON
list. For each item, the last line of output gives the seconds spent in every round of updates,
and the accuracy after it.
"""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pcx.functional as pxf
import pcx.nn as pxnn
import pcx.predictive_coding as pxc
import pcx.utils as pxu
from pcx.core import static

STATES = pxu.M_hasnot(pxc.VodeParam, frozen=True)
WEIGHTS = pxu.M(pxnn.LayerParam)
BY_STATES = pxu.M_hasnot(pxc.VodeParam, frozen=True).to([False, True])
BY_WEIGHTS = pxu.M(pxnn.LayerParam).to([False, True])
PER_SAMPLE = pxu.M(pxc.VodeParam | pxc.VodeParam.Cache).to((None, 0))


class Network(pxc.EnergyModule):
    def __init__(self, weights, activation):
        super().__init__()
        self.activation = static(activation)
        self.layers = [pxnn.Linear(*weight.shape) for weight in weights]
        self.vodes = [pxc.Vode() for _ in weights]
        self.vodes[-1].h.frozen = True
        self.load(weights)

    def load(self, weights):
        for layer, weight in zip(self.layers, weights, strict=True):
            layer.nn.weight.set(jnp.array(weight.T))
            layer.nn.bias.set(jnp.zeros(weight.shape[1]))

    def __call__(self, x, y):
        for index, (layer, vode) in enumerate(zip(self.layers, self.vodes, strict=True)):
            x = vode(layer(self.activation(x) if index else x))
        if y is not None:
            self.vodes[-1].set("h", y)
        return self.vodes[-1].get("u")


@pxf.vmap(PER_SAMPLE, in_axes=(0, 0), out_axes=0)
def feedforward(x, y, *, model):
    return model(x, y)


@pxf.vmap(PER_SAMPLE, in_axes=(0,), out_axes=(None, 0), axis_name="batch")
def energy(x, *, model):
    prediction = model(x, None)
    return jax.lax.psum(model.energy(), "batch"), prediction


def update(steps, x, y, *, model, weight_optimizer, state_optimizer):
    def relax(_, *, model, state_optimizer):
        with pxu.step(model, clear_params=pxc.VodeParam.Cache):
            _, gradient = pxf.value_and_grad(BY_STATES, has_aux=True)(energy)(x, model=model)
        state_optimizer.step(model, gradient["model"])
        return (), None

    with pxu.step(model, (pxc.STATUS.INIT, None), clear_params=pxc.VodeParam.Cache):
        feedforward(x, y, model=model)
    state_optimizer.init(STATES(model))
    pxf.scan(relax, length=steps)(model=model, state_optimizer=state_optimizer)
    state_optimizer.clear()
    with pxu.step(model, clear_params=pxc.VodeParam.Cache):
        _, gradient = pxf.value_and_grad(BY_WEIGHTS, has_aux=True)(energy)(x, model=model)
    weight_optimizer.step(model, gradient["model"], scale_by=1 / len(x))


def accuracy(model, x, labels):
    for index, layer in enumerate(model.layers):
        x = jax.vmap(layer)(model.activation(x) if index else x)
    return float(np.mean(np.argmax(x, axis=1) == labels))


def train(problem, steps, state_rate, momentum, weight_rate):
    weights = [problem[f"weight{index}"] for index in range(problem["depth"])]
    model = Network(weights, getattr(jax.nn, str(problem["activation"])))
    x, y, rounds = problem["x"], problem["y"], problem["rounds"]
    with pxu.step(model, (pxc.STATUS.INIT, None), clear_params=pxc.VodeParam.Cache):
        feedforward(x[rounds[0, 0]], y[rounds[0, 0]], model=model)
    parts = {
        "model": model,
        "state_optimizer": pxu.Optim(lambda: optax.sgd(state_rate, momentum=momentum or None)),
        "weight_optimizer": pxu.Optim(lambda: optax.adam(weight_rate), WEIGHTS(model)),
    }
    compiled = pxf.jit(static_argnums=0, donate_argnames=("model", "weight_optimizer"))(update)

    def run(batches):
        start = time.perf_counter()
        for batch in batches:
            compiled(steps, x[batch], y[batch], **parts)
        jax.block_until_ready(model.layers[0].nn.weight.get())
        return time.perf_counter() - start

    compile_seconds = run(rounds[0, :2])
    model.load(weights)
    optimizer = parts["weight_optimizer"]
    optimizer.state.set(jax.tree.map(jnp.zeros_like, optimizer.state.get()))
    seconds, accuracies = [], []
    for batches in rounds:
        seconds.append(run(batches))
        accuracies.append(accuracy(model, problem["x_test"], problem["labels_test"]))
    return {"compile_seconds": compile_seconds, "seconds": seconds, "accuracy": accuracies}


if __name__ == "__main__":
    problem = dict(np.load(sys.argv[1]))
    print(json.dumps({"runs": [train(problem, **each) for each in json.loads(sys.argv[2])]}))
