"""A model with delays as ordinary equations in state-space form.

A lag of the input or of a recording only shifts the response, so it stays exact. Each variable that
the equations read at a lag goes through a Legendre delay line (Voelker, Kajić and Eliasmith 2019),
which is a Padé approximation of the delay.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from pcdyn.fitting.poles.equations import Equations, Layout
from pcdyn.fitting.poles.tangents import product

# A line has so many states, and so many more for each of the model's time constants in its lag.
_MIN_ORDER = 4
_ORDER_PER_TIME_CONSTANT = 1.5
_MAX_ORDER = 16
# A pole that is this many times faster than a lag, as that of a tiny mass is, hardly shapes what
# goes into the line.
_MAX_RELEVANT_REACH = 50
# A line is at least this share of the run long, since one of no length has no finite poles.
_MIN_LAG = 1e-7


class StateSpace(NamedTuple):
    """diag(inertia) ẋ = A x + B u and y = C x + D u, from x = 0.

    The inputs u are the terms and channels at each of `input_lags`, and last a constant 1. The
    outputs y are the parts of the recordings that are read at each of `output_lags`.

    Attributes:
        parts: A number for each of the model's variables, and one for all states of each line.
        input_lags: Places among the model's lags, where 0 is the present.
        output_lags: The same for the outputs. The first is the present.
    """

    inertia: Float[np.ndarray, "rows states"]
    a: Float[np.ndarray, "rows states states"]
    b: Float[np.ndarray, "rows states inputs"]
    c: Float[np.ndarray, "rows outputs states"]
    d: Float[np.ndarray, "rows outputs inputs"]
    parts: Int[np.ndarray, " states"]
    input_lags: list[int]
    output_lags: list[int]


class Line(NamedTuple):
    """A delay line: the place of its lag, the variable that enters it, and its number of states."""

    lag: int
    variable: int
    order: int


def delay_lines(equations: Equations, layout: Layout, extra_order: int) -> list[Line]:
    """A line for each variable at each lag that reads it, with more states for a longer lag."""
    slopes = equations.by_variable[:, : layout.variables]
    reads = np.argwhere(slopes[:, :, 1:].any(axis=(0, 1))).tolist()
    if not reads:
        return []

    rates = np.sort(abs(np.linalg.eigvals(abs(slopes[0]).sum(axis=1))))
    lines = []
    for earlier, variable in reads:
        lag = earlier + 1
        reaches = rates * equations.lags[0, lag]
        reach = reaches.max(where=reaches < _MAX_RELEVANT_REACH, initial=reaches[0])
        order = min(_MIN_ORDER + math.ceil(_ORDER_PER_TIME_CONSTANT * reach), _MAX_ORDER)
        lines.append(Line(lag, variable, order + extra_order))
    return lines


def state_space(
    equations: Equations, layout: Layout, lines: list[Line], duration: float
) -> StateSpace:
    """The equations with these delay lines, and without algebraic variables."""
    rows = len(equations.lags)
    variables = layout.variables
    states = variables + sum(line.order for line in lines)
    slopes = equations.by_variable[:, :variables]
    recordings = equations.by_variable[:, variables:]

    input_lags = np.flatnonzero(equations.by_input.any(axis=(0, 1, 3, 4))).tolist()
    output_lags = [0, *(1 + np.flatnonzero(recordings[:, :, 1:].any(axis=(0, 1, 3)))).tolist()]
    by_input = equations.by_input[:, :, input_lags].reshape(*equations.constant.shape, -1)
    by_input = np.concatenate([by_input, equations.constant[..., None]], axis=2)

    # This is [[A, B], [C, D]].
    outputs = len(output_lags) * layout.outputs
    matrix = np.zeros((rows, states + outputs, states + by_input.shape[2]))
    matrix[:, :variables, :variables] = slopes[:, :, 0]
    matrix[:, :variables, states:] = by_input[:, :variables]
    by_lag = recordings[:, :, output_lags].transpose(0, 2, 1, 3)
    matrix[:, states:, :variables] = by_lag.reshape(rows, outputs, variables)
    matrix[:, states : states + layout.outputs, states:] = by_input[:, variables:]

    inertia = np.empty((rows, states))
    inertia[:, :variables] = equations.inertia
    parts = np.arange(states)
    lags = equations.lags.copy()
    lags[0] = np.maximum(lags[0], _MIN_LAG * duration)
    first = variables
    for number, line in enumerate(lines):
        own = slice(first, first + line.order)
        shift, entry = _legendre_line(line.order)
        inertia[:, own] = lags[:, line.lag, None]
        matrix[0, own, own] = shift
        matrix[0, own, line.variable] = entry
        # Every Legendre polynomial is 1 at the far end of the line.
        matrix[:, :variables, own] = slopes[:, :, line.lag, line.variable, None]
        parts[own] = variables + number
        first += line.order

    if layout.algebraic:
        algebraic = list(layout.algebraic)
        matrix = _without_algebraic(matrix, algebraic)
        inertia = np.delete(inertia, algebraic, axis=1)
        parts = np.delete(parts, algebraic)
        states -= len(algebraic)

    return StateSpace(
        inertia=inertia,
        a=matrix[:, :states, :states],
        b=matrix[:, :states, states:],
        c=matrix[:, states:, :states],
        d=matrix[:, states:, states:],
        parts=parts,
        input_lags=input_lags,
        output_lags=output_lags,
    )


def _without_algebraic(matrix: np.ndarray, algebraic: list[int]) -> np.ndarray:
    """Put each one's true value in its place. Its own row gives that, less the variable itself."""
    others = np.delete(matrix, algebraic, axis=1)
    true_values = np.delete(matrix[:, algebraic], algebraic, axis=2)
    through_them = product(others[:, :, algebraic], true_values, np.matmul)
    return np.delete(others, algebraic, axis=2) + through_them


@functools.cache
def _legendre_line(order: int) -> tuple[np.ndarray, np.ndarray]:
    """How the Legendre coefficients of the last unit of time change, and how the present enters."""
    i, j = np.ogrid[:order, :order]
    shift = (2 * i + 1) * np.where(i < j, -1, (-1.0) ** (i - j + 1))
    entry = (2 * i + 1) * (-1.0) ** i
    return shift, entry[:, 0]
