"""Users' own models as rivals."""

from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from pcdyn.core.compiling import trace_hash
from pcdyn.core.errors import InputError
from pcdyn.core.model import AbstractModel
from pcdyn.core.parameters import domains, parameters, replace
from pcdyn.core.paths import select
from pcdyn.core.simulate import probe
from pcdyn.fitting.family import observables
from pcdyn.fitting.temperature import without_noise
from pcdyn.inertia.rivals import BUILT_IN, Quantity, Rival, Shape

Rivals = Mapping[str, AbstractModel | tuple[AbstractModel, str | Iterable[str]]]

MAX_FREE = 30
_POWERS_OF_TIME = {"mass": 2, "friction": 1, "delay": 1, "error_time": 1}
# A time lies between this share of a sampling interval and the inverse times the duration,
_TIME_MARGIN = 1e-2
_LOG_RANGE = 7.0  # and anything else within so many e-folds of its starting value.
_SCAN_RATIO = 1.3


def users_rivals(rivals: Rivals) -> dict[str, Rival]:
    """The user's own models, checked."""
    if not isinstance(rivals, Mapping) or set(rivals) & {*BUILT_IN}:
        raise InputError(
            'rivals must name models, as in {"mine": model}, by other names than '
            f"{', '.join(BUILT_IN)}."
        )
    pairs = {name: x if isinstance(x, tuple) else (x, None) for name, x in rivals.items()}
    return {name: _as_rival(name, *pair) for name, pair in pairs.items()}


def _as_rival(name: str, model: Any, free: Any) -> Rival:
    _check_model(name, model)
    known = {path: float(value) for path, value in parameters(model).items() if not value.ndim}
    powers = {path: _POWERS_OF_TIME.get(path.rpartition(".")[2], 0) for path in known}
    if free is None:
        free = [path for path in known if powers[path]] or [path for path in known if known[path]]
    paths = select(free, known, "scalar parameter")
    if not 0 < len(paths) <= MAX_FREE or not all(known[path] for path in paths):
        raise InputError(
            f"The rival {name!r} needs from 1 to {MAX_FREE} free parameters, and none may start "
            "at 0. Choose them, as in (model, ['*.friction'])."
        )

    start = np.log([abs(known[path]) for path in paths])
    stretch = np.array([powers[path] for path in paths], float)
    # A parameter keeps its sign, so its domain limits its size at one end or at both.
    limits = domains(model)
    ends = [np.sign(known[p]) * np.array([limits[p].low, limits[p].high]) for p in paths]
    with np.errstate(divide="ignore"):
        least, most = np.log(np.sort(ends).clip(min=0)).T
    with jax.enable_x64():
        model = jax.tree.map(_in_float64, model)
        inputs = model.as_input(0.0)
        code = trace_hash(probe, model, inputs)
        recordings = list(eqx.filter_eval_shape(observables, model, inputs))

    axes = np.eye(len(paths))
    quantities = {
        path: Quantity(np.sign(known[path]), tuple(axis))
        for path, axis in zip(paths, axes, strict=True)
    }
    margin = np.log(_TIME_MARGIN) * stretch
    return Rival(
        build=eqx.Partial(_replaced, model, tuple(paths)),
        quantities=quantities,
        stretch=stretch,
        low=np.where(stretch, margin, np.maximum(start - _LOG_RANGE, least)),
        high=np.where(stretch, -margin, np.minimum(start + _LOG_RANGE, most)),
        shapes=[Shape(start, _SCAN_RATIO)],
        starts=[start],
        paths=_read_paths(model, recordings),
        code=code,
    )


def _check_model(name: str, model: Any) -> None:
    if not isinstance(model, AbstractModel):
        raise InputError(
            f"The rival {name!r} must be a model in continuous time, such as a Hierarchy or a "
            f"System, not a {type(model).__name__}."
        )
    if len(model.input_shapes()) > 1 or model.own_inputs():
        raise InputError(f"The rival {name!r} must take one input, which is the stimulus.")
    if without_noise(model).is_stochastic:
        raise InputError(f"The rival {name!r} has a diffusion. Give the model without it.")


def _read_paths(model: AbstractModel, recordings: list[str]) -> tuple[str, ...]:
    """The state of its first layer, or else its first recording; and the velocity of that."""
    states = [path for path in recordings if path.rpartition(".")[2] == "state"]
    # JAX sorts the recordings, and the parameters are in the model's own order.
    owners = [path.rpartition(".")[0] for path in parameters(model)]
    first = [f"{owner}.state" for owner in owners if f"{owner}.state" in states]
    state = (first or states or recordings)[0]
    velocity = state.removesuffix("state") + "velocity"
    return (state, velocity) if velocity in recordings else (state,)


def _in_float64(leaf: Any) -> Any:
    return np.asarray(leaf, float) if eqx.is_inexact_array(leaf) else leaf


def _replaced(model: AbstractModel, paths: tuple[str, ...], values: Any) -> AbstractModel:
    return replace(model, dict(zip(paths, values, strict=True)))
