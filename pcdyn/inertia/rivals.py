"""The models that are compared, with the ranges in which to search each."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.layers import Massive, Massless
from pcdyn.predictive.priors import Gaussian

BUILT_IN = "massless", "massive", "delayed"
MAX_LAYERS = 10

Logs = Float[np.ndarray, " free"]
"""A place in a rival's family of models, as logs of numbers in the unit of the data."""


class Quantity(NamedTuple):
    """factor × Π exp(logs) ^ powers."""

    factor: float
    powers: tuple[float, ...]


class Shape(NamedTuple):
    """A form of response that is scanned over all time scales.

    Attributes:
        logs: At one of them.
        ratio: That of neighbouring scales in the scan. A sharp resonance needs a fine one.
    """

    logs: Logs
    ratio: float


class Neighbour(NamedTuple):
    """A model that responds nearly as a massless one does, but later by `lag`."""

    logs: Logs
    lag: float


@dataclass(frozen=True, eq=False)
class Rival:
    """A family of models.

    Attributes:
        build: From the quantities' values to the model.
        quantities: What is reported of it, by name.
        stretch: How the logs move when all its times grow by a factor e.
        low: The least logs, with times in sampling intervals.
        high: The greatest, with times in durations of the recording.
        shapes: What to scan.
        neighbours: From the massless fit's friction and the sampling interval, more starts.
        starts: Others, which take the massless fit's delay.
        paths: The recordings of the state that is read out, and of its velocity if it has one.
        code: The trace hash of any code of the user's.
    """

    build: Callable[[Any], Any]
    quantities: dict[str, Quantity]
    stretch: Logs
    low: Logs
    high: Logs
    shapes: list[Shape]
    neighbours: Callable[[float, float], list[Neighbour]] | None = None
    starts: list[Logs] = field(default_factory=list)
    paths: tuple[str, ...] = ("u1.state", "u1.velocity")
    code: Hashable = None

    def values(self, logs: Logs) -> dict[str, float]:
        """Each quantity."""
        quantities = self.quantities.items()
        return {name: float(x.factor * np.exp(logs @ x.powers)) for name, x in quantities}


def built_in(layers: int) -> dict[str, Rival]:
    """The three models of every comparison, with this many layers."""
    if not isinstance(layers, int | np.integer) or not 1 <= layers <= MAX_LAYERS:
        raise InputError(f"layers must be a whole number from 1 to {MAX_LAYERS}, not {layers!r}.")
    return dict(zip(BUILT_IN, _built_in(int(layers)), strict=True))


@functools.cache
def _built_in(layers: int) -> tuple[Rival, Rival, Rival]:
    return _massless_rival(layers), _massive_rival(layers), _delayed_rival(layers)


def _massless_rival(layers: int) -> Rival:
    """Its log is that of γ."""
    return Rival(
        build=eqx.Partial(_massless, layers),
        quantities={"friction": Quantity(1, (1,))},
        stretch=np.ones(1),
        low=np.log([1e-2]),
        high=np.log([100]),
        shapes=[Shape(np.zeros(1), ratio=1.5)],
    )


def _massive_rival(layers: int) -> Rival:
    """Its logs are those of γ and of m/γ."""
    # The first layer is pulled by its own error, and by that of any layer above it.
    stiffness = min(layers, 2)
    ratio_by_damping = {0.04: 1.15, 0.2: 1.45, 0.55: 2.0, 1.2: 2.0, 3.0: 2.0}
    return Rival(
        build=eqx.Partial(_massive, layers),
        quantities={
            "mass": Quantity(1, (1, 1)),
            "friction": Quantity(1, (1, 0)),
            "damping_ratio": Quantity(1 / (2 * stiffness**0.5), (0.5, -0.5)),
        },
        stretch=np.ones(2),
        low=np.log([1e-4, 1e-2]),
        high=np.log([100, 1e4]),
        shapes=[
            Shape(np.log([2 * zeta, 1 / (2 * zeta)]), ratio)
            for zeta, ratio in ratio_by_damping.items()
        ],
        neighbours=_with_second_time_scales,
    )


def _delayed_rival(layers: int) -> Rival:
    """Its logs are those of γ, of D/γ and of s. With s = 1, it rings for ever at D/γ = π/2."""
    ratio_by_loop = {
        (0.7, 0.95): 2.0,
        (1.15, 0.95): 1.45,
        (1.55, 0.95): 1.15,
        (3, 0.5): 1.45,
        (7, 0.3): 1.45,
    }
    return Rival(
        build=eqx.Partial(_delayed, layers),
        quantities={
            "friction": Quantity(1, (1, 0, 0)),
            "loop_delay": Quantity(1, (1, 1, 0)),
            "loop_share": Quantity(1, (0, 0, 1)),
        },
        stretch=np.array([1.0, 0, 0]),
        low=np.log([0.1, 0.05, 1e-3]),
        high=np.log([100, 10, 1 - 1e-9]),
        shapes=[Shape(np.log([1, *loop]), ratio) for loop, ratio in ratio_by_loop.items()],
        neighbours=_with_short_loop,
    )


def _with_second_time_scales(first: float, interval: float) -> list[Neighbour]:
    """Beside the massless model's time constant, a second may be much faster or much slower."""
    neighbours = []
    for second in 0.3 * interval, first / 8, first * 8:
        friction = first + second
        mass = first * second
        lag = second if second < first else 0.0  # A fast stage acts as a delay.
        neighbours.append(Neighbour(np.log([friction, mass / friction]), lag))
    return neighbours


def _with_short_loop(friction: float, _: float) -> list[Neighbour]:
    """A loop much shorter than the time constant only shortens it."""
    return [Neighbour(np.log([1.25 * friction, 0.2, 0.95]), lag=friction / 20)]


def _chain(first: Any, above: Any, layers: int) -> Hierarchy:
    return Hierarchy(u1=first, **{f"u{n + 2}": above for n in range(layers - 1)})


def _massless(layers: int, values: Any) -> Hierarchy:
    layer = Massless(values[0])
    return _chain(layer, layer, layers)


def _massive(layers: int, values: Any) -> Hierarchy:
    layer = Massive(values[0], values[1])
    return _chain(layer, layer, layers)


def _delayed(layers: int, values: Any) -> Hierarchy:
    """γ u̇ = x − (1 − s) u − s u(t − D): the prior acts at once, and the error after D."""
    friction, loop, share = values
    prior = Gaussian(0.0, (1 - share) ** -0.5)
    first = Massless(
        friction=friction, sigma=share**0.5, predict=share, delay=loop / 2, prior=prior
    )
    return _chain(first, Massless(friction), layers)
