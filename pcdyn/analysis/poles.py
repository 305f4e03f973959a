"""The poles of ẏ(t) = Σ jacobians[k] y(t − times[k]), and whether any of them grows."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Complex, Float, Inexact
from scipy.interpolate import BarycentricInterpolator

from pcdyn.core.continuous.equilibrium import check_linearisable
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault

Jacobians = Inexact[np.ndarray, "times n n"]
Times = Float[np.ndarray, " times"]
Poles = Complex[np.ndarray, " poles"]

# Rows of a matrix that differ by more than this leave its small eigenvalues under 8 digits.
_MAX_SPREAD = 1e8
# The degree of the polynomial that stands for the past, and the poles that it resolves: those
# whose size, times the longest lag, is below this share of the degree.
_MIN_DEGREE = 32
_MAX_DEGREE = 256
_RESOLVED_SHARE = 0.6
# A resonance whose loop has less gain than this stays well damped.
_MIN_LOOP_GAIN = 0.5
# To see what rounding does to a pole, each entry is shaken by up to so many rounding units.
_SHAKE = 16
_SHAKE_TRIALS = 4


def poles_of(jacobians: Jacobians, times: Times) -> Poles:
    """Slowest to decay first. Delays give infinitely many: these are the slow and the growing."""
    jacobians = np.asarray(jacobians, float)
    times = np.asarray(times, float)
    poles = _delayed_poles(jacobians, times) if times.any() else eigenvalues(jacobians.sum(axis=0))
    return np.sort_complex(poles)[::-1]


def eigenvalues(matrix: Inexact[np.ndarray, "n n"]) -> Poles:
    """Those of a matrix whose rows may differ vastly in size, as a tiny mass makes them."""
    values = np.linalg.eigvals(matrix).astype(complex)
    rows = abs(matrix).max(axis=1)
    smallest = rows.min(where=rows > 0, initial=np.inf)
    if rows.max() <= _MAX_SPREAD * smallest:
        return values

    # The large eigenvalues above are right. The small ones are right in the generalised problem
    # whose rows are all of one size.
    is_large = abs(values) > np.sqrt(smallest * rows.max())
    scales = smallest / np.maximum(rows, smallest)
    scaled = np.asarray(scipy.linalg.eigvals(scales[:, None] * matrix, np.diag(scales)))
    small = scaled[np.argsort(abs(scaled))[: np.sum(~is_large)]]
    if np.isrealobj(matrix):  # The two of a pair are each rounded on their own.
        upper = small[np.imag(small) > 0]
        small = np.r_[small[np.imag(small) == 0], upper, upper.conj()]
    return np.r_[small, values[is_large]]


def growth_faults(
    jacobians: Float[Array, "times n n"], times: Float[Array, " times"], consequence: str
) -> list[Fault]:
    """Whether the model is unstable, for compiled code. The poles are found in float64 by NumPy."""
    pole = jax.pure_callback(
        _growing_pole,
        jax.ShapeDtypeStruct((2,), jnp.float32),
        *jax.lax.stop_gradient((jacobians, times)),
        vmap_method="sequential",
    )
    unknown = Fault(
        jnp.isnan(pole[0]),
        "The model has too many delayed variables to tell whether it is stable",
        "Analyse a smaller model.",
        error=InputError,
    )
    unstable = Fault(
        pole[0] > 0,
        f"The model is unstable here, so {consequence}",
        "Shorten any delay, or add friction.",
        "it has a pole at {:.3g}{:+.3g}j",
        (pole[0], pole[1]),
        InputError,
    )
    return [unknown, unstable]


def _growing_pole(jacobians: Jacobians, times: Times) -> Float[np.ndarray, " 2"]:
    """The two parts of a pole that grows by more than rounding explains, or 0. NaN is unknown."""
    jacobians = np.asarray(jacobians)
    stable = np.zeros(2, "float32")
    if not (np.isfinite(jacobians).all() and np.isfinite(times).all()):
        return stable  # That is a fault of its own.
    try:
        pole = poles_of(jacobians, times)[0]
    except InputError:  # A callback must not raise.
        return np.full(2, np.nan, "float32")
    if pole.real <= np.finfo(float).eps ** 0.75 * abs(pole):
        return stable

    # A pole that is truly 0 comes out a little to either side. How far depends on the entries that
    # make that pole, and not on the largest pole, which may be a tiny mass's.
    random = np.random.default_rng(0)
    shake = _SHAKE * np.finfo(jacobians.dtype).eps
    for _ in range(_SHAKE_TRIALS):
        shaken = jacobians * (1 + shake * random.uniform(-1, 1, jacobians.shape))
        if abs(poles_of(shaken, times)[0].real - pole.real) > pole.real / 2:
            return stable
    return np.array([pole.real, pole.imag], "float32")


def _delayed_poles(jacobians: Jacobians, times: Times) -> Poles:
    """The poles near 0, and those near any fast motion that grows or that a delay could excite."""
    longest = times.max()
    present = jacobians[times == 0].sum(axis=0)
    # No slow pole that grows is faster than the feedback, once the quick motions have followed.
    feedback = abs(jacobians[times > 0]).sum(axis=0)
    loop = np.linalg.solve(np.eye(len(present)) / longest - present, feedback)
    degree = int(min(_MIN_DEGREE + 2 * abs(np.linalg.eigvals(loop)).max(), _MAX_DEGREE))
    radius = _RESOLVED_SHARE * degree / longest

    centres = [0j]
    poles = _poles_near_zero(jacobians, times, degree)
    for centre in _fast_motions(present):
        if min(abs(centre - other) for other in centres) < radius / 2:
            continue
        # The poles near `centre` are the slow ones of y(t) exp(−centre t).
        shifted = jacobians * np.exp(-centre * times)[:, None, None]
        shifted[0] -= centre * np.eye(len(present))
        if centre.real == 0 and _loop_gain(shifted, times) < _MIN_LOOP_GAIN:
            continue
        found = centre + _poles_near_zero(
            shifted if centre.imag else np.real(shifted), times, degree
        )
        is_new = (abs(found[:, None] - np.array(centres)) >= radius).all(axis=1)
        found = found[is_new & (found.imag >= 0)]
        poles = np.r_[poles, found, found[found.imag > 0].conj()]
        centres.append(centre)
    return poles


def _fast_motions(present: Float[np.ndarray, "n n"]) -> list[complex]:
    """Without the delayed terms: each pole that grows, and i times each resonant frequency."""
    poles = eigenvalues(present)
    rates, frequencies = np.real(poles), np.imag(poles)
    is_growing = (rates > 0) & (frequencies >= 0)
    is_ringing = (rates <= 0) & (frequencies > -rates)
    resonances = np.sqrt(frequencies[is_ringing] ** 2 - rates[is_ringing] ** 2)
    return [*poles[is_growing], *1j * resonances]


def _loop_gain(jacobians: Jacobians, times: Times) -> float:
    """About the largest factor by which a steady signal grows on its way round the delays."""
    try:
        legs = np.linalg.solve(jacobians[times == 0].sum(axis=0), jacobians[times > 0])
    except np.linalg.LinAlgError:  # The resonance has no damping.
        return np.inf
    return abs(np.linalg.eigvals(abs(legs).sum(axis=0))).max()


def _poles_near_zero(jacobians: Jacobians, times: Times, degree: int) -> Poles:
    """The poles of a delay equation, with its past as a polynomial through Chebyshev's points.

    This is the method of Breda, Maset and Vermiglio (2005). Those that the polynomial cannot
    resolve are left out.
    """
    size = jacobians.shape[1]
    longest = times.max()
    recalled = np.flatnonzero(jacobians[times > 0].any(axis=(0, 1)))
    check_linearisable(size + degree * recalled.size, "Analyse a smaller model.")
    nodes = longest * (np.cos(np.linspace(0, np.pi, degree + 1)) - 1) / 2
    basis = BarycentricInterpolator(nodes, np.eye(degree + 1), wi=_chebyshev_weights(degree))
    weights = basis(-times)
    slopes = basis.derivative(nodes)[1:]
    chosen = np.eye(size)[recalled]
    earlier = np.einsum("kn,kij->inj", weights[:, 1:], jacobians[..., recalled]).reshape(size, -1)
    generator = np.block(
        [
            [np.tensordot(weights[:, 0], jacobians, 1), earlier],
            [np.kron(slopes[:, :1], chosen), np.kron(slopes[:, 1:], np.eye(recalled.size))],
        ]
    )
    poles = eigenvalues(generator)
    return poles[abs(poles) * longest < _RESOLVED_SHARE * degree]


def _chebyshev_weights(degree: int) -> Float[np.ndarray, " degree+1"]:
    return (-1.0) ** np.arange(degree + 1) * np.r_[0.5, np.ones(degree - 1), 0.5]
