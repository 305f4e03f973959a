"""Files that earlier releases wrote open whole, and go on as they did in those releases.

Each `NAME-0.2.pcdyn` was written once by pcdyn 0.2.0, with the variables that 0.2.0 reached from it
in `NAME-0.2.npz`. Never write them again.
"""

from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import pcdyn as pc

SAVED = Path(__file__).parent / "saved"


class Alpha(pc.AbstractSynapse):
    tau: jax.Array = pc.parameter(2.0, above=0)

    def time_constants(self):
        return {"rise": self.tau, "g": self.tau}

    def coupling(self, flow):
        return {"g": flow["rise"] / self.tau}

    def current(self, flow, v):
        return flow["g"] * (-80 - v)


class Homeostatic(pc.AbstractNeuron):
    def initial_flow(self):
        return {"v": 0.0, "theta": 20.0}

    def vector_field(self, flow, current):
        return {"v": current - flow["v"] / 10, "theta": -flow["theta"] / 1e7}

    def above_threshold(self, flow):
        return flow["v"] - flow["theta"]

    def reset(self, flow):
        return {"v": 0.0}


def go_on(name, model, state):
    if name == "synapses":
        inputs = {"input": pc.Poisson(200.0, 6, seed=1), "cells": 120.0}
    elif name == "modulators":
        inputs = {"input": pc.Poisson(200.0, 6, seed=2), "slow": 3.0}
    else:
        step = {"left": pc.Step(0.3, 1.4), "right": pc.Step(0.5, amplitude=-1.0)}
        return pc.simulate(model, step, duration=1.0, state=state).state
    return pc.simulate(model, inputs, duration=60.0, dt=0.5, state=state).state


def load(name):
    return pc.load(SAVED / f"{name}-0.2.pcdyn", custom=[Alpha, Homeostatic])


@pytest.mark.parametrize("name", ["synapses", "modulators", "graph", "warm-graph"])
def test_a_run_goes_on_as_it_did(name):
    later = go_on(name, *load(name))
    for path, expected in np.load(SAVED / f"{name}-0.2.npz").items():
        np.testing.assert_allclose(later[path], expected, rtol=1e-4, atol=1e-4, err_msg=path)


def test_an_old_model_keeps_its_equations_when_it_is_saved_again(tmp_path):
    pc.save(tmp_path / "again.pcdyn", *load("modulators"))
    again = pc.load(tmp_path / "again.pcdyn", custom=[Homeostatic])
    assert pc.io.describe(tmp_path / "again.pcdyn")["format"] == 2
    assert eqx.tree_equal(again, load("modulators"))


def test_a_new_weight_acts_on_an_old_state():
    model, state = load("synapses")
    later = go_on("synapses", pc.replace(model, {"back.weight": 0.0}), state)
    assert state["back.current"].max() > 0.1
    assert later["back.current"].max() < 1e-30
