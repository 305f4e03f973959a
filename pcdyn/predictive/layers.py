"""Layers: a state, what it predicts of the level below, and how it moves under a force."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.counts import as_shape
from pcdyn.core.errors import InputError
from pcdyn.core.isolation import isolated
from pcdyn.core.parameters import Component, Numbers, parameter, parameters
from pcdyn.core.paths import listed
from pcdyn.core.printing import brief
from pcdyn.predictive.predictions import Gain, Prediction, as_prediction
from pcdyn.predictive.priors import Cauchy, Gaussian

Units = Float[Array, "*units"]
Below = Float[Array, "*below"]


class Motion(NamedTuple):
    """A layer's variables. A massless layer has no velocity of its own."""

    state: Units
    velocity: Units | None = None


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(given in (1, wanted) for given, wanted in pairs)


def _as_names(below: Any) -> tuple[str, ...] | None:
    names = None if below is None else tuple(listed(below))
    if names and not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise InputError(f"below must name layers or inputs, like Python names, not {below!r}.")
    if names and len(set(names)) < len(names):
        raise InputError(f"below names one level twice: {below!r}. Name it once.")
    return names


def _text(value: Any) -> str:
    if isinstance(value, tuple) and any(map(callable, value)):
        return f"({', '.join(map(brief, value))})"
    return repr(value) if isinstance(value, Gaussian | Cauchy) else brief(value)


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

    Args:
        below: The layers or inputs that it predicts. With several names, `predict` returns a tuple,
            or is a tuple of modules or functions. A name that is no layer is a key of the inputs.
            By default, the layer before it.
        prior: An energy on its own state: `Gaussian`, `Cauchy`, or any module or function.
        delay: The conduction time d, each way. The error compares the level below with the
            prediction of d ago. It pushes that level at once, and this layer d later.
        error_time: The time constant of explicit error neurons, for its errors and its prior's.
        temperature: T, for Langevin noise √(2γT) dW on the force.
    """

    below: tuple[str, ...] | None = eqx.field(
        static=True, default=None, kw_only=True, converter=_as_names
    )
    prior: Callable[[Units], Any] | None = eqx.field(default=None, kw_only=True)
    delay: Float[Numbers, ""] | None = parameter(None, at_least=0, kw_only=True)
    error_time: Float[Numbers, ""] | None = parameter(None, above=0, kw_only=True)
    temperature: Float[Numbers, "*#units"] | None = parameter(None, at_least=0, kw_only=True)

    def prediction(self, state: Units) -> Any:
        """g(u): what this layer expects the level below to hold."""
        if isinstance(self.predict, tuple):
            return tuple(state if g is None else isolated(g)(state) for g in self.predict)
        return state if self.predict is None else isolated(self.predict)(state)

    def predictions(self, state: Units) -> tuple[Below, ...]:
        """One prediction for each level below. A single one serves them all."""
        count = 1 if self.below is None else len(self.below)
        made = self.prediction(state) if count else ()
        made = tuple(made) if isinstance(made, tuple | list) else (made,) * count
        if len(made) != count:
            raise InputError(f"predict gives {len(made)} arrays, but below names {count}.")
        if odd := [type(x).__name__ for x in made if not eqx.is_array_like(x)]:
            raise InputError(
                f"predict gives a {odd[0]}. Return an array, or a tuple in the order of below."
            )
        return made

    def term(self, state: Units, below: Sequence[Below]) -> Float[Array, ""]:
        """This layer's part of the free energy: that of its errors, and of its prior."""
        energies = list(map(self.energy, below, self.predictions(state)))
        return sum(energies, self.prior_energy(state))

    def prior_energy(self, state: Units) -> Float[Array, ""]:
        """The prior's energy, summed over the units."""
        if self.prior is None:
            return jnp.zeros((), state.dtype)
        return jnp.sum(isolated(self.prior)(state))

    def error(self, below: Below, prediction: Below) -> Below:
        """ε = −∂F/∂g: the prediction error, weighted by its precision."""
        return -jax.grad(self.energy, argnums=1)(below, prediction)

    def energy(self, below: Below, prediction: Below) -> Float[Array, ""]:
        """The energy of one prediction."""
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
        return self.step_about(motion.velocity, motion, force, dt)

    def step_about(self, velocity: Any, motion: Motion, force: Units, dt: Any) -> Motion:
        """`step`, with the friction linearised about a velocity. About 0, nothing cancels."""
        if motion.velocity is not None:
            acceleration, rate = self.acceleration(Motion(motion.state, velocity), force)
            change = (motion.velocity - velocity + dt * acceleration) / (1 + dt * rate)
            motion = Motion(motion.state, velocity + change)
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

    def diffusion(self) -> Motion:
        """The size of the noise that the temperature adds to each variable's derivative."""
        rest = self.at_rest(zero := jnp.zeros(self.size))
        if self.temperature is None:
            return rest
        noise = zero + jnp.sqrt(2 * self.friction) * jnp.sqrt(self.temperature)
        return jax.jvp(lambda force: self.vector_field(rest, force), (zero,), (noise,))[1]

    @property
    def is_elementwise(self) -> bool:
        """Whether each unit predicts only the unit below it, with an energy that is quadratic."""
        is_gain = self.predict is None or type(self.predict) is Gain
        is_gain &= self.prior is None or type(self.prior) is Gaussian
        return is_gain and type(self).prediction is AbstractLayer.prediction

    def prediction_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape of each level below."""
        if self.is_elementwise and self.prior is None:
            return (self.size,) * (1 if self.below is None else len(self.below))
        state = jax.ShapeDtypeStruct(self.size, jnp.result_type(float))
        for name, method in ("prior", self.prior_energy), ("predict", self.predictions):
            try:
                made = jax.eval_shape(method, state)
            except InputError:
                raise
            except (TypeError, ValueError, AttributeError) as error:
                raise InputError(
                    f"{name} does not turn a state of shape {self.size} into an array ({error}). "
                    "Give the layer the size=... that it takes."
                ) from error
        return tuple(x.shape for x in made)  # pyright: ignore[reportPossiblyUnboundVariable]

    def __repr__(self) -> str:
        fields = sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only))
        shown = {field.name: getattr(self, field.name) for field in fields}
        if isinstance(self.predict, Gain):
            shown["predict"] = self.predict.theta
        given = [
            f"{n}={_text(x)}"
            for n, x in shown.items()
            if x is not None and (x != () if n == "size" else True)
        ]
        return f"{type(self).__name__}({', '.join(given)})"

    def check(self) -> None:
        if not (self.prior is None or callable(self.prior)) or isinstance(self.prior, type):
            raise InputError(
                f"prior must be like Gaussian(0, 1), or a function, not {self.prior!r}."
            )
        if self.below == () and self.predict is not None:
            raise InputError(
                "This layer has a predict but nothing below it. Name what it predicts."
            )
        per_unit = {name: getattr(self, name, None) for name in ("mass", "friction", "temperature")}
        if isinstance(self.predict, Gain):
            per_unit["gain"] = self.predict.theta
        if isinstance(self.prior, Gaussian | Cauchy):
            per_unit |= {f"prior's {name}": x for name, x in parameters(self.prior).items()}
        for name, value in per_unit.items():
            if value is not None and not broadcasts_to(value.shape, self.size):
                raise InputError(
                    f"A layer of size {self.size} cannot take a {name} of shape {value.shape}. "
                    "Give one number or one per unit, or set size=...."
                )
        if np.ndim(self.delay) or np.ndim(self.error_time):  # pyright: ignore[reportArgumentType]
            raise InputError("A layer has one delay and one error_time. Use several layers.")
        for below in self.prediction_shapes():
            if not broadcasts_to(self.sigma.shape, below):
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
        **options: `below`, `prior`, `delay`, `error_time` and `temperature`: see `AbstractLayer`.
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
        **options: `below`, `prior`, `delay`, `error_time` and `temperature`: see `AbstractLayer`.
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
