"""What `fit` returns."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from pcdyn.core.errors import InputError, unknown
from pcdyn.fitting.optimisers import Outcome, Status
from pcdyn.fitting.problem import INPUTS, Problem, Vector
from pcdyn.fitting.table import aligned, paragraph, with_interval
from pcdyn.fitting.uncertainty import Uncertainty
from pcdyn.predictive.hierarchy import Hierarchy

if TYPE_CHECKING:
    import pandas as pd

MOST_COORDINATES = 500
"""The most numbers for which a whole Jacobian is computed."""

_MESSAGES = {
    Status.CONVERGED: "Converged in {} steps.",
    Status.OUT_OF_STEPS: "Not converged after {} steps. Raise steps=..., or start closer.",
    Status.STALLED: (
        "Not converged: after {} steps, the gradient shows no way down. Start from other values. "
        "In a circuit, spikes that move make the loss jump."
    ),
    Status.LEFT_THE_MODEL: (
        "Not converged: the simulation or the loss failed at step {}, and this is the best point "
        "before it. Lower the learning rate."
    ),
}


class Fit:
    """Fitted parameters. Print it for a summary, or index it by path: ``fit["u1.mass"]``.

    Intervals and what follows them below are worked out when they are first asked for.

    Attributes:
        estimates: Each free parameter by path. A separate one has a first axis for conditions.
        loss: The mean loss over samples, by default the mean squared error.
        converged: Whether the optimiser reached a minimum, which may be a local one.
        steps: How many steps it tried.
        message: Why it stopped.
    """

    def __init__(self, problem: Problem, outcome: Outcome, x64: bool, least_squares: bool) -> None:
        self._problem, self._outcome = problem, outcome
        self._x64, self._least_squares = x64, least_squares
        self.estimates: dict[str, np.ndarray] = problem.split(np.asarray(outcome.values))
        self.loss, self.steps = float(outcome.loss), int(outcome.steps)
        status = Status(int(outcome.status))
        self.converged = status == Status.CONVERGED
        self.message = _MESSAGES[status].format(self.steps)

    def __getitem__(self, path: str) -> np.ndarray:
        by_target = {t: self.estimates[f.path] for f in self._problem.free for t in f.targets}
        known = self.estimates | by_target
        if path not in known:
            known |= self._ratios[0]
        if path not in known:
            raise unknown("estimate", path, known)
        return known[path]

    @cached_property
    def models(self) -> list[Any]:
        """The fitted model in each condition."""
        values, count = np.asarray(self._outcome.values), len(self._problem.conditions)
        return [self._problem.in_condition(values, index)[0] for index in range(count)]

    @property
    def model(self) -> Any:
        """The fitted model."""
        if len(self.models) > 1 and self._differs:
            raise InputError("Each condition has a model of its own. Use .models[i].")
        return self.models[0]

    @cached_property
    def predictions(self) -> list[dict[str, np.ndarray]]:
        """In each condition, the fitted value of each observed signal."""
        return jax.device_get(self._outcome.predicted)

    @cached_property
    def r2(self) -> dict[str, float]:
        """For each observed signal, the share of its variance that the fit explains."""
        pairs: dict[str, list[np.ndarray]] = {}
        for observed, predicted in zip(self._problem.observed, self.predictions, strict=True):
            for path, data in observed.items():
                pair = np.stack([data, data - predicted[path]])
                pairs.setdefault(path, []).append(pair[:, ~np.isnan(data)])
        shares = {}
        for path, parts in pairs.items():
            data, errors = np.hstack(parts)
            shares[path] = float(1 - np.mean(errors**2) / data.var()) if data.var() else np.nan
        return shares

    @cached_property
    def intervals(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """95 % intervals by path, for the estimates and for a hierarchy's damping ratios.

        They allow for noise that is correlated in time, and span the whole domain for a parameter
        that the data do not determine. There are none without convergence, or with a loss of your
        own, a surrogate, or more than 500 free numbers.
        """
        if not (self.converged and self._least_squares and self._uncertainty):
            return {}
        problem, half_width = self._problem, self._uncertainty.half_width
        z = np.asarray(self._outcome.z)
        reach = np.array([half_width(axis) for axis in np.eye(len(z))], z.dtype)
        with self._precision():
            low, high = jax.device_get(_extremes(problem, z - reach, z + reach))
        lows, highs = problem.split(low), problem.split(high)
        intervals = {path: (lows[path], highs[path]) for path in lows}
        ratios, gradients = self._ratios
        for path, ratio in ratios.items():
            with np.errstate(over="ignore"):
                factor = np.exp(np.apply_along_axis(half_width, -1, gradients[path]))
            intervals[path] = ratio / factor, ratio * factor
        return intervals

    @cached_property
    def inseparable(self) -> list[tuple[str, ...]]:
        """Groups of parameters that can change together without changing the fit."""
        groups = self._uncertainty.inseparable() if self._uncertainty else []
        return list(dict.fromkeys(self._paths(group) for group in groups))

    @cached_property
    def unused(self) -> tuple[str, ...]:
        """Parameters on which, in whole or in part, the observed signals do not depend."""
        return self._paths(np.flatnonzero(self._uncertainty.unused)) if self._uncertainty else ()

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each number, with its estimate and any interval's low and high ends."""
        import pandas as pd

        rows = {}
        for path, value in (self.estimates | self._ratios[0]).items():
            ends = self.intervals.get(path, np.full((2, *value.shape), np.nan))
            for index in np.ndindex(value.shape):
                rows[f"{path}{list(index) or ''}"] = [float(x[index]) for x in (value, *ends)]
        return pd.DataFrame.from_dict(rows, orient="index", columns=["estimate", "low", "high"])

    def __repr__(self) -> str:
        rows = [["", "estimate [95 % interval]" if self.intervals else "estimate"]]
        for path, value in (self.estimates | self._ratios[0]).items():
            if value.size > 12:
                rows.append(
                    [path, f"{value.size} values from {value.min():.4g} to {value.max():.4g}"]
                )
                continue
            for index in np.ndindex(value.shape):
                ends = [end[index] for end in self.intervals.get(path, ())]
                text = (
                    with_interval(*map(float, (value[index], *ends)))
                    if ends
                    else f"{value[index]:.4g}"
                )
                rows.append([f"{path}{list(index) or ''}", text])
        quality = "".join(f" R² of {p}: {r:.4f}." for p, r in self.r2.items() if np.isfinite(r))
        notes = [
            f"The data cannot separate {', '.join(group)}. Fix one of them, or observe more."
            for group in self.inseparable
        ]
        if self.unused:
            notes.append(
                f"The data do not determine {', '.join(self.unused)}: the gradient is zero."
            )
        headline = paragraph(f"{self.message} Loss: {self.loss:.4g}.{quality}")
        return "\n\n".join([headline, aligned(rows), *map(paragraph, notes)])

    def _precision(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(self._x64)

    @property
    def _differs(self) -> bool:
        return any(f.separate and not f.path.startswith(INPUTS) for f in self._problem.free)

    def _paths(self, coordinates: np.ndarray) -> tuple[str, ...]:
        places = self._problem.split(np.arange(self._problem.size))
        return tuple(path for path, own in places.items() if np.isin(own, coordinates).any())

    @cached_property
    def _ratios(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """A hierarchy's local damping ratios, and the gradients of their logs."""
        if not isinstance(self._problem.model, Hierarchy) or self._problem.size > MOST_COORDINATES:
            return {}, {}
        with self._precision():
            return jax.device_get(_damping_ratios(self._problem, self._outcome.z, self._differs))

    @cached_property
    def _uncertainty(self) -> Uncertainty | None:
        problem, linearised = self._problem, self._outcome.linearised
        if linearised is None:
            if not has_room_for_jacobian(problem):
                return None
            with self._precision():
                linearised = _linearised(problem, self._outcome.z)[:2]
        series: dict[str, list[np.ndarray]] = {}
        start = 0
        for observed, predicted in zip(problem.observed, self.predictions, strict=True):
            for path, data in observed.items():
                places = np.where(
                    np.isnan(data), -1, start + np.arange(data.size).reshape(data.shape)
                )
                places = np.moveaxis(places, data.ndim - predicted[path].ndim, -1)
                series.setdefault(path, []).append(places[places >= 0])
                start += data.size
        jacobian, residuals = jax.device_get(linearised)
        return Uncertainty(jacobian, residuals, [np.concatenate(x) for x in series.values()])


def has_room_for_jacobian(problem: Problem) -> bool:
    """Whether every residual's derivative by every coordinate is affordable."""
    samples = sum(data.size for observed in problem.observed for data in observed.values())
    return problem.size <= MOST_COORDINATES and problem.size * samples <= 10**8


_linearised = eqx.filter_jit(Problem.linearised)


@eqx.filter_jit
def _extremes(problem: Problem, low: Any, high: Any) -> tuple[Vector, Vector]:
    """The range of each value. It can turn at 0, where one that started on a bound is reflected."""
    values = jax.vmap(problem.values)(jnp.stack([low, high, jnp.clip(0, low, high)]))
    return values.min(0), values.max(0)


@eqx.filter_jit
def _damping_ratios(problem: Problem, z: Vector, differs: bool) -> Any:
    def logs(z: Vector) -> Any:
        values, count = problem.values(z), len(problem.conditions) if differs else 1
        each = [problem.in_condition(values, i)[0].damping_ratios() for i in range(count)]
        ratios = jax.tree.map(lambda *x: jnp.stack(x), *each) if differs else each[0]
        ratios = {f"{name}.damping_ratio": ratio for name, ratio in ratios.items()}
        return jax.tree.map(jnp.log, ratios), ratios

    gradients, ratios = jax.jacfwd(logs, has_aux=True)(z)
    return ratios, gradients
