"""The stages of a fit: a global search, the filters' kinds, a check of accuracy, and the noise."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NoReturn

import jax
import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, SimulationError
from pcdyn.fitting.descent import Descent, Status, descend
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.experiment import Experiment
from pcdyn.fitting.filter_kinds import possible_kinds
from pcdyn.fitting.least_squares import SumOfSquares
from pcdyn.fitting.likelihood import CorrelatedLikelihood, WhiteLikelihood, least_squares_readouts
from pcdyn.fitting.loss import Loss, TotalLoss
from pcdyn.fitting.objective import Channel, Cost, Iterate
from pcdyn.fitting.posterior import Posterior
from pcdyn.fitting.priors import Priors
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.projection import Readouts
from pcdyn.fitting.search import Agreement, Descender, Search, is_as_good, search
from pcdyn.fitting.spectral.fluctuations import Fluctuations
from pcdyn.fitting.spectral.likelihood import SpectralLikelihood
from pcdyn.fitting.spikes import guidance
from pcdyn.fitting.spikes.balance import balanced

# The budget of explicit steps may have stopped a search whose last runs took this share of it.
_NEAR_BUDGET = 1 / 8
_MAX_NOISE_ROUNDS = 4  # The noise and the values are fitted in turn, at most so many times,
_SETTLED = 0.05  # or until a round gains less than this deviance.
# Slow noise can change the order of minima that white noise would tell apart. So those within this
# deviance, plus this much for each sample, are all weighed again, up to a limit.
_RIVAL_DEVIANCE = 20.0
_RIVAL_DEVIANCE_PER_SAMPLE = 0.25
_MAX_MINIMA = 4
_WORTH_OF_CONVERGING = 1.0  # In log evidence.
R2_TOLERANCE = 0.1


@dataclass(frozen=True)
class Method:
    """How to fit.

    Attributes:
        known_noise: The standard deviation of white noise, for the signals where it is known.
        r2_tolerance: A noise model can take what a model misses for slow noise, and leave it to fit
            only fine detail. An estimate that loses more R² than this to that is not reported.
        loss: One for each sample, to be differentiated in reverse mode.
        fluctuations: If the residuals are fitted by the model's spectrum. `estimate` sets it.
    """

    priors: Priors
    starts: int
    max_steps: int
    known_noise: Mapping[str, float] = field(default_factory=dict)
    r2_tolerance: float = R2_TOLERANCE
    descender: Descender = descend
    loss: Loss | None = None
    fluctuations: Fluctuations | None = None

    @property
    def needs_likelihood(self) -> bool:
        """Whether the estimate depends on the noise. Least squares does not."""
        return bool(self.known_noise) or bool(self.priors.has_prior.any())

    def first_cost(self, problem: Problem) -> Cost:
        """What to minimise while nothing is known of the noise's spectrum."""
        if self.loss is not None:
            return TotalLoss(problem, self.loss)
        if self.fluctuations is not None:
            return Posterior(self.fluctuations.likelihood(problem, self.known_noise), self.priors)
        if self.needs_likelihood:
            return Posterior(WhiteLikelihood(problem, self.known_noise), self.priors)
        return SumOfSquares(problem)

    def again(self, cost: Cost, earlier: Search, minima: list[Iterate]) -> Search:
        """A search under another cost, from some minima of an earlier one."""
        starts = [minimum.values for minimum in minima]
        found = search(cost, self.priors, starts, self.max_steps, self.descender)
        best = found.best._replace(steps=earlier.best.steps + found.best.steps)
        return Search([best, *found.descents[1:]], earlier.agreement)


@dataclass(frozen=True)
class Estimate:
    """The outcome of a fit.

    Attributes:
        problem: With the filters and the evaluators that the fit settled on.
        fitted_under: The likelihood that the search ended with, if it used one.
        set_aside: The estimate under fitted noise, if that described the data too poorly. This one
            is then under white noise, and only its intervals allow for correlated noise.
    """

    problem: Problem
    method: Method
    search: Search
    fitted_under: CorrelatedLikelihood | SpectralLikelihood | None = None
    set_aside: "Estimate | None" = None

    @property
    def under_noise_model(self) -> "Estimate":
        """That on which the evidence and the posterior rest, which is usually this one."""
        return self.set_aside or self

    @property
    def values(self) -> Values:
        """The best ones."""
        return self.search.best.end.values

    @cached_property
    def likelihood(self) -> CorrelatedLikelihood | SpectralLikelihood:
        """Under the noise that suits the residuals."""
        if self.fitted_under is not None:
            return self.fitted_under
        known = self.method.known_noise
        return CorrelatedLikelihood.around(self.problem, self.values, known, self.readouts)

    @cached_property
    def posterior(self) -> Posterior:
        return Posterior(self.likelihood, self.method.priors)

    @cached_property
    def objective(self) -> SumOfSquares | Posterior:
        """That of which the estimate is the minimum, unless the user gave a loss."""
        return SumOfSquares(self.problem) if self.fitted_under is None else self.posterior

    @cached_property
    def data_channels(self) -> list[Channel]:
        """The residuals at the estimate, with their derivatives and their noise."""
        return (self.fitted_under or SumOfSquares(self.problem)).channels(self.values)

    @property
    def channels(self) -> list[Channel]:
        """Those of the data, and one for any priors."""
        if self.fitted_under is not None:
            return [*self.data_channels, self.posterior.prior_channel(self.values)]
        if self.set_aside is None:
            return self.data_channels
        # These residuals are not whitened. The estimate weighed the priors against their size.
        residuals = np.concatenate([channel.residuals for channel in self.data_channels])
        sd = float(np.sqrt(np.mean(residuals**2)))
        return [*self.data_channels, self.set_aside.posterior.prior_channel(self.values, sd)]

    @cached_property
    def readouts(self) -> list[Readouts]:
        """Each signal's, for its independent channels."""
        if self.fitted_under is not None:
            return self.fitted_under.readouts(self.values)
        if self.method.loss is not None:  # No signal has one, and there may be no Jacobian.
            return [Readouts(np.ones((1, 1)), np.zeros(1)) for _ in self.problem.signals]
        return least_squares_readouts(self.problem, self.values)

    @property
    def minima(self) -> list[Iterate]:
        """The best point, and any other distinct ones at which a descent converged."""
        best, *others = self.search.descents
        return [best.end, *(other.end for other in others if other.status is Status.CONVERGED)]


def estimate(experiment: Experiment, method: Method) -> Estimate:
    """Fit.

    Raises:
        InputError: If nothing that is free has any effect.
        SimulationError: If the model runs at none of the starts.
    """
    problem = experiment.problem()
    has_jacobian = method.loss is None and experiment.has_room_for_jacobian
    fluctuations = Fluctuations.if_needed(experiment, problem) if has_jacobian else None
    method = replace(method, fluctuations=fluctuations)

    cells_with_upswing = guidance.cells_to_guide(experiment)
    if cells_with_upswing:
        experiment = _with_guided_start(experiment, method, problem, cells_with_upswing)

    problems = [problem]
    if fluctuations is not None:
        problems = fluctuations.beginnings(problem, method.priors.inside(experiment.free.start))
    first_stage = _signals_then_spikes if problem.firing and problem.signals else _globally
    candidates = [first_stage(experiment, method, each) for each in problems]
    found = min(candidates, key=lambda candidate: candidate.search.best.end.cost)
    found = _with_best_filters(experiment, found)
    found = _refined(found)
    if fluctuations is not None:
        return _under_spectrum(found, fluctuations)
    if method.needs_likelihood:
        found = _under_fitted_noise(experiment, found)
    if cells_with_upswing:
        found = replace(found, search=guidance.allowing_for_roughness(found.search))
    return found


def _with_guided_start(
    experiment: Experiment, method: Method, problem: Problem, names: list[str]
) -> Experiment:
    """With the start that guiding these populations leads to, if it beats the user's."""
    starts = [method.priors.inside(experiment.free.start)]
    for shares in guidance.STAGES:
        with jax.enable_x64(experiment.x64):
            guided = guidance.guided(experiment, names, shares).problem().with_firing([])
        found = search(method.first_cost(guided), method.priors, starts[-1:], method.max_steps)
        starts.append(found.best.end.values)

    cost = method.first_cost(problem.with_firing([]))
    best = min(starts, key=lambda start: cost(start).cost)
    return replace(experiment, free=replace(experiment.free, start=best))


def _globally(experiment: Experiment, method: Method, problem: Problem) -> Estimate:
    found = _searched(experiment, method, problem)
    _require_gradient(experiment, found.search)
    return found


def _signals_then_spikes(experiment: Experiment, method: Method, problem: Problem) -> Estimate:
    """The signals alone, then what only the spikes depend on, and then everything together.

    A hazard is exponential in the potential, so it is no guide until that is about right.
    """
    first = _searched(experiment, method, problem.with_firing([]))
    is_left_to_spikes = np.diag(SumOfSquares(first.problem)(first.values).curvature) == 0
    have_weights = {*experiment.weights, *method.known_noise}
    problem = balanced(problem, first.values, is_left_to_spikes, have_weights)
    if not problem.firing:
        _require_gradient(experiment, first.search)
        return first

    cost = method.first_cost(problem)
    starts = _starts(experiment, method, first.problem)
    starts = [np.where(is_left_to_spikes, start, first.values) for start in starts]

    def of_spikes_alone(values: Values) -> Iterate:
        return cost(values).holding(~is_left_to_spikes)

    second = search(of_spikes_alone, method.priors, starts, method.max_steps, method.descender)
    if second.best.status is Status.FAILED_AT_START:
        _raise_cause_of_failure(problem, starts[0], "the best fit to the potential alone")

    both = Search(
        [second.best._replace(steps=first.search.best.steps + second.best.steps)],
        min(first.search.agreement, second.agreement, key=lambda each: each.reached),
    )
    found = method.again(cost, both, [descent.end for descent in second.descents[:_MAX_MINIMA]])
    _require_gradient(experiment, found)
    return Estimate(problem, method, found)


def _searched(experiment: Experiment, method: Method, problem: Problem) -> Estimate:
    """From all starts, with the fastest evaluators that do not limit the search."""
    while True:
        starts = _starts(experiment, method, problem)
        cost = method.first_cost(problem)
        found = search(cost, method.priors, starts, method.max_steps, method.descender)
        end, status, _ = found.best
        is_limited = status is not Status.CONVERGED and end.effort >= _NEAR_BUDGET
        sturdier = problem.sturdier() if is_limited and method.loss is None else None
        if sturdier is None:
            break
        problem = sturdier

    if status is Status.FAILED_AT_START:
        _raise_cause_of_failure(problem, starts[0], "the starting values")
    return Estimate(problem, method, found)


def _starts(experiment: Experiment, method: Method, problem: Problem) -> list[Values]:
    """The user's values first, and then any others."""
    first = method.priors.inside(experiment.free.start)
    others = method.priors.spread(first, method.starts - 1) if method.starts > 1 else []
    starts = [with_best_scaling(experiment, method, problem, x) for x in [first, *others]]
    if method.fluctuations is None:
        return starts
    return _with_best_fluctuations(method, method.fluctuations, problem, starts)


def with_best_scaling(
    experiment: Experiment, method: Method, problem: Problem, start: Values
) -> Values:
    """The start with its gains and offsets solved for, since data can be in any unit."""
    scalings = [free.places.ravel() for free in experiment.free.parameters if free.is_scaling]
    if not (scalings and experiment.has_room_for_jacobian):
        return start
    here = SumOfSquares(problem)(start)
    if here.has_failed:
        return start

    places = np.concatenate(scalings)
    curvature = here.curvature[np.ix_(places, places)]
    lengths = np.sqrt(np.where(np.diag(curvature) > 0, np.diag(curvature), 1))
    correlations = curvature / np.outer(lengths, lengths)
    moved = start.copy()
    moved[places] -= np.linalg.lstsq(correlations, here.slope[places] / lengths)[0] / lengths
    return method.priors.inside(moved)


def _with_best_fluctuations(
    method: Method, fluctuations: Fluctuations, problem: Problem, starts: list[Values]
) -> list[Values]:
    """The starts, each with a spectrum of the data's size. At least one must have a spectrum."""
    likelihood = fluctuations.likelihood(problem, method.known_noise)
    scaled = [method.priors.inside(fluctuations.scaled(likelihood, start)) for start in starts]
    failure = likelihood.failure(scaled[0])
    if failure is not None and all(map(likelihood.failure, scaled[1:])):
        raise failure
    return scaled


def _with_best_filters(experiment: Experiment, found: Estimate) -> Estimate:
    """Try each usual kind, for each filter whose kind is unknown."""
    for name, readout in experiment.readouts.items():
        for stated in filter(None, [readout.filters.highpass, readout.filters.lowpass]):
            for kind in possible_kinds(stated)[1:]:
                problem = found.problem.with_filters(name, **{stated.band: kind})
                other = _moved_to(problem, found)
                if other.search.best.end.cost < found.search.best.end.cost:
                    found = other
    return found


def _refined(found: Estimate) -> Estimate:
    """Go on with finer evaluators, for as long as those change the best fit."""
    while found.method.loss is None:
        finer = found.problem.refined(found.values)
        if finer is None:
            break
        other = _moved_to(finer, found)
        # Only the solver can fail where an approximation did not, and only for lack of steps.
        while other.search.best.status is Status.FAILED_AT_START:
            finer = other.problem.sturdier()
            if finer is None:
                _raise_cause_of_failure(other.problem, found.values, "the best values")
            other = _moved_to(finer, found)
        found = other
    return found


def _moved_to(problem: Problem, found: Estimate) -> Estimate:
    method = found.method
    again = method.again(method.first_cost(problem), found.search, _rival_minima(found))
    return Estimate(problem, method, again)


def _rival_minima(found: Estimate) -> list[Iterate]:
    best, *others = found.minima
    samples = sum(signal.data.size for signal in found.problem.signals)
    margin = (_RIVAL_DEVIANCE + _RIVAL_DEVIANCE_PER_SAMPLE * samples) * best.unit
    return [best, *(other for other in others if other.cost < best.cost + margin)][:_MAX_MINIMA]


def _under_fitted_noise(experiment: Experiment, first: Estimate) -> Estimate:
    """Generalised least squares, unless that gives up on describing the data."""
    method = first.method
    problem = first.problem
    found = _with_noise_iterated(first)
    if method.starts > 1 and not all(x.name in method.known_noise for x in problem.signals):
        # Whitening can make a minimum that no start was drawn to before, so they all race again.
        starts = _starts(experiment, method, problem)
        raced = search(found.posterior, method.priors, starts, method.max_steps, method.descender)
        cost = method.first_cost(problem)
        alone = search(cost, method.priors, starts[:1], method.max_steps, method.descender)

        # Each minimum leaves other residuals, and so has a noise of its own. That from the user's
        # values is among them, so that more starts never give less evidence.
        seeds = [replace(found, search=raced), replace(first, search=alone)]
        seeds += [replace(first, search=Search([x], alone.agreement)) for x in _others(first)]
        rivals = [_with_noise_iterated(x) for x in seeds if not x.search.best.end.has_failed]
        found = max([*rivals, found], key=_merit)
        found = replace(found, search=found.search._replace(agreement=_agreement(found, raced)))

    if np.any(_unexplained(found) - _unexplained(first) > method.r2_tolerance):
        return replace(first, set_aside=found)
    return found


def _with_noise_iterated(found: Estimate) -> Estimate:
    """Fit the noise to the residuals and the values under that noise, in turn."""
    method = found.method
    for _ in range(_MAX_NOISE_ROUNDS):
        known = method.known_noise
        likelihood = CorrelatedLikelihood.around(found.problem, found.values, known, found.readouts)
        posterior = Posterior(likelihood, method.priors)
        before = posterior(found.values).cost
        again = method.again(posterior, found.search, _rival_minima(found))
        found = replace(found, search=again, fitted_under=likelihood)
        if before - again.best.end.cost < _SETTLED:
            break
    return found


def _others(found: Estimate) -> list[Descent]:
    """The next best descents that ended at minima of their own."""
    others = [x for x in found.search.descents[1:] if x.status is Status.CONVERGED]
    return others[: _MAX_MINIMA - 1]


def _merit(found: Estimate) -> float:
    """A descent that still creeps towards a minimum must not win over one that has reached it."""
    has_converged = found.search.best.status is Status.CONVERGED
    return _rough_log_evidence(found) + (_WORTH_OF_CONVERGING if has_converged else 0)


def _rough_log_evidence(found: Estimate) -> float:
    """By which to rank fits of one model under different noise. Flat priors have no volume."""
    best = found.search.best.end
    if not found.method.priors.has_prior.all():
        return found.likelihood.log_normaliser - best.cost / 2
    return found.likelihood.log_normaliser + found.posterior.log_gaussian_volume(best)


def _agreement(found: Estimate, raced: Search) -> Agreement:
    """That of the race, if it led to the best point. If not, only one other descent did."""
    if is_as_good(found.posterior(raced.best.end.values), found.search.best.end):
        return raced.agreement
    return raced.agreement._replace(reached=1)


def _unexplained(found: Estimate) -> Float[np.ndarray, " signals"]:
    """1 − R² of each signal."""
    shares = []
    problem = found.problem
    each = zip(problem.signals, problem.evaluate(found.values).terms, found.readouts, strict=True)
    for signal, terms, (weights, baselines) in each:
        residuals = signal.data - weights @ terms[0] - baselines[:, None]
        variance = signal.data.var(axis=1).sum()
        shares.append(np.mean(residuals**2, axis=1).sum() / variance if variance else 0.0)
    return np.array(shares)


def _under_spectrum(found: Estimate, fluctuations: Fluctuations) -> Estimate:
    """Go on with wider margins, until the ends of a recording are independent under the fit."""
    while True:
        likelihood = fluctuations.likelihood(found.problem, found.method.known_noise)
        wider = fluctuations.widened(likelihood, found.values)
        if wider is None:
            return replace(found, fitted_under=likelihood.anchored_at(found.values))
        fluctuations = wider
        method = replace(found.method, fluctuations=wider)
        found = _moved_to(found.problem, replace(found, method=method))


def _raise_cause_of_failure(problem: Problem, values: Values, place: str) -> NoReturn:
    with jax.enable_x64(problem.x64):
        for recorder, places in zip(problem.recorders, problem.places, strict=True):
            recorder.solver.raise_if_it_fails(values[places])
    raise SimulationError(
        f"The loss or its gradient is not finite at {place}. Check the loss and the size of the "
        "data, or start elsewhere. Long delays may need history=4096 or more."
    )


def _require_gradient(experiment: Experiment, found: Search) -> None:
    end, _, steps = found.best
    if end.slope.any() or end.curvature.any() or steps:
        return
    remedy = "Free other parameters, or observe something that they affect."
    if experiment.is_circuit and not experiment.spikes:
        remedy += (
            " Spikes have no exact gradient: surrogate=5.0 (mV) gives a biased one. A Triangle "
            "gives one only to cells that come within its width of the threshold."
        )
    names = ", ".join(free.name for free in experiment.free.parameters)
    raise InputError(f"The gradient is identically zero for {names}. {remedy}")
