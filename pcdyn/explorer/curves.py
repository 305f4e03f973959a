"""What the explorer shows for one position of its controls."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

import pcdyn as pc
from pcdyn.explorer.settings import STEP, TIMES, Settings
from pcdyn.plot.responses import QUANTITIES

LAYERS = ("u1", "u2")
KINDS = ("massive", "massless", "rival")
# Every grid has this one length, so that the frequency response compiles once.
FREQUENCIES = np.geomspace(1e-3, 1e3, 360)
_RESONANCES, _ACROSS = 3, np.sinh(np.linspace(-5, 5, 61))

Grid = Float[np.ndarray, " frequencies"]


class Curves(NamedTuple):
    """Columns such as "massive.u1.state" over time and over frequency, and the damping ratios.

    Without a rival, or with an unstable one, there are no columns for it.
    """

    response: dict[str, np.ndarray]
    gain: dict[str, np.ndarray]
    local_ratio: float
    modal_ratios: list[float]


def curves(settings: Settings) -> Curves:
    """Simulate and analyse the model, its massless twin and any rival."""
    massive = settings.model()
    modes, models = pc.modes(massive), {"massive": massive, "massless": massive.massless()}
    linear, grids = dict(models), [_resolving(massive, modes.poles)]
    if settings.rival == "noise":  # It leaves the mean response as it is.
        models["rival"], linear["rival"] = settings.rival_model(), models["massless"]
    elif settings.rival != "none":
        rival = settings.rival_model()
        if is_stable(poles := pc.modes(rival).poles):
            models["rival"] = linear["rival"] = rival
            grids.append(_resolving(rival, poles))

    frequencies, order = np.unique(np.concatenate(grids), return_index=True)
    response, gain = {"time": TIMES}, {"frequency": frequencies}
    for kind, model in models.items():
        dt = settings.rival_dt() if kind == "rival" else None
        run = pc.simulate(model, pc.Step(**STEP), ts=TIMES, dt=dt)
        response["input"] = np.asarray(run["input"])
        gains = np.hstack([transfer(linear[kind], grid) for grid in grids])[:, order]
        for layer, values in zip(LAYERS, gains, strict=True):
            response |= {f"{kind}.{layer}.{q}": np.asarray(run[f"{layer}.{q}"]) for q in QUANTITIES}
            gain[f"{kind}.{layer}.state"] = np.abs(values)
    local, modal = float(massive.damping_ratios()["u1"]), modes.damping_ratios
    return Curves(response, gain, local, [] if modal is None else modal.tolist())


def transfer(model: pc.Hierarchy, frequencies: Grid) -> Complex[np.ndarray, "layers frequencies"]:
    """The complex gain from the stimulus to each layer's state."""
    parts = np.split(frequencies, len(frequencies) // len(FREQUENCIES))
    found = [pc.frequency_response(model, part, record="*.state") for part in parts]
    return np.array([np.hstack([x[f"{layer}.state"] for x in found]) for layer in LAYERS])


def is_stable(poles: Complex[np.ndarray, " poles"]) -> bool:
    """Whether nothing grows. At θ = 0 one pole is 0, but for rounding."""
    return bool(np.real(poles).max() < 1e-4)


def _resolving(model: pc.Hierarchy, poles: Complex[np.ndarray, " poles"]) -> Grid:
    """Frequencies that miss no peak and no notch, however narrow."""
    # A pole's real part is the half-width of its peak. Go from its top to well down its flanks.
    ringing, (low, high) = poles[np.imag(poles) > 0], FREQUENCIES[[0, -1]]
    sharpest = ringing[np.argsort(np.angle(ringing))[:_RESONANCES], None]
    near = (np.imag(sharpest) + np.real(sharpest) * _ACROSS).ravel() / (2 * np.pi)
    near = near[(near > low) & (near < high)]
    first = np.sort(np.r_[near, np.geomspace(low, high, len(FREQUENCIES) - len(near))])
    # A notch has no pole. Add as many again, where the gain and the phase change most.
    gains = transfer(model, first).astype(complex) + 1e-30  # At θ = 0 they are all 0.
    changes = abs(np.log(gains[:, 1:] / gains[:, :-1])).max(axis=0)
    total = np.r_[0, np.cumsum(changes**2 + 1e-9)]
    return np.r_[first, np.interp(np.linspace(0, total[-1], len(first)), total, first)]


def regime(zeta: float) -> str:
    """The name for a damping ratio. Within 1 % of 1 counts as critical."""
    if abs(zeta - 1) <= 0.01:
        return "critically damped"
    return "overdamped" if zeta > 1 else "underdamped"
