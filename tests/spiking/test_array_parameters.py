"""A parameter with an entry for each target, source or synapse acts as that many projections do."""

import jax
import numpy as np
import pytest

import pcdyn as pc

SPIKES = pc.Poisson(150.0, size=2)
OPTIONS = {"until": 60.0, "dt": 0.5}


class Alpha(pc.AbstractSynapse):
    tau: jax.Array = pc.parameter(above=0)

    def time_constants(self):
        return {"rise": self.tau, "g": self.tau}

    def coupling(self, flow):
        return {"g": flow["rise"] / self.tau}

    def current(self, flow, v):
        return flow["g"] * (10 - v)


def options_at(pick):
    """Several projections' options. `pick` takes each array as a [target, source] matrix."""
    by_target = np.array([[1.0], [2.0], [4.0]])
    by_source = np.array([[1.0, 3.0]])
    by_synapse = np.arange(1.0, 7).reshape(3, 2)
    rule = pc.STDP(
        a_plus=pick(0.1 * by_synapse),
        a_minus=pick(0.1 * by_target),
        w_max=pick(4 + by_synapse),
        tau_plus=pick(5 * by_source),
        tau_minus=pick(5 * by_target),
    )
    depression = pc.TsodyksMarkram(pick(0.2 * by_source), pick(30 * by_source))
    return {
        "current": {"synapse": "current", "tau": pick(by_target), "short_term": depression},
        "shunt": {"synapse": "conductance", "tau": pick(by_target), "reversal": pick(-by_target)},
        "alpha": {"synapse": Alpha(pick(by_target))},
        "jump": {"rule": rule, "plasticity": pick(1 / by_source), "weight": 4.0},
    }


def circuit_of(projections):
    return pc.Circuit(input=pc.SpikeSource(2), cells=pc.LIF(5, v_threshold=5.0), **projections)


def projections(suffix, options, **shared):
    return {
        name + suffix: pc.Projection("input", "cells[1:4]", **{"weight": 0.1} | own, **shared)
        for name, own in options.items()
    }


@pytest.fixture(scope="module")
def one_by_one():
    """The potentials and the learned weights, with a projection for each synapse."""
    parts = {}
    for target, source in np.ndindex(3, 2):
        options = options_at(lambda x, at=(target, source): np.broadcast_to(x, (3, 2))[at])
        parts |= projections(
            f"{target}{source}", options, connectivity=pc.Edges([source], [target])
        )
    state = pc.simulate(circuit_of(parts), SPIKES, engine="masked", **OPTIONS).state
    weights = [state[f"jump{target}{source}.weight"] for target, source in np.ndindex(3, 2)]
    return state["cells.v"], np.reshape(weights, (3, 2))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["events", "masked"])
def test_arrays_act_as_separate_projections_do(one_by_one, engine, tmp_path):
    def as_user_gives(matrix):
        return matrix if matrix.shape == (3, 2) else matrix.ravel()

    pc.save(tmp_path / "saved.pcdyn", circuit_of(projections("", options_at(as_user_gives))))
    circuit = pc.load(tmp_path / "saved.pcdyn", custom=[Alpha]).model
    state = pc.simulate(circuit, SPIKES, engine=engine, **OPTIONS).state

    v, weights = one_by_one
    assert abs(weights - 4).min() > 0.01
    np.testing.assert_allclose(state["cells.v"], v, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(circuit.weights("jump", state)[1:4], weights, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": pc.STDP(np.ones(3), 1, 1)}, r"each target or each source.*\(3, 1\)"),
        ({"rule": pc.STDP(np.ones(4), 1, 1)}, r"one for each weight \(6\)"),
        ({"rule": pc.PCL(np.ones(3), 1, 1)}, "traces of both the sources and the targets"),
        ({"short_term": pc.TsodyksMarkram(np.ones(6), 1)}, "kept once for each source"),
        ({"synapse": "current", "tau": np.ones(6)}, r"one for each target \(3\)"),
        ({"synapse": "current", "tau": np.ones(3), "rule": pc.STDP(1, 1, 1)}, "takes one tau"),
    ],
)
def test_arrays_that_the_equations_do_not_allow_are_refused(options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.Circuit(cells=pc.LIF(3), p=pc.Projection("cells", "cells", weight=1.0, **options))


@pytest.mark.parametrize(
    ("n_sources", "target", "connectivity"),
    [
        (6, "cells", pc.FixedInDegree(1)),
        (2, "cells[2:]", pc.AllToAll()),
        (4, "cells[1:]", pc.AllToAll()),
    ],
)
def test_an_array_that_fits_in_two_ways_must_say_which(n_sources, target, connectivity):
    def build(gains):
        options = {"weight": 1.0, "connectivity": connectivity, "rule": pc.STDP(gains, 1, 1)}
        projection = pc.Projection("input", target, **options)
        return pc.Circuit(input=pc.SpikeSource(n_sources), cells=pc.LIF(4), p=projection)

    with pytest.raises(pc.InputError, match="could be one for each"):
        build(np.arange(4))
    assert build(np.arange(4)[:, None]).parts["p"].rule.a_plus.tolist() == [[0], [1], [2], [3]]
