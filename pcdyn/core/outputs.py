"""What one model takes from another: an observable with a gain, or a sum of those."""

import abc
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.isolation import isolated
from pcdyn.core.parameters import Component, Numbers, as_floats, parameter
from pcdyn.core.printing import brief


class AbstractOutput(Component):
    """An `Output` or a sum of them. They add and subtract, and take a constant or a factor."""

    @property
    @abc.abstractmethod
    def terms(self) -> tuple["Output", ...]:
        """The outputs that it adds up."""

    def __call__(self, observables: Mapping[str, Array]) -> Array:
        """Its value, given a model's observables by path. Delays are left to the caller."""
        values = []
        for term in self.terms:
            if term.path not in observables:
                raise unknown("observable", term.path, observables)
            values.append(term.of(observables[term.path]))
        return sum(values[1:], values[0])

    __array_ufunc__ = None  # So that an array on the left defers to the methods below.

    def __add__(self, other: Any) -> "AbstractOutput":
        if isinstance(other, AbstractOutput | str):
            return _sum_of(*self.terms, *as_output(other).terms)
        first, *others = self.terms
        offset = first.offset + as_floats(other, "What is added to an Output")
        return _sum_of(dataclasses.replace(first, offset=offset), *others)

    def __radd__(self, other: Any) -> "AbstractOutput":
        return Output(other) + self if isinstance(other, str) else self + other

    def __mul__(self, other: Any) -> "AbstractOutput":
        factor = None if isinstance(other, AbstractOutput) else as_floats(other, "A factor")
        if factor is None or factor.ndim:
            raise InputError(
                "An Output can be multiplied or divided only by one number. Give an array or a "
                "matrix as its gain=, and write a product of signals in the model that takes them."
            )
        scaled = []
        for term in self.terms:
            offset = factor * term.offset + 0.0  # The sum turns −0 into 0, which prints better.
            scaled.append(dataclasses.replace(term, gain=factor * term.gain, offset=offset))
        return _sum_of(*scaled)

    def __rmul__(self, other: Any) -> "AbstractOutput":
        return self * other

    def __truediv__(self, other: Any) -> "AbstractOutput":
        # A product refuses another Output, and says what to do instead.
        is_output = isinstance(other, AbstractOutput)
        return self * (other if is_output else 1 / as_floats(other, "A divisor"))

    def __neg__(self) -> "AbstractOutput":
        return self * -1

    def __sub__(self, other: Any) -> "AbstractOutput":
        if isinstance(other, AbstractOutput | str):
            return self + -as_output(other)
        return self + -as_floats(other, "What is taken from an Output")

    def __rsub__(self, other: Any) -> "AbstractOutput":
        return other + -self


class Output(AbstractOutput):
    """What a `System` or a circuit takes from a model: offset + gain × through(observable).

    Outputs add and subtract: ``Output("goal") - Output("arm.x", delay=0.2)``.

    Args:
        path: The observable, such as "u1.error". In a system it begins with the name of a part,
            and a name that is no part is an input.
        gain: One factor, one for each unit, or a matrix with a column for each unit.
        offset: The value when the observable is 0.
        through: A function to apply first, such as `jnp.abs`. It may change the shape.
        delay: In a system, how long the signal takes, in the model's unit of time.
    """

    path: str = eqx.field(static=True)
    gain: Float[Numbers, "..."] = parameter(1.0)
    offset: Float[Numbers, "..."] = parameter(0.0)
    through: Callable[[Array], Array] | None = None
    delay: Float[Numbers, ""] | None = parameter(None, at_least=0)

    def check(self) -> None:
        is_function = self.through is None or callable(self.through)
        if not (isinstance(self.path, str) and is_function):
            raise InputError('Give a path, as in Output("u.error", through=jnp.abs).')
        if self.delay is not None and self.delay.ndim:
            raise InputError("An Output has one delay. For several, add up an Output for each.")

    @property
    def terms(self) -> tuple["Output", ...]:
        return (self,)

    def of(self, observed: Array) -> Array:
        """Its value, given that of its observable."""
        value = observed if self.through is None else jnp.asarray(isolated(self.through)(observed))
        is_matrix_product = value.ndim == 1 and self.gain.shape[1:] == value.shape
        if is_matrix_product:
            scaled = jnp.matmul(self.gain, value, precision="highest")
            self._require_one_shape(scaled, self.offset)
            return self.offset + scaled
        self._require_one_shape(value, self.gain, self.offset)
        return self.offset + self.gain * value

    def _require_one_shape(self, value: Array, *numbers: Array) -> None:
        """Refuse arrays that would broadcast to something larger than each, or not at all."""
        if len({array.shape for array in (value, *numbers) if array.size > 1}) > 1:
            raise InputError(
                f'The gain and offset for "{self.path}" must each be one number, or have its '
                f"shape, {value.shape}, but they have {self.gain.shape} and {self.offset.shape}. "
                "A matrix needs a column for each of its units."
            )

    def __repr__(self) -> str:
        arguments = [repr(self.path)]
        for name, default in (("gain", "1"), ("offset", "0"), ("through", None), ("delay", None)):
            value = getattr(self, name)
            if value is not None and brief(value) != default:
                arguments.append(f"{name}={brief(value)}")
        return f"Output({', '.join(arguments)})"


class OutputSum(AbstractOutput):
    """A sum of outputs, which are named "0", "1", … in paths."""

    parts: OrderedDict[str, Output]

    def check(self) -> None:
        if not self.parts or not all(isinstance(term, Output) for term in self.parts.values()):
            raise InputError("A sum of outputs must hold outputs.")

    @property
    def terms(self) -> tuple[Output, ...]:
        return tuple(self.parts.values())

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.terms))


def as_output(given: AbstractOutput | str) -> AbstractOutput:
    """Wrap a bare path."""
    return given if isinstance(given, AbstractOutput) else Output(given)


def _sum_of(*terms: Output) -> AbstractOutput:
    if len(terms) == 1:
        return terms[0]
    return OutputSum(OrderedDict((str(number), term) for number, term in enumerate(terms)))
