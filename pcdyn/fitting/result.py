"""What `fit` returns."""

from contextlib import AbstractContextManager
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.paths import listed
from pcdyn.core.printing import aligned
from pcdyn.fitting.optimisers import Optimum, Status
from pcdyn.fitting.posing import Posed
from pcdyn.fitting.problem import INPUTS, READOUT, Problem
from pcdyn.fitting.ratios import Ratios, damping_ratios, off_zero
from pcdyn.fitting.table import paragraph, with_interval
from pcdyn.fitting.uncertainty import Uncertainty, interval
from pcdyn.systems.damping import massive_paths

if TYPE_CHECKING:
    import pandas as pd

MAX_COORDINATES = 500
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
        estimates: Each free parameter by path. A separate one has a first axis for conditions,
            and one in `by` for its labels.
        labels: For those, what each entry along that axis stands for.
        loss: The mean loss over samples, by default the mean squared error.
        converged: Whether the optimiser reached a minimum, which may be a local one.
        steps: How many steps it tried.
        message: Why it stopped.
    """

    def __init__(self, posed: Posed, optimum: Optimum, x64: bool, has_intervals: bool) -> None:
        self._posed, self._problem, self._optimum = posed, posed.problem, optimum
        self._x64, self._has_intervals = x64, has_intervals
        self.estimates: dict[str, np.ndarray] = self._split(optimum.values)
        self.labels: dict[str, list[Any]] = {path: x.labels for path, x in posed.levels.items()}
        self.loss, self.steps = float(optimum.loss), int(optimum.steps)
        status = Status(int(optimum.status))
        self.converged = status == Status.CONVERGED
        self.message = _MESSAGES[status].format(self.steps)

    def __getitem__(self, path: str) -> np.ndarray:
        by_target = {t: self.estimates[f.path] for f in self._problem.free for t in f.targets}
        known = self.estimates | by_target
        if path not in known:
            known |= self._ratios.estimates
            if path in self._ratios.missing:
                raise InputError(self._ratios.missing[path])
        if path not in known:
            raise unknown("estimate", path, known)
        return known[path]

    @cached_property
    def models(self) -> list[Any]:
        """The fitted model in each condition."""
        values, each = self._optimum.values, self._posed.each()
        return [self._problem.having(values[one.places], one.inputs)[0] for *_, one in each]

    @property
    def model(self) -> Any:
        """The fitted model."""
        if len(self.models) > 1 and self._differs:
            raise InputError("Each condition has a model of its own. Use .models[i].")
        return self.models[0]

    @cached_property
    def predictions(self) -> list[dict[str, np.ndarray]]:
        """In each condition, the fitted value of each observed signal."""
        each = zip(self._posed.each(), self._posed.conditions, strict=True)
        return [
            {path: x[row, : len(one.ts)] for path, x in self._optimum.predicted[stack].items()}
            for (stack, row, _), one in each
        ]

    @cached_property
    def r2(self) -> dict[str, float]:
        """For each observed signal, the share of its variance that the fit explains."""
        pairs: dict[str, list[np.ndarray]] = {}
        for (*_, observed), predicted in zip(self._posed.conditions, self.predictions, strict=True):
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
        that the data do not determine. They stop at a bound. There are none without convergence, or
        with a loss of your own, a surrogate, or more than 500 free numbers.
        """
        if not (self.converged and self._has_intervals and self._uncertainty):
            return {}
        values, half_width = self._optimum.values.astype(float), self._uncertainty.half_width
        halves = np.array([half_width(axis) for axis in np.eye(len(values))])
        ends = np.array(interval(values, halves, *self._posed.coordinates[1:]))
        lows, highs = map(self._split, ends)
        intervals = {path: (lows[path], highs[path]) for path in lows}
        for path, gradient in self._ratios.gradients.items():
            ratio, inside = self._ratios.estimates[path], off_zero(values)
            spread = np.apply_along_axis(half_width, -1, gradient)
            # A ratio goes as a power of each parameter, which carries a wide interval over to it.
            with np.errstate(all="ignore"):
                factors = np.maximum(ends / inside, 0) ** (gradient * inside)[..., None, :]
                wide = factors.min(-2).prod(-1), factors.max(-2).prod(-1)
                low, high = np.where(spread < 0.5, np.exp([-spread, spread]), wide)
            ratio = np.maximum(ratio, self._ratios.near[path])
            intervals[path] = (
                np.nan_to_num(ratio * low),
                np.where(high < np.inf, ratio * high, np.inf)[()],
            )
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
        for path, value in (self.estimates | self._ratios.estimates).items():
            ends = self.intervals.get(path, np.full((2, *value.shape), np.nan))
            for index in np.ndindex(value.shape):
                rows[self._name(path, index)] = [float(x[index]) for x in (value, *ends)]
        return pd.DataFrame.from_dict(rows, orient="index", columns=["estimate", "low", "high"])

    def __repr__(self) -> str:
        rows = [["", "estimate [95 % interval]" if self.intervals else "estimate"]]
        for path, value in (self.estimates | self._ratios.estimates).items():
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
                rows.append([self._name(path, index), text])
        quality = "".join(f" R² of {p}: {r:.4f}." for p, r in self.r2.items() if np.isfinite(r))
        notes = [
            f"The data cannot separate {', '.join(group)}. Fix one of them, or observe more."
            for group in self.inseparable
        ]
        if self.unused:
            notes.append(
                f"The data do not determine {', '.join(self.unused)}: the gradient is zero."
            )
        notes += self._ratios.missing.values()
        headline = paragraph(f"{self.message} Loss: {self.loss:.4g}.{quality}")
        return "\n\n".join([headline, aligned(rows), *map(paragraph, notes)])

    def _precision(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(self._x64)

    @property
    def _differs(self) -> bool:
        return any(
            f.separate and not f.targets[0].startswith((INPUTS, READOUT))
            for f in self._problem.free
        )

    @cached_property
    def _distinct(self) -> dict[Any, int]:
        """For each model that differs from the others, its label and its first condition."""
        own = [f.path for f in self._problem.free if not f.targets[0].startswith((INPUTS, READOUT))]
        levels, found = [x for path, x in self._posed.levels.items() if path in own], {}
        for number in range(len(self._posed.conditions)):
            labels = tuple(x.labels[x.which[number]] for x in levels)
            found.setdefault(labels[0] if len(set(labels)) == 1 else labels, number)
        return found

    def _name(self, path: str, index: tuple[int, ...]) -> str:
        is_ratio = path not in self.estimates and self._differs
        labels = list(self._distinct) if is_ratio else self.labels.get(path)
        parts = [*listed(labels[index[0]]), *index[1:]] if labels else index
        return f"{path}[{', '.join(map(str, parts))}]" if parts else path

    def _split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        return {path: np.asarray(values[own]) for path, own in self._posed.places.items()}

    def _paths(self, places: np.ndarray) -> tuple[str, ...]:
        return tuple(path for path, own in self._posed.places.items() if np.isin(own, places).any())

    @cached_property
    def _ratios(self) -> Ratios:
        model = self._problem.model
        values = self._optimum.values
        if not massive_paths(model) or values.size > MAX_COORDINATES:
            return Ratios({}, {}, {}, {})
        each = [one.places for *_, one in self._posed.each()]
        places = np.array([each[n] for n in self._distinct.values()]) if self._differs else each[0]
        with self._precision():
            return damping_ratios(self._posed, values, places)

    @cached_property
    def _uncertainty(self) -> Uncertainty | None:
        if (here := self._optimum.linearised) is None:
            if not has_room_for_jacobian(self._posed):
                return None
            with self._precision():
                here = jax.device_get(linearise(self._problem, self._optimum.values))
        series: dict[str, list[np.ndarray]] = {}
        start, fitted = 0, np.zeros(len(here.residuals))
        for stack, members in zip(self._problem.stacks, self._posed.members, strict=True):
            for number, (path, padded) in product(members, stack.observed.items()):
                data = self._posed.conditions[number].observed[path]
                places = start + np.arange(data.size).reshape(data.shape)
                time = data.ndim - self.predictions[number][path].ndim
                fitted[places] = self.predictions[number][path]
                places = np.moveaxis(np.where(np.isnan(data), -1, places), time, -1)
                series.setdefault(path, []).extend(places.reshape(-1, places.shape[-1]))
                start += padded.shape[1]
        return Uncertainty(here, self._optimum.values, fitted, list(series.values()))


def has_room_for_jacobian(posed: Posed) -> bool:
    """Whether every residual's derivative by every value is affordable."""
    samples = sum(x.size for stack in posed.problem.stacks for x in stack.observed.values())
    size = posed.coordinates.start.size
    return size <= MAX_COORDINATES and size * samples <= 10**8


linearise = eqx.filter_jit(Problem.linearised)
