"""The poles of a state-space model and their gains, with derivatives.

Equal poles have no gains of their own, and nearly equal ones have huge gains that cancel. Both are
common, as at critical damping or in a chain of equal stages. But the response is analytic in the
matrices, so by Cauchy's formula it is the mean of the responses on a complex circle of perturbed
models, whose poles lie apart. N points at a radius ε give it to within ε^N.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex

from pcdyn.fitting.poles.state_space import StateSpace
from pcdyn.fitting.poles.tangents import power, product


class _Circle(NamedTuple):
    """So many perturbed models, slowed by this share and with this leak over the whole run."""

    points: int
    slowing: float
    leak: float


# A wider circle parts more poles, and costs more. Each is as wide as an error of 1e-9 allows.
_CIRCLES = (
    _Circle(2, 1e-5, 1e-5),
    _Circle(4, 3e-3, 1e-2),
    _Circle(8, 0.05, 0.3),
    _Circle(16, 0.25, 2),
)
# The relative error of derivatives at which no wider circle is tried, and at which all have failed.
_GOOD_ERROR = 1e-6
_MAX_ERROR = 1e-2
# Values must be this many times more exact than derivatives.
_VALUE_WEIGHT = 100
# A transfer function below this share of the largest may be rounding, and is not judged by itself.
_MIN_JUDGED_SIZE = 1e-6

# The shift of the eigenproblem, and the rates at which its result is checked, times the duration.
# None is a round number, since an unstable pole must not meet them.
_SHIFT = 3.7183
_CHECKED_RATES = np.array([5.3141, 61.803, 1414.2])
# A ramp is taken to be so much steeper than one that lasts the whole run.
_STEEPNESS = 100
# A time constant below this share of the longest is lost in rounding, and so is its sign.
_MIN_TIME_CONSTANT = 1e-15

_EPS = np.finfo(float).eps
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Modes(NamedTuple):
    """The transfer function without D, as the real part of Σ outputs · inputs / (1 − s / rate)."""

    rates: Complex[np.ndarray, "rows modes"]
    outputs: Complex[np.ndarray, "rows outputs modes"]
    inputs: Complex[np.ndarray, "rows modes inputs"]


def modes_of(system: StateSpace, duration: float, degree: int) -> Modes:
    """The modes, for an input that is piecewise a polynomial of this degree.

    Raises:
        LinAlgError: If no circle gives the model's transfer function.
    """
    shift = _SHIFT / duration
    check = _Check(system, duration, degree)
    best = _one_of_each_pair(_decomposed(system, shift))
    least_error = check.error(best)
    if least_error < _GOOD_ERROR:
        return best

    # To scale the rate of a ringing mode shifts its phase by more, the longer that it rings.
    rates = best.rates[0]
    quality = np.max(abs(rates) / np.maximum(abs(rates.real), 1 / duration), initial=1)
    for points, slowing, leak in _CIRCLES:
        # The lower half of the circle gives the complex conjugate of the upper.
        turns = np.exp(2j * np.pi * (np.arange(points // 2) + 0.5) / points)
        perturbed = [_perturbed(system, x * slowing / quality, x * leak / duration) for x in turns]
        modes = _mean([_decomposed(x, shift) for x in perturbed])
        error = check.error(modes)
        if error < least_error:
            best = modes
            least_error = error
        if least_error < _GOOD_ERROR:
            break
    if least_error > _MAX_ERROR:
        raise np.linalg.LinAlgError("The poles cannot be told apart.")
    return best


def _decomposed(system: StateSpace, shift: float) -> Modes:
    """All modes, from the eigenvalues μ = 1 / (shift − rate) of (shift M − A)⁻¹ M.

    A tiny mass makes an eigenvalue near 0 there, and leaves the slow poles accurate. In M⁻¹ A it
    would make a huge one, whose rounding they would share.
    """
    pencil = _pencil(system, shift)
    scales = 1 / abs(pencil[0]).max(axis=1)  # Pivoting needs rows of like size.
    inverse = np.linalg.inv(scales[:, None] * pencil[0]) * scales
    mu, right = np.linalg.eig(inverse * system.inertia[0])
    mu = mu.astype(complex)
    right = right.astype(complex)
    left = np.linalg.solve(right, inverse)

    # First-order perturbation theory, with the change of the matrix in the basis of its modes.
    change = left @ (system.inertia[1:, :, None] * right - (pencil[1:] @ right) * mu)
    gaps = mu - mu[:, None]
    mixing = change * np.divide(1, gaps, out=np.zeros_like(gaps), where=gaps != 0)

    outputs = system.c @ right
    outputs[1:] += outputs[0] @ mixing
    forcing = system.b.astype(inverse.dtype)
    forcing[1:] -= pencil[1:] @ (inverse @ system.b[0])
    inputs = left @ forcing
    inputs[1:] -= mixing @ inputs[0]

    floor = _MIN_TIME_CONSTANT * abs(mu).max()
    mu = np.where(abs(mu) < floor, floor, mu)
    rates = np.vstack([shift - 1 / mu, change.diagonal(axis1=1, axis2=2) / mu**2])
    # This turns 1 / (1 + (s − shift) μ) into 1 / (1 − s / rate).
    gains = -shift * power(rates, -1)
    gains[0] += 1
    return Modes(rates, product(outputs, gains[:, None]), inputs)


def _pencil(system: StateSpace, s: float) -> np.ndarray:
    """s M − A."""
    pencil = -system.a
    diagonal = np.arange(pencil.shape[1])
    pencil[:, diagonal, diagonal] += s * system.inertia
    return pencil


def _one_of_each_pair(modes: Modes) -> Modes:
    """The modes of a real model, with one standing for both of each conjugate pair."""
    frequencies = modes.rates[0].imag
    kept = np.flatnonzero(frequencies >= 0)
    counts = 1 + (frequencies[kept] > 0)
    return Modes(modes.rates[:, kept], modes.outputs[:, :, kept] * counts, modes.inputs[:, kept])


def _perturbed(system: StateSpace, slowing: complex, leak: complex) -> StateSpace:
    """The model with each part slowed by its own share, and with a leak that moves poles off 0.

    Neither depends on the units of the variables.
    """
    shares = 2 * ((system.parts + 1) * _GOLDEN_RATIO % 1) - 1  # Well spread over −1 to 1.
    leaks = leak * np.diag(shares + np.sign(shares)) / 2
    a = system.a - system.inertia[:, :, None] * leaks
    return system._replace(inertia=system.inertia * (1 + slowing * shares), a=a)


def _mean(models: list[Modes]) -> Modes:
    return Modes(
        rates=np.concatenate([x.rates for x in models], axis=1),
        outputs=np.concatenate([x.outputs for x in models], axis=2) / len(models),
        inputs=np.concatenate([x.inputs for x in models], axis=1),
    )


class _Check:
    """Compares modes with the transfer function that a linear solve gives, at a few real rates."""

    def __init__(self, system: StateSpace, duration: float, degree: int) -> None:
        self._duration = duration
        self._degree = degree
        self._rates = _CHECKED_RATES / duration

        pencils = np.stack([_pencil(system, s) for s in self._rates], axis=1)
        resolvents = np.linalg.inv(pencils[0])
        forcing = np.repeat(system.b[:, None], len(self._rates), axis=1)
        forcing[1:] -= pencils[1:] @ (resolvents @ system.b[0])
        self._transfer = product(system.c[:, None], resolvents @ forcing, np.matmul)

        sizes = abs(self._transfer).max(axis=1)
        # Where a gain is 0, only the derivatives have a size.
        floor = _MIN_JUDGED_SIZE * (sizes[0].max() or sizes.max() or 1)
        sizes_of_values = np.maximum(sizes[0], floor)
        relative_sizes = (sizes / sizes_of_values).max(axis=(1, 2))
        self._scales = sizes_of_values * np.maximum(relative_sizes, 1)[:, None, None]
        self._scales[0] /= _VALUE_WEIGHT

    def error(self, modes: Modes) -> float:
        """The largest relative error to expect of their response."""
        denominators = -self._rates[:, None] * power(modes.rates, -1)[:, None]
        denominators[0] += 1
        outputs = product(modes.outputs[:, None], power(denominators, -1)[:, :, None])
        transfer = np.real(product(outputs, modes.inputs[:, None], np.matmul))
        mismatch = (abs(transfer - self._transfer).max(axis=1) / self._scales).max()

        error = mismatch + self._rounding_of_slow_modes(modes)
        return float(error) if np.isfinite(error) else np.inf

    def _rounding_of_slow_modes(self, modes: Modes) -> float:
        """The input has poles too, at 0. A mode near those has a huge part that cancels theirs."""
        changes = abs(modes.rates[0]) * self._duration
        is_slow = changes < 1
        if not is_slow.any():
            return 0.0
        # The response to a ramp is that to a step over the rate.
        outputs = (
            abs(modes.outputs[:, :, is_slow]) * (_STEEPNESS / changes[is_slow]) ** self._degree
        )
        sizes = product(outputs, abs(modes.inputs[:, is_slow]), np.matmul)
        return _EPS * (sizes / self._scales).max()
