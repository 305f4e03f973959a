"""The settings at which a rival looks most like the model with mass."""

import itertools

import numpy as np
from jaxtyping import Complex
from scipy.optimize import least_squares

import pcdyn as pc
from pcdyn.explorer.curves import is_stable
from pcdyn.explorer.frequencies import LOG_GRID, transfer_function
from pcdyn.explorer.settings import RIVALS, SLIDERS, UNTIL, Settings

_STARTS_PER_SLIDER = 6
_SLIDER_DIGITS = 3  # As many as a slider gives when it is moved by hand.
_ERROR_TIME_DIGITS = 4


def matched(settings: Settings) -> dict[str, float]:
    """The values of the rival's own sliders, by name. Noise has none that match a mass."""
    if settings.rival == "errors":
        # With errors that lag by m / γ, the states move exactly as with mass.
        return {"error_time": _rounded(settings.mass / settings.friction, _ERROR_TIME_DIGITS)}
    if settings.rival == "delay":
        return _fit_rival(settings)
    return {}


def _fit_rival(settings: Settings) -> dict[str, float]:
    """The sliders of the stable rival whose u1 follows a step most like the massive model's.

    This is a least-squares fit of the transfer function, which needs no simulation. It searches
    the logarithms of the sliders, from the best point of a coarse grid.
    """
    names = list(RIVALS[settings.rival].arguments.values())
    log_low = np.log([SLIDERS[name].low for name in names])
    log_high = np.log([SLIDERS[name].high for name in names])
    target = _gain_of_u1(settings.model())

    # By Parseval's theorem, the squared gap between two step responses is a weighted sum over
    # frequencies. A step's spectrum falls as 1 / f, and levels off below frequencies too slow to
    # show in the plotted time. The root of f allows for the logarithmic spacing of the grid.
    slowest = 1 / (np.pi * UNTIL)
    weights = np.sqrt(LOG_GRID) / np.hypot(LOG_GRID, slowest)

    def sliders_at(point: np.ndarray) -> dict[str, float]:
        return dict(zip(names, np.exp(point).tolist(), strict=True))

    def rival_with(sliders: dict[str, float]) -> pc.Hierarchy:
        return settings._replace(**sliders).rival_model()

    def residuals(point: np.ndarray) -> np.ndarray:
        gain = _gain_of_u1(rival_with(sliders_at(point)))
        return (weights * (gain - target)).view(float)  # The real and the imaginary parts.

    values_by_slider = np.linspace(log_low, log_high, _STARTS_PER_SLIDER).T
    starts = [np.array(point) for point in itertools.product(*values_by_slider)]
    starts.sort(key=lambda point: float(np.linalg.norm(residuals(point))))

    # The gain may be in single precision, which needs a long step for finite differences.
    fit = least_squares(
        residuals, starts[0], bounds=(log_low, log_high), diff_step=1e-3, ftol=1e-4, max_nfev=25
    )

    # A transfer function can match well although its model is unstable. In that case, fall back on
    # the best point of the grid that is stable.
    for point in [fit.x, *starts]:
        sliders = {name: _rounded(x, _SLIDER_DIGITS) for name, x in sliders_at(point).items()}
        if is_stable(pc.modes(rival_with(sliders)).poles):
            return sliders
    raise AssertionError(
        "No rival on the grid is stable, not even that with the shortest delay and most friction."
    )


def _gain_of_u1(model: pc.Hierarchy) -> Complex[np.ndarray, " frequencies"]:
    """The transfer function from the stimulus to the first layer's state, on `LOG_GRID`."""
    return transfer_function(model, LOG_GRID)[0]


def _rounded(value: float, significant_digits: int) -> float:
    return float(f"{value:.{significant_digits}g}")
