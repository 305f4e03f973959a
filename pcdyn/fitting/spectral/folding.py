"""The cross-spectrum of a continuous model's samples, into which all higher frequencies fold."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int
from scipy.interpolate import CubicSpline

from pcdyn.fitting.filters import Filters
from pcdyn.fitting.spectral.gains import Frequencies, gain_before_sampling
from pcdyn.fitting.spectral.linearised import Equations, Expansion

Spectra = Complex[np.ndarray, "1+values frequencies channels channels"]
"""A cross-spectrum and its derivatives. Its inverse Fourier transform is the autocovariance."""

# Aliases up to so many sampling rates are summed, and those beyond are integrated. A tail of 1 / f²
# is then right to 0.01 %.
_ALIASES = 8
_KNOTS = 65  # All but the nearest alias vary slowly, and are interpolated from so many frequencies.
_TAIL_NODES = 49
_TAIL_RATIO = 1e6  # The integral ends at this multiple of its lowest frequency.
_CHUNK = 1024  # So many frequencies are computed at once, so that any length shares compiled code.


class FoldedSpectrum:
    """That of some recorded units, at `rate` samples per unit of time.

    Args:
        units: Their places among what the equations record.
        filters: Those of each.
    """

    def __init__(
        self,
        expansion: Expansion,
        units: Int[np.ndarray, " channels"],
        filters: Sequence[Filters],
        rate: float,
    ) -> None:
        self._equations, self._changes = (
            each._replace(outputs=each.outputs[..., units, :]) for each in expansion[:2]
        )
        self._filters = filters
        self._rate = rate
        self._far_aliases = self._sum_of_far_aliases()
        self._by_length: dict[int, Spectra] = {}

    def __call__(self, length: int) -> Spectra:
        """At the frequencies of a real Fourier transform of `length` samples."""
        if length not in self._by_length:
            frequencies = np.fft.rfftfreq(length, 1 / self._rate)
            both = self._unfolded(np.concatenate([frequencies, frequencies - self._rate]))
            own, mirrored = np.split(both, 2, axis=1)
            self._by_length[length] = own + mirrored + self._far_aliases(frequencies)
        return self._by_length[length]

    def powers(self, length: int) -> Float[np.ndarray, "frequencies channels"]:
        """Each channel's own spectrum, at the same frequencies."""
        return np.real(np.diagonal(self(length)[0], axis1=1, axis2=2))

    def _sum_of_far_aliases(self) -> CubicSpline:
        knots = np.linspace(0, self._rate / 2, _KNOTS)
        shifts = self._rate * np.r_[-_ALIASES:-1, 1 : _ALIASES + 1]
        aliases = (shifts[:, None] + knots).ravel()
        # The midpoint rule in the logarithm of frequency.
        step = np.log(_TAIL_RATIO) / _TAIL_NODES
        nodes = (_ALIASES + 0.5) * self._rate * np.exp(step * (np.arange(_TAIL_NODES) + 0.5))

        spectra = np.nan_to_num(self._unfolded(np.concatenate([aliases, nodes])))
        at_aliases, at_nodes = np.split(spectra, [len(aliases)], axis=1)
        summed = np.sum(np.split(at_aliases, len(shifts), axis=1), axis=0)
        # A negative frequency has the complex conjugate of the positive one's spectrum.
        tail = 2 * np.einsum("f,rfij->rij", step * nodes / self._rate, np.real(at_nodes))
        return CubicSpline(knots, summed + tail[:, None], axis=1)

    def _unfolded(self, frequencies: Frequencies) -> Spectra:
        padded = np.pad(frequencies, (0, -len(frequencies) % _CHUNK), "edge")
        with jax.enable_x64(True):
            chunks = [
                np.asarray(_density_rows(self._equations, self._changes, chunk))
                for chunk in padded.reshape(-1, _CHUNK)
            ]
        density = np.concatenate(chunks, axis=1)[:, : len(frequencies)]
        gains = np.stack([gain_before_sampling(x, frequencies) for x in self._filters], axis=1)
        return self._rate * density * gains[:, :, None] * gains[:, None].conj()


@jax.jit
def _density_rows(equations: Equations, changes: Equations, frequencies: Array) -> Array:
    def densities(equations: Equations) -> Array:
        return jax.vmap(_density, in_axes=(None, 0))(equations, frequencies)

    density, change_in_density = jax.linearize(densities, equations)
    return jnp.concatenate([density[None], jax.vmap(change_in_density)(changes)])


def _density(
    equations: Equations, frequency: Float[Array, ""]
) -> Complex[Array, "channels channels"]:
    """The two-sided spectral density. Its diagonal is half of `predicted_spectrum`."""
    s = 2j * jnp.pi * frequency
    phase_factors = jnp.exp(-s * equations.times)
    system = s * jnp.diag(equations.inertia) - jnp.tensordot(phase_factors, equations.jacobians, 1)
    outputs = jnp.tensordot(phase_factors, equations.outputs, 1)
    # There are fewer channels than forces, so the transposed system has fewer right-hand sides.
    gains = jnp.linalg.solve(system.T, outputs.T).T * equations.forces
    return gains @ gains.conj().T
