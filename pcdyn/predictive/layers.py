"""Layers: a state, what it predicts of the level below, and how it moves under a force."""

import abc
import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.counts import as_shape
from pcdyn.core.errors import InputError
from pcdyn.core.parameters import Component, Numbers, parameter
from pcdyn.core.printing import brief
from pcdyn.predictive.predictions import Gain, Prediction, as_prediction

Units = Float[Array, "*units"]
Below = Float[Array, "*below"]


class Motion(NamedTuple):
    """A layer's variables. A massless layer has no velocity of its own."""

    state: Units
    velocity: Units | None = None


def fits(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(given in (1, wanted) for given, wanted in pairs)


class _Fields:
    """What every layer has. Outside the dataclass, they leave the order of arguments to each."""

    friction: Float[Numbers, "*#units"]
    sigma: Float[Numbers, "*#below"]
    size: tuple[int, ...]
    predict: Prediction | None


class AbstractLayer(Component, _Fields):
    """One level of a hierarchy: its term of the free energy, and how it moves under a force.

    Subclass it, or `Massive` or `Massless`, to add your own. Every way of running a hierarchy
    derives from `prediction`, `energy` and `vector_field`, which acts on each unit on its own.
    """

    def prediction(self, state: Units) -> Below:
        """g(u): what this layer expects the level below to hold."""
        return state if self.predict is None else self.predict(state)

    def error(self, below: Below, prediction: Below) -> Below:
        """ε = −∂F/∂g: the prediction error, weighted by its precision."""
        return -jax.grad(self.energy, argnums=1)(below, prediction)

    def energy(self, below: Below, prediction: Below) -> Float[Array, ""]:
        """This layer's term of the free energy."""
        return jnp.sum((below - prediction) ** 2 / (2 * self.sigma**2))

    @abc.abstractmethod
    def at_rest(self, state: Units) -> Motion:
        """The layer's variables when it holds `state` and has no momentum."""

    @abc.abstractmethod
    def vector_field(self, motion: Motion, force: Units) -> Motion:
        """The time derivative of `motion` under `force`."""

    @abc.abstractmethod
    def kinetic_energy(self, motion: Motion) -> Float[Array, ""]:
        """Σ m u̇² / 2."""

    def step(self, motion: Motion, force: Units, dt: Float[Array, ""]) -> Motion:
        """One Euler step of `vector_field`, in which friction acts on the new velocity.

        With mass, m (v′ − v) / dt = force − γ v′ and u′ = u + dt v′. No friction is too strong
        for it, and no mass too small.
        """
        if motion.velocity is not None:
            acceleration, rate = self.acceleration(motion, force)
            motion = Motion(motion.state, motion.velocity + dt * acceleration / (1 + dt * rate))
        return Motion(motion.state + dt * self.vector_field(motion, force).state, motion.velocity)

    def acceleration(self, motion: Motion, force: Units) -> tuple[Units, Units]:
        """A massive layer's acceleration, and the rate at which friction slows each unit."""

        def at(velocity: Any) -> Any:
            return self.vector_field(Motion(motion.state, velocity), force).velocity

        return jax.jvp(at, (motion.velocity,), (-jnp.ones_like(motion.state),))

    def pull(self, state: Units, force: Units) -> Units:
        """The force that acts on the layer at rest, with all that `vector_field` adds to it."""

        def response(state: Units, force: Units) -> Units:
            return jax.tree.leaves(self.vector_field(self.at_rest(state), force))[-1]

        zero = jnp.zeros_like(force)
        mobility = jax.jvp(lambda x: response(zero, x), (zero,), (jnp.ones_like(force),))[1]
        return response(state, force) / jnp.where(mobility > 0, mobility, 1)

    @property
    def is_elementwise(self) -> bool:
        """Whether each unit predicts only the unit below it, and linearly."""
        is_gain = self.predict is None or type(self.predict) is Gain
        return is_gain and type(self).prediction is AbstractLayer.prediction

    def prediction_shape(self) -> tuple[int, ...]:
        """The shape of the level below."""
        if self.is_elementwise:
            return self.size
        try:
            return jax.eval_shape(
                self.prediction, jax.ShapeDtypeStruct(self.size, jnp.result_type(float))
            ).shape
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"predict does not turn a state of shape {self.size} into an array ({error}). "
                "Give the layer the size=... that its prediction takes."
            ) from error

    def __repr__(self) -> str:
        shown = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if isinstance(self.predict, Gain):
            shown["predict"] = self.predict.theta
        given = [f"{name}={brief(x)}" for name, x in shown.items() if jax.tree.leaves(x)]
        return f"{type(self).__name__}({', '.join(given)})"

    def check(self) -> None:
        per_unit = {"mass": getattr(self, "mass", None), "friction": self.friction}
        if isinstance(self.predict, Gain):
            per_unit["gain"] = self.predict.theta
        for name, value in per_unit.items():
            if value is not None and not fits(value.shape, self.size):
                raise InputError(
                    f"A layer of size {self.size} cannot take a {name} of shape {value.shape}. "
                    "Give one number or one per unit, or set size=...."
                )
        if not fits(self.sigma.shape, below := self.prediction_shape()):
            raise InputError(
                f"A layer that predicts shape {below} cannot take a sigma of shape "
                f"{self.sigma.shape}. Give one number, or one per predicted value."
            )


class Massless(AbstractLayer):
    """A layer that slides down the free energy: γ u̇ = force.

    Args:
        friction: γ, as one number or one per unit.
        sigma: The standard deviation of the layer's prediction, as one number or one per value
            that it predicts.
        size: The number of units, or their shape. By default the state is a scalar.
        predict: g, which maps the state to the level below: a gain θ, an equinox module or a
            function. By default, the identity.
    """

    friction: Float[Numbers, "*#units"] = parameter(1.0, above=0)
    sigma: Float[Numbers, "*#below"] = parameter(1.0, above=0)
    size: tuple[int, ...] = eqx.field(static=True, default=(), converter=as_shape)
    predict: Prediction | None = eqx.field(default=None, converter=as_prediction)

    def at_rest(self, state: Units) -> Motion:
        return Motion(state)

    def vector_field(self, motion: Motion, force: Units) -> Motion:
        return Motion(force / self.friction)

    def kinetic_energy(self, motion: Motion) -> Float[Array, ""]:
        return jnp.zeros((), motion.state.dtype)


class Massive(AbstractLayer):
    """A layer with inertia: m ü + γ u̇ = force.

    Args:
        mass: m, as one number or one per unit. For no mass at all, use `Massless`.
        friction: γ, as one number or one per unit.
        sigma: The standard deviation of the layer's prediction, as one number or one per value
            that it predicts.
        size: The number of units, or their shape. By default the state is a scalar.
        predict: g, which maps the state to the level below: a gain θ, an equinox module or a
            function. By default, the identity.
    """

    mass: Float[Numbers, "*#units"] = parameter(above=0)
    friction: Float[Numbers, "*#units"] = parameter(1.0, at_least=0)
    sigma: Float[Numbers, "*#below"] = parameter(1.0, above=0)
    size: tuple[int, ...] = eqx.field(static=True, default=(), converter=as_shape)
    predict: Prediction | None = eqx.field(default=None, converter=as_prediction)

    def at_rest(self, state: Units) -> Motion:
        return Motion(state, jnp.zeros_like(state))

    def vector_field(self, motion: Motion, force: Units) -> Motion:
        assert motion.velocity is not None
        return Motion(motion.velocity, (force - self.friction * motion.velocity) / self.mass)

    def kinetic_energy(self, motion: Motion) -> Float[Array, ""]:
        assert motion.velocity is not None
        return jnp.sum(self.mass * motion.velocity**2) / 2
