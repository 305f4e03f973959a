"""The exact response of a linear hierarchy to a stimulus made of steps.

All layers share one mass and one friction, so the hierarchy splits into independent modes,
m ü + γ u̇ + k u = k x. No stiffness troubles the closed form, and nothing has to be compiled.
"""

from functools import cache

import numpy as np
from jaxtyping import Float, Inexact
from scipy.linalg import get_blas_funcs

from pcdyn.inertia.recording import Jumps

Batch = Float[np.ndarray, " batch"]
Modal = Inexact[np.ndarray, "batch poles"]


def stiffness(layers: int) -> Float[np.ndarray, "layers layers"]:
    """∂²F/∂u² for scalar layers with σ = 1 that each predict the one below unchanged."""
    errors = np.eye(layers, k=-1) - np.eye(layers)
    return errors.T @ errors


@cache
def _modes(layers: int) -> tuple[np.ndarray, np.ndarray]:
    """Each mode's stiffness, and its share of the first layer's settled response."""
    k, shapes = np.linalg.eigh(stiffness(layers))
    return k, shapes[0] ** 2 / k


def poles(mass: Batch, friction: Batch, layers: int) -> tuple[Modal, Modal]:
    """The rates λ and amplitudes c of the first layer's step response, 1 + Re Σ c exp(λt)."""
    k, share = _modes(layers)
    mass, friction = mass[:, None], friction[:, None]
    if not mass.any():
        return -k / friction, -share * np.ones_like(friction)
    discriminant = 1 - 4 * mass * k / friction**2
    # At critical damping the two amplitudes diverge. This far from it, they cancel to 1e-11.
    discriminant[abs(discriminant) < 1e-10] = 1e-10
    root = -friction * (1 + np.emath.sqrt(discriminant)) / 2
    slow, fast = k / root, root / mass
    amplitude = share * fast / (slow - fast)
    if (discriminant < 0).all():
        return slow, 2 * amplitude  # The other half are their conjugates.
    return np.hstack([slow, fast]), np.hstack([amplitude, -share - amplitude])


def propagate(
    rates: Modal, amplitudes: Modal, steps: Jumps, time: Float[np.ndarray, " n"]
) -> Float[np.ndarray, "batch 2 n"]:
    """The first layer's state and velocity at each time, for each row of poles."""
    latest = steps.latest(time)
    elapsed = np.maximum(time - steps.time[latest], 0)
    motion = np.zeros((len(rates), 2, len(time)))
    motion[:, 0] = steps.level[latest]
    for rate, amplitude in zip(rates.T[..., None], amplitudes.T[..., None], strict=True):
        transient = (amplitude * _carried(rate, steps)).take(latest, 1) * np.exp(rate * elapsed)
        motion[:, 0] += transient.real
        motion[:, 1] += (rate * transient).real
    return motion


def _carried(rate: Inexact[np.ndarray, "batch 1"], steps: Jumps) -> np.ndarray:
    """At each edge, z = Σ jump · exp(λ · age) over all edges so far.

    The recurrence z[j] = decay[j] z[j − 1] + jump[j] is a bidiagonal system, which BLAS solves.
    """
    band = np.zeros((len(rate), len(steps.time), 2), rate.dtype)
    band[:, :-1, 1] = -np.exp(rate * steps.gaps) * ~steps.fresh[1:]
    jumps = np.empty(band.shape[:2], rate.dtype)
    jumps[:] = steps.jumps
    solve = get_blas_funcs("tbsv", dtype=rate.dtype)
    return solve(1, band.reshape(-1, 2).T, jumps.ravel(), lower=1, diag=1).reshape(jumps.shape)  # pyright: ignore[reportCallIssue]
