"""The matrices of an affine model and their derivatives, from one compiled function."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from pcdyn.core.continuous.flat import starting_flow
from pcdyn.core.continuous.lagged import Lagged, Level
from pcdyn.core.jets import Jet, is_jet, values_of
from pcdyn.core.model import AbstractModel
from pcdyn.core.model_input import complete_input
from pcdyn.fitting.family import AbstractFamily, Realised
from pcdyn.fitting.poles.linearity import is_affine, pruned
from pcdyn.fitting.poles.tangents import with_tangents

# The cost of poles grows as the cube of the variables. With more than this, a solver is faster.
_MAX_VARIABLES = 100
# The table has a column for each number that the equations read, at each lag.
_MAX_COLUMNS = 2048

# A column is the change that a step of this size makes. An affine function allows any step, and
# beside this one the rounding of its constant term is lost. That traces faster than `jacfwd`.
_STEP = 2.0**80
# A change by less than this share of the constant term is its rounding.
_ROUNDING = 1e-9


class UnsuitableError(Exception):
    """A model or an input whose response its poles do not give."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """What tracing a model shows.

    Attributes:
        variables: How many it has.
        algebraic: The places of those that follow the others at once.
        times: The number of its lags, plus one for the present.
        terms: How many terms it reads of the input: the value, and then any time derivatives.
        channels: How many numbers the input has.
        shapes: The path and the shape of each recording.
    """

    variables: int
    algebraic: tuple[int, ...]
    times: int
    terms: int
    channels: int
    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @property
    def outputs(self) -> int:
        """How many numbers are recorded at each sample."""
        return sum(math.prod(shape) for _, shape in self.shapes)

    def by_path(self, outputs: Float[np.ndarray, "rows outputs samples"]) -> dict[str, np.ndarray]:
        """Each recording's part of the outputs."""
        signals = {}
        first = 0
        for path, shape in self.shapes:
            last = first + math.prod(shape)
            signals[path] = outputs[:, first:last]
            first = last
        return signals


class Equations(NamedTuple):
    """M ẋ and then the outputs, as a constant plus a linear function of x and the input.

    Here x is the variables less their first values, so it is 0 until the start.

    Attributes:
        inertia: The diagonal of M.
        constant: The results for x = 0 and no input.
        by_variable: Their derivative by x, at each of `lags`.
        by_input: Their derivative by the input's terms, at each of `lags`.
        lags: 0 for the present, and then the length of each lag.
    """

    inertia: Float[np.ndarray, "rows variables"]
    constant: Float[np.ndarray, "rows results"]
    by_variable: Float[np.ndarray, "rows results times variables"]
    by_input: Float[np.ndarray, "rows results times terms channels"]
    lags: Float[np.ndarray, "rows times"]

    @classmethod
    def of(cls, layout: Layout, table: Float[np.ndarray, "rows probes entries"]) -> "Equations":
        """Take apart what `tabulate` gave."""
        results = layout.variables + layout.outputs
        inertia = table[:, 0, results : results + layout.variables]
        lags = table[:, 0, results + layout.variables :]

        constant = table[:, :1, :results]
        changes = table[:, 1:, :results] - constant
        changes[abs(changes) < _ROUNDING * abs(constant)] = 0
        matrix = changes.transpose(0, 2, 1).reshape(len(table), results, layout.times, -1) / _STEP
        by_variable = matrix[..., : layout.variables]
        by_input = matrix[..., layout.variables :]
        by_input = by_input.reshape(*matrix.shape[:3], layout.terms, layout.channels)
        return cls(inertia, constant[:, 0], by_variable, by_input, lags)


def tabulate(
    family: AbstractFamily, inputs: Any, paths: tuple[str, ...], values: Float[Array, " values"]
) -> tuple[Layout, Float[Array, "rows probes entries"]] | None:
    """The equations at the first state, and then with a step in each number that they read.

    It is None if the model is not affine or is too large. JAX remembers that, as it would not an
    error, so such a model is traced only once.
    """
    layouts = []

    def table_at(values: Array) -> Array:
        layout, table = _table(family.realise(values, inputs), paths)
        layouts.append(layout)
        return table

    try:
        table = with_tangents(table_at, values)
    except UnsuitableError:
        return None
    return layouts[0], table


def _table(run: Realised, paths: tuple[str, ...]) -> tuple[Layout, Float[Array, "probes entries"]]:
    model = run.model
    if not isinstance(model, AbstractModel) or model.is_stochastic:
        raise UnsuitableError
    lagged = Lagged(model, starting_flow(model, run.state))
    drive = complete_input(model, model.as_input(run.inputs))
    level = jax.eval_shape(lambda: jax.tree.map(jnp.asarray, drive(jnp.zeros(()))))

    variables = lagged.flat.y.size
    times = len(lagged.times)
    nodes = jax.tree.leaves(level, is_leaf=is_jet)
    terms = max((len(node.terms) for node in nodes if is_jet(node)), default=1)
    channels = sum(leaf.size for leaf in jax.tree.leaves(values_of(level)))
    columns = times * (variables + terms * channels)
    if not 0 < variables <= _MAX_VARIABLES or columns > _MAX_COLUMNS:
        raise UnsuitableError

    shapes = {}

    def entries(ys: Array, signals: Array) -> Array:
        levels = _as_levels(signals, like=level)
        slope, inertia = lagged.inertial_slope(ys, levels)
        observed = lagged.observables(ys, levels)
        if not observed.keys() >= set(paths):
            raise UnsuitableError  # The solver says which path is unknown.
        shapes.update((path, jnp.shape(observed[path])) for path in paths)
        outputs = [jnp.ravel(observed[path]) for path in paths]
        return jnp.concatenate([slope, *outputs, inertia, lagged.times])

    steps = _STEP * np.eye(columns + 1, columns, k=-1).reshape(columns + 1, times, -1)
    ys = lagged.flat.y + steps[..., :variables]
    signals = steps[..., variables:].reshape(columns + 1, times, terms, channels)
    examples = [jax.ShapeDtypeStruct(x.shape[1:], float) for x in (ys, signals)]
    traced = pruned(jax.make_jaxpr(entries)(*examples))
    if not is_affine(traced.jaxpr):
        raise UnsuitableError
    (table,) = jax.vmap(jex.jaxpr_as_fun(traced))(ys, signals)

    algebraic = () if lagged.algebraic is None else np.flatnonzero(lagged.algebraic.mask).tolist()
    layout = Layout(variables, tuple(algebraic), times, terms, channels, tuple(shapes.items()))
    return layout, table


def _as_levels(signals: Float[Array, "times terms channels"], like: Level) -> Level:
    """The input at each time, in the containers of one level."""
    zeros = jax.tree.map(lambda x: np.zeros(x.shape), values_of(like))
    _, unravel = ravel_pytree(zeros)
    by_term = [jax.vmap(unravel)(signals[:, term]) for term in range(signals.shape[1])]

    def assembled(node: Any, *terms: Array) -> Any:
        return Jet(terms[: len(node.terms)]) if is_jet(node) else terms[0]

    return jax.tree.map(assembled, like, *by_term, is_leaf=is_jet)
