"""What the event-driven engine's speed rests on, read from the compiled program."""

import math
import re

import jax

import pcdyn as pc
from pcdyn.core.faults import collected


def test_the_step_loop_is_one_native_call_and_copies_no_synapse_array():
    rule = pc.PCL(7.0, 50.0, 0.01)
    circuit = pc.Circuit(
        a=pc.Izhikevich(300),
        b=pc.LIF(400),
        dense=pc.Projection("a", "b", weight=1.0, rule=rule, incoming_mean=1.0),
        fixed=pc.Projection("b", "b", weight=1.0, connectivity=pc.Random(0.1)),
        sparse=pc.Projection(
            "b", "a", weight=1.0, connectivity=pc.Random(0.1), rule=pc.STDP(0.1, 0.1, 2.0)
        ),
    )

    def run(circuit):
        with collected():
            return pc.simulate(circuit, 10.0, until=10_000.0, dt=0.5).state

    program = jax.jit(run).lower(circuit).compile().as_text()

    assert re.search(r' call\(.*inlineable="false",xla_cpu_small_call="true"', program)
    inner = "".join(part for part in program.split("\n\n") if not part.startswith("ENTRY"))
    # Short arrays are copied a few times in a step, but never once for each synapse.
    assert all(len(re.findall(r"\[400\]\S* copy\(", part)) < 7 for part in inner.split("\n}"))
    copies = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", inner)
    assert copies
    assert max(math.prod(map(int, shape.split(","))) for shape in copies) <= 400
