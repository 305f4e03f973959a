"""The column of Predictive Coding Light (N'dri et al., 2025), for any sensor."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from pcdyn.core.counts import as_seed
from pcdyn.core.errors import InputError, unknown
from pcdyn.spiking.calibration import V_FLOOR, calibrate
from pcdyn.spiking.cells import LIF, Izhikevich
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.connectivity import Shape
from pcdyn.spiking.neurons import AbstractPopulation, SpikeSource
from pcdyn.spiking.projection import Projection
from pcdyn.spiking.receptive_field import ReceptiveField
from pcdyn.spiking.rules import PCL, AbstractRule
from pcdyn.spiking.synapses import Stepwise


class Pathway(NamedTuple):
    """A projection of the column, with its rule's settings. Weights are in mV of a LIF cell.

    Attributes:
        sign: 1 to excite, or -1 to inhibit.
        tau: The width of the rule's windows, in ms.
        w_max: The weight that potentiation tends to.
        rate: The rule's learning rate, a factor without a unit.
        total: The sum of the weights onto one target, in the paper's column.
        share: The number of synapses that share that sum, so the mean weight is total / share.
    """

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
        sensor: The (height, width) in pixels.
        field: The side of a simple cell's receptive field, in pixels.
        stride: The pixels between the fields of neighbouring simple cells.
        simple_features: The number of simple cells at each position.
        pool: The side of a complex cell's field, in positions of simple cells.
        complex_features: The number of complex cells at each position.
        reach: How many positions the distant inhibition spans in each direction.
        pathways: The projections, by name.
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


# The paper's values. Each row has the source, target, sign, tau, w_max, rate (f × η), total, share.
PATHWAYS = {
    "input_simple": Pathway("input", "simple", +1, 7, 3, 0.33 * 0.000204, 50, 200),
    "simple_local": Pathway("simple", "simple", -1, 7, 50, 0.02 * 0.816, 1500, 63),
    "simple_distant": Pathway("simple", "simple", -1, 7, 50, 0.02 * 2.652, 6500, 960),
    "top_down": Pathway("complex", "simple", -1, 7, 50, 0.02 * 1.428, 3500, 512),
    "simple_complex": Pathway("simple", "complex", +1, 40, 4, 0.25 * 0.08, 1000, 1024),
    "complex_local": Pathway("complex", "complex", -1, 40, 25, 0.04 * 0.048, 600, 31),
}

# In the authors' code, the input weights learn so many times faster than the paper says.
_AUTHORS_INPUT_SPEEDUP = 190
_AUTHORS_INPUT = PATHWAYS["input_simple"]._replace(
    rate=_AUTHORS_INPUT_SPEEDUP * PATHWAYS["input_simple"].rate
)

_BLUEPRINTS = {
    "small": Blueprint(
        sensor=(16, 16),
        field=7,
        stride=3,
        simple_features=16,
        pool=3,
        complex_features=8,
        reach=3,
        pathways=PATHWAYS,
    ),
    "paper": Blueprint(
        sensor=(66, 66),
        field=10,
        stride=7,
        simple_features=64,
        pool=4,
        complex_features=32,
        reach=4,
        pathways=PATHWAYS | {"input_simple": _AUTHORS_INPUT},
        by_total=True,
    ),
}

# The threshold of a simple LIF cell over that of a complex one. Izhikevich cells all have the same
# threshold, so the weights onto their complex cells are larger by this factor instead.
_THRESHOLD_RATIO = 10 / 3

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
        rule: Makes each projection's rule from its `tau` in ms, `w_max` and unitless `rate`.
    """
    if neuron not in ("lif", "izhikevich"):
        raise unknown("neuron", neuron, ("lif", "izhikevich"))
    if size not in _BLUEPRINTS:
        raise unknown("size", size, _BLUEPRINTS)

    plan = _BLUEPRINTS[size]
    if sensor is not None:
        plan = plan._replace(sensor=sensor)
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
    weights = weights or {}
    for name in weights:
        if name not in PATHWAYS:
            raise unknown("projection", name, PATHWAYS)

    is_lif = neuron == "lif"
    populations = _populations(_shapes(plan), is_lif)
    weight_per_mv = _weight_per_mv(is_lif, dt)
    fields = _receptive_fields(plan, shared=is_lif)

    # Each projection has its own generator, so given weights for one leave the others as they are.
    generators = np.random.default_rng(int(as_seed(seed))).spawn(len(PATHWAYS))
    projections = {}
    for (name, pathway), generator in zip(plan.pathways.items(), generators, strict=True):
        scale = weight_per_mv[pathway.target]
        total = scale * pathway.total
        projections[name] = Projection(
            pathway.source,
            pathway.target,
            sign=pathway.sign,
            connectivity=fields[name],
            synapse="jump" if is_lif else Stepwise(),
            weight=weights.get(name, partial(generator.uniform, 0.5, 1.5)),
            rule=rule(tau=pathway.tau, w_max=scale * pathway.w_max, rate=pathway.rate),
            incoming_total=total if plan.by_total else None,
            incoming_mean=None if plan.by_total else total / pathway.share,
        )
    return Circuit(**populations, **projections).normalised()


def _shapes(plan: Blueprint) -> dict[str, Shape]:
    """The (height, width, channels) of each population."""
    pixels = np.asarray(plan.sensor)
    min_pixels = plan.field + (plan.pool - 1) * plan.stride
    if pixels.shape != (2,) or pixels.dtype.kind not in "iu" or pixels.min() < min_pixels:
        raise InputError(
            f"sensor must be a (height, width) of at least {min_pixels} pixels each, so that one "
            f"complex cell fits, but got {plan.sensor!r}."
        )

    simple_positions = (pixels - plan.field) // plan.stride + 1
    complex_positions = simple_positions - plan.pool + 1
    return {
        "input": (*pixels.tolist(), 2),
        "simple": (*simple_positions.tolist(), plan.simple_features),
        "complex": (*complex_positions.tolist(), plan.complex_features),
    }


def _populations(shapes: Mapping[str, Shape], is_lif: bool) -> dict[str, AbstractPopulation]:
    if not is_lif:
        return {name: Izhikevich(shape, v_floor=V_FLOOR) for name, shape in shapes.items()}
    return {
        "input": SpikeSource(shapes["input"]),
        "simple": LIF(shapes["simple"]),
        "complex": LIF(shapes["complex"], tau=50, v_threshold=3, refractory_drop=5),
    }


def _weight_per_mv(is_lif: bool, dt: float) -> dict[str, float]:
    """By target, the weight that stands for 1 mV of a `Pathway`."""
    if is_lif:
        return {"simple": 1.0, "complex": 1.0}
    unit = calibrate(dt).unit
    return {"simple": unit, "complex": unit * _THRESHOLD_RATIO}


def _receptive_fields(plan: Blueprint, shared: bool) -> dict[str, ReceptiveField]:
    """The connectivity of each projection. The predictive inhibition never shares its kernels."""
    return {
        "input_simple": ReceptiveField(plan.field, plan.stride, shared=shared),
        "simple_local": ReceptiveField(1, shared=shared),
        "simple_distant": ReceptiveField(2 * plan.reach + 1, padding=plan.reach, centre=False),
        "top_down": ReceptiveField(plan.pool, transposed=True),
        "simple_complex": ReceptiveField(plan.pool, shared=shared),
        "complex_local": ReceptiveField(1, shared=shared),
    }
