"""The response of a linear hierarchy to a stimulus made of steps, from its own linearisation.

The response is a sum of exponentials, so no stiffness troubles it, and nothing is compiled for the
length of a recording.
"""

from collections.abc import Callable, Hashable
from functools import cache
from itertools import pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact
from numpy.polynomial.legendre import legvander
from scipy import fft
from scipy.linalg import get_blas_funcs

from pcdyn.analysis.linear import Linear
from pcdyn.core.model import State
from pcdyn.core.model_input import resting_level
from pcdyn.inertia.recording import Protocol

Modal = Inexact[np.ndarray, "batch poles"]
Systems = Float[np.ndarray, "batch lags variables variables+2"]
"""For each lag, the Jacobian by the variables, a column for the input's, and one of its time."""

_MAX_ORDER = 24


@eqx.filter_jit
def linearise(build: Callable[[Array], Any], values: Any, at: Any, code: Hashable) -> Array:
    """The `Systems` of the model for each row of values, with all its variables `at` one value."""

    def system(values: Array) -> Array:
        model = build(values)
        flow = jax.tree.map(lambda x: x + at, model.initial_flow())
        linear = Linear(model, resting_level(model), State(flow))
        pushes, *kicks = jax.tree.leaves(jax.jacfwd(linear.slope, 1)(*linear.point))
        if kicks:
            # The model reads the input's slope, and has no delay. A step then kicks the variables,
            # but not the first, which moves as it would under a steady push of A times the kick.
            pushes += linear.jacobians[0] @ kicks[0]
        return jnp.dstack(
            [linear.jacobians, pushes.T, jnp.ones_like(pushes.T) * linear.times[:, None]]
        )

    return jax.vmap(system)(values)


def poles(systems: Systems, most_order: int = _MAX_ORDER) -> tuple[Modal, Modal]:
    """The rates λ and amplitudes c of the first variable's step response, Σ c exp(λt).

    The last rate is 0. Time counts from when the input arrives. The past that a delay needs is held
    as a Legendre series (Voelker, Kajić and Eliasmith 2019), with more terms for a longer delay.
    """
    jacobians, pushes, times = systems[..., :-2], systems[..., -2].sum(1), systems[:, :, 0, -1]
    recalled, (batch, size) = np.flatnonzero(jacobians[:, 1:].any(axis=(0, 1, 2))), pushes.shape
    matrix = jacobians.sum(1)
    if recalled.size and times.any():
        longest = times.max(1)
        reach = longest[0] * abs(np.linalg.eigvals(abs(jacobians[0]).sum(0))).max()
        order = int(min(8 + 2 * reach, most_order))
        shift, entry = _memory(order, recalled.size)
        weights = legvander(2 * times[:, 1:] / longest[:, None] - 1, order - 1)
        matrix = np.zeros((batch, size + len(shift), size + len(shift)))
        matrix[:, :size, :size] = jacobians[:, 0]
        past = np.einsum("bkn,bkij->binj", weights, jacobians[:, 1:, :, recalled])
        matrix[:, :size, size:] = past.reshape(batch, size, -1)
        matrix[:, size:, recalled] = entry / longest[:, None, None]
        matrix[:, size:, size:] = shift / longest[:, None, None]
        pushes = np.pad(pushes, [(0, 0), (0, len(shift))])
    # Equal poles, as at critical damping, have no amplitudes. This sets them just apart.
    rates, shapes = np.linalg.eig(matrix * (1 + 1e-10 * np.arange(matrix.shape[1])))
    amplitudes = shapes[:, 0] * np.linalg.solve(shapes, pushes[..., None])[..., 0] / rates
    return np.c_[rates, np.zeros(batch)], np.c_[amplitudes, -amplitudes.sum(1)]


@cache
def _memory(order: int, variables: int) -> tuple[np.ndarray, np.ndarray]:
    """How the Legendre coefficients of the last unit of time change, and how the present enters."""
    i, j = np.ogrid[:order, :order]
    shift, entry = (2 * i + 1) * np.where(i < j, -1, (-1.0) ** (i - j + 1)), (2 * i + 1) * (-1) ** i
    return np.kron(shift, np.eye(variables)), np.kron(entry, np.eye(variables))


def unfiltered_motion(
    rates: Modal, amplitudes: Modal, protocol: Protocol, delay: float
) -> Float[np.ndarray, "batch 2 conditions fine"]:
    """`propagate` at the times that the protocol's filters take, and in the protocol's units."""
    factor = protocol.oversampling
    if factor == 1:
        return propagate(rates, amplitudes, protocol.unfiltered, delay)
    motion = propagate(rates / factor, amplitudes, protocol.unfiltered, delay * factor)
    # A velocity can jump. Its mean around each time follows the delay smoothly, as it does in an
    # analog filter, where its value at each time would move the jump to the next one.
    motion[:, 1] = np.gradient(motion[:, 0], 1 / factor, axis=-1)
    return motion


def propagate(
    rates: Modal, amplitudes: Modal, protocol: Protocol, delay: float
) -> Float[np.ndarray, "batch 2 conditions times"]:
    """The state and the velocity, for each row of poles, with rates per sampling interval."""
    amplitudes = np.stack([amplitudes, amplitudes * rates], axis=1)
    if not protocol.even:
        return _uneven(rates, amplitudes, protocol, delay)
    # A sample at an edge, to within rounding, is after it.
    first, (conditions, times) = int(np.ceil(delay - 1e-7)), protocol.stimulus.shape
    # exp(λ(a + b)) = exp(λa) exp(λb), so two short tables make a long one.
    steps = np.arange(side := int(max(count := times - first, 0) ** 0.5) + 1)
    coarse = _decayed(rates[:, None] * (side * steps + max(first - delay, 0))[:, None])
    coarse, fine = amplitudes[:, :, None] * coarse[:, None], _decayed(rates[..., None] * steps)
    fine = np.hstack([np.real(fine), -np.imag(fine)])[:, None]

    def fill(series: np.ndarray, length: int, carried: Modal) -> None:
        """Write the free response from each pole's `carried` sum, in whole rows of the table."""
        rows = coarse[:, :, : -(-length // side)] * carried[:, None, None]
        table = series[..., : rows.shape[2] * side].reshape(*rows.shape[:3], side)
        np.matmul(np.concatenate([np.real(rows), np.imag(rows)], -1), fine, out=table)

    motion = np.empty((len(rates), 2, conditions, times + side))
    rest = np.real(amplitudes[..., -1, None, None]) * protocol.stimulus[:, :1]
    if len(protocol.edges) > 24 and count > 0:
        fill(step := motion[:, :, 0], count, np.ones(rates.shape))
        size = fft.next_fast_len(2 * count, real=True)
        jumps = np.fft.rfft(protocol.jumps[:, :count], size)
        product = np.fft.rfft(step[..., :count], size)[:, :, None] * jumps
        motion[...] = rest
        motion[..., first:times] += np.fft.irfft(product, size)[..., :count]
        return motion[..., :times]
    for condition, jumps in enumerate(protocol.jumps):
        own = (protocol.edges[:, 0] == condition) & (protocol.edges[:, 1] < count)
        places, series = [*protocol.edges[own, 1], count], motion[:, :, condition]
        series[..., : first + places[0]] = rest[:, :, condition]
        carried = np.zeros(rates.shape)
        carried[:, -1] = protocol.stimulus[condition, 0]
        for place, end in pairwise(places):
            fill(series[..., first + place :], end - place, carried := carried + jumps[place])
            carried = carried * _decayed(rates * (end - place))
    return motion[..., :times]


def _uneven(rates: Modal, amplitudes: np.ndarray, protocol: Protocol, delay: float) -> np.ndarray:
    motion = np.zeros((len(rates), 2, *protocol.stimulus.shape))
    motion += np.real(amplitudes[..., -1, None, None]) * protocol.stimulus[:, :1]
    for condition, jumps in enumerate(protocol.jumps):
        edges = np.r_[0, np.flatnonzero(jumps)]
        starts, time = protocol.time[edges], protocol.time - delay
        latest = np.searchsorted(starts[1:], time + 1e-7, "right")
        age = np.maximum(time - starts[latest], 0)
        for rate, amplitude in zip(rates.T[..., None], amplitudes.T, strict=True):
            carried = _carried(rate, starts, jumps[edges])[:, latest] * np.exp(rate * age)
            motion[:, :, condition] += (amplitude.T[..., None] * carried[:, None]).real
    return motion


def _decayed(exponents: np.ndarray) -> np.ndarray:
    """exp, without the subnormal numbers that are slow to multiply."""
    return np.exp(exponents) * (np.real(exponents) > -100)


def _carried(rate: Inexact[np.ndarray, "batch 1"], times: np.ndarray, jumps: np.ndarray) -> Modal:
    """At each edge, z = Σ jump · exp(λ · age) over all edges so far.

    The recurrence z[j] = decay[j] z[j − 1] + jump[j] is a bidiagonal system, which BLAS solves.
    """
    band = np.zeros((len(rate), len(times), 2), rate.dtype)
    band[:, :-1, 1] = -np.exp(rate * np.diff(times))
    solve, given = get_blas_funcs("tbsv", dtype=rate.dtype), np.tile(jumps, len(rate))
    return solve(1, band.reshape(-1, 2).T, given, lower=1, diag=1).reshape(band.shape[:2])  # pyright: ignore[reportCallIssue]
