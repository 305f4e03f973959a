"""A model's variables as one vector, which is how solvers and linear algebra see them.

`model` is anything with a `vector_field` here: relaxation and neurons are flattened too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.structure import with_inertia
from pcdyn.core.errors import InputError
from pcdyn.core.holding import holding
from pcdyn.core.model import AbstractModel, Recalled, State, instantly
from pcdyn.core.paths import leaves_by_path

Scalar = Float[Array, ""]
Vector = Float[Array, " variables"]
Field = Callable[[Vector], Vector]


class Flat(NamedTuple):
    """The variables, the way back to their tree, and their slope at a given level of input."""

    y: Vector
    unravel: Callable[[Vector], PyTree[Array]]
    slope: Callable[[Vector, Any], Vector]


def flatten(model: Any, flow: PyTree[Array]) -> Flat:
    """Flatten `flow`, and the vector field of `model` with it."""
    y0, unravel = ravel_pytree(flow)

    def slope(y: Vector, level: Any) -> Vector:
        slopes = slopes_of(model, unravel(y), level)
        return _as_vector(model, flow, slopes)

    return Flat(y0, unravel, slope)


def ravel(tree: PyTree[Array]) -> Vector:
    """All the numbers in a tree as one vector, in the order that `flatten` gives them."""
    vector, _ = ravel_pytree(tree)
    return vector


def inertial_slope(
    model: Any, flow: PyTree[Array]
) -> Callable[[Vector, Any], tuple[Vector, Vector]]:
    """The flat vector field as f and the diagonal of M, in M ẏ = f. See `with_inertia`."""
    _, unravel = ravel_pytree(flow)

    def slope(y: Vector, level: Any) -> tuple[Vector, Vector]:
        slopes, inertias = with_inertia(partial(slopes_of, model), unravel(y), level)
        return _as_vector(model, flow, slopes), _as_vector(model, flow, inertias)

    return slope


def as_drive(model: Any, flow: PyTree[Array], level: Any) -> Any:
    """What a model takes beside its variables: the input's level, and its past if it has lags.

    Where no past is given, it is taken to be the same as the present.
    """
    has_lags = isinstance(model, AbstractModel) and model.lags()
    if isinstance(level, Recalled) or not has_lags:
        return level
    return Recalled(level, instantly(model.lags(), flow, level))


def starting_flow(model: Any, state: State | None) -> PyTree[Array]:
    """The variables of `state`, which must suit the model, or else the model's initial ones."""
    flow = jax.tree.map(lambda x: jnp.asarray(x, float), model.initial_flow())
    if state is None:
        return flow

    is_from_circuit = state.dt is not None
    if _shapes(state.flow) != _shapes(flow) or is_from_circuit:
        raise InputError(
            f"This state holds {_shapes(state.flow)}, but the model needs {_shapes(flow)}. "
            "Pass the state of a run of the same model."
        )
    # The variables are matched by path, since the state may hold them in other containers.
    given = leaves_by_path(state.flow)
    variables = [jnp.asarray(given[path], float) for path in leaves_by_path(flow)]
    return jax.tree.unflatten(jax.tree.structure(flow), variables)


def slopes_of(model: Any, flow: PyTree[Array], level: Any) -> PyTree[Array]:
    """What a model's vector field gives at a level of input."""
    if not isinstance(model, AbstractModel):
        has_ports = bool(getattr(model, "ports", ()))  # As a population of neurons may.
        return model.vector_field(flow, model.as_current(level) if has_ports else level)
    with holding(model):
        return model.vector_field(flow, as_drive(model, flow, level))


def slopes_like(model: Any, flow: PyTree[Array], slopes: PyTree[Array]) -> PyTree[Array]:
    """What a vector field gave, in the variables' shapes. One number may stand for an array."""
    try:
        return jax.tree.map(lambda x, slope: jnp.broadcast_to(slope, x.shape), flow, slopes)
    except ValueError:
        raise InputError(
            f"{type(model).__name__}'s vector_field gives {_shapes(slopes)}, but its variables "
            f"are {_shapes(flow)}. Give one derivative for each, in the same container."
        ) from None


def diffusion_of(model: AbstractModel) -> PyTree[Array]:
    """A model's diffusion, laid out as its variables are. One number may stand for an array."""
    flow = model.initial_flow()
    shapes = _shapes(flow)
    diffusion = model.diffusion()
    given = leaves_by_path(diffusion)
    if _shapes(diffusion) == {"": ()}:  # A bare number serves for every variable.
        given = dict.fromkeys(shapes, diffusion)

    mismatch = InputError(
        f"{type(model).__name__}'s diffusion gives {_shapes(diffusion)}, but its variables are "
        f"{shapes}. Give the size of the noise on each, with 0 for one that has none."
    )
    # They are matched by path, since two kinds of dictionary may order the same keys differently.
    if given.keys() != shapes.keys():
        raise mismatch
    try:
        sizes = [jnp.broadcast_to(jnp.asarray(given[path], float), shapes[path]) for path in shapes]
    except ValueError:
        raise mismatch from None
    return jax.tree.unflatten(jax.tree.structure(flow), sizes)


def _as_vector(model: Any, flow: PyTree[Array], slopes: PyTree[Array]) -> Vector:
    """Flatten a tree with an entry for each variable."""
    return ravel(slopes_like(model, flow, slopes)).astype(ravel(flow).dtype)


def _shapes(tree: PyTree[Array]) -> dict[str, tuple[int, ...]]:
    return {path: jnp.shape(x) for path, x in leaves_by_path(tree).items()}
