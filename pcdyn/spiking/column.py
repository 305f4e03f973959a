"""The column of Predictive Coding Light (N'dri et al., 2025), for any sensor."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from pcdyn.core.counts import as_seed
from pcdyn.core.errors import InputError, unknown
from pcdyn.spiking.calibration import V_FLOOR, calibrate
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.connectivity import ReceptiveField
from pcdyn.spiking.neurons import LIF, Izhikevich, SpikeSource
from pcdyn.spiking.projection import Projection
from pcdyn.spiking.rules import PCL, AbstractRule
from pcdyn.spiking.synapses import Stepwise


class Pathway(NamedTuple):
    """A projection of the column, with its rule's settings."""

    source: str
    target: str
    sign: int
    tau: float
    w_max: float
    rate: float
    total: float
    share: int


class Blueprint(NamedTuple):
    """A column's geometry and pathways.

    Attributes:
        reach: How many positions the distant inhibition spans in each direction.
        by_total: Whether a target's weights sum to `total`, or else have the mean total / share.
    """

    sensor: tuple[int, int]
    field: int
    stride: int
    simple_features: int
    pool: int
    complex_features: int
    reach: int
    pathways: Mapping[str, Pathway]
    by_total: bool = False


# Weights are in mV, and a rate is the paper's f × η.
PATHWAYS = {
    "input_simple": Pathway("input", "simple", +1, 7, 3, 0.33 * 0.000204, 50, 200),
    "simple_local": Pathway("simple", "simple", -1, 7, 50, 0.02 * 0.816, 1500, 63),
    "simple_distant": Pathway("simple", "simple", -1, 7, 50, 0.02 * 2.652, 6500, 960),
    "top_down": Pathway("complex", "simple", -1, 7, 50, 0.02 * 1.428, 3500, 512),
    "simple_complex": Pathway("simple", "complex", +1, 40, 4, 0.25 * 0.08, 1000, 1024),
    "complex_local": Pathway("complex", "complex", -1, 40, 25, 0.04 * 0.048, 600, 31),
}
_INPUT = PATHWAYS["input_simple"]
_AUTHORS = PATHWAYS | {"input_simple": _INPUT._replace(rate=190 * _INPUT.rate)}
_SIZES = {
    "small": Blueprint((16, 16), 7, 3, 16, 3, 8, reach=3, pathways=PATHWAYS),
    "paper": Blueprint((66, 66), 10, 7, 64, 4, 32, reach=4, pathways=_AUTHORS, by_total=True),
}
_THRESHOLD_RATIO = 10 / 3  # Of simple to complex LIF cells. Izhikevich cells have one threshold.

FEEDFORWARD = ("input_simple", "simple_local", "simple_complex", "complex_local")
"""The projections that learn features, in the first phase of training."""
PREDICTIVE = ("simple_distant", "top_down")
"""The inhibition that learns to delete predictable spikes, in the second phase."""


def column(
    neuron: Literal["lif", "izhikevich"] = "lif",
    size: Literal["small", "paper"] = "small",
    *,
    sensor: tuple[int, int] | None = None,
    seed: int = 0,
    dt: float = 0.5,
    weights: Mapping[str, Any] | None = None,
    rule: Callable[..., AbstractRule] = PCL,
) -> Circuit:
    """An untrained PCL column, with the populations "input", "simple" and "complex".

    The input has shape (height, width, 2), for ON and OFF events. The projections are
    "input_simple", "simple_local", "simple_distant", "top_down", "simple_complex" and
    "complex_local". All are plastic and normalised.

    Args:
        neuron: A LIF column takes `Events`, and shares one kernel for each feature in all but
            "simple_distant" and "top_down". An Izhikevich column shares none. Its inputs are relay
            neurons, which take ``calibrate(dt).pulses(events)``. It replicates jaxfne's column, so
            its currents are `Stepwise`.
        size: "small" has 16 simple features on 7 × 7 fields at stride 3, and 8 complex ones that
            pool 3 × 3 positions. "paper" has 64 on 10 × 10 fields at stride 7, and 32 that pool
            4 × 4, and its input weights learn 190 times faster, as in the authors' code.
        sensor: The (height, width) in pixels: by default 16 × 16, or 66 × 66 for "paper". Pixels
            beyond the last whole field are not heard.
        seed: Draws the first weights, uniform from 0.5 to 1.5 before they are normalised.
        dt: The step in ms that an Izhikevich column is calibrated for.
        weights: Other first weights, by projection, in any form that `Projection` takes. They
            are normalised too.
        rule: Makes each projection's rule from its `tau`, `w_max` and `rate`.
    """
    if neuron not in ("lif", "izhikevich"):
        raise unknown("neuron", neuron, ("lif", "izhikevich"))
    if size not in _SIZES:
        raise unknown("size", size, _SIZES)
    plan = _SIZES[size] if sensor is None else _SIZES[size]._replace(sensor=sensor)
    return build(plan, seed, neuron, dt, weights, rule)


def build(
    plan: Blueprint,
    seed: int,
    neuron: str = "lif",
    dt: float = 0.5,
    weights: Mapping[str, Any] | None = None,
    rule: Callable[..., AbstractRule] = PCL,
) -> Circuit:
    """The untrained column of a blueprint. `column` describes the other arguments."""
    for name in (weights := weights or {}):
        if name not in PATHWAYS:
            raise unknown("projection", name, PATHWAYS)
    shapes = _shapes(plan)
    if neuron == "lif":
        parts: dict[str, Any] = {
            "input": SpikeSource(shapes["input"]),
            "simple": LIF(shapes["simple"]),
            "complex": LIF(shapes["complex"], tau=50, v_threshold=3, refractory_drop=5),
        }
        units = {"simple": 1.0, "complex": 1.0}
    else:
        parts = {name: Izhikevich(shape, v_floor=V_FLOOR) for name, shape in shapes.items()}
        units = {"simple": calibrate(dt).unit, "complex": calibrate(dt).unit * _THRESHOLD_RATIO}

    shared = neuron == "lif"
    fields = {
        "input_simple": ReceptiveField(plan.field, plan.stride, shared=shared),
        "simple_local": ReceptiveField(1, shared=shared),
        "simple_distant": ReceptiveField(2 * plan.reach + 1, padding=plan.reach, centre=False),
        "top_down": ReceptiveField(plan.pool, transposed=True),
        "simple_complex": ReceptiveField(plan.pool, shared=shared),
        "complex_local": ReceptiveField(1, shared=shared),
    }
    rng = np.random.default_rng(int(as_seed(seed)))
    for (name, way), stream in zip(plan.pathways.items(), rng.spawn(len(PATHWAYS)), strict=True):
        unit = units[way.target]
        parts[name] = Projection(
            way.source,
            way.target,
            sign=way.sign,
            connectivity=fields[name],
            synapse="jump" if neuron == "lif" else Stepwise(),
            weight=weights.get(name, lambda count, rng=stream: rng.uniform(0.5, 1.5, count)),
            rule=rule(tau=way.tau, w_max=unit * way.w_max, rate=way.rate),
            incoming_total=unit * way.total if plan.by_total else None,
            incoming_mean=None if plan.by_total else unit * way.total / way.share,
        )
    return Circuit(**parts).normalised()


def _shapes(plan: Blueprint) -> dict[str, tuple[int, ...]]:
    pixels = np.asarray(plan.sensor)
    least = plan.field + (plan.pool - 1) * plan.stride
    if pixels.shape != (2,) or pixels.dtype.kind not in "iu" or pixels.min() < least:
        raise InputError(
            f"sensor must be a (height, width) of at least {least} pixels each, so that one "
            f"complex cell fits, but got {plan.sensor!r}."
        )
    positions = (pixels - plan.field) // plan.stride + 1
    return {
        "input": (*pixels.tolist(), 2),
        "simple": (*positions.tolist(), plan.simple_features),
        "complex": (*(positions - plan.pool + 1).tolist(), plan.complex_features),
    }
