"""Layers: a state, what it predicts of the level below, and how it moves under a force."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.counts import as_shape
from pcdyn.core.errors import InputError
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.isolation import isolated
from pcdyn.core.parameters import Component, Numbers, parameter, parameters
from pcdyn.core.paths import listed
from pcdyn.core.printing import brief
from pcdyn.predictive.attention import InputName, sigma_parameter
from pcdyn.predictive.predictions import Gain, Prediction, as_prediction, linearised
from pcdyn.predictive.priors import Cauchy, Gaussian

Units = Float[Array, "*units"]
Below = Float[Array, "*below"]
Terms = tuple[Array, ...]
"""A value and then its time derivatives, of which only a `Generalised` layer has any."""


class Motion(NamedTuple):
    """A layer's variables. A massless layer has no velocity of its own."""

    state: Units
    velocity: Units | None = None


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    if len(shape) > len(target):
        return False
    trailing_axes = zip(reversed(shape), reversed(target), strict=False)
    return all(given in (1, wanted) for given, wanted in trailing_axes)


def _as_level_names(below: Any) -> tuple[str, ...] | None:
    """A layer's `below`, from one name or several."""
    if below is None:
        return None
    names = tuple(listed(below))
    if not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise InputError(f"below must name layers or inputs, like Python names, not {below!r}.")
    if len(set(names)) < len(names):
        raise InputError(f"below names one level twice: {below!r}. Name it once.")
    return names


def _field_text(value: Any) -> str:
    """How a layer's `repr` shows the value of a field."""
    if isinstance(value, tuple) and any(map(callable, value)):
        return f"({', '.join(map(brief, value))})"
    if isinstance(value, Gaussian | Cauchy | AbstractInput | InputName):
        return repr(value)
    return brief(value)


class _Fields:
    """The fields that every layer has.

    This is no dataclass, so each kind of layer declares them again, in its own order of arguments.
    """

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
        delay: The conduction time d, each way, in the model's unit of time. The error compares the
            level below with the prediction of d ago. It pushes that level at once, and this layer
            d later.
        error_time: The time constant of explicit error neurons, for its errors and its prior's.
        temperature: T, for Langevin noise √(2γT) dW on the force.
    """

    below: tuple[str, ...] | None = eqx.field(
        static=True, default=None, kw_only=True, converter=_as_level_names
    )
    prior: Callable[[Units], Any] | None = eqx.field(default=None, kw_only=True)
    delay: Float[Numbers, ""] | None = parameter(None, at_least=0, kw_only=True)
    error_time: Float[Numbers, ""] | None = parameter(None, above=0, kw_only=True)
    temperature: Float[Numbers, "*#units"] | None = parameter(None, at_least=0, kw_only=True)

    def prediction(self, state: Units) -> Any:
        """g(u): what this layer expects the level below to hold."""

        def apply(g: Callable[[Units], Any] | None) -> Any:
            return state if g is None else isolated(g)(state)

        if isinstance(self.predict, tuple):
            return tuple(apply(g) for g in self.predict)
        return apply(self.predict)

    def predictions(self, state: Units) -> tuple[Below, ...]:
        """One prediction for each level below. A single one serves them all."""
        count = self._level_count
        if count == 0:
            return ()

        predicted = self.prediction(state)
        if not isinstance(predicted, tuple | list):
            predicted = [predicted] * count

        if len(predicted) != count:
            raise InputError(f"predict gives {len(predicted)} arrays, but below names {count}.")
        for value in predicted:
            if not eqx.is_array_like(value):
                raise InputError(
                    f"predict gives a {type(value).__name__}. Return an array, or a tuple in the "
                    "order of below."
                )
        return tuple(predicted)

    def predicted_terms(self, state: Terms) -> list[Terms]:
        """For each level below, its prediction and as many derivatives of that as `state` has."""
        by_order = linearised(self.predictions, state)
        return list(zip(*by_order, strict=True))

    def term(self, state: Units, below: Sequence[Below | None]) -> Float[Array, ""]:
        """This layer's part of the free energy: that of its errors, and of its prior.

        A level is None if it takes the prediction as the cause in its dynamics, with no error.
        """
        pairs = zip(below, self.predictions(state), strict=True)
        energies = [
            self.energy(level, predicted) for level, predicted in pairs if level is not None
        ]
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

    def step_about(
        self, velocity: Units | None, motion: Motion, force: Units, dt: Float[Array, ""]
    ) -> Motion:
        """`step`, with the friction linearised about `velocity`.

        For a linear friction, every choice gives the same step but for rounding. About 0, a new
        velocity that is far smaller than the old is not found as a difference, and stays accurate.
        """
        if motion.velocity is not None:
            assert velocity is not None
            # The linearly implicit Euler method, for the velocity's excess over `velocity`.
            acceleration, decay_rate = self.acceleration(Motion(motion.state, velocity), force)
            excess = (motion.velocity - velocity + dt * acceleration) / (1 + dt * decay_rate)
            motion = Motion(motion.state, velocity + excess)

        state = motion.state + dt * self.vector_field(motion, force).state
        return Motion(state, motion.velocity)

    def acceleration(self, motion: Motion, force: Units) -> tuple[Units, Units]:
        """A massive layer's acceleration, and the rate at which friction slows each unit.

        That rate is γ/m for a `Massive` layer, per unit of the model's time.
        """

        def acceleration_at(velocity: Units) -> Any:
            return self.vector_field(Motion(motion.state, velocity), force).velocity

        # Units move on their own, so one product with the Jacobian gives its whole diagonal.
        return jax.jvp(acceleration_at, (motion.velocity,), (-jnp.ones_like(motion.state),))

    def pull(self, state: Units, force: Units) -> Units:
        """The force that acts on the layer at rest, with all that `vector_field` adds to it."""

        def response(state: Units, force: Units) -> Units:
            """The acceleration from rest, or without mass the velocity."""
            slope = self.vector_field(self.at_rest(state), force)
            return slope.state if slope.velocity is None else slope.velocity

        # The response to a unit of force, 1/m or 1/γ, turns a response back into a force.
        zero = jnp.zeros_like(force)
        _, mobility = jax.jvp(lambda x: response(zero, x), (zero,), (jnp.ones_like(force),))
        return response(state, force) / jnp.where(mobility > 0, mobility, 1)

    def diffusion(self) -> Motion:
        """The size of the noise that the temperature adds to each variable's derivative."""
        zero = jnp.zeros(self.size)
        rest = self.at_rest(zero)
        if self.temperature is None:
            return rest

        # The noise is a force, so it reaches the variables as any change of the force does.
        noise = zero + jnp.sqrt(2 * self.friction) * jnp.sqrt(self.temperature)
        _, response = jax.jvp(lambda force: self.vector_field(rest, force), (zero,), (noise,))
        return response

    @property
    def is_noisy(self) -> bool:
        """Whether it has a temperature, or noise that a subclass defines."""
        return self.temperature is not None or type(self).diffusion is not AbstractLayer.diffusion

    @property
    def has_velocity(self) -> bool:
        """Whether a velocity is among its variables, as with mass."""
        return self.at_rest(jnp.zeros(self.size)).velocity is not None

    # What a hierarchy asks of every layer, and only a `Generalised` one answers otherwise.

    is_generalised: ClassVar[bool] = False

    @property
    def term_count(self) -> int:
        """How many `Terms` its state has."""
        return 1

    @property
    def has_dynamics(self) -> bool:
        """Whether it holds a belief about its own motion."""
        return False

    @property
    def takes_cause(self) -> bool:
        """Whether that belief reads the layer above."""
        return False

    def decorrelated(self, terms: Terms) -> Terms:
        """Mixtures of the terms whose errors are independent, and have the same spread."""
        return terms

    def higher_prior_energy(self, state: Terms) -> Float[Array, ""]:
        """What the derivatives of the state add to `prior_energy`."""
        return jnp.zeros((), state[0].dtype)

    def higher_term(self, state: Terms, below: Sequence[Terms]) -> Float[Array, ""]:
        """What the derivatives of the state and of the levels below add to `term`."""
        return jnp.zeros((), state[0].dtype)

    @property
    def is_elementwise(self) -> bool:
        """Whether each unit predicts only the unit below it, with an energy that is quadratic."""
        predicts_by_gain = self.predict is None or type(self.predict) is Gain
        has_quadratic_prior = self.prior is None or type(self.prior) is Gaussian
        has_own_prediction = type(self).prediction is not AbstractLayer.prediction
        return predicts_by_gain and has_quadratic_prior and not has_own_prediction

    def prediction_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape of each level below."""
        if self.is_elementwise and self.prior is None:
            return (self.size,) * self._level_count

        # The prior is traced only to refuse one that does not fit the state.
        self._traced_shapes("prior", self.prior_energy)
        predictions = self._traced_shapes("predict", self.predictions)
        return tuple(prediction.shape for prediction in predictions)

    def __repr__(self) -> str:
        # Positional arguments come first, as they do in a call.
        fields = sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only))
        values = {field.name: getattr(self, field.name) for field in fields}
        if isinstance(self.predict, Gain):
            values["predict"] = self.predict.theta
        if isinstance(values.get("dynamics"), Gain):
            values["dynamics"] = values["dynamics"].theta
        if self.size == ():
            values["size"] = None

        arguments = [f"{name}={_field_text(x)}" for name, x in values.items() if x is not None]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def check(self) -> None:
        is_instance_or_function = callable(self.prior) and not isinstance(self.prior, type)
        if self.prior is not None and not is_instance_or_function:
            raise InputError(
                f"prior must be like Gaussian(0, 1), or a function, not {self.prior!r}."
            )
        if self.below == () and self.predict is not None:
            raise InputError(
                "This layer has a predict but nothing below it. Name what it predicts."
            )

        for name, value in self._per_unit_parameters().items():
            if value is not None and not broadcasts_to(value.shape, self.size):
                raise InputError(
                    f"A layer of size {self.size} cannot take a {name} of shape {value.shape}. "
                    "Give one number or one per unit, or set size=...."
                )
        for time in self.delay, self.error_time:
            if time is not None and np.ndim(time) > 0:
                raise InputError("A layer has one delay and one error_time. Use several layers.")
        # The shape of a sigma that is an input is checked when it has a value.
        self.check_sigma_shape(() if isinstance(self.sigma, eqx.Module) else self.sigma.shape)

    def check_sigma_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse a sigma of this shape unless it suits every prediction."""
        for below in self.prediction_shapes():
            if not broadcasts_to(shape, below):
                raise InputError(
                    f"A layer that predicts shape {below} cannot take a sigma of shape "
                    f"{shape}. Give one number, or one per predicted value."
                )

    @property
    def _level_count(self) -> int:
        """How many levels the layer predicts."""
        return 1 if self.below is None else len(self.below)

    def _per_unit_parameters(self) -> dict[str, Any]:
        """The parameters that may differ between units, under the names that errors call them."""
        found = {name: getattr(self, name, None) for name in ("mass", "friction", "temperature")}
        if isinstance(self.predict, Gain):
            found["gain"] = self.predict.theta
        if isinstance(self.prior, Gaussian | Cauchy):
            for name, value in parameters(self.prior).items():
                found[f"prior's {name}"] = value
        return found

    def _traced_shapes(self, argument: str, method: Callable[[Units], Any]) -> Any:
        """The shapes that a method returns for a state. A failure is blamed on `argument`."""
        state = jax.ShapeDtypeStruct(self.size, jnp.result_type(float))
        try:
            return jax.eval_shape(method, state)
        except InputError:
            raise
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{argument} does not turn a state of shape {self.size} into an array ({error}). "
                "Give the layer the size=... that it takes."
            ) from error


class Massless(AbstractLayer):
    """A layer that slides down the free energy: γ u̇ = force.

    Args:
        friction: γ, as one number or one per unit.
        sigma: The standard deviation of the layer's prediction, as one number or one per value
            that it predicts. It may change in time: give an input such as a `Step`, a function of
            time, or a name under which `simulate` will get one.
        size: The number of units, or their shape. By default the state is a scalar.
        predict: g, which maps the state to the level below: a gain θ, an equinox module or a
            function. By default, the identity.
        **options: `below`, `prior`, `delay`, `error_time` and `temperature`: see `AbstractLayer`.
    """

    friction: Float[Numbers, "*#units"] = parameter(1.0, above=0)
    sigma: Float[Numbers, "*#below"] = sigma_parameter()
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
            that it predicts. It may be an input, as for `Massless`.
        size: The number of units, or their shape. By default the state is a scalar.
        predict: g, which maps the state to the level below: a gain θ, an equinox module or a
            function. By default, the identity.
        **options: `below`, `prior`, `delay`, `error_time` and `temperature`: see `AbstractLayer`.
    """

    mass: Float[Numbers, "*#units"] = parameter(above=0)
    friction: Float[Numbers, "*#units"] = parameter(1.0, at_least=0)
    sigma: Float[Numbers, "*#below"] = sigma_parameter()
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
