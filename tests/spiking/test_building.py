"""Connectivity, weights, and the errors of constructors."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pcdyn as pc


def pair(source, target, **options):
    projection = pc.Projection("a", "b", **{"weight": 1.0} | options)
    return pc.Circuit(a=pc.LIF(source), b=pc.LIF(target), p=projection)


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 2), st.integers(0, 1), st.booleans())
def test_a_receptive_field_connects_exactly_its_windows(size, stride, padding, transposed):
    fine = (5, 4, 2)
    coarse = (*((n + 2 * padding - size) // stride + 1 for n in fine[:2]), 3)
    expected = np.zeros(coarse + fine)
    for y, x, dy, dx in itertools.product(*map(range, (*coarse[:2], size, size))):
        row, column = y * stride + dy - padding, x * stride + dx - padding
        if 0 <= row < fine[0] and 0 <= column < fine[1]:
            expected[y, x, :, row, column] = 1
    field = pc.ReceptiveField(size, stride, padding, transposed=transposed)
    weights = pair(*(fine, coarse)[:: -1 if transposed else 1], connectivity=field).weights("p")
    np.testing.assert_array_equal(weights.T if transposed else weights, expected.reshape(-1, 40))


def test_shared_kernels_are_laid_out_as_images():
    kernels = np.random.default_rng(0).random((3, 2, 2, 2), np.float32)
    field = pc.ReceptiveField(2, shared=True)
    circuit = pair((3, 3, 2), (2, 2, 3), connectivity=field, weight=kernels)
    np.testing.assert_array_equal(circuit.kernels("p"), kernels)
    dense = np.reshape(circuit.weights("p"), (2, 2, 3, 3, 3, 2))
    np.testing.assert_array_equal(dense[1, 0, :, 1:, :2], kernels)


def test_weights_follow_the_order_of_an_edge_list():
    circuit = pair(9, 9, connectivity=pc.Edges([7, 0, 3], [1, 8, 1]), weight=[1.0, 2.0, 3.0])
    np.testing.assert_array_equal(circuit.synapses("p"), [[7, 0, 3], [1, 8, 1]])
    np.testing.assert_array_equal(np.array(circuit.weights("p"))[[1, 8, 1], [7, 0, 3]], [1, 2, 3])


def test_a_large_random_graph_costs_only_its_synapses():
    n = 200_000
    recurrent = pc.Projection("a", "a", weight=1.0, connectivity=pc.Random(2 / n))
    sources, targets = map(np.array, pc.Circuit(a=pc.LIF(n), p=recurrent).synapses("p"))
    assert not (sources == targets).any()
    for degree in (np.bincount(sources, minlength=n), np.bincount(targets, minlength=n)):
        assert (degree.mean(), degree.var()) == pytest.approx((2, 2), rel=0.02)


def test_normalised_restores_each_kind_of_total():
    weight = np.arange(1.0, 7).reshape(2, 3)
    incoming = pair(3, 2, weight=weight, incoming_total=[1.0, 2.0]).normalised().weights("p")
    np.testing.assert_allclose(incoming, weight / [[6], [7.5]], rtol=1e-6)
    outgoing = pair(3, 2, weight=weight, outgoing_total=1.0).normalised().weights("p")
    np.testing.assert_allclose(outgoing, weight / weight.sum(0), rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pc.Izhikevich(0), "whole number from 1"),
        (lambda: pc.Izhikevich(10**9), "50,000,000"),
        (lambda: pc.Izhikevich(3, a=[1.0, 2.0]), r"a has shape \(2,\)"),
        (lambda: pc.LIF(1, tau=np.nan), "tau must be finite and above 0"),
        (lambda: pc.LIF(1, tau="long"), "real number"),
        (lambda: pc.LIF(1, v_reset=11.0), "below v_threshold"),
        (lambda: pc.Circuit(), "needs neurons"),
        (lambda: pc.Circuit(a=pc.LIF(1), s=pc.Surprise("b")), "Unknown population 'b'"),
        (lambda: pair(2, 2, weight=-1.0), 'In "p".*at least 0'),
        (lambda: pair(2, 3, weight=np.ones((2, 3))), r"shape \(3, 2\)"),
        (lambda: pair(2, 2, tau=5.0), 'synapse="current"'),
        (lambda: pair(2, 2, sign=0), "1, -1 or None"),
        (lambda: pair(2, 2, connectivity=pc.Edges([0, 0], [1, 1])), "listed twice"),
        (lambda: pair(2, 2, connectivity=pc.Edges([0], [2])), "from 0 to 1"),
        (lambda: pair(2, 2, connectivity=np.zeros((2, 2), bool)), "no synapses"),
        (lambda: pair((4, 4, 1), (3, 3, 1), connectivity=pc.ReceptiveField(3)), r"fits \(2, 2\)"),
        (lambda: pair(10**5, 10**5), "300,000,000 synapses"),
        (lambda: pair(2, 2).freeze("q"), "Unknown projection or other part that learns 'q'"),
        (lambda: pair(2, 2).without("a"), "Unknown population 'a'"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(pc.InputError, match=message):
        build()
