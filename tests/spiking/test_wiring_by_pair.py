"""Wiring by a probability for each pair, and by sparse matrices."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import pcdyn as pc


def wired(shape, source="cells", **options):
    projection = pc.Projection(source, "cells", **{"weight": 1.0} | options)
    return pc.Circuit(cells=pc.LIF(shape), p=projection)


def pairs(circuit):
    return circuit.parts["p"].wiring.pairs(np)


def test_an_array_gives_each_pair_its_probability():
    chances = np.zeros((400, 400))
    chances[:100, 100:] = 0.3
    chances[100:, :100] = 1.0
    found = np.asarray(wired(400, connectivity=pc.Random(chances)).weights("p"))
    assert found[:100, 100:].mean() == pytest.approx(0.3, abs=0.01)
    np.testing.assert_array_equal(found[chances != 0.3], chances[chances != 0.3])


def test_a_function_sees_the_positions_on_the_grid():
    def to_the_right(source, target):
        return ((target - source) == [0, 1]).all(axis=-1)

    sources, targets = pairs(wired((2, 3), connectivity=pc.Random(to_the_right)))
    assert (sources.tolist(), targets.tolist()) == ([0, 1, 3, 4], [1, 2, 4, 5])


def test_a_slice_keeps_its_place_and_no_cell_reaches_itself():
    near = pc.Random(lambda source, target: abs(source - target) <= 1)
    sources, targets = pairs(wired(5, "cells[3:]", connectivity=near))
    assert (sources.tolist(), targets.tolist()) == ([3, 3, 4], [2, 4, 3])


def test_given_positions_set_the_fall_with_distance_in_little_memory():
    places = np.random.default_rng(0).uniform(0, 1000, 6000)
    wiring = pc.Random(lambda a, b: np.exp(-abs(a - b) / 2), positions=places, symmetric=True)
    tracemalloc.start()
    sources, targets = pairs(wired(6000, connectivity=wiring))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert abs(places[sources] - places[targets]).mean() == pytest.approx(2, rel=0.02)
    assert len(sources) == pytest.approx(6000 * 6 * 4, rel=0.02)
    assert set(zip(sources, targets, strict=True)) == set(zip(targets, sources, strict=True))
    assert peak < 6000**2  # Less than a byte for each pair.


@pytest.mark.parametrize("layout", [scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_a_sparse_matrix_gives_the_synapses_and_their_weights_and_delays(layout):
    size = 1_000_000
    entries = ([5, 0, size - 1], [7, size - 1, size - 1])
    weights = layout(([1.0, 2.0, 3.0], entries), shape=(size, size))

    masked = wired(size, connectivity=weights)
    assert [x.tolist() for x in pairs(masked)] == [[7, size - 1, size - 1], [5, 0, size - 1]]
    np.testing.assert_array_equal(masked.parts["p"].weight, 1)

    weighted = wired(size, weight=weights, delay=weights / 2).parts["p"]
    assert weighted.weight.tolist() == [1, 2, 3]
    assert weighted.delays == (0.5, 1.0, 1.5)


@pytest.mark.parametrize(
    ("connectivity", "message"),
    [
        (pc.Random(np.ones((3, 4))), r"shape \(4, 4\)"),
        (pc.Random(lambda a, b: a - b), "from 0 to 1, but one is -1"),
        (pc.Random(lambda a, b: np.exp(-np.linalg.norm(a - b))), "axis=-1"),
        (pc.Random(lambda a, b: a < b, positions=np.zeros(3)), "a row for each of the 4"),
        (scipy.sparse.eye_array(3), r"\(4, 4\), not \(3, 3\)"),
    ],
)
def test_mistakes_are_named(connectivity, message):
    with pytest.raises(pc.InputError, match=message):
        wired(4, connectivity=connectivity)


def test_a_slice_of_a_sheet_keeps_its_neighbours():
    beside = pc.Random(lambda source, target: abs(source - target).sum(axis=-1) == 1)
    sources, targets = pairs(wired((4, 4), "cells[2:8]", connectivity=beside))
    assert targets[sources == 5].tolist() == [1, 4, 6, 9]


def test_drawn_weights_are_the_same_both_ways_on_a_symmetric_wiring():
    circuit = wired(30, connectivity=pc.Random(0.2, symmetric=True), weight=np.arange)
    weights = np.asarray(circuit.weights("p"))
    np.testing.assert_array_equal(weights, weights.T)
    assert len(np.unique(weights)) == circuit.parts["p"].weight.size // 2
