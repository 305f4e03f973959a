"""The poles of ẏ(t) = Σ jacobians[k] y(t − times[k]), and whether any of them grows.

The first of `times` is always 0.
"""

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
_MAX_ROW_RATIO = 1e8
# The range of degrees for the polynomial that stands for the past.
_MIN_DEGREE = 32
_MAX_DEGREE = 256
# That polynomial resolves the poles whose modulus, times the longest lag, is below this share of
# its degree.
_RESOLVED_SHARE = 0.6
# A little more than 1 / _RESOLVED_SHARE. See `_polynomial_degree`.
_DEGREE_PER_GAIN = 2
# A resonance whose loop has less gain than this stays well damped.
_MIN_LOOP_GAIN = 0.5
# A real part below this share of the pole's modulus is put down to the eigensolver's rounding.
_MIN_RELATIVE_GROWTH = np.finfo(float).eps ** 0.75
# To see what rounding in the Jacobians does to a pole, each of their entries is perturbed at random
# by up to so many machine epsilons, in so many trials.
_PERTURBATION_UNITS = 16
_PERTURBATION_TRIALS = 4


def poles_of(jacobians: Jacobians, times: Times) -> Poles:
    """The poles, slowest to decay first.

    Delays give infinitely many. Then these are the slow ones, and any fast ones that may grow.
    """
    jacobians = np.asarray(jacobians, float)
    times = np.asarray(times, float)
    poles = _delayed_poles(jacobians, times) if times.any() else eigenvalues(jacobians.sum(axis=0))
    return np.sort_complex(poles)[::-1]


def eigenvalues(matrix: Inexact[np.ndarray, "n n"]) -> Poles:
    """The eigenvalues of a matrix whose rows may differ vastly in size, as tiny masses cause."""
    values = np.linalg.eigvals(matrix).astype(complex)
    row_sizes = abs(matrix).max(axis=1)
    smallest_row = row_sizes.min(where=row_sizes > 0, initial=np.inf)
    largest_row = row_sizes.max()
    if largest_row <= _MAX_ROW_RATIO * smallest_row:
        return values

    # Only the large eigenvalues above are accurate. The small ones are accurate in the generalised
    # problem D A x = λ D x, where the diagonal matrix D scales all rows to one size.
    is_large = abs(values) > np.sqrt(smallest_row * largest_row)
    scales = smallest_row / np.maximum(row_sizes, smallest_row)
    generalised = np.asarray(scipy.linalg.eigvals(scales[:, None] * matrix, np.diag(scales)))
    smallest_first = np.argsort(abs(generalised))
    small = generalised[smallest_first[: np.sum(~is_large)]]

    if np.isrealobj(matrix):
        # That solver rounds the two of a conjugate pair separately. Make them exact conjugates.
        real = small[np.imag(small) == 0]
        upper = small[np.imag(small) > 0]
        small = np.concatenate([real, upper, upper.conj()])
    return np.concatenate([small, values[is_large]])


def instability_faults(
    jacobians: Float[Array, "times n n"], times: Float[Array, " times"], consequence: str
) -> list[Fault]:
    """The faults that the model is unstable, or too large to tell, for use in compiled code.

    The poles are found in float64 by NumPy, in a callback.

    Args:
        jacobians: Those of the linearised model.
        times: The lag of each.
        consequence: Completes the message "The model is unstable here, so …".
    """
    pole = jax.pure_callback(
        _growing_pole,
        jax.ShapeDtypeStruct((2,), jnp.float32),
        jax.lax.stop_gradient(jacobians),
        jax.lax.stop_gradient(times),
        vmap_method="sequential",
    )
    real_part = pole[0]
    imaginary_part = pole[1]

    too_large = Fault(
        jnp.isnan(real_part),
        "The model has too many delayed variables to tell whether it is stable",
        "Analyse a smaller model.",
        error=InputError,
    )
    unstable = Fault(
        real_part > 0,
        f"The model is unstable here, so {consequence}",
        "Shorten any delay, or add friction.",
        detail="it has a pole at {:.3g}{:+.3g}j",
        values=(real_part, imaginary_part),
        error=InputError,
    )
    return [too_large, unstable]


def _growing_pole(jacobians: Jacobians, times: Times) -> Float[np.ndarray, " 2"]:
    """The real and imaginary parts of the pole that grows fastest.

    Both are 0 if no pole grows by more than rounding explains, and NaN if the model is too large
    to tell.
    """
    jacobians = np.asarray(jacobians)
    stable = np.zeros(2, "float32")
    if not (np.isfinite(jacobians).all() and np.isfinite(times).all()):
        return stable  # That is a fault of its own.

    try:
        pole = poles_of(jacobians, times)[0]
    except InputError:  # A callback must not raise.
        return np.full(2, np.nan, "float32")

    if pole.real <= _MIN_RELATIVE_GROWTH * abs(pole):
        return stable
    if _rounding_explains_growth(pole.real, jacobians, times):
        return stable
    return np.array([pole.real, pole.imag], "float32")


def _rounding_explains_growth(growth_rate: float, jacobians: Jacobians, times: Times) -> bool:
    """Whether errors as small as rounding can change the fastest growth rate by over half.

    A pole that is truly 0 comes out a little to either side. How far depends on the entries that
    make that pole, and not on the largest pole, which may be a tiny mass's. So it is measured.
    """
    rng = np.random.default_rng(0)
    relative_error = _PERTURBATION_UNITS * np.finfo(jacobians.dtype).eps
    for _ in range(_PERTURBATION_TRIALS):
        perturbed = jacobians * (1 + relative_error * rng.uniform(-1, 1, jacobians.shape))
        perturbed_rate = poles_of(perturbed, times)[0].real
        if abs(perturbed_rate - growth_rate) > growth_rate / 2:
            return True
    return False


def _delayed_poles(jacobians: Jacobians, times: Times) -> Poles:
    """The poles near 0, and those near any fast motion that grows or that a delay could excite.

    One search finds the poles within a disc of the complex plane. The first disc is centred on 0,
    and each such fast motion gets another.
    """
    undelayed = jacobians[times == 0].sum(axis=0)
    degree = _polynomial_degree(undelayed, jacobians, times)
    radius = _RESOLVED_SHARE * degree / times.max()

    poles = _poles_near_zero(jacobians, times, degree)
    searched = [0j]
    for centre in _search_centres(undelayed):
        if min(abs(centre - other) for other in searched) < radius / 2:
            continue

        # The poles near `centre` are the slow ones of y(t) exp(−centre t), which has these terms.
        shifted = jacobians * np.exp(-centre * times)[:, None, None]
        shifted[0] -= centre * np.eye(len(undelayed))
        is_resonance = centre.real == 0  # The other centres are poles that grow.
        if is_resonance and _loop_gain(shifted, times) < _MIN_LOOP_GAIN:
            continue
        if centre.imag == 0:
            shifted = np.real(shifted)  # Real poles then come out exactly real.
        found = centre + _poles_near_zero(shifted, times, degree)

        # Keep those that no earlier disc holds. The lower half-plane mirrors the upper.
        distances = abs(found[:, None] - np.array(searched))
        is_new = (distances >= radius).all(axis=1)
        upper = found[is_new & (found.imag >= 0)]
        lower = upper[upper.imag > 0].conj()
        poles = np.concatenate([poles, upper, lower])
        searched.append(centre)
    return poles


def _polynomial_degree(
    undelayed: Float[np.ndarray, "n n"], jacobians: Jacobians, times: Times
) -> int:
    """A degree that is high enough to resolve every slow pole that could grow.

    In ẏ = b y(t − T), a pole s that grows has |s| T ≤ |b| T, and the degree must exceed that. With
    undelayed terms A, the estimate of this bound is the gain of (1 / T − A)⁻¹ |B|, where |B| sums
    the delayed terms. It is the same if A = 0, and discounts feedback into what decays quickly.
    """
    feedback = abs(jacobians[times > 0]).sum(axis=0)
    try:
        loop = np.linalg.solve(np.eye(len(undelayed)) / times.max() - undelayed, feedback)
    except np.linalg.LinAlgError:  # A has an eigenvalue of exactly 1 / T, so the gain is infinite.
        return _MAX_DEGREE
    return int(min(_MIN_DEGREE + _DEGREE_PER_GAIN * _spectral_radius(loop), _MAX_DEGREE))


def _search_centres(undelayed: Float[np.ndarray, "n n"]) -> list[complex]:
    """Where fast poles may grow, judged from the model without its delayed terms.

    These are its poles that grow, and i ω for each angular frequency ω at which it resonates. All
    lie in the upper half-plane.
    """
    poles = eigenvalues(undelayed)
    growth_rates = np.real(poles)
    frequencies = np.imag(poles)
    is_growing = (growth_rates > 0) & (frequencies >= 0)

    # The gain of a pair of poles −a ± i b has a peak if b > a, and it lies at √(b² − a²).
    is_resonant = (growth_rates <= 0) & (frequencies > -growth_rates)
    resonances = np.sqrt(frequencies[is_resonant] ** 2 - growth_rates[is_resonant] ** 2)
    return [*poles[is_growing], *(1j * resonances)]


def _loop_gain(jacobians: Jacobians, times: Times) -> float:
    """About the largest factor by which a steady signal grows on its way round the delays."""
    undelayed = jacobians[times == 0].sum(axis=0)
    try:
        gain_by_lag = np.linalg.solve(undelayed, jacobians[times > 0])
    except np.linalg.LinAlgError:  # The resonance has no damping.
        return np.inf
    return _spectral_radius(abs(gain_by_lag).sum(axis=0))


def _spectral_radius(matrix: Float[np.ndarray, "n n"]) -> float:
    return abs(np.linalg.eigvals(matrix)).max()


def _poles_near_zero(jacobians: Jacobians, times: Times, degree: int) -> Poles:
    """The slow poles of a delay equation, by Chebyshev collocation.

    This is the method of Breda, Maset and Vermiglio (2005). The past is a polynomial through its
    values at Chebyshev's points. Those values and the present obey an ordinary linear differential
    equation, whose eigenvalues approximate the poles. Any that it cannot resolve are left out.
    """
    size = jacobians.shape[1]
    longest_lag = times.max()
    # Only the variables that some lag reads need a past.
    delayed = np.flatnonzero(jacobians[times > 0].any(axis=(0, 1)))
    check_linearisable(size + degree * delayed.size, "Analyse a smaller model.")

    # Node 0 is the present, and the others go back to the longest lag.
    nodes = longest_lag * (np.cos(np.linspace(0, np.pi, degree + 1)) - 1) / 2
    basis = BarycentricInterpolator(nodes, np.eye(degree + 1), wi=_barycentric_weights(degree))
    interpolation = basis(-times)  # As [lags, nodes].
    differentiation = basis.derivative(nodes)[1:]  # As [past nodes, nodes].

    # The present follows the delay equation, with each lag's values read from the polynomial.
    present_from_present = np.tensordot(interpolation[:, 0], jacobians, 1)
    by_past_node = np.einsum("kn,kij->inj", interpolation[:, 1:], jacobians[..., delayed])
    present_from_past = by_past_node.reshape(size, -1)

    # The past only slides along, so each node's time derivative is the polynomial's slope there.
    select_delayed = np.eye(size)[delayed]
    past_from_present = np.kron(differentiation[:, :1], select_delayed)
    past_from_past = np.kron(differentiation[:, 1:], np.eye(delayed.size))

    generator = np.block(
        [
            [present_from_present, present_from_past],
            [past_from_present, past_from_past],
        ]
    )
    poles = eigenvalues(generator)
    is_resolved = abs(poles) * longest_lag < _RESOLVED_SHARE * degree
    return poles[is_resolved]


def _barycentric_weights(degree: int) -> Float[np.ndarray, " degree+1"]:
    """The weights for interpolation at Chebyshev's points: ±1 in turn, and half at both ends."""
    weights = (-1.0) ** np.arange(degree + 1)
    weights[[0, -1]] /= 2
    return weights
