"""The settings at which a rival looks most like the model with mass."""

import itertools

import numpy as np
from scipy.optimize import least_squares

import pcdyn as pc
from pcdyn.explorer.curves import FREQUENCIES, is_stable, transfer
from pcdyn.explorer.settings import RIVALS, SLIDERS, UNTIL, Settings


def matched(settings: Settings) -> dict[str, float]:
    """The values of the rival's own sliders. Noise has none that match a mass."""
    if settings.rival == "errors":
        return {"error_time": float(f"{settings.mass / settings.friction:.4g}")}
    return _nearest(settings) if settings.rival == "delay" else {}


def _nearest(settings: Settings) -> dict[str, float]:
    """The stable rival whose first state follows a step most like the massive model's."""
    names = list(RIVALS[settings.rival].arguments.values())
    bounds = np.log([[SLIDERS[name].low, SLIDERS[name].high] for name in names]).T
    target = transfer(settings.model(), FREQUENCIES)[0]
    # By Parseval's theorem, the squared gap over time is a sum over frequencies with this weight.
    weight = np.sqrt(FREQUENCIES) / np.hypot(FREQUENCIES, 1 / (np.pi * UNTIL))

    def values(point: np.ndarray, digits: int = 17) -> dict[str, float]:
        return {n: float(f"{x:.{digits}g}") for n, x in zip(names, np.exp(point), strict=True)}

    def rival(own: dict[str, float]) -> pc.Hierarchy:
        return settings._replace(**own).rival_model()

    def gaps(point: np.ndarray) -> np.ndarray:
        return (weight * (transfer(rival(values(point)), FREQUENCIES)[0] - target)).view(float)

    starts = [np.array(x) for x in itertools.product(*np.linspace(bounds[0], bounds[1], 6).T)]
    starts.sort(key=lambda point: float(np.linalg.norm(gaps(point))))
    best = least_squares(gaps, starts[0], bounds=bounds, diff_step=1e-3, ftol=1e-4, max_nfev=25).x
    candidates = (values(point, 3) for point in [best, *starts])
    return next(own for own in candidates if is_stable(pc.modes(rival(own)).poles))
