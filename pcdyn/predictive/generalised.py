"""A layer in generalised coordinates (Friston 2008), which holds a value and its derivatives.

A signal's *terms* are its value and then its time derivatives, so term k is that of order k.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.counts import as_count, as_shape
from pcdyn.core.errors import InputError
from pcdyn.core.isolation import isolated
from pcdyn.core.parameters import Numbers, as_floats, parameter
from pcdyn.predictive.attention import sigma_parameter
from pcdyn.predictive.layers import AbstractLayer, Motion, Terms, Units, broadcasts_to
from pcdyn.predictive.predictions import Gain, Prediction, as_prediction, linearised
from pcdyn.predictive.priors import Gaussian

# Each further derivative of an input doubles the time that it takes to trace.
MAX_ORDER = 10

Dynamics = Callable[..., Any]
"""f(state), or f(state, cause)."""


def _as_order(order: Any) -> int:
    return as_count(order, "order", most=MAX_ORDER)


def _as_dynamics(dynamics: Any) -> Dynamics | None:
    """A layer's `dynamics`, with any number, or array with one per unit, wrapped as a `Gain`."""
    if dynamics is None or callable(dynamics):
        return dynamics
    return Gain(as_floats(dynamics, "dynamics, unless it is a function,"))


class Generalised(AbstractLayer):
    """A layer that holds μ̃ = (μ, μ′, μ″, …), and moves by dμ̃/dt = D μ̃ − (1/γ) ∂F/∂μ̃.

    D shifts the stack up by one. The layer predicts the derivatives of the level below as well as
    its value, so it follows a ramp without lag. Errors of all orders enter F with the precision
    V⁻¹/σ², where V is the covariance of the derivatives of smooth noise.

    Args:
        order: The number of terms in μ̃: 2 for a value and its velocity.
        friction: γ, as one number or one per unit.
        smoothness: s, for noise whose correlation after a time h is exp(−h² / 4s²).
        dynamics: f, the layer's belief about its own motion, whose errors are D μ̃ − f̃. It is a
            gain, an equinox module or a function. With one argument it reads the state. With two
            it also reads its *cause*: the prediction of the layer above, which then makes no error
            on the state. The next layer's state is the cause if that has ``below=()``.
        sigma: As for `Massless`.
        size: As for `Massless`.
        predict: As for `Massless`.
        dynamics_sigma: The standard deviation of f, as one number or one per unit. By default 1.
        **options: `below`, `prior`, `delay`, `error_time` and `temperature`: see `AbstractLayer`.
            A `Gaussian` prior and a temperature act on every term, and any other prior on μ alone.

    Example:
        >>> model = Hierarchy(u=Generalised(order=2, friction=0.5))
    """

    order: int = eqx.field(static=True, default=2, converter=_as_order)
    friction: Float[Numbers, "*#units"] = parameter(1.0, above=0)
    smoothness: Float[Numbers, ""] = parameter(0.5, above=0)
    dynamics: Dynamics | None = eqx.field(default=None, converter=_as_dynamics)
    sigma: Float[Numbers, "*#below"] = sigma_parameter()
    size: tuple[int, ...] = eqx.field(static=True, default=(), converter=as_shape)
    predict: Prediction | None = eqx.field(default=None, converter=as_prediction)
    dynamics_sigma: Float[Numbers, "*#units"] | None = parameter(None, above=0, kw_only=True)

    is_generalised: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # Without dynamics it stays None, so that it is no parameter that a fit could free.
        if self.dynamics is not None and self.dynamics_sigma is None:
            self.dynamics_sigma = as_floats(1.0)

    def at_rest(self, state: Units) -> Motion:
        return Motion(state)

    def vector_field(self, motion: Motion, force: Units) -> Motion:
        """How any one term descends F. `term_slopes` adds D μ̃."""
        return Motion(force / self.friction)

    def kinetic_energy(self, motion: Motion) -> Float[Array, ""]:
        return jnp.zeros((), motion.state.dtype)

    def term_slopes(self, state: Terms, forces: Terms) -> Terms:
        """The time derivative of each term of μ̃, given −∂F/∂μ̃."""
        slopes = []
        for term, next_term, force in zip(state, _shifted(state), forces, strict=True):
            # D μ̃ enters as a force, so that the slope stays one quotient by γ. A solver needs that
            # form for an accurate derivative by a tiny friction.
            slope = self.vector_field(Motion(term), force + self.friction * next_term)
            slopes.append(slope.state)
        return tuple(slopes)

    @property
    def term_count(self) -> int:
        return self.order

    @property
    def has_dynamics(self) -> bool:
        return self.dynamics is not None

    @property
    def takes_cause(self) -> bool:
        return self.dynamics is not None and _count_required_arguments(self.dynamics) == 2

    def decorrelated(self, terms: Terms) -> Terms:
        """W x̃ for the triangular W with WᵀW = V⁻¹, so that x̃ᵀ V⁻¹ x̃ is a plain sum of squares.

        The noise has a Gaussian spectrum, so the rows of W are the Hermite polynomials, in the
        derivative by t / (√2 s). Each has only even or only odd powers. The zeros are left out,
        so that no trace of an even order reads an odd one.
        """
        time_scale = math.sqrt(2) * self.smoothness
        # The first row of W is (1, 0, 0, …).
        mixed: list[Any] = [terms[0]]
        for row in range(1, len(terms)):
            orders = range(row % 2, row + 1, 2)
            mixed.append(sum(_hermite(row, k) * time_scale**k * terms[k] for k in orders))
        return tuple(mixed)

    def higher_term(self, state: Terms, below: Sequence[Terms]) -> Float[Array, ""]:
        """What the orders above 0 add to `term`, given the terms of each level below."""
        total = self.higher_prior_energy(state)
        for level, predicted in zip(below, self.predicted_terms(state), strict=True):
            if len(level) < 2:
                continue
            # W is linear, so it can be applied to the two sides of an error on their own.
            _, *levels = self.decorrelated(level)
            _, *predictions = self.decorrelated(predicted[: len(level)])
            total += sum(map(self.energy, levels, predictions))
        return total

    def higher_prior_energy(self, state: Terms) -> Float[Array, ""]:
        """What the orders above 0 add to `prior_energy`. A Gaussian's mean is taken to be still."""
        total = jnp.zeros((), state[0].dtype)
        if not isinstance(self.prior, Gaussian):
            return total
        value, *derivatives = state
        _, *deviations = self.decorrelated((value - self.prior.mean, *derivatives))
        return sum((self.prior_energy(self.prior.mean + x) for x in deviations), total)

    def believed_slope(self, state: Units, cause: Array | None) -> Units:
        """f: how fast the layer expects its state to change."""
        assert self.dynamics is not None
        arguments = (state,) if cause is None else (state, cause)
        return jnp.asarray(isolated(self.dynamics)(*arguments), state.dtype)

    def dynamics_residuals(self, state: Terms, cause: Terms | None) -> Terms:
        """D μ̃ − f̃. The terms that a cause lacks are 0."""
        if cause is None:
            causes = [None] * len(state)
        else:
            missing = [jnp.zeros_like(cause[0])] * (len(state) - len(cause))
            causes = [*cause, *missing][: len(state)]

        arguments = list(zip(state, causes, strict=True))
        believed = linearised(lambda pair: self.believed_slope(*pair), arguments)
        return tuple(map(jnp.subtract, _shifted(state), believed))

    def dynamics_energy(self, residuals: Terms) -> Float[Array, ""]:
        """The energy of the `dynamics_residuals`."""
        assert self.dynamics_sigma is not None
        squares = sum(residual**2 for residual in self.decorrelated(residuals))
        return jnp.sum(squares / (2 * self.dynamics_sigma**2))

    def check(self) -> None:
        super().check()
        if self.smoothness.ndim:
            raise InputError("A layer has one smoothness. Use several layers.")
        if self.dynamics is None:
            if self.dynamics_sigma is not None:
                raise InputError("This layer has a dynamics_sigma but no dynamics. Give both.")
        elif _count_required_arguments(self.dynamics) > 2:
            raise InputError("dynamics must take the state, or the state and its cause.")
        elif not self.takes_cause:
            self.check_dynamics(cause_shape=None)

    def check_dynamics(self, cause_shape: tuple[int, ...] | None) -> None:
        """Refuse an f that does not give a slope for each unit, under a cause of this shape."""

        def slope(state: Units) -> Units:
            cause = None if cause_shape is None else jnp.zeros(cause_shape)
            return self.believed_slope(state, cause)

        shape = self._traced_shapes("dynamics", slope).shape
        if not broadcasts_to(shape, self.size):
            raise InputError(
                f"dynamics gives shape {shape} for a state of shape {self.size}. Return one slope "
                "for each unit, or set size=...."
            )

    def _per_unit_parameters(self) -> dict[str, Any]:
        return super()._per_unit_parameters() | {"dynamics_sigma": self.dynamics_sigma}


def _shifted(terms: Terms) -> Terms:
    """D x̃: each term replaced by the next, and the last by 0."""
    return (*terms[1:], jnp.zeros_like(terms[0]))


def _hermite(degree: int, power: int) -> float:
    """The size of one coefficient of the orthonormal Hermite polynomial He(x) / √(degree!)."""
    pairs = (degree - power) // 2
    divisor = math.factorial(pairs) * math.factorial(power) * 2**pairs
    return math.sqrt(math.factorial(degree)) / divisor


def _count_required_arguments(function: Callable[..., Any]) -> int:
    """How many arguments a function must be given by position. It is 1 if that cannot be told."""
    try:
        arguments = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return 1
    by_position = [x for x in arguments if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return sum(1 for argument in by_position if argument.default is argument.empty)
