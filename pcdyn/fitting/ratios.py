"""The damping ratios of a fitted hierarchy, where they hold over the inputs of its data."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.errors import InputError
from pcdyn.core.faults import collected
from pcdyn.core.printing import brief
from pcdyn.fitting.compiled import Compiled
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.experiment import MAX_VALUES, Experiment
from pcdyn.fitting.family import Family
from pcdyn.fitting.free import Places
from pcdyn.fitting.problem import Problem
from pcdyn.systems.damping import has_constant_ratios, massive_paths

# A ratio that changes by no more than this share over the inputs is reported as one number.
_MAX_CHANGE = 0.01


class Ratio(NamedTuple):
    """One layer's damping ratio.

    Attributes:
        estimate: At the fitted values.
        near: The same with those values just off 0, where a ratio's log is finite.
        log_gradient: The gradient of the log of that, by all the values.
    """

    estimate: Float[np.ndarray, "*shape"]
    near: Float[np.ndarray, "*shape"]
    log_gradient: Float[np.ndarray, "*shape values"]


class DampingRatios:
    """Those of a fit.

    Args:
        places: Those of the model's own values, or a row of them for each model that differs.

    Attributes:
        found: By path.
        missing: For each massive layer that has no one ratio, why.
    """

    def __init__(
        self, experiment: Experiment, problem: Problem, values: Values, places: Places
    ) -> None:
        self._experiment = experiment
        self._problem = problem
        self._values = values
        self._places = places
        self.found: dict[str, Ratio] = {}
        self.missing: dict[str, str] = {}
        names = massive_paths(experiment.model)
        if not names or values.size > MAX_VALUES:
            return

        try:
            at_levels = [self._at(values, level)[0] for level in self._levels]
        except InputError as error:  # The model is too large for its equilibrium to be found.
            paths = [f"{name}.damping_ratio" for name in names]
            self.missing = {path: f"There is no {path}. {error}" for path in paths}
            return

        near, gradients = self.near(values)
        for path, first in at_levels[0].items():
            each = np.stack([ratios[path] for ratios in at_levels])
            if np.allclose(each, first, rtol=_MAX_CHANGE, atol=0):
                self.found[path] = Ratio(first, near[path], gradients[path])
            else:
                self.missing[path] = _why_missing(path, each, self._levels)

    def near(self, values: Values) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The ratios with any values just off 0, and the gradients of their logs."""
        return self._at(off_zero(values), self._levels[0])

    def _at(self, values: Values, level: Any) -> Any:
        family = self._problem.recorders[0].solver.simulation.family
        with jax.enable_x64(self._problem.x64):
            return jax.device_get(Compiled(_ratios, family, level)(self._places, values))

    @cached_property
    def _levels(self) -> list[Any]:
        """Of the inputs at all samples: the one nearest to 0, the lowest and the highest."""
        if has_constant_ratios(self._experiment.model):
            return [0.0]
        levels = []
        for recorder, places in zip(self._problem.recorders, self._problem.places, strict=True):
            solver = recorder.solver
            with jax.enable_x64(self._problem.x64):
                sample = Compiled(_sampled_input, solver.simulation.family, solver.inputs)
                sampled = jax.device_get(sample(self._values[places], solver.padded_ts))
            columns = [x.reshape(solver.length, -1) for x in jax.tree.leaves(sampled)]
            table = np.hstack([np.zeros((solver.length, 0)), *columns])
            for row in _extreme_rows(abs(table).sum(axis=1), table.sum(axis=1)):
                levels.append(jax.tree.map(lambda x, row=row: np.asarray(x[row]), sampled))

        sizes = [sum(abs(x).sum() for x in jax.tree.leaves(level)) for level in levels]
        totals = [sum(x.sum() for x in jax.tree.leaves(level)) for level in levels]
        return [levels[row] for row in _extreme_rows(sizes, totals)]


def off_zero(values: Values) -> Values:
    """The values, with a tiny number in the place of 0."""
    return np.where(values == 0, 1e-30, values)


def _extreme_rows(sizes: Any, totals: Any) -> list[int]:
    rows = np.argmin(sizes), np.argmin(totals), np.argmax(totals)
    return list(dict.fromkeys(map(int, rows)))


def _sampled_input(family: Family, inputs: Any, values: Array, ts: Array) -> Any:
    return jax.vmap(family.inputs_with(values, inputs))(ts)


def _ratios(family: Family, level: Any, places: Array, values: Array) -> Any:
    """The ratios under a constant input, or NaN where there are none; and their logs' gradients."""

    def of_one_model(own: Array) -> dict[str, Array]:
        with collected() as diagnoses:
            ratios = family.model_with(own).damping_ratios(level)
        has_failed = jnp.array([diagnosis.index >= 0 for diagnosis in diagnoses]).any()
        return {
            f"{name}.damping_ratio": jnp.where(has_failed, jnp.nan, ratio)
            for name, ratio in ratios.items()
        }

    def logs(values: Array) -> Any:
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
