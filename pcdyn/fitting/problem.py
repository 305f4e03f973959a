"""A model's terms at every observed sample, as a function of the free values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from pcdyn.fitting.evaluator import Poles, Response, Values
from pcdyn.fitting.filters import Filters
from pcdyn.fitting.free import Places
from pcdyn.fitting.noise.passband import FLAT_SHARE
from pcdyn.fitting.recorder import Recorder
from pcdyn.fitting.signals import Signal, Terms, by_all_values
from pcdyn.fitting.spikes.firing import AbstractFiring, Score

# An approximation will do if a finer one moves the prediction by less than this share of a
# standard error, or, in data without noise, by less than this share of the data's variation.
_MAX_SHIFT_IN_ERRORS = 0.1
_MAX_RELATIVE_SHIFT = 1e-6


class Evaluation(NamedTuple):
    """Each signal's terms, and the greatest effort of any condition. A failure has no terms.

    `scores` has one for each of the problem's `firing`.
    """

    terms: list[Terms]
    effort: float
    poles: Poles | None = None
    scores: tuple[Score, ...] = ()

    @property
    def has_failed(self) -> bool:
        return not np.isfinite(self.effort)


@dataclass(frozen=True)
class Problem:
    """The data, and how to compute what the model says about them.

    Attributes:
        recorders: One for each condition.
        places: For each condition, the values that its run depends on.
        x64: Whether runs are in float64.
        firing: The populations whose spike times count too.
    """

    signals: list[Signal]
    recorders: list[Recorder]
    places: list[Places]
    x64: bool = True
    firing: tuple[AbstractFiring, ...] = ()

    def responses(self, values: Values) -> list[Response]:
        """That of each condition, up to the first that fails."""
        responses = []
        with jax.enable_x64(self.x64):
            for recorder, places in zip(self.recorders, self.places, strict=True):
                responses.append(recorder(values[places]))
                if not np.isfinite(responses[-1].effort):
                    break
        return responses

    def evaluate(self, values: Values) -> Evaluation:
        """The terms at these values."""
        responses = self.responses(values)
        effort = max(response.effort for response in responses)
        if not np.isfinite(effort):
            return Evaluation([], np.inf)

        terms = []
        for signal in self.signals:
            conditions = [piece.condition for piece in signal.pieces]
            rows = [responses[number].signals[signal.name] for number in conditions]
            places = [self.places[number] for number in conditions]
            terms.append(signal.terms(rows, places, values))

        scores = []
        for firing in self.firing:
            pairs = zip(responses, self.places, strict=True)
            rows = [by_all_values(x.signals[firing.path], own, len(values)) for x, own in pairs]
            scores.append(firing.score(rows))
        return Evaluation(terms, effort, responses[0].poles, tuple(scores))

    def with_firing(self, firing: Sequence[AbstractFiring]) -> "Problem":
        """The same, in which only these populations' spike times count. All are still imposed."""
        paths = tuple(each.path for each in firing)
        recorders = [replace(recorder, unsampled=paths) for recorder in self.recorders]
        return replace(self, recorders=recorders, firing=tuple(firing))

    def cutoff(self, signal: Signal) -> float | None:
        """That of a signal's low-pass filter, as a share of Nyquist's frequency.

        A readout's `max_frequency` counts as a filter whose passband ends there.
        """
        share = signal.max_share / FLAT_SHARE
        lowpass = self.filters(signal).lowpass
        if lowpass is not None:
            interval = self.recorders[signal.pieces[0].condition].acquisition.interval
            share = min(share, 2 * lowpass.cutoff * interval)
        return share if share < 1 else None

    def with_filters(self, signal: str, **changes: Any) -> "Problem":
        """The same, with other fields in the `Filters` of one signal."""
        recorders = [recorder.with_filters(signal, **changes) for recorder in self.recorders]
        return replace(self, recorders=recorders)

    def filters(self, signal: Signal) -> Filters:
        """Those that a signal goes through."""
        return self.recorders[signal.pieces[0].condition].sources[signal.name].filters

    def sturdier(self) -> "Problem | None":
        """The same, with evaluators that may succeed where these fail, if there are any."""
        return self._with([recorder.sturdier() for recorder in self.recorders])

    def refined(self, values: Values) -> "Problem | None":
        """The same with more exact evaluators, if that changes the prediction at these values."""
        finer = self._finer()
        if finer is None or self._agrees_with(finer, values):
            return None
        # The finest approximation has nothing to be checked against, and so is not trusted.
        return finer if finer._finer() is not None else self.sturdier()

    def _finer(self) -> "Problem | None":
        with jax.enable_x64(self.x64):
            return self._with([recorder.finer() for recorder in self.recorders])

    def _with(self, recorders: list[Recorder | None]) -> "Problem | None":
        """With those recorders that are given, if any is."""
        if not any(recorders):
            return None
        pairs = zip(recorders, self.recorders, strict=True)
        return replace(self, recorders=[new or old for new, old in pairs])

    def _agrees_with(self, other: "Problem", values: Values) -> bool:
        ours = self.evaluate(values)
        theirs = other.evaluate(values)
        if ours.has_failed or theirs.has_failed:
            return False
        for signal, own, others in zip(self.signals, ours.terms, theirs.terms, strict=True):
            residuals = signal.least_squares(own[:1]).residuals
            shift = np.linalg.norm(residuals - signal.least_squares(others[:1]).residuals)
            error = np.sqrt(np.mean(residuals**2))
            variation = np.linalg.norm(signal.root_weight) * signal.data.std(axis=1).max()
            if shift > _MAX_SHIFT_IN_ERRORS * error + _MAX_RELATIVE_SHIFT * variation:
                return False
        return True
