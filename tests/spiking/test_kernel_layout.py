"""What keeps the kernel's memory safe: its slots and its barriers."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pcdyn.spiking.engine.kernel.barriers import Access, place_barriers
from pcdyn.spiking.engine.kernel.operands import Operand
from pcdyn.spiking.engine.kernel.source import lay_out_slots
from pcdyn.spiking.engine.step.keys import Key, Kind

V = Key(Kind.VARIABLE, "cells", "v")
CURRENT = Key(Kind.VARIABLE, "feed", "current")


def test_an_array_that_is_written_has_one_slot():
    at_target = Operand("target", V)
    at_source = Operand("source", V)
    current = Operand("target", CURRENT)

    only_read = lay_out_slots(read=[at_target, at_source], written=[current])
    assert len(set(only_read.values())) == 3
    assert len(lay_out_slots(read=[at_target], written=[at_target])) == 1
    with pytest.raises(AssertionError, match="two indices"):
        lay_out_slots(read=[at_source], written=[at_target])


def test_threads_that_keep_to_their_own_units_never_wait():
    jobs = [[Access(V, writes=True, sharing=100)], [Access(V, writes=False, sharing=100)]]
    assert place_barriers(jobs) == set()


def test_a_read_of_other_threads_units_waits_and_so_does_the_next_write():
    jobs = [[Access(V, writes=True, sharing=100)], [Access(V, writes=False, sharing="any thread")]]
    assert place_barriers(jobs) == {0, 1}


accesses = st.builds(
    Access,
    key=st.sampled_from([V, CURRENT]),
    writes=st.booleans(),
    sharing=st.sampled_from([100, 200, "first thread", "any thread"]),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.lists(accesses, max_size=2), min_size=1, max_size=6))
def test_a_barrier_lies_between_any_two_jobs_that_race(jobs):
    barriers = place_barriers(jobs)
    three_steps = 3 * list(enumerate(jobs))
    for early, late in itertools.combinations(range(len(three_steps)), 2):
        pairs = itertools.product(three_steps[early][1], three_steps[late][1])
        if any(first.races_with(second) for first, second in pairs):
            between = {number for number, _ in three_steps[early + 1 : late + 1]}
            assert between & barriers
