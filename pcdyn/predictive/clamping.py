"""A hierarchy whose ends are held at data: the problem that relaxation solves for each sample."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from pcdyn.core.arrays import as_numbers
from pcdyn.core.errors import InputError, unknown
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.layers import AbstractLayer, Motion

States = dict[str, Array]
Scalar = Float[Array, ""]


class Clamps(NamedTuple):
    """The data of one sample, or of a batch along a first axis. An end that is None is free."""

    bottom: Any
    top: Any
    known: Any
    start: dict[str, Any]


class _Held(eqx.Module):
    """A clamped layer. What it predicts cannot change, so that is computed once."""

    layer: AbstractLayer
    predicted: Array

    def prediction(self, state: Array) -> Array:
        return self.predicted

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "layer"), name)


class Clamped(eqx.Module):
    """A hierarchy and one sample, as a function of the states that are free to move."""

    model: Hierarchy
    clamps: Clamps

    def __init__(self, model: Hierarchy, clamps: Clamps) -> None:
        if clamps.top is not None:
            *_, (name, top) = model.parts.items()
            held = _Held(top, top.prediction(clamps.top))
            model = eqx.tree_at(lambda x: x.parts, model, model.parts | {name: held})
        self.model, self.clamps = model, clamps

    @property
    def free(self) -> dict[str, AbstractLayer]:
        """The layers that move, from the bottom up."""
        return {n: layer for n, layer in self.model.parts.items() if not isinstance(layer, _Held)}

    def feedforward(self, given: States) -> States:
        """States that each equal the prediction from above, unless given. A free top is zero."""
        states: States = {}
        layers = list(self.model.parts.items())[::-1]
        for (name, layer), above in zip(layers, [None, *layers], strict=False):
            if name in given:
                states[name] = given[name]
            elif name in self.free:
                expected = above and above[1].prediction(self._with_top(states)[above[0]])
                states[name] = jnp.zeros(layer.size) if expected is None else expected
        return states

    def whole(self, states: States) -> tuple[States, Array]:
        """The states of all layers, and the level at the bottom."""
        states = self._with_top(states)
        bottom, known = self.clamps.bottom, self.clamps.known
        if bottom is not None and known is None:
            return states, bottom
        # A free value at the bottom feels one force, towards its prediction, so it rests there.
        name, layer = next(iter(self.model.parts.items()))
        expected = layer.prediction(states[name])
        return states, expected if bottom is None else jnp.where(known, bottom, expected)

    def _with_top(self, states: States) -> dict[str, Any]:
        return dict.fromkeys(self.model.parts, self.clamps.top) | states

    def free_energy(self, states: States) -> Scalar:
        """F."""
        return self.model.free_energy(*self.whole(states))

    def forces(self, states: States) -> States:
        """−∂F/∂u for each free layer. This is one force evaluation."""
        forces = self.model.forces(*self.whole(states))
        return {name: forces[name] for name in states}

    def vector_field(self, flow: dict[str, Motion], drive: None) -> dict[str, Motion]:
        """The time derivative of the free layers."""
        forces = self.forces({name: motion.state for name, motion in flow.items()})
        return {n: layer.vector_field(flow[n], forces[n]) for n, layer in self.free.items()}

    def pulls(self, states: States, forces: States | None = None) -> States:
        """What acts on each free layer at rest: its force, and anything that the layer adds."""
        forces = self.forces(states) if forces is None else forces
        return {name: layer.pull(states[name], forces[name]) for name, layer in self.free.items()}

    def yields(self, pulls: States) -> States:
        """How far each unit would move, against the precisions of its two errors."""
        own = [layer.sigma**-2 for layer in self.model.parts.values()]
        return {
            name: pulls[name] / (jnp.mean(below) + above)
            for name, below, above in zip(self.free, own, [*own[1:], 0.0], strict=False)
        }

    def strain(self, states: States, forces: States | None = None) -> Scalar:
        """How far the states are from rest."""
        return length(self.yields(self.pulls(states, forces)))

    def rounding(self, states: States) -> Scalar:
        """The strain that rounding errors alone can give near `states`."""
        return 3 * precision().eps * length((states, self.whole(states)[1]))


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
    if type(model).vector_field is not Hierarchy.vector_field:
        raise InputError(
            f"{type(model).__name__} has a vector_field of its own, which cannot be clamped. "
            "Put the change in its free_energy, or in a layer's vector_field."
        )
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
