"""The damping ratios of a fitted hierarchy, where they hold over the inputs of its data."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.core.faults import collected
from pcdyn.core.printing import brief
from pcdyn.fitting.posing import Posed
from pcdyn.fitting.problem import Conditions, Problem, Values
from pcdyn.systems.damping import has_constant_ratios, massive_paths

# A ratio that changes by no more than this share over the inputs is reported as one number.
MAX_CHANGE = 0.01

ByPath = dict[str, np.ndarray]


class Ratios(NamedTuple):
    """Damping ratios by path.

    Attributes:
        estimates: Each ratio at the fitted values.
        near: The same with those values just off 0, where a ratio's log is finite.
        gradients: The gradient of the log of that, by all the values.
        missing: For each massive layer that has no one ratio, why.
    """

    estimates: ByPath
    near: ByPath
    gradients: ByPath
    missing: dict[str, str]


def damping_ratios(posed: Posed, values: np.ndarray, places: Any) -> Ratios:
    """The ratios of the model whose own values lie at `places`, or of one for each row of those."""
    problem = posed.problem
    inputs = next(posed.each())[-1].inputs
    levels = [0.0] if has_constant_ratios(problem.model) else _extreme_levels(posed, values)
    try:
        at_levels = [_at(problem, values, places, inputs, level)[0] for level in levels]
    except InputError as error:  # The model is too large for its equilibrium to be found.
        paths = [f"{name}.damping_ratio" for name in massive_paths(problem.model)]
        return Ratios({}, {}, {}, {path: f"There is no {path}. {error}" for path in paths})
    near, gradients = _at(problem, off_zero(values), places, inputs, levels[0])

    ratios = Ratios({}, {}, {}, {})
    for path, first in at_levels[0].items():
        each = np.stack([found[path] for found in at_levels])
        if np.allclose(each, first, rtol=MAX_CHANGE, atol=0):
            ratios.estimates[path] = np.asarray(first)
            ratios.near[path] = np.asarray(near[path])
            ratios.gradients[path] = np.asarray(gradients[path])
        else:
            ratios.missing[path] = _why_missing(path, each, levels)
    return ratios


def off_zero(values: np.ndarray) -> np.ndarray:
    """The values, with a tiny number in the place of 0."""
    return np.where(values == 0, 1e-30, values)


def _extreme_levels(posed: Posed, values: np.ndarray) -> list[Any]:
    """Of the inputs at all samples: the one nearest to 0, the lowest and the highest."""
    levels = []
    for *_, one in posed.each():
        sampled = jax.device_get(_sampled(posed.problem, values, one))
        flat = [x.reshape(len(one.ts), -1) for x in jax.tree.leaves(sampled)]
        table = np.hstack([np.zeros((len(one.ts), 0)), *flat])
        for row in _extreme_rows(abs(table).sum(axis=1), table.sum(axis=1)):
            levels.append(jax.tree.map(lambda x, row=row: np.asarray(x[row]), sampled))
    sizes = [sum(abs(x).sum() for x in jax.tree.leaves(level)) for level in levels]
    totals = [sum(x.sum() for x in jax.tree.leaves(level)) for level in levels]
    return [levels[row] for row in _extreme_rows(sizes, totals)]


def _extreme_rows(sizes: Any, totals: Any) -> list[int]:
    rows = np.argmin(sizes), np.argmin(totals), np.argmax(totals)
    return list(dict.fromkeys(map(int, rows)))


@eqx.filter_jit
def _sampled(problem: Problem, values: Values, one: Conditions) -> Any:
    _, inputs = problem.having(values[one.places], one.inputs)
    return jax.vmap(inputs)(one.ts)


@eqx.filter_jit
def _at(problem: Problem, values: Values, places: Any, inputs: Any, level: Any) -> Any:
    """The ratios under a constant input, or NaN where there are none; and their logs' gradients."""

    def of_one_model(own: Values) -> Any:
        model, _ = problem.having(own, inputs)
        with collected() as diagnoses:
            ratios = model.damping_ratios(level)
        failed = jnp.array([diagnosis.index >= 0 for diagnosis in diagnoses]).any()
        return {f"{n}.damping_ratio": jnp.where(failed, jnp.nan, x) for n, x in ratios.items()}

    def logs(values: Values) -> Any:
        ratios = (jax.vmap(of_one_model) if places.ndim > 1 else of_one_model)(values[places])
        return jax.tree.map(jnp.log, ratios), ratios

    gradients, ratios = jax.jacfwd(logs, has_aux=True)(values)
    return ratios, gradients


def _why_missing(path: str, ratios: np.ndarray, levels: list[Any]) -> str:
    findings = []
    for ratio, level in zip(ratios, levels, strict=True):
        ends = dict.fromkeys(f"{x:.3g}" for x in (ratio.min(), ratio.max()))
        size = " to ".join(ends) if np.isfinite(ratio).all() else "undefined"
        named = level if isinstance(level, dict) else {"input": level}
        shown = ", ".join(f"{name} = {brief(np.asarray(x))}" for name, x in named.items())
        findings.append(f"{size} at {shown}")
    return (
        f"{path} has no one value over these data: it is {', and '.join(findings)}. For the input "
        "or the state that matters, call the fitted model's damping_ratios."
    )
