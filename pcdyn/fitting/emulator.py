"""Hamiltonian transitions that run the model once, where NUTS runs it at every leapfrog step.

The trajectory follows a polynomial that was fitted to gradients from the warm-up. Leapfrog steps
are reversible and keep volume under any force, so a Metropolis test against the true density at the
end keeps the draws exact. A poor polynomial only causes rejections.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from pcdyn.fitting.nuts import Position, Potential, Transition, Vector
from pcdyn.fitting.objective import Matrix

_MAX_DEGREE = 3  # That gradient can describe a curved ridge. Higher degrees extrapolate badly.
_MIN_POINTS_PER_MONOMIAL = 3
_MAX_MONOMIALS = 500  # With more, the polynomial costs as much as a small model.
# A quarter of a unit Gaussian's period, π / 2, leads to an independent point.
_DURATIONS = (1.3, 2.3)
_LEAPFROG_STEPS = 8
_MIN_VARIANCE = 0.5  # The points were whitened, so a smaller one comes from having too few.
# Beyond this, the polynomial has flung the point to where a run would be slow and useless.
_MAX_KINETIC_CHANGE = 1000.0


@dataclass(frozen=True)
class Emulator:
    """A potential's gradient as a polynomial.

    Attributes:
        factors: For each monomial, the places of its factors among the point's entries and then 1.
        coefficients: Of the force on the momentum.
        axes: The velocity that each entry of the momentum gives. They are a root of the points'
            covariance, so that one duration suits the long and the short ways across a ridge.
    """

    factors: Int[np.ndarray, "degree monomials"]
    coefficients: Float[np.ndarray, "monomials values"]
    axes: Matrix

    @classmethod
    def fitted_to(cls, positions: list[Position]) -> "Emulator | None":
        """Of the highest degree that these points determine, if they determine any."""
        points = np.array([one.point for one in positions])
        gradients = np.array([one.gradient for one in positions])
        count, size = points.shape
        room = min(count / _MIN_POINTS_PER_MONOMIAL, _MAX_MONOMIALS)
        degrees = [n for n in range(1, _MAX_DEGREE + 1) if math.comb(size + n, n) <= room]
        if not degrees:
            return None

        monomials = itertools.combinations_with_replacement(range(size + 1), degrees[-1])
        factors = np.array(list(monomials)).T
        design = np.column_stack([points, np.ones(count)])[:, factors].prod(axis=1)
        variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(points.T)))
        axes = directions * np.sqrt(np.maximum(variances, _MIN_VARIANCE))
        return cls(factors, np.linalg.lstsq(design, -gradients @ axes)[0], axes)

    def transition(
        self, potential: Potential, start: Position, generator: np.random.Generator
    ) -> Transition:
        """The next draw."""
        first_momentum = generator.standard_normal(len(start.point))
        step = generator.uniform(*_DURATIONS) / _LEAPFROG_STEPS
        point, momentum = self._leapfrog(start.point, first_momentum, step)
        kinetic_gain = (momentum @ momentum - first_momentum @ first_momentum) / 2
        if not abs(kinetic_gain) < _MAX_KINETIC_CHANGE:
            return Transition(start, acceptance=0.0, has_diverged=False, visited=[])

        # A rejection may be the polynomial's fault, so only NUTS reports divergences.
        end = Position(point, *potential(point))
        energy_error = end.potential - start.potential + kinetic_gain
        acceptance = math.exp(min(-energy_error, 0))
        chosen = end if generator.random() < acceptance else start
        return Transition(chosen, acceptance, has_diverged=False, visited=[end])

    def _leapfrog(self, point: Vector, momentum: Vector, step: float) -> tuple[Vector, Vector]:
        with_one = np.append(point, 1.0)
        half_drift = step / 2 * self.axes
        for _ in range(_LEAPFROG_STEPS):
            with_one[:-1] += half_drift @ momentum
            force = with_one[self.factors].prod(axis=0) @ self.coefficients
            momentum = momentum + step * force
            with_one[:-1] += half_drift @ momentum
        return with_one[:-1], momentum
