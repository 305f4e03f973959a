"""An input's breakpoints and its values between them, from one compiled function."""

import dataclasses
import enum
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.continuous.discontinuities import just_before
from pcdyn.core.continuous.flat import ravel
from pcdyn.core.events import Pulses
from pcdyn.core.inputs import NEVER, AbstractInput, Combined, is_term
from pcdyn.core.internals import used_arguments
from pcdyn.core.jets import values_of
from pcdyn.core.model_input import complete_input, differentiated_parts, edge_margin
from pcdyn.core.own_code import is_from_library
from pcdyn.core.steps import Sampled
from pcdyn.fitting.family import AbstractFamily
from pcdyn.fitting.poles.equations import UnsuitableError
from pcdyn.fitting.poles.tangents import with_tangents

LONG_AGO = -1e30
"""A time before every edge. Infinity would give NaN in a ramp of no slope."""

GAUSS_POINTS = (1 + np.array([-1, 1]) / np.sqrt(3)) / 2
"""The line through an interval's values at these shares of it has the least squared error."""

# The even knots are moved by this share of their spacing, so that none meets a round time.
_KNOT_OFFSET = 0.381966


class Form(enum.IntEnum):
    """What an input does between its edges. Up to `LINEAR`, this is the degree of a polynomial."""

    STEPWISE = 0
    LINEAR = 1
    SMOOTH = 2


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Kind:
    """What tracing an input shows: its form, and whether any free value changes it."""

    form: Form
    is_free: bool


def read(
    family: AbstractFamily,
    inputs: Any,
    knots: int,
    values: Float[Array, " values"],
    span: Float[Array, " 3"],
) -> tuple[Kind, Float[Array, "rows pieces entries"]]:
    """For each piece of the input, the time at which it begins and then its values.

    A stepwise piece has one value for each channel, and these pieces are in no order. Any other has
    the channels at both `GAUSS_POINTS`. The first piece holds what came before all the others. An
    input that no value changes has no derivatives.

    Args:
        family: The model and its input.
        inputs: The condition's input.
        knots: Into how many even intervals to cut a smooth input.
        values: The free numbers.
        span: The first time that any lag reaches, the start of the run, and the last time.

    Raises:
        UnsuitableError: While tracing, if the input is random, or has jets and is not stepwise.
    """
    forms = []

    def table_at(values: Array) -> Array:
        run = family.realise(values, inputs)
        drive = complete_input(run.model, run.model.as_input(run.inputs))
        form = _form_of(drive)
        if drive.is_random or (form is not Form.STEPWISE and differentiated_parts(drive)):
            raise UnsuitableError
        forms.append(form)

        drive = jax.tree.map(_with_ordered_ties, drive.over(span[1], None), is_leaf=is_term)
        if form is Form.STEPWISE:
            return _steps(drive)
        return _lines(drive, span, knots if form is Form.SMOOTH else 0)

    traced = jax.make_jaxpr(table_at)(values)
    (is_free,) = used_arguments(traced.jaxpr)
    if is_free:
        # A `Sampled` input lists more edges under a derivative, so this traces it again.
        return Kind(forms[0], is_free), with_tangents(table_at, values)
    (table,) = jex.jaxpr_as_fun(traced)(values)
    return Kind(forms[0], is_free), table[None]


def _form_of(drive: AbstractInput) -> Form:
    if isinstance(drive, Combined):
        forms = [_form_of(part) for part in drive.parts.values()]
        degree = sum(forms) if drive.operation == "product" else max(forms, default=0)
        return Form(min(degree, Form.SMOOTH))

    is_built_in = is_from_library(type(drive).__call__)
    if drive.is_stepwise or (is_built_in and isinstance(drive, Pulses)):
        return Form.STEPWISE
    return Form.LINEAR if is_built_in and isinstance(drive, Sampled) else Form.SMOOTH


class _InTurn(AbstractInput):
    """A term that knows nothing of tied edges, made to wait until those of earlier terms pass.

    Its jump would otherwise count as theirs, and would move when they do. It is read a little to
    one side of each time, since its own arithmetic may round the time of an edge.
    """

    term: AbstractInput

    def __call__(self, t: Float[Array, ""]) -> Any:
        return self.term(t)

    def edges(self) -> Float[Array, " edges"]:
        return self.term.edges()

    def between_edges(self, t: Float[Array, ""], edge: Any) -> Any:
        margin = jax.lax.stop_gradient(edge_margin(t))
        return self.term(jnp.where(edge < 0, t - margin, t + margin))


def _with_ordered_ties(node: Any) -> Any:
    ignores_ties = is_term(node) and type(node).between_edges is AbstractInput.between_edges
    return _InTurn(node) if ignores_ties else node


def _channels_at(drive: AbstractInput, times: Array, edges: Any) -> Float[Array, "times channels"]:
    """The input at each time, if of the edges at that very time those up to `edges` have passed."""

    def channels(t: Array, edge: Array) -> Array:
        return ravel(values_of(drive.between_edges(t, edge))).astype(float)

    return jax.vmap(channels)(jax.lax.stop_gradient(times), edges)


def _steps(drive: AbstractInput) -> Float[Array, "pieces entries"]:
    times = jnp.append(LONG_AGO, drive.edges())
    levels = _channels_at(drive, times, jnp.arange(-1, times.size - 1))
    return jnp.column_stack([times, levels])


def _lines(drive: AbstractInput, span: Array, knots: int) -> Float[Array, "pieces entries"]:
    reach, start, last = span
    edges = drive.edges()
    # `simulate` follows the input back to the earliest edge that a lag reaches, or else to the
    # start. Before that, it holds the level that came just before.
    first = jnp.min(jax.lax.stop_gradient(edges), where=edges > reach, initial=start)
    # An edge outside the span becomes a knot at its end, which passes nothing and never moves.
    is_inside = (edges >= first) & (edges <= last)
    shares = (np.arange(knots) + _KNOT_OFFSET) / max(knots, 1)
    even = first + (last - first) * shares
    times = jnp.concatenate(
        [just_before(first)[None], jnp.where(is_inside, edges, last), start[None], even]
    )
    passed = jnp.concatenate(
        [
            np.array([-1]),
            jnp.where(is_inside, jnp.arange(edges.size), NEVER),
            np.full(1 + knots, NEVER),
        ]
    )
    # Tied edges stay in the order of their indices. The last piece is read just at its start.
    order = jnp.argsort(times, stable=True)
    times = jnp.append(times[order], last)
    passed = jnp.append(passed[order], NEVER)
    lengths = jnp.diff(times, append=last)

    points = (times[:, None] + lengths[:, None] * GAUSS_POINTS).ravel()
    levels = _channels_at(
        drive, jnp.append(points, start), jnp.append(jnp.repeat(passed, 2), NEVER)
    )
    # A function such as a square root has no value before the start, so it keeps its first.
    is_undefined = ~jnp.isfinite(levels[:-1]) & (points <= start)[:, None]
    levels = jnp.where(is_undefined, levels[-1], levels[:-1])
    return jnp.column_stack([times, levels.reshape(times.size, -1)])
