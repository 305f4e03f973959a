"""The models that are compared: each a `Hierarchy`, with the ranges in which to search it."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from pcdyn.analysis.linear import trace_hash_of
from pcdyn.core.errors import InputError
from pcdyn.core.model_input import resting_level
from pcdyn.core.parameters import parameters, replace
from pcdyn.core.paths import select
from pcdyn.inertia.propagator import Modal, Systems, linearise, poles
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.layers import Massive, Massless
from pcdyn.predictive.priors import Gaussian

Rivals = Mapping[str, Hierarchy | tuple[Hierarchy, str | Iterable[str]]]
BUILT_IN = "massless", "massive", "delayed"
MAX_LAYERS, MAX_FREE, MAX_VARIABLES = 10, 8, 40
_POWERS_OF_TIME = {"mass": 2, "friction": 1, "delay": 1, "error_time": 1}


@dataclass(frozen=True)
class Rival:
    """A family of hierarchies. A point in it is a vector of logs, in the unit of the data.

    Attributes:
        build: From the first quantities' values to the hierarchy.
        quantities: By name, a factor and the powers of exp(point) that make each.
        stretch: How a point moves when all its times grow by a factor e.
        low: The least point, in sampling intervals.
        high: The greatest, in durations of the recording.
        shapes: Points with a time scale of 1 to search from, each with the ratio of neighbouring
            scales that it needs.
        beside: From the massless fit's friction and the sampling interval to points near that fit,
            before their logs are taken, each followed by the lag that it adds.
        starts: Other points to search from.
        code: The trace hash of any code of the user's.
    """

    build: Callable[[Any], Any]
    quantities: dict[str, tuple[float, tuple[float, ...]]]
    stretch: np.ndarray
    low: np.ndarray
    high: np.ndarray
    shapes: list[tuple[np.ndarray, float]]
    beside: Callable[[float, float], list[tuple[float, ...]]] | None = None
    starts: list[np.ndarray] = field(default_factory=list)
    code: Hashable = None

    def values(self, points: Float[np.ndarray, "*batch free"]) -> np.ndarray:
        """Each quantity, along a last axis."""
        factors, powers = zip(*self.quantities.values(), strict=True)
        return np.array(factors) * np.exp(points @ np.transpose(powers))

    def systems(self, points: Float[np.ndarray, "batch free"], at: float = 0.0) -> Systems:
        """The linearisation at each point. It is compiled for a point and one nudge of each."""
        size = len(self.stretch) + 1
        values = self.values(np.resize(points, (-(-len(points) // size), size, size - 1)))
        with jax.enable_x64():
            found = [linearise(self.build, batch, np.array(at), self.code) for batch in values]
        return np.concatenate(found)[: len(points)]


def built_in(layers: int) -> dict[str, Rival]:
    """The three models of every comparison, with this many layers."""
    if not isinstance(layers, int | np.integer) or not 1 <= layers <= MAX_LAYERS:
        raise InputError(f"layers must be a whole number from 1 to {MAX_LAYERS}, not {layers!r}.")
    massless = Rival(
        eqx.Partial(_massless, int(layers)),
        {"friction": (1, (1,))},
        np.ones(1),
        np.log([1e-2]),
        np.log([100]),
        [(np.zeros(1), 1.5)],
    )
    # A point is the log of γ and of m/γ. Sharp resonances need a fine grid of time scales.
    ratios = {0.04: 1.15, 0.2: 1.45, 0.55: 2.0, 1.2: 2.0, 3.0: 2.0}
    massive = Rival(
        eqx.Partial(_massive, int(layers)),
        {"mass": (1, (1, 1)), "friction": (1, (1, 0))},
        np.ones(2),
        np.log([1e-4, 1e-2]),
        np.log([100, 1e4]),
        [(np.log([2 * zeta, 1 / (2 * zeta)]), ratio) for zeta, ratio in ratios.items()],
        _second_time_scales,
    )
    stiffness = -massive.systems(np.zeros((1, 2)))[0, 0, 1, 0]
    massive.quantities["damping_ratio"] = 1 / (2 * np.sqrt(stiffness)), (0.5, -0.5)
    # The log of γ, of D/γ and of s. With s = 1, the loop rings for ever at D/γ = π/2.
    loops = {
        (0.7, 0.95): 2.0,
        (1.15, 0.95): 1.45,
        (1.55, 0.95): 1.15,
        (3, 0.5): 1.45,
        (7, 0.3): 1.45,
    }
    delayed = Rival(
        eqx.Partial(_delayed, int(layers)),
        {"friction": (1, (1, 0, 0)), "loop_delay": (1, (1, 1, 0)), "loop_share": (1, (0, 0, 1))},
        np.array([1.0, 0, 0]),
        np.log([0.1, 0.05, 1e-3]),
        np.log([100, 10, 1 - 1e-9]),
        [(np.log([1, *loop]), ratio) for loop, ratio in loops.items()],
        _short_loop,
    )
    return dict(zip(BUILT_IN, (massless, massive, delayed), strict=True))


def _second_time_scales(first: float, interval: float) -> list[tuple[float, ...]]:
    """Beside the massless model's time constant, a second may be much faster or much slower."""
    seconds = 0.3 * interval, first / 8, first * 8
    return [(first + x, first * x / (first + x), x * (x < first)) for x in seconds]


def _short_loop(friction: float, _: float) -> list[tuple[float, ...]]:
    """A loop much shorter than the time constant only shortens it."""
    return [(1.25 * friction, 0.2, 0.95, friction / 20)]


def _chain(first: Any, above: Any, layers: int) -> Hierarchy:
    return Hierarchy(u1=first, **{f"u{n + 2}": above for n in range(layers - 1)})


def _massless(layers: int, values: Any) -> Hierarchy:
    return _chain(layer := Massless(values[0]), layer, layers)


def _massive(layers: int, values: Any) -> Hierarchy:
    return _chain(layer := Massive(values[0], values[1]), layer, layers)


def _delayed(layers: int, values: Any) -> Hierarchy:
    """γ u̇ = x − (1 − s) u − s u(t − D): the prior acts at once, and the error after D."""
    friction, loop, share = values
    prior = Gaussian(0.0, (1 - share) ** -0.5)
    first = Massless(
        friction=friction, sigma=share**0.5, predict=share, delay=loop / 2, prior=prior
    )
    return _chain(first, Massless(friction), layers)


def users_rivals(rivals: Rivals) -> dict[str, Rival]:
    """The user's own models, checked."""
    if not isinstance(rivals, Mapping) or set(rivals) & {*BUILT_IN}:
        raise InputError(
            'rivals must name hierarchies, as in {"mine": model}, by other names than '
            f"{', '.join(BUILT_IN)}."
        )
    pairs = {name: x if isinstance(x, tuple) else (x, None) for name, x in rivals.items()}
    return {name: _own(name, *pair) for name, pair in pairs.items()}


def _own(name: str, model: Any, free: Any) -> Rival:
    if not isinstance(model, Hierarchy) or any(layer.size for layer in model.parts.values()):
        raise InputError(f"The rival {name!r} must be a Hierarchy whose layers have one unit each.")
    _check_inputs(name, model)
    known = {path: float(value) for path, value in parameters(model).items() if not value.ndim}
    powers = {path: _POWERS_OF_TIME.get(path.partition(".")[2], 0) for path in known}
    paths = select([p for p in known if powers[p]] if free is None else free, known, "parameter")
    if len(paths) > MAX_FREE or not all(known[path] for path in paths):
        raise InputError(
            f"The rival {name!r} may have up to {MAX_FREE} free parameters, and none may start "
            "at 0. Choose them, as in (model, ['*.friction'])."
        )
    stretch, start = (
        np.array([powers[p] for p in paths], float),
        np.log([abs(known[p]) for p in paths]),
    )
    axes = np.eye(len(paths))
    rival = Rival(
        eqx.Partial(_replaced, jax.tree.map(_in_float64, model), tuple(paths)),
        {p: (np.sign(known[p]), tuple(axis)) for p, axis in zip(paths, axes, strict=True)},
        stretch,
        np.where(stretch, np.log(1e-2) * stretch, start - 7),
        np.where(stretch, np.log(100) * stretch, start + 7),
        [],
        starts=[start],
        code=trace_hash_of(model, resting_level(model)),
    )
    at_rest, moved = (rival.systems(start[None], at) for at in (0.0, 0.7))
    if not np.allclose(at_rest, moved, rtol=1e-9, atol=0):
        raise InputError(f"The rival {name!r} is not linear. Fit it with pcdyn.fit.")
    arrivals = np.unique(at_rest[0, at_rest[0, :, :, -2].any(1), 0, -1])
    if len(arrivals) != 1 or at_rest.shape[2] > MAX_VARIABLES:
        raise InputError(
            f"The rival {name!r} may have up to {MAX_VARIABLES} variables, and its input must "
            "reach them after one and the same delay. Fit it with pcdyn.fit."
        )
    if stretch.any():
        rival.shapes.append((start + stretch * np.log(pace(*poles(at_rest))[0]), 1.3))
    return rival


def pace(rates: Modal, amplitudes: Modal) -> Float[np.ndarray, " batch"]:
    """The rate of the fastest pole that plays a visible part."""
    sizes = abs(amplitudes) * (rates != 0)
    return np.where(sizes >= 0.1 * sizes.max(1, keepdims=True), abs(rates), 0).max(1)


def _check_inputs(name: str, model: Hierarchy) -> None:
    """Refuse a rival whose response to a step is not a sum over its poles."""
    if len(model.input_shapes()) != 1 or model.own_inputs():
        raise InputError(f"The rival {name!r} must take one input, which is the stimulus.")
    order = max(model.input_orders().values(), default=1)
    if order > 2 or (order == 2 and model.lags()):
        raise InputError(
            f"The rival {name!r} reads the derivatives of the stimulus, so it must be of order 2 "
            "and have no delay. Fit it with pcdyn.fit."
        )


def _in_float64(leaf: Any) -> Any:
    return np.asarray(leaf, float) if eqx.is_inexact_array(leaf) else leaf


def _replaced(model: Hierarchy, paths: tuple[str, ...], values: Any) -> Hierarchy:
    return replace(model, dict(zip(paths, values, strict=True)))
