"""All that drives a continuous model: the user's inputs, its own, and their time derivatives."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.errors import unknown
from pcdyn.core.inputs import AbstractInput, Combined, Constant, Function, is_term
from pcdyn.core.jets import Jet
from pcdyn.core.model import INPUT, AbstractModel, as_level
from pcdyn.core.own_code import is_from_library
from pcdyn.core.paths import path_of

Time = Float[Array, ""]

# A user's function is read at least so many of the clock's rounding units from its edges.
_EDGE_MARGIN = 4


def complete_input(model: AbstractModel, given: AbstractInput) -> AbstractInput:
    """The input whose value is the model's level, from the one that its `as_input` gave.

    It has the model's own inputs too, and a `Jet` wherever the model reads derivatives. For a model
    with neither, it is `given` itself.
    """
    # Every run comes here. To bind a method, equinox would walk through the whole model.
    orders = type(model).input_orders(model)
    own = type(model).own_inputs(model)
    if not orders and not own:
        return given

    parts = OrderedDict({INPUT: given})
    if isinstance(given, Combined) and given.operation == "named":
        parts = OrderedDict(given.parts)
    parts.update(own)
    for name, order in orders.items():
        if name not in parts:
            raise unknown("input", name, parts)
        if order > 1:
            parts[name] = differentiated(parts[name], order)
    return parts[INPUT] if list(parts) == [INPUT] else Combined(parts, "named")


def resting_level(model: AbstractModel) -> Any:
    """The level at time 0, with 0 for each input in the model's `input_shapes`."""
    zeros = as_level(dict.fromkeys(model.input_shapes(), 0.0))
    return complete_input(model, model.as_input(zeros))(jnp.zeros(()))


def with_own_inputs_over(model: AbstractModel, start: float, duration: float) -> AbstractModel:
    """The model with its own inputs ready for any run within this span, even one that is traced."""
    own = model.own_inputs()

    def ready(keys: tuple[Any, ...], node: Any) -> Any:
        path = path_of(keys)
        return own[path].over(start, duration) if path in own else node

    return jax.tree.map_with_path(ready, model, is_leaf=lambda x: isinstance(x, AbstractInput))


class Differentiated(Combined):
    """An input whose value is a `Jet`. At an edge, the derivatives are those just after it.

    It is a sum with one part, so that whatever looks for the terms of an input looks inside it.

    Attributes:
        order: The number of terms of the jet.
    """

    order: int = eqx.field(static=True)

    def __call__(self, t: Time) -> Jet:
        return self._jet(super().__call__, t)

    def between_edges(self, t: Time, edge: Any) -> Jet:
        value_between_edges = super().between_edges
        return self._jet(lambda t: value_between_edges(t, edge), t)

    def _jet(self, value_at: Callable[[Time], Any], t: Any) -> Jet:
        t = self._clear_of_edges(jnp.asarray(t, float))
        functions: list[Callable[[Time], Array]] = [lambda t: jnp.asarray(value_at(t), float)]
        for _ in range(self.order - 1):
            functions.append(_time_derivative(functions[-1]))
        return Jet(tuple(function(t) for function in functions))

    def _clear_of_edges(self, t: Time) -> Time:
        """`t`, moved a little further from any edge of a user's function that it is very near.

        On the edge itself, ``maximum(t - 1, 0)`` has half of its slope, and ``where(t > 1, ...)``
        has its earlier value. The function's own arithmetic may also round the edge's time.
        """
        edges = [term.edges() for term in users_terms(self)]
        edges = jax.lax.stop_gradient(jnp.concatenate([jnp.zeros(0), *edges])).astype(t.dtype)
        if not edges.size:
            return t
        nearest = edges[jnp.argmin(abs(edges - t))]
        margin = edge_margin(nearest)
        clear = jnp.where(t >= nearest, nearest + margin, nearest - margin)
        return t + jax.lax.stop_gradient(jnp.where(abs(t - nearest) < margin, clear - t, 0))


def differentiated(source: AbstractInput, order: int) -> Differentiated:
    """The input whose value is so many terms of another."""
    return Differentiated(OrderedDict({"0": source}), "sum", order)


def differentiated_parts(drive: AbstractInput) -> list[Differentiated]:
    """The parts of a complete input whose values are jets."""
    nodes = jax.tree.leaves(drive, is_leaf=_is_differentiated)
    return [node for node in nodes if _is_differentiated(node)]


def are_values_stepwise(drive: AbstractInput) -> bool:
    """Whether the parts of a complete input that are no jets change only at their edges."""
    nodes = jax.tree.leaves(drive, is_leaf=lambda node: is_term(node) or _is_differentiated(node))
    return all(node.is_stepwise for node in nodes if is_term(node))


def _is_differentiated(node: object) -> bool:
    return isinstance(node, Differentiated)


def without_earlier_draws(drive: AbstractInput, start: Time) -> AbstractInput:
    """The input before a run. A random term begins with the run, and has its first value there."""

    def with_first_draw(term: Any) -> Any:
        return Constant(term(start)) if is_term(term) and term.is_random else term

    return jax.tree.map(with_first_draw, drive, is_leaf=is_term)


def users_terms(drive: AbstractInput) -> list[AbstractInput]:
    """The terms of an input whose values come from a user's code."""
    terms = [term for term in jax.tree.leaves(drive, is_leaf=is_term) if is_term(term)]
    return [x for x in terms if isinstance(x, Function) or not is_from_library(type(x).__call__)]


def edge_margin(times: Array) -> Array:
    """How far from each of these edges a user's function is read. It has a floor for 0."""
    eps = jnp.finfo(times.dtype).eps
    return _EDGE_MARGIN * eps * jnp.maximum(abs(times), eps)


def _time_derivative(function: Callable[[Time], Array]) -> Callable[[Time], Array]:
    def derivative(t: Time) -> Array:
        _, slope = jax.jvp(function, (t,), (jnp.ones_like(t),))
        return slope

    return derivative
