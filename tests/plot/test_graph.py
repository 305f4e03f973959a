"""What `graph` draws is read back from the axes, as a reader would."""

import io
import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.patches import Circle, FancyBboxPatch, PathPatch, Polygon

import pcdyn as pc


def sparse(u):
    return abs(u)


def tangle(seed):
    random, names = np.random.default_rng(seed), [*"abcdefg"]
    wiring = {x: random.choice([*names, "x", "y"], random.integers(4), False) for x in names}
    return {x: pc.Massless(below=below.tolist(), delay=0.5) for x, below in wiring.items()}


MODELS = {
    "self": lambda: {"u": pc.Massless(below="u")},
    "alone": lambda: {"u": pc.Massless(below=())},
    "ring": lambda: {f"r{n}": pc.Massless(below=(f"r{(n + 1) % 4}", f"r{n}")) for n in range(4)},
    "chain": lambda: {f"u{n}": pc.Massive(0.1, delay=0.012) for n in range(30)},
    "an input each": lambda: {
        f"u{n}": pc.Massless(below=(f"x{n}", f"u{n - 1}" if n else "x")) for n in range(10)
    },
    **{f"tangle {seed}": lambda seed=seed: tangle(seed) for seed in range(3)},
}


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def read(ax):
    """Each box's extent and its lines of text, by the name at its top."""
    ax.figure.draw_without_rendering()
    found = {}
    for box in (x.get_window_extent() for x in ax.patches if isinstance(x, FancyBboxPatch)):
        texts = [x for x in ax.texts if box.overlaps(x.get_window_extent())]
        assert all(box.count_contains(x.get_window_extent().corners()) == 4 for x in texts)
        name, *lines = (x.get_text() for x in sorted(texts, key=lambda x: -x.get_position()[1]))
        found[name] = box, lines
    return found


@pytest.mark.parametrize("name", MODELS)
def test_arrows_join_the_right_boxes_and_cross_none(name):
    model = pc.Hierarchy(**MODELS[name]())
    ax = pc.plot.graph(model)
    boxes = {name: box for name, (box, _) in read(ax).items()}
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes.values(), 2))
    assert min(text.get_size() for text in ax.texts) > 7.5
    assert max(ax.figure.get_size_inches()) < 12

    def touched(point):
        (name,) = (name for name, box in boxes.items() if box.padded(1).contains(*point))
        return name

    arrows, heads = ([x for x in ax.patches if type(x) is kind] for kind in (PathPatch, Polygon))
    drawn = []
    for arrow, head in zip(arrows, heads, strict=True):
        path = ax.transData.transform_path(arrow.get_path())
        drawn.append((touched(path.vertices[0]), touched(ax.transData.transform(head.xy[0]))))
        assert not any(path.intersects_bbox(x.padded(-1), filled=False) for x in boxes.values())
    assert sorted(drawn) == sorted((x, y) for x, below in model.below.items() for y in below)


def test_boxes_and_arrows_say_what_the_layers_have_as_plain_text():
    sparse.__name__ = r"$\frac$"
    model = pc.Hierarchy(
        low=pc.Massive([0.1, 0.3], size=(3, 2), below="patch", prior=pc.Cauchy(2.0), delay=0.012),
        _top=pc.Massless(size=(3, 2), prior=sparse, error_time=0.2, temperature=1.5),
    ).adapting({"low.sigma": 0.1})
    _, ax = plt.subplots(figsize=(2.5, 2.5))
    assert pc.plot.graph(model, ax) is ax
    found = read(ax)
    assert {name: lines for name, (_, lines) in found.items()} == {
        "patch": ["3 × 2 values"],
        "low": ["3 × 2 units, mass 0.1 to 0.3", "prior Cauchy(2)", "adapts sigma"],
        "_top": [
            "3 × 2 units, massless",
            r"prior $\frac$",
            "error neurons, time 0.2",
            "temperature 1.5",
        ],
    }
    (delay,) = (x.get_window_extent() for x in ax.texts if x.get_text() == "delay 0.012")
    assert found["patch"][0].y1 < delay.y0 < found["low"][0].y0 < found["_top"][0].y0
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    assert r"prior $\frac$" in svg.getvalue()


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(pc.InputError, match="not a Massless"):
        pc.plot.graph(pc.Massless())
    with pytest.raises(pc.InputError, match="200 boxes"):
        pc.plot.graph(pc.Hierarchy(**dict.fromkeys(map("u{}".format, range(200)), pc.Massless())))


def test_a_circuit_shows_each_projection_and_which_inhibit():
    learning = {"rule": pc.STDP(0.1, 0.1, 1.0), "modulator": "gate", "delay": [1.0, 2.5] * 3}
    circuit = pc.Circuit(
        input=pc.SpikeSource(2),
        cells=pc.LIF(3),
        gate=pc.Surprise("cells"),
        feed=pc.Projection("input", "cells", weight=1.0, **learning),
        shunt=pc.Projection("cells", "cells", weight=1.0, synapse="conductance", reversal=-80.0),
        local=pc.Projection("cells[:1]", "cells", weight=1.0, sign=-1),
    )
    ax = pc.plot.graph(circuit)
    found = read(ax)
    assert {name: lines for name, (_, lines) in found.items()} == {
        "input": ["2 spike sources"],
        "cells": ["3 LIF cells"],
        "gate": ["Surprise"],
    }
    labels = {x.get_text(): x.get_window_extent() for x in ax.texts if "\n" in x.get_text()}
    assert set(labels) == {
        "feed\n6 jumps\ndelay 1 to 2.5 ms\nSTDP\nmodulated by gate",
        "shunt\n6 conductances\nreversal -80 mV",
        "local\nfrom cells[:1]\nto cells[1:]\n2 jumps",
    }
    assert not any(a.overlaps(b) for a, b in itertools.combinations(labels.values(), 2))
    (dot,) = (x.get_window_extent() for x in ax.patches if type(x) is Circle)
    assert dot.padded(1).overlaps(found["cells"][0])
