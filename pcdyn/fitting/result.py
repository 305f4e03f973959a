"""What `fit` returns."""

import contextlib
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pcdyn.core.counts import as_count, as_seed
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.paths import listed, select
from pcdyn.core.progress import ProgressOption, reporting
from pcdyn.fitting import sampling, summary
from pcdyn.fitting.band import half_widths
from pcdyn.fitting.conditions import Condition, as_inputs, as_times
from pcdyn.fitting.descent import Status
from pcdyn.fitting.estimation import Estimate
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.experiment import Experiment
from pcdyn.fitting.family import INPUTS
from pcdyn.fitting.free import Patterns
from pcdyn.fitting.intervals import Intervals
from pcdyn.fitting.likelihood import CorrelatedLikelihood
from pcdyn.fitting.prediction import Signals, fitted_signals, new_signals, new_signals_and_spikes
from pcdyn.fitting.ratios import DampingRatios
from pcdyn.fitting.search import Agreement
from pcdyn.fitting.spectral.likelihood import SpectralLikelihood
from pcdyn.fitting.table import paragraph
from pcdyn.systems.damping import has_constant_ratios

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

Interval = tuple[np.ndarray, np.ndarray]

# Another minimum is about as good as the best if it lies within this deviance, as a 95 % end does.
_RIVAL_DEVIANCE = 4.0
_MIN_DRAWS = 8  # R-hat and ESS need a few in each half of a chain.
_MAX_CHAINS = 1000


class Fit:
    """Fitted parameters. Print it for a summary, or index it by path: ``fit["u1.mass"]``.

    All but these attributes are worked out when they are first asked for.

    Attributes:
        estimates: Each free parameter by path. A separate one has a first axis for conditions,
            and one in `by` for its labels.
        labels: For those, what each entry along that axis stands for.
        converged: Whether the search reached a minimum, which may be a local one.
        steps: How many steps it tried on the way there.
        message: Why it stopped.
        agreement: How many `starts` there were, how many `reached` the best point, and at how many
            the model `failed` to run.
    """

    def __init__(self, experiment: Experiment, estimate: Estimate, is_least_squares: bool) -> None:
        self._experiment = experiment
        self._estimate = estimate
        self._is_least_squares = is_least_squares
        self._free = experiment.free
        self._intervals = Intervals(estimate)

        self.estimates: dict[str, np.ndarray] = self._free.by_name(estimate.values)
        self.labels: dict[str, list[Any]] = {
            free.name: free.levels.labels for free in self._free.parameters if free.levels
        }
        _, status, steps = estimate.search.best
        self.converged: bool = status is Status.CONVERGED
        self.steps: int = steps
        self.message: str = summary.message(status, steps)
        self.agreement: Agreement = estimate.search.agreement

    def __getitem__(self, path: str) -> np.ndarray:
        known = dict(self.estimates)
        for free in self._free.parameters:
            known |= dict.fromkeys(free.paths, self.estimates[free.name])
        if path not in known:
            known |= self._with_ratios
            if path in self._ratios.missing:
                raise InputError(self._ratios.missing[path])
        if path not in known:
            raise unknown("estimate", path, known)
        return known[path]

    @cached_property
    def models(self) -> list[Any]:
        """The fitted model in each condition."""
        family = self._experiment.family
        return [
            family.model_with(self._estimate.values[own]) for own in self._estimate.problem.places
        ]

    @property
    def model(self) -> Any:
        """The fitted model."""
        if len(self._distinct_models) > 1:
            raise InputError("Each condition has a model of its own. Use .models[i].")
        return self.models[0]

    @property
    def conditions(self) -> list[Condition]:
        """What was fitted: each condition's `inputs`, `ts` and `observed` data."""
        return list(self._experiment.conditions)

    @cached_property
    def condition_names(self) -> list[str]:
        """Each condition's labels in the columns of `by`, and its number if they are not unique."""
        count = len(self._experiment.conditions)
        numbers = list(range(count))
        columns = []
        for free in self._free.parameters:
            if free.levels and free.levels.labels != numbers:
                labels = [listed(free.levels.labels[place]) for place in free.levels.which]
                columns += zip(*labels, strict=True)
        columns = list(dict.fromkeys(columns))
        if len(set(zip(*columns, strict=True))) < count:
            columns.insert(0, [f"condition {number}" for number in numbers])
        return [", ".join(map(str, parts)) for parts in zip(*columns, strict=True)]

    @cached_property
    def predictions(self) -> list[Signals]:
        """In each condition, the fitted value of each observed signal, with any spikes imposed."""
        return fitted_signals(self._estimate)

    @cached_property
    def residuals(self) -> list[Signals]:
        """In each condition, each observed signal less its prediction, in the data's shape."""
        pairs = zip(self._experiment.conditions, self.predictions, strict=True)
        return [
            {name: data - predicted[name] for name, data in condition.observed.items()}
            for condition, predicted in pairs
        ]

    @cached_property
    def bands(self) -> list[dict[str, Interval]]:
        """In each condition, the low and high ends of a 95 % band about each prediction.

        At each time, the band holds the signal without its noise. It is linearised, and includes
        the uncertainty of any readout. A fit has no bands if it has no `intervals`, or is of a
        spectrum.
        """
        is_of_response = isinstance(self._estimate.fitted_under, CorrelatedLikelihood | None)
        if not (self.converged and self._has_noise_model and is_of_response):
            return [{} for _ in self._experiment.conditions]
        halves = half_widths(self._estimate, self._intervals.uncertainty)
        return [
            {name: (fitted[name] - half, fitted[name] + half) for name, half in own.items()}
            for fitted, own in zip(self.predictions, halves, strict=True)
        ]

    def predict(
        self,
        inputs: Any,
        ts: Any,
        *,
        condition: int | None = None,
        seed: int | None = None,
        imposed: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The observed signals by name, for any input and times, through the fitted readouts.

        A cell whose spike times were observed now fires by itself, and its times are given too.

        Args:
            inputs: As for `simulate`. Where a parameter of the input was free, and this input still
                has its starting value, the fitted value takes its place.
            ts: The sample times.
            condition: The number of the condition whose values to use, if conditions differ.
            seed: Picks the spikes of a cell with a hazard.
            imposed: Spike times to impose instead, as in ``{"cell.spike_times": times}``.
        """
        count = len(self._experiment.conditions)
        apart = [name for name in self.labels if not name.startswith(INPUTS)]
        if condition is None and any(len(self.labels[name]) > 1 for name in apart):
            raise InputError(f"{apart[0]} differs between conditions. Say which, as condition=0.")
        if condition is not None and condition not in range(count):
            raise InputError(f"condition must be from 0 to {count - 1}, not {condition!r}.")
        model = self._experiment.model
        inputs, ts = as_inputs(model, inputs), as_times(model, ts)
        arguments = self._experiment, self._estimate, inputs, ts, condition
        if self._experiment.spikes:
            return new_signals_and_spikes(*arguments, seed, imposed)
        if seed is not None or imposed is not None:
            raise InputError("seed and imposed are for a fit to spike times. Leave them out.")
        return new_signals(*arguments)

    @cached_property
    def readout_weights(self) -> dict[str, "pd.DataFrame"]:
        """For each `Readout`, a row for each term and the baseline, and a column a channel."""
        import pandas as pd

        problem = self._estimate.problem
        tables = {}
        for signal, readouts in zip(problem.signals, self._estimate.readouts, strict=True):
            if signal.has_readout:
                weights, baselines = signal.in_given_channels(readouts)
                terms = problem.recorders[signal.pieces[0].condition].term_names(signal.name)
                rows = np.vstack([weights.T, baselines])
                tables[signal.name] = pd.DataFrame(rows, index=pd.Index([*terms, "baseline"]))
        return tables

    @cached_property
    def loss(self) -> float:
        """The mean loss over samples, by default the mean squared error. Spike times have none."""
        if not self._estimate.problem.signals:
            return np.nan
        if self._estimate.method.loss is not None:
            samples = sum(signal.data.size for signal in self._estimate.problem.signals)
            return self._estimate.search.best.end.cost / samples
        weights = self._experiment.weights
        squares = [
            weights.get(name, 1.0) * errors[~np.isnan(errors)] ** 2
            for condition in self.residuals
            for name, errors in condition.items()
        ]
        return float(np.concatenate(squares).mean())

    @cached_property
    def r2(self) -> dict[str, float]:
        """For each observed signal, the share of its variance that the fit explains."""
        shares = {}
        for signal in self._estimate.problem.signals:
            # Each channel of a readout has a baseline, so each varies about its own mean.
            channels = np.prod(signal.pieces[0].shape, dtype=int) if signal.has_readout else 1
            numbers = [piece.condition for piece in signal.pieces]
            data = [self._experiment.conditions[n].observed[signal.name] for n in numbers]
            errors = [self.residuals[n][signal.name] for n in numbers]
            variance = np.nanvar(_columns(data, channels), axis=0).sum()
            unexplained = np.nanmean(_columns(errors, channels) ** 2, axis=0).sum()
            shares[signal.name] = float(1 - unexplained / variance) if variance else np.nan
        return shares

    @cached_property
    def log_likelihood(self) -> float:
        """The data's log density at the estimate, under the noise model or the given `noise`."""
        self._require_noise_model("a likelihood")
        return self._estimate.likelihood.log_likelihood(self._estimate.values)

    @cached_property
    def log_evidence(self) -> float:
        """The log density of the data under the priors, by Laplace's method at each minimum.

        The readouts and the noise are integrated out. `compare_fits` weighs models by it.

        Raises:
            InputError: Unless all that is free has a prior or two bounds, and the fit converged.
        """
        self._require_posterior("evidence")
        if not all(firing.is_likelihood for firing in self._estimate.problem.firing):
            raise InputError(
                "Spikes have no likelihood under a hard threshold, so a fit of one has no "
                "evidence. Leave the threshold out of free, or fit a cell with a hazard."
            )
        estimate = self._estimate.under_noise_model
        return estimate.likelihood.log_normaliser + estimate.posterior.log_volume(estimate.minima)

    def sample(
        self,
        draws: int = 1000,
        chains: int = 2,
        seed: int = 0,
        *,
        warmup: int = 150,
        progress: ProgressOption = True,
    ) -> "xr.Dataset":
        """Draw from the posterior, by NumPyro's No-U-Turn sampler.

        The chains start at the estimate, and are scaled by its covariance. Readouts are integrated
        out, and the model of the noise stays as it was fitted. A warning says if the draws cannot
        be trusted.

        Args:
            draws: How many to keep from each chain.
            chains: How many to run.
            seed: The same seed gives the same draws.
            warmup: How many draws each chain first spends on tuning its step size. From 500, it
                also fits its own covariance.
            progress: True for a bar, or a function to call with the draws done and their total.

        Returns:
            The free parameters and any constant damping ratios by path, as (chain, draw, ...).
            ArviZ takes that. Each has the attributes `estimate`, `r_hat` and `ess`. The Dataset has
            `divergences`, `max_r_hat`, `min_ess`, and the number of `evaluations` of the model.

        Raises:
            InputError: Unless all that is free has a prior or two bounds, and the fit converged.
        """
        draws = as_count(draws, "draws", least=_MIN_DRAWS)
        chains = as_count(chains, "chains", most=_MAX_CHAINS)
        warmup = as_count(warmup, "warmup", least=0)
        seed = int(as_seed(seed))
        self._require_posterior("a posterior")
        from pcdyn.fitting.draws import Variable, as_dataset, doubts  # It imports NumPyro.

        estimate = self._estimate.under_noise_model
        with reporting(progress) as report:
            found = sampling.sample(estimate, draws, chains, warmup, seed, report)
        by_path = self._free.by_name(found.values) | self._ratios_at(found.values)
        variables = {
            path: Variable(values, self[path], self._labels_of(path))
            for path, values in by_path.items()
        }
        dataset = as_dataset(variables, found)

        sentences = doubts(dataset) + summary.of_noise(self._estimate)
        if self._rival_count:
            sentences.append(
                "Another minimum fits about as well as the one at which the chains started, and "
                "they may have missed it. Use priors or bounds that choose between them."
            )
        if sentences:
            warnings.warn(" ".join(sentences), stacklevel=2)
        return dataset

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """95 % intervals by path, for the estimates and for a hierarchy's damping ratios.

        They allow for noise that is correlated in time, and span the whole domain for a parameter
        that the data do not determine. They stop at a bound. There are none without convergence, or
        with a loss of your own, a surrogate, or more than 500 free numbers.
        """
        if not (self.converged and self._has_noise_model):
            return {}
        ends = self._free.by_name(self._intervals.ends)
        ends |= {path: self._intervals.of_ratio(x) for path, x in self._ratios.found.items()}
        return {path: (low, high) for path, (low, high) in ends.items()}

    def profile(self, paths: Patterns = "*") -> dict[str, Interval]:
        """95 % profile intervals, which hold also where a parameter is barely determined.

        Each end is where the best fit with that value is just distinguishable from the best of all,
        under the same noise model as `intervals`. Finding one takes about five more fits.

        Args:
            paths: Which estimates and damping ratios, with `*` as a wildcard.
        """
        self._require_noise_model("a profile")
        self._require_convergence("a profile")
        places = {free.name: free.places for free in self._free.parameters}
        found = {}
        for path in select(paths, self._with_ratios, "estimate"):
            shape = self._with_ratios[path].shape
            ends = np.zeros((2, *shape))
            for index in np.ndindex(shape):
                if path in places:
                    ends[:, *index] = self._intervals.profile_of_value(int(places[path][index]))
                else:
                    ends[:, *index] = self._profile_of_ratio(path, index)
            found[path] = ends[0], ends[1]
        return found

    @cached_property
    def covariance(self) -> "pd.DataFrame":
        """That of the estimates, linearised. What the data leave open has an infinite variance."""
        import pandas as pd

        self._require_noise_model("a covariance")
        self._require_convergence("a covariance")
        names = pd.Index(self._value_names)
        return pd.DataFrame(self._intervals.uncertainty.covariance(), index=names, columns=names)

    @cached_property
    def inseparable(self) -> list[tuple[str, ...]]:
        """Groups of parameters that can change together without changing the fit."""
        if not self._experiment.has_room_for_jacobian:
            return []
        groups = self._intervals.of_data.inseparable()
        return list(dict.fromkeys(self._free.names_at(group) for group in groups))

    @cached_property
    def unused(self) -> tuple[str, ...]:
        """Parameters on which, in whole or in part, the observed signals do not depend."""
        if not self._experiment.has_room_for_jacobian:
            return ()
        return self._free.names_at(np.flatnonzero(self._intervals.of_data.unused))

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each number, with its estimate and any interval's low and high ends."""
        import pandas as pd

        rows = {}
        for path, value in self._with_ratios.items():
            ends = self.intervals.get(path, np.full((2, *value.shape), np.nan))
            for index in np.ndindex(value.shape):
                rows[self._row_name(path, index)] = [float(x[index]) for x in (value, *ends)]
        return pd.DataFrame.from_dict(rows, orient="index", columns=["estimate", "low", "high"])

    def __repr__(self) -> str:
        sentences = [self.message]
        if self._estimate.problem.signals:
            sentences.append(f"Loss: {self.loss:.4g}.")
        likelihood = self._estimate.fitted_under
        if isinstance(likelihood, SpectralLikelihood):  # Its R² is about 0, however good it is.
            noises = likelihood.measurement_noise(self._estimate.values).items()
            sentences[1:] = [f"Measurement noise in {name}: {sd:.3g}." for name, sd in noises]
        else:
            shares = {name: r2 for name, r2 in self.r2.items() if np.isfinite(r2)}
            sentences += [f"R² of {name}: {r2:.4f}." for name, r2 in shares.items()]
        sentences += summary.of_spikes(self._experiment.spikes, self._estimate)
        with contextlib.suppress(InputError):  # Not every fit has any.
            sentences.append(f"Log evidence: {self.log_evidence:.2f}.")

        notes = summary.of_starts(self.agreement, self._rival_count)
        notes += summary.of_noise(self._estimate)
        notes += summary.of_filters(self._experiment.readouts, self._estimate.problem)
        notes += summary.of_undetermined(self.inseparable, self.unused)
        notes += self._ratios.missing.values()
        table = summary.table(self._with_ratios, self.intervals, self._row_name)
        return "\n\n".join([paragraph(" ".join(sentences)), table, *map(paragraph, notes)])

    @property
    def _rival_count(self) -> int:
        best, *others = self._estimate.minima
        return sum(other.cost - best.cost < _RIVAL_DEVIANCE * best.unit for other in others)

    @property
    def _has_noise_model(self) -> bool:
        return self._is_least_squares and self._experiment.has_room_for_jacobian

    def _require_noise_model(self, wanted: str) -> None:
        if not self._has_noise_model:
            raise InputError(
                f"A fit with a loss of your own, a surrogate or more than 500 free numbers has no "
                f"model of its noise, which {wanted} needs."
            )

    def _require_convergence(self, wanted: str) -> None:
        if not self.converged:
            raise InputError(f"Only a fit that converged has {wanted}. {self.message}")

    def _require_posterior(self, wanted: str) -> None:
        self._require_noise_model(wanted)
        lacking = self._free.names_at(np.flatnonzero(~self._estimate.method.priors.has_prior))
        if lacking:
            raise InputError(
                f"For {wanted}, all that is free needs a prior or two bounds. Give priors= or "
                f"bounds= for {', '.join(lacking)}."
            )
        _, status, steps = self._estimate.under_noise_model.search.best
        if status is not Status.CONVERGED:
            reason = summary.message(status, steps)
            raise InputError(f"Only a fit that converged has {wanted}. {reason}")

    @cached_property
    def _distinct_models(self) -> dict[Any, int]:
        """For each model that differs from the others, its label and its first condition."""
        own = [free for free in self._free.parameters if free.is_of_model]
        levels = [free.levels for free in own if free.levels]
        found = {}
        for number in range(len(self._experiment.conditions)):
            labels = tuple(one.labels[one.which[number]] for one in levels)
            found.setdefault(labels[0] if len(set(labels)) == 1 else labels, number)
        return found

    @property
    def _has_separate_models(self) -> bool:
        return any(free.is_of_model and free.levels for free in self._free.parameters)

    @cached_property
    def _ratios(self) -> DampingRatios:
        problem = self._estimate.problem
        places = problem.places[0]
        if self._has_separate_models:
            places = np.array([problem.places[n] for n in self._distinct_models.values()])
        return DampingRatios(self._experiment, problem, self._estimate.values, places)

    @property
    def _with_ratios(self) -> dict[str, np.ndarray]:
        return self.estimates | {path: x.estimate for path, x in self._ratios.found.items()}

    def _ratios_at(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """The damping ratios for each set of values along the last axis."""
        # A ratio that depends on the input may be one number at the estimate and not at a draw.
        if not (has_constant_ratios(self._experiment.model) and self._ratios.found):
            return {}
        each = [self._ratios.near(row)[0] for row in values.reshape(-1, values.shape[-1])]
        return {
            path: np.reshape([one[path] for one in each], values.shape[:-1] + ratio.estimate.shape)
            for path, ratio in self._ratios.found.items()
        }

    def _profile_of_ratio(self, path: str, index: tuple[int, ...]) -> np.ndarray:
        def log_ratio(values: Values) -> tuple[float, Values]:
            ratios, gradients = self._ratios.near(values)
            return float(np.log(ratios[path][index])), gradients[path][index]

        return np.exp(self._intervals.profile(log_ratio))

    @property
    def _value_names(self) -> list[str]:
        estimates = self.estimates.items()
        return [self._row_name(path, at) for path, x in estimates for at in np.ndindex(x.shape)]

    def _labels_of(self, path: str) -> list[Any] | None:
        if path not in self.estimates and self._has_separate_models:
            return list(self._distinct_models)
        return self.labels.get(path)

    def _row_name(self, path: str, index: tuple[int, ...]) -> str:
        labels = self._labels_of(path)
        parts = [*listed(labels[index[0]]), *index[1:]] if labels else index
        return f"{path}[{', '.join(map(str, parts))}]" if parts else path


def _columns(arrays: list[np.ndarray], count: int) -> np.ndarray:
    return np.concatenate([array.reshape(-1, count) for array in arrays])
