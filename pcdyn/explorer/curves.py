"""The curves that the explorer shows for one position of its controls."""

from typing import NamedTuple

import numpy as np

import pcdyn as pc
from pcdyn.explorer.frequencies import Frequencies, Poles, resolving_grid, transfer_function
from pcdyn.explorer.settings import LAYERS, STEP_OFF, STEP_ON, TIMES, Settings
from pcdyn.plot.responses import QUANTITIES

KINDS = ("massive", "massless", "rival")
"""The models that are compared: the one with mass, its massless twin, and the chosen rival."""

Columns = dict[str, np.ndarray]

_MAX_STABLE_GROWTH = 1e-4  # At θ = 0 one pole is 0, and rounding can make it slightly positive.
_CRITICAL_TOLERANCE = 0.01


class Curves(NamedTuple):
    """The curves of each model. Without a rival, or with an unstable one, there are none for it.

    Attributes:
        response: "time", "input", and a column such as "massive.u1.velocity" for each kind of
            model, layer and quantity.
        gain: "frequency", in cycles per unit of time, and a column such as "massive.u1.state" with
            the size of the gain to each state.
        local_ratio: The damping ratio of the massive u1, with u2 held still.
        modal_ratios: The damping ratios of the modes in which the two massive layers move together.
    """

    response: Columns
    gain: Columns
    local_ratio: float
    modal_ratios: list[float]


def curves(settings: Settings) -> Curves:
    """Simulate and analyse the model, its massless twin and any rival."""
    massive = settings.model()
    modes = pc.modes(massive)
    models = {"massive": massive, "massless": massive.massless()}
    grids = [resolving_grid(massive, modes.poles)]

    if settings.rival == "noise":
        models["rival"] = settings.rival_model()
    elif settings.rival != "none":
        rival = settings.rival_model()
        rival_poles = pc.modes(rival).poles
        if is_stable(rival_poles):
            models["rival"] = rival
            grids.append(resolving_grid(rival, rival_poles))

    # Noise leaves the mean response as it is, so that rival's gain is the massless twin's.
    noiseless = dict(models)
    if settings.rival == "noise":
        noiseless["rival"] = models["massless"]

    return Curves(
        response=_step_responses(models, settings.rival_dt()),
        gain=_gains(noiseless, np.concatenate(grids)),
        local_ratio=float(massive.damping_ratios()["u1"]),
        modal_ratios=[] if modes.damping_ratios is None else modes.damping_ratios.tolist(),
    )


def _step_responses(models: dict[str, pc.Hierarchy], rival_dt: float | None) -> Columns:
    """The columns of `Curves.response`, for models by their kind."""
    step = pc.Step(on=STEP_ON, off=STEP_OFF)
    columns = {"time": TIMES}
    for kind, model in models.items():
        run = pc.simulate(model, step, ts=TIMES, dt=rival_dt if kind == "rival" else None)
        columns["input"] = np.asarray(run["input"])
        for layer in LAYERS:
            for quantity in QUANTITIES:
                columns[f"{kind}.{layer}.{quantity}"] = np.asarray(run[f"{layer}.{quantity}"])
    return columns


def _gains(models: dict[str, pc.Hierarchy], grid: Frequencies) -> Columns:
    """The columns of `Curves.gain`, for models by their kind, at each distinct frequency."""
    # `transfer_function` needs the grid at its full length, so repeats are dropped afterwards.
    frequencies, distinct = np.unique(grid, return_index=True)
    columns = {"frequency": frequencies}
    for kind, model in models.items():
        gains = transfer_function(model, grid)[:, distinct]
        for layer, gain in zip(LAYERS, gains, strict=True):
            columns[f"{kind}.{layer}.state"] = np.abs(gain)
    return columns


def is_stable(poles: Poles) -> bool:
    """Whether no mode grows."""
    return bool(np.real(poles).max() < _MAX_STABLE_GROWTH)


def regime(damping_ratio: float) -> str:
    """The name for a damping ratio. Within 1 % of 1 counts as critical."""
    if abs(damping_ratio - 1) <= _CRITICAL_TOLERANCE:
        return "critically damped"
    return "overdamped" if damping_ratio > 1 else "underdamped"
