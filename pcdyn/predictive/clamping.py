"""A hierarchy whose ends are held at data: the problem that relaxation solves for each sample."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from pcdyn.core.arrays import as_numbers
from pcdyn.core.errors import InputError, unknown
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.layers import AbstractLayer

States = dict[str, Array]
Scalar = Float[Array, ""]
Compared = dict[str, tuple[Array, Array]]


class Clamps(NamedTuple):
    """The data of one sample, or of a batch along a first axis. An end that is None is free."""

    bottom: Any
    top: Any
    known: Any
    start: dict[str, Any]


class Clamped(eqx.Module):
    """The free energy of one sample, as a function of the states that are free to move."""

    model: Hierarchy
    clamps: Clamps
    top_prediction: Array | None
    """What a clamped top layer predicts. It cannot change, so it is computed once."""

    def __init__(self, model: Hierarchy, clamps: Clamps) -> None:
        self.model, self.clamps = model, clamps
        *_, top = model.parts.values()
        self.top_prediction = None if clamps.top is None else top.prediction(clamps.top)

    @property
    def free(self) -> dict[str, AbstractLayer]:
        """The layers that move, from the bottom up."""
        layers = list(self.model.parts.items())
        return dict(layers if self.clamps.top is None else layers[:-1])

    def prediction(self, name: str, states: States) -> Array:
        """What the layer `name` expects of the level below."""
        if name in self.free:
            return self.model.parts[name].prediction(states[name])
        assert self.top_prediction is not None
        return self.top_prediction

    def feedforward(self, given: States) -> States:
        """States that each equal the prediction from above, unless given. A free top is zero."""
        states: States = {}
        above = None
        for name, layer in reversed(self.model.parts.items()):
            if name in given:
                states[name] = given[name]
            elif name in self.free:
                states[name] = self.prediction(above, states) if above else jnp.zeros(layer.size)
            above = name
        return states

    def compared(self, states: States) -> Compared:
        """For each layer, the level below it and its prediction of that level."""
        names = list(self.model.parts)
        predictions = [self.prediction(name, states) for name in names]
        levels = [self._bottom(predictions[0]), *(states[name] for name in names[:-1])]
        return dict(zip(names, zip(levels, predictions, strict=True), strict=True))

    def _bottom(self, prediction: Array) -> Array:
        # A free value at the bottom feels one force, towards its prediction, so it rests there.
        if self.clamps.bottom is None:
            return prediction
        if self.clamps.known is None:
            return self.clamps.bottom
        return jnp.where(self.clamps.known, self.clamps.bottom, prediction)

    def free_energy(self, states: States) -> Scalar:
        """F."""
        return self.energy(self.compared(states))

    def energy(self, compared: Compared) -> Scalar:
        """The terms of F for these comparisons."""
        terms = [self.model.parts[name].energy(*pair) for name, pair in compared.items()]
        return sum(terms[1:], terms[0])

    def forces(self, states: States) -> States:
        """−∂F/∂u for each free layer. This is one force evaluation."""
        return jax.grad(lambda u: -self.free_energy(u))(states)

    def local_errors(self, name: str, states: States) -> Callable[[Array], Compared]:
        """The one or two comparisons that a layer takes part in, as a function of its state."""
        layers = list(self.model.parts)
        level = layers.index(name)
        expected = {above: self.prediction(above, states) for above in layers[level + 1 :][:1]}

        def compared(state: Array) -> Compared:
            prediction = self.model.parts[name].prediction(state)
            below = states[layers[level - 1]] if level else self._bottom(prediction)
            return {name: (below, prediction)} | {n: (state, u) for n, u in expected.items()}

        return compared

    def yields(self, forces: States) -> States:
        """How far the forces would move each unit, against the precisions of its two errors."""
        own = [layer.sigma**-2 for layer in self.model.parts.values()]
        return {
            name: forces[name] / (jnp.mean(below) + above)
            for name, below, above in zip(self.free, own, [*own[1:], 0.0], strict=False)
        }

    def rounding(self, states: States) -> Scalar:
        """The length of `yields` that rounding errors alone can give near `states`."""
        levels = [level for level, _ in self.compared(states).values()]
        return 4 * precision().eps * length(levels)


def precision() -> Any:
    """The limits of JAX's default float type."""
    return jnp.finfo(jnp.result_type(float))


def dot(first: Any, second: Any) -> Scalar:
    """The inner product of two pytrees."""
    return jnp.asarray(optax.tree.sum(jax.tree.map(jnp.multiply, first, second)), float)


def length(tree: Any) -> Scalar:
    """The Euclidean length of a pytree, as a measurement that takes no part in derivatives."""
    tree = jax.lax.stop_gradient(tree)
    return jnp.sqrt(dot(tree, tree))


def as_batch(model: Any, bottom: Any, top: Any, known: Any, start: Any) -> tuple[Clamps, bool]:
    """Check data against a model, and give every array the same batch axis.

    Also returns whether any had a batch axis. If none had, the batch is one sample.
    """
    if not isinstance(model, Hierarchy):
        raise InputError(f"Expected a Hierarchy, not a {type(model).__name__}.")
    if bottom is None and top is None:
        raise InputError("Clamp at least one end, with bottom=... or top=....")
    if bottom is None and known is not None:
        raise InputError("known=... marks which values of bottom=... to clamp. Give both.")
    if not isinstance(start, Mapping | None):
        raise InputError("start must map layer names to states, as an earlier result's .states.")
    start = start or {}
    names, layers = list(model.parts), list(model.parts.values())
    for name in start:
        if name not in names:
            raise unknown("layer", name, names)
    free = names if top is None else names[:-1]
    below = None if bottom is None else layers[0].prediction_shape()
    given = {"bottom": (bottom, below), "top": (top, layers[-1].size), "known": (known, below)}
    starts = {f"start[{name!r}]": name for name in free if name in start}
    given |= {label: (start[name], model.parts[name].size) for label, name in starts.items()}

    arrays, counts = {}, {}
    for label, (value, shape) in given.items():
        if value is not None:
            arrays[label] = array = _as_array(label, value, shape)
            if array.ndim > len(shape):
                counts[label] = len(array)
    if len(set(counts.values())) > 1 or 0 in counts.values():
        found = ", ".join(f"{label} has {count}" for label, count in counts.items())
        raise InputError(f"Give equally many samples of each kind, and at least one: {found}.")
    count = next(iter(counts.values()), 1)
    for label in arrays.keys() - counts.keys():
        array = arrays[label]
        arrays[label] = array.__array_namespace__().broadcast_to(array, (count, *array.shape))
    states = {name: arrays[label] for label, name in starts.items()}
    ends = (arrays.get(label) for label in ("bottom", "top", "known"))
    return Clamps(*ends, start=states), bool(counts)


def _as_array(label: str, value: Any, shape: tuple[int, ...]) -> Any:
    array = as_numbers(value, label, gaps=label == "bottom")
    if label == "known" and array.dtype != bool:
        raise InputError(f"known must hold True and False, not {array.dtype}.")
    if shape not in (array.shape, array.shape[1:]):
        raise InputError(
            f"{label} has shape {array.shape}, but the model needs {shape} for one sample, "
            "or a batch of those along a first axis."
        )
    return array


def as_floating(clamps: Clamps) -> Clamps:
    """The same data in JAX's default float type."""
    floating = jax.tree.map(lambda x: jnp.asarray(x, float), clamps._replace(known=None))
    return floating._replace(known=clamps.known)


def is_finite(clamps: Clamps) -> Array:
    """Whether every value that is used is finite. An unknown one may be NaN."""
    if clamps.known is not None:
        clamps = clamps._replace(bottom=jnp.where(clamps.known, clamps.bottom, 0), known=None)
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(clamps)]).all()
